"""What differs between hosts, and what their interfaces promise."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from allreduce_bench.host import RankFacts
from allreduce_bench.host.network import LOCAL_INTERFACES, Interface
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.host_lists import fold_hosts

_MOST_SIDES = 4


def _ports(host: RankFacts) -> list[Interface]:
    found = host.interfaces | host.rdma_ports
    return [port for name, port in found.items() if not name.startswith(LOCAL_INTERFACES)]


def _fastest_mbit_s(host: RankFacts) -> int:
    return max((port.mbit_s or 0 for port in _ports(host) if port.is_physical), default=0)


_DESCRIPTIONS: dict[str, Callable[[RankFacts], object]] = {
    "the processor": lambda host: host.processor,
    "the number of cores": lambda host: len(host.launcher_cores),
    "the memory": lambda host: f"{float(f'{host.memory / 2**30:.2g}'):g} GiB",
    "the kernel": lambda host: host.kernel,
    "the GPU model": lambda host: ", ".join(sorted(set(host.gpus))) or "none",
    "the link speed": lambda host: f"{_fastest_mbit_s(host) / 1000:g} Gbit/s",
    "the MTU": lambda host: max((port.mtu or 0 for port in _ports(host)), default=0),
}
# A host with fewer of these than most has lost one.
_COUNTS: dict[str, Callable[[RankFacts], int]] = {
    "GPUs": lambda host: len(host.gpus),
    "active RDMA ports": lambda host: len(host.rdma_ports),
}


def differences(hosts: Sequence[RankFacts]) -> Iterator[Finding]:
    for what, describe in _DESCRIPTIONS.items():
        holders: dict[object, list[str]] = {}
        for host in hosts:
            holders.setdefault(describe(host), []).append(host.host)
        sides = sorted(holders.items(), key=lambda side: -len(side[1]))
        if len(sides) > 1:
            shown = "; ".join(f"{value} on {fold_hosts(on)}" for value, on in sides[:_MOST_SIDES])
            odd_ones = tuple(name for _, names in sides[1:] for name in names)
            yield Finding(
                "hardware", "warn", f"{what} differs: {shown}", subject=what, hosts=odd_ones
            )
    for what, count in _COUNTS.items():
        usual = statistics.median_high(map(count, hosts))
        if lacking := tuple(host.host for host in hosts if count(host) < usual):
            message = f"there are fewer {what} on {fold_hosts(lacking)} than the usual {usual}"
            yield Finding("hardware", "fail", message, subject=what, hosts=lacking, drains=True)
        if richer := tuple(host.host for host in hosts if count(host) > usual):
            message = f"there are more {what} on {fold_hosts(richer)} than the usual {usual}"
            yield Finding("hardware", "warn", message, subject=what, hosts=richer)


def interface_gb_s(hosts: Sequence[RankFacts]) -> float | None:
    """The usual host's fastest port."""
    return statistics.median_high(map(_fastest_mbit_s, hosts)) / 8000 or None
