"""Comparing the hosts' hardware."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from allreduce_bench.host import RankFacts
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.findings import Finding

_MAX_VALUES_SHOWN = 4


_DESCRIPTIONS: dict[str, Callable[[RankFacts], object]] = {
    "the processor": lambda host: host.processor,
    "the number of cores": lambda host: len(host.launcher_cores),
    "the memory": lambda host: f"{float(f'{host.memory / 2**30:.2g}'):g} GiB",
    "the kernel": lambda host: host.kernel,
    "the GPU model": lambda host: ", ".join(sorted(set(host.gpus))) or "none",
    "the link speed": lambda host: f"{8 * host.port_gb_s():g} Gbit/s",
    "the MTU": lambda host: max((port.mtu or 0 for port in host.ports.values()), default=0),
}
# A host that has fewer of these than the median host has lost one, and is drained.
_COUNTS: dict[str, Callable[[RankFacts], int]] = {
    "GPUs": lambda host: len(host.gpus),
    "active RDMA ports": lambda host: len(host.rdma_ports),
}


def hardware_differences(hosts: Sequence[RankFacts]) -> Iterator[Finding]:
    """Warn of each difference between the hosts. Fail those that lack GPUs, ports or speed."""
    yield from _slower_ports(hosts)
    for what, describe in _DESCRIPTIONS.items():
        by_value: dict[object, list[str]] = {}
        for host in hosts:
            by_value.setdefault(describe(host), []).append(host.host)
        groups = sorted(by_value.items(), key=lambda group: -len(group[1]))
        if minority := tuple(name for _, names in groups[1:] for name in names):
            shown = (f"{value} on {fold_hosts(on)}" for value, on in groups[:_MAX_VALUES_SHOWN])
            message = f"{what} differs: {'; '.join(shown)}"
            yield Finding("hardware", "warn", message, subject=what, hosts=minority)
    for what, count in _COUNTS.items():
        usual = statistics.median_high(map(count, hosts))
        if with_fewer := tuple(host.host for host in hosts if count(host) < usual):
            message = f"there are fewer {what} on {fold_hosts(with_fewer)} than the usual {usual}"
            yield Finding("hardware", "fail", message, subject=what, hosts=with_fewer, drains=True)
        if with_more := tuple(host.host for host in hosts if count(host) > usual):
            message = f"there are more {what} on {fold_hosts(with_more)} than the usual {usual}"
            yield Finding("hardware", "warn", message, subject=what, hosts=with_more)


def _slower_ports(hosts: Sequence[RankFacts]) -> Iterator[Finding]:
    """Compare each port's negotiated speed with that of the port of its name on most hosts.

    A host whose fastest ports are all slower may be of another kind, and is only a difference.
    """
    speeds: dict[str, dict[str, float]] = {}  # by port and host; 0 for a port that is down
    for host in hosts:
        for port in dict.fromkeys([*host.addresses, *host.ports]):
            if port not in host.ports or host.port_gb_s(port):
                speeds.setdefault(port, {})[host.host] = 8 * host.port_gb_s(port)
    # A virtual port has no speed to compare, but it can be down.
    up = Counter(port for host in hosts for port in host.ports)
    usual = {port: statistics.median_high(own.values()) for port, own in speeds.items()}
    fastest = max(usual.values(), default=0)
    for host in hosts:
        own = [port for port in speeds if host.host in speeds[port] and 2 * up[port] >= len(hosts)]
        low = [
            port for port in own if speeds[port][host.host] < usual[port] or port not in host.ports
        ]
        main = [port for port in own if usual[port] == fastest and port in host.ports]
        for port in low:
            if port not in main or not set(main).issubset(low):
                yield _slow_port(host.host, port, speeds[port][host.host], usual[port], fastest)


def _slow_port(host: str, port: str, gbit_s: float, usual: float, fastest: float) -> Finding:
    """Return a failure, or only a warning if a management port merely runs at a lower speed."""
    state = (
        f"it negotiated {gbit_s:g} Gbit/s, against the usual {usual:g}" if gbit_s else "it is down"
    )
    found = Finding("hardware", "warn", f"{host} {port} ({state})", subject=port, hosts=(host,))
    if gbit_s and usual < fastest:
        return found
    return replace(found, status="fail", kind="SLOW PORT", drains=0 < usual == fastest)
