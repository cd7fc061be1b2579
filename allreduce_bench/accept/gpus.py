"""Judging GPU hosts by their own hardware, which needs neither other hosts nor a baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from allreduce_bench.accept.marks import (
    MARKS_SOURCE,
    NVLINK_SOURCE,
    GpuState,
    nominal_nvlinks,
    nvlink_gb_s,
    published_mark,
)
from allreduce_bench.analysis import group_by
from allreduce_bench.job.diagnosis import SOCKETS_REMEDY
from allreduce_bench.results.console import fold_hosts, number
from allreduce_bench.results.findings import Finding
from allreduce_bench.units import GIB, counted, format_bytes

RATE_CHECK = "gpu-rate"
# Healthy hosts reach 80% of their NVLinks' rate and more. Through PCIe they reach under 20%.
_MIN_SHARE = 0.6
_MIN_BYTES_TO_JUDGE = GIB


@dataclass(frozen=True)
class GpuHost:
    """A host's GPUs, and what its all-reduce showed."""

    name: str
    gpus: Sequence[GpuState]
    has_rdma_ports: bool
    network: str  # the one that NCCL chose for traffic between hosts
    busbw_gb_s: float
    size_bytes: int

    @property
    def kind(self) -> str:
        by_model = group_by(self.gpus, lambda gpu: gpu.name)
        return ", ".join(f"{len(gpus)} × {model}" for model, gpus in by_model.items())


def gpu_findings(hosts: Sequence[GpuHost]) -> Iterator[Finding]:
    yield from _link_findings(hosts)
    yield from _network_findings(hosts)
    timed = [host for host in hosts if host.busbw_gb_s]
    for alike in group_by(timed, lambda host: host.kind).values():
        yield from _rate_findings(alike)
        yield from _mark_findings(alike, is_alone=len(hosts) == 1)


def _link_findings(hosts: Sequence[GpuHost]) -> Iterator[Finding]:
    """Fail each GPU that has fewer NVLinks or PCIe lanes than another of its model in its host."""
    found = [finding for host in hosts for finding in _lesser_gpus(host)]
    yield from found
    problems = {(gpu.health.problem, host.name) for host in hosts for gpu in host.gpus}
    unread = group_by(sorted(one for one in problems if one[0]), lambda one: one[0])
    for problem, members in unread.items():
        names = tuple(name for _, name in members)
        message = f"the GPUs' links on {fold_hosts(names)} could not be read: {problem}"
        yield Finding("gpu-links", "unknown", message, hosts=names)
    if not (found or unread) and any(len(host.gpus) > 1 for host in hosts):
        yield Finding(
            "gpu-links", "pass", "No GPU has fewer NVLinks or PCIe lanes than its siblings"
        )


def _lesser_gpus(host: GpuHost) -> Iterator[Finding]:
    most_links, nominal = (
        max(len(gpu.health.nvlinks) for gpu in host.gpus),
        nominal_nvlinks(host.gpus),
    )
    if 0 < most_links < nominal:  # A switch that has failed takes the same links from every GPU.
        message = (
            f"no GPU in {host.name} has more than {most_links} of its {nominal} NVLinks active"
        )
        found = Finding.against_limit(
            "gpu-links", message, value=most_links, limit=nominal, unit="active NVLinks"
        )
        yield replace(found, hosts=(host.name,), drains=True)
    readable = [gpu for gpu in host.gpus if not gpu.health.problem]
    for siblings in group_by(readable, lambda gpu: gpu.name).values():
        counts = {
            "active NVLink": {gpu.address: len(gpu.health.nvlinks) for gpu in siblings},
            "PCIe lane": {g.address: g.health.pcie_lanes for g in siblings if g.health.pcie_lanes},
        }
        for what, by_gpu in counts.items():
            most = max(by_gpu.values(), default=0)
            for address, count in by_gpu.items():
                if count < most:
                    message = (
                        f"the GPU at {address} in {host.name} has {counted(count, what)}, and "
                        f"its siblings have {most}"
                    )
                    found = Finding.against_limit(
                        "gpu-links", message, value=count, limit=most, unit=f"{what}s"
                    )
                    yield replace(found, subject=address, hosts=(host.name,), drains=True)


