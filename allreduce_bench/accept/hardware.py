"""Comparing the hosts' hardware."""

import statistics
from collections.abc import Callable, Iterator, Sequence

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
    "the link speed": lambda host: f"{host.fastest_port_mbit_s / 1000:g} Gbit/s",
    "the MTU": lambda host: max((port.mtu or 0 for port in host.network_ports), default=0),
}
# A host that has fewer of these than the median host has lost one, and is drained.
_COUNTS: dict[str, Callable[[RankFacts], int]] = {
    "GPUs": lambda host: len(host.gpus),
    "active RDMA ports": lambda host: len(host.rdma_ports),
}


def hardware_differences(hosts: Sequence[RankFacts]) -> Iterator[Finding]:
    """Warn of each difference between the hosts. Fail those that lack GPUs or RDMA ports."""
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