def _network_findings(hosts: Sequence[GpuHost]) -> Iterator[Finding]:
    """Fail the hosts on which NCCL has fallen back to sockets, which it does in silence."""
    with_ports = [host for host in hosts if host.has_rdma_ports]
    on_sockets = tuple(host.name for host in with_ports if "Socket" in host.network)
    unknown = tuple(host.name for host in with_ports if "unknown" in host.network)
    on_rdma = [host for host in with_ports if host.name not in on_sockets + unknown]
    if on_sockets:
        message = f"NCCL uses sockets on {fold_hosts(on_sockets)}, although there are RDMA ports"
        # If no host does better, the cause is likely a setting, and no host is to blame.
        found = Finding("transport", "fail", message, remedy=SOCKETS_REMEDY, hosts=on_sockets)
        yield replace(found, drains=bool(on_rdma))
    if unknown:
        message = f"NCCL's log on {fold_hosts(unknown)} does not say whether it uses the RDMA ports"
        yield Finding("transport", "unknown", message, hosts=unknown)
    if on_rdma and not (on_sockets or unknown):
        networks = ", ".join(sorted({host.network for host in on_rdma}))
        yield Finding("transport", "pass", f"NCCL uses the RDMA ports, through {networks}")


def _rate_findings(alike: Sequence[GpuHost]) -> Iterator[Finding]:
    """Report each host that is far below its hardware's rate, or else the slowest host."""
    judged = [finding for host in alike if (finding := _against_hardware(host))]
    failed = [finding for finding in judged if finding.fails]
    for finding in failed:
        yield replace(finding, drains=len(failed) < len(judged))
    if judged and not failed:
        yield min(judged, key=lambda finding: finding.value or 0)


def _against_hardware(host: GpuHost) -> Finding | None:
    """Compare a host's rate with that of its NVLinks, or without those with its kind's mark."""
    expected, mark = nvlink_gb_s(host.gpus), published_mark(host.gpus)
    basis = f"expected from its NVLinks, by {NVLINK_SOURCE}"
    if not expected and mark and mark.is_one_board:
        expected, basis = mark.busbw_gb_s, f"that {MARKS_SOURCE} asks of {host.kind}"
    if not expected or host.size_bytes < _MIN_BYTES_TO_JUDGE:
        return None
    message = (
        f"The all-reduce inside {host.name} reaches {number(host.busbw_gb_s)} GB/s, "
        f"{host.busbw_gb_s / expected:.0%} of the {number(expected)} GB/s {basis}"
    )
    limit = _MIN_SHARE * expected
    found = Finding.against_limit(
        RATE_CHECK, message, value=host.busbw_gb_s, limit=limit, unit="GB/s"
    )
    return replace(found, subject=host.kind, hosts=(host.name,), expected=expected)


def _mark_findings(alike: Sequence[GpuHost], is_alone: bool) -> Iterator[Finding]:
    """Warn of the hosts below their kind's published mark. For a lone host, say if it has none."""
    kind, mark = alike[0].kind, published_mark(alike[0].gpus)
    comparable = [host for host in alike if mark and host.size_bytes >= mark.size_bytes]
    if not (mark and comparable):
        message = f"we know no published mark for {kind}"
        if mark:
            message = (
                f"the mark for {kind} is at {format_bytes(mark.size_bytes)}, which was not measured"
            )
        if is_alone:  # Missing the mark would only be a warning, so lacking one fails nothing.
            message += ", which by itself fails nothing"
            yield Finding(RATE_CHECK, "unknown", message, subject="mark", tolerated=True)
        return
    below = tuple(host.name for host in comparable if host.busbw_gb_s < mark.busbw_gb_s)
    lowest = min(host.busbw_gb_s for host in comparable)
    message = (
        f"The all-reduce inside {fold_hosts(below or [host.name for host in comparable])} "
        f"{'is below' if below else 'reaches'} the published mark for {kind}: {number(lowest)} "
        f"GB/s against {mark.busbw_gb_s:g}, from {MARKS_SOURCE}, {mark.source}"
    )
    judge = partial(Finding.against_limit, RATE_CHECK, unit="GB/s", on_miss="warn", hosts=below)
    yield judge(message, value=lowest, limit=mark.busbw_gb_s, subject=f"mark for {kind}")
