"""Measuring each host by itself, and comparing it with the others."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from allreduce_bench.accept.gpus import GpuHost, gpu_findings
from allreduce_bench.accept.marks import GpuState, published_mark
from allreduce_bench.analysis.links.rail import healthy_level
from allreduce_bench.backends.registry import backend_record
from allreduce_bench.cases.case import Case
from allreduce_bench.comm.memory import allocate
from allreduce_bench.devices.driver import gpu_of_rank
from allreduce_bench.host.limits import largest_cache
from allreduce_bench.measure.gpu_sizes import LARGEST_GPU_BYTES, largest_allreduce
from allreduce_bench.measure.runner import Runner, started_backend
from allreduce_bench.results.console import fold_hosts, number
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import GIB, MIB
from allreduce_bench.world import SharedRefusal, World

HOST_TOLERANCE = 0.4  # wider than for links: a host's speed varies more from minute to minute
_MAX_RETRIES = 3
_PAUSE_SECONDS = 1.0  # before a retry, so that whatever disturbed the host may end
_COPIES, _MIN_COPY_BYTES = 5, 64 * MIB
_MIN_ALLREDUCE_BYTES = {"cpu": 16 * MIB, "gpu": 256 * MIB}  # NCCL takes as much as fits.
_QUICK_GPU_BYTES = GIB
_MEMORY, _ALLREDUCE = "the memory rate", "the all-reduce inside it"  # the two measurements


@dataclass
class HostResult:
    host: str
    ranks: int
    gb_s: dict[str, float]  # by measurement
    row: CollectiveRow | None = None  # the all-reduce's
    problem: str | None = None  # why a measurement is missing
    gpus: Sequence[GpuState] = ()  # those of its ranks, if the backend runs on them
    network: str = "unknown"  # the one that NCCL chose

    @property
    def is_wrong(self) -> bool:
        return bool(self.row and self.row.status == "wrong")

    def merge_retry(self, retry: "HostResult") -> None:
        """Keep the best of each rate, and the fastest row. A wrong row outranks any fast one."""
        is_faster = retry.gb_s.get(_ALLREDUCE, 0) > self.gb_s.get(_ALLREDUCE, 0)
        if retry.is_wrong or (is_faster and not self.is_wrong):
            self.row = retry.row
        self.gb_s |= {what: max(rate, self.gb_s.get(what, 0)) for what, rate in retry.gb_s.items()}


class HostSurvey:
    """The memory rate of each host, and the rate of a checked all-reduce among its own ranks.

    The constructor measures them, and retries slow hosts. It is collective, and every rank gets
    all results. A host is identified by its leader, which is its first rank.
    """

    def __init__(self, world: World, backend: str, run_id: str, is_quick: bool = False) -> None:
        self._is_quick = is_quick
        self._world, self._backend, self._run_id = world, backend, run_id
        self.results: dict[int, HostResult] = {}  # by leader
        host = world.split(world.local_ranks[0])
        assert host
        self._measure_hosts(world.leaders, host)
        for _ in range(_MAX_RETRIES):
            groups = self._peer_groups()
            if slow := {leader for _, rates, healthy in groups for leader in _slow(rates, healthy)}:
                time.sleep(_PAUSE_SECONDS)
                self._measure_hosts(sorted(slow), host)
        host.close()

    @property
    def memory_gb_s(self) -> dict[str, float]:
        return {r.host: r.gb_s[_MEMORY] for r in self.results.values() if _MEMORY in r.gb_s}

    def _measure_hosts(self, leaders: Sequence[int], own_host: World) -> None:
        """Measure these leaders' hosts at once. Those that share a physical machine take turns."""
        world, queues = self._world, dict[str, list[int]]()
        for leader in leaders:
            queues.setdefault(world.facts[leader].machine, []).append(leader)
        own, queue = None, queues.get(world.facts[world.rank].machine, [])
        for turn in range(max(map(len, queues.values()))):
            if queue[turn : turn + 1] == world.local_ranks[:1]:
                own = self._measure_own_host(own_host)
            world.sleeping_barrier()
        for rank, result in enumerate(world.allgather(own if world.local_rank == 0 else None)):
            if result:
                self.results.setdefault(rank, result).merge_retry(result)

    def _measure_own_host(self, host: World) -> HostResult:
        result = HostResult(host.hosts[0], host.size, {})
        host.progress.enter(_MEMORY, "each host")
        size = max(_MIN_COPY_BYTES, 2 * largest_cache() // host.size)
        if shortfall := host.memory_shortfall(2 * size):
            result.problem = f"{_MEMORY} {shortfall}"
            return result
        result.gb_s[_MEMORY] = _copy_gb_s(host, size)
        if backend_record(self._backend).count_gpus:
            result.gpus = host.allgather(_own_gpu_state(host))
        mark = published_mark(result.gpus)
        limit = max(LARGEST_GPU_BYTES, mark.size_bytes if mark else 0)
        limit = min(limit, _QUICK_GPU_BYTES) if self._is_quick else limit
        try:
            with started_backend(self._backend, host) as backend:
                result.network = backend.connection.get("network", result.network)
                smallest = _MIN_ALLREDUCE_BYTES["cpu" if result.gpus else backend.device]
                size = largest_allreduce(self._backend, host, smallest, limit)
                case = Case().sized([size], host.size)
                parameters = {"stage": "hosts", "host": result.host}
                runner = Runner(self._backend, backend, host, self._run_id, parameters=parameters)
                row = result.row = runner.measure(case).row
        except SharedRefusal as refusal:
            result.problem = str(refusal)
            return result
        if row.busbw_gb_s:
            result.gb_s[_ALLREDUCE] = row.busbw_gb_s
        elif row.status in ("skipped", "unsupported"):
            result.problem = f"{_ALLREDUCE} is {row.status}: {row.note}"
        return result

    def _peer_groups(self) -> Iterator[tuple[str, dict[int, float], float]]:
        """For hosts with equally many ranks, yield a measurement, its rates and the healthy one."""
        for ranks in sorted({result.ranks for result in self.results.values()}):
            peers = {leader: r.gb_s for leader, r in self.results.items() if r.ranks == ranks}
            for what in (_MEMORY, _ALLREDUCE):
                rates = {leader: gb_s[what] for leader, gb_s in peers.items() if what in gb_s}
                if len(rates) > 1:
                    # One lucky host does not set the standard, unless there is only one other.
                    usual = np.sort([*rates.values()])[: max(2, len(rates) - 1)]
                    yield what, rates, healthy_level(usual, HOST_TOLERANCE)

    def findings(self) -> list[Finding]:
        return [
            *self._wrong_or_unmeasured(),
            *self._rate_findings(),
            *gpu_findings(list(self._gpu_hosts())),
            *self._coverage_findings(),
        ]

    def _gpu_hosts(self) -> Iterator[GpuHost]:
        for leader, result in self.results.items():
            if result.gpus:
                yield GpuHost(
                    result.host,
                    result.gpus,
                    has_rdma_ports=bool(self._world.facts[leader].rdma_ports),
                    network=result.network,
                    busbw_gb_s=result.gb_s.get(_ALLREDUCE, 0),
                    size_bytes=(result.row and result.row.size_bytes) or 0,
                )

    def _wrong_or_unmeasured(self) -> Iterator[Finding]:
        for result in self.results.values():
            name = result.host
            if result.row and result.is_wrong:
                message = f"the all-reduce inside {name} gives a wrong result: {result.row.note}"
                yield Finding("result", "fail", message, kind="WRONG", hosts=(name,), drains=True)
            if result.problem:
                message = f"{name} ({result.problem})"
                yield Finding("hosts", "unknown", message, kind="NOT MEASURED", hosts=(name,))

    def _rate_findings(self) -> list[Finding]:
        """Report each slow host, and then a pass for each measurement in which none is slow."""
        failures, passes = [], []
        for what, rates, healthy in self._peer_groups():
            limit, lowest = (1 - HOST_TOLERANCE) * healthy, min(rates.values())
            judge = partial(Finding.against_limit, "hosts", limit=limit, unit="GB/s", subject=what)
            doing = "copies memory" if what == _MEMORY else "all-reduces among its own ranks"
            message = f"Each host {doing} at {number(lowest)} GB/s or more"
            passes.append(judge(message, value=lowest))
            for leader, rate in _slow(rates, healthy).items():
                name = self.results[leader].host
                figures = f"{what} is {number(rate)} GB/s against the healthy {number(healthy)}"
                found = judge(f"{name} ({figures})", value=rate, kind="SLOW NODE", expected=healthy)
                headline = f"{name} is slow by itself: {figures}"
                failures.append(
                    replace(found, hosts=(name,), drains=True, headline=headline, is_relative=True)
                )
        failed = {found.subject for found in failures}
        return failures + [found for found in passes if found.subject not in failed]

    def _coverage_findings(self) -> Iterator[Finding]:
        """Report hosts with no peer to compare with, with untested GPUs, or with only one rank."""
        results, facts = self.results.items(), self._world.facts
        compared = {leader for _, rates, _ in self._peer_groups() for leader in rates}
        peerless = tuple(r.host for leader, r in results if leader not in compared)
        if peerless and len(results) > 1:
            message = f"no other host has as many ranks as {fold_hosts(peerless)}, to compare with"
            remedy = "Give every host the same number of slots"
            yield Finding("hosts", "unknown", message, remedy=remedy, hosts=peerless)
        idle = tuple(r.host for leader, r in results if r.ranks < len(facts[leader].gpus))
        if idle and backend_record(self._backend).count_gpus:
            message = f"there are more GPUs than ranks on {fold_hosts(idle)}, so some are untested"
            yield Finding("hosts", "unknown", message, remedy="Give each GPU a slot", hosts=idle)
        elif single := [r.host for _, r in results if r.ranks == 1]:
            message = (
                f"with one rank a host, the all-reduce inside {fold_hosts(single)} is not timed"
            )
            yield Finding(
                "hosts",
                "warn",
                message,
                remedy="Give each host two slots or more; under Slurm, use --ntasks-per-node",
            )


def _own_gpu_state(world: World) -> GpuState:
    gpu = gpu_of_rank(world.gpu_index)
    return GpuState(
        gpu.name, gpu.pci.address, gpu.capability, gpu.vendor.read_health(gpu.pci.address)
    )


def _slow(rates: dict[int, float], healthy: float) -> dict[int, float]:
    """Return those of the rates that are too far below the healthy one."""
    return {leader: rate for leader, rate in rates.items() if rate < (1 - HOST_TOLERANCE) * healthy}


def _copy_gb_s(host: World, size: int) -> float:
    """Return the best rate at which all the host's ranks copy memory, counting reads and writes."""
    source, target = allocate(size), allocate(size)
    source[:] = target[:] = 1
    seconds = np.empty(_COPIES)
    for copy in range(_COPIES):
        host.barrier()
        start = time.perf_counter()
        np.copyto(target, source)
        seconds[copy] = time.perf_counter() - start
    return float(2 * size * host.size / host.reduce(seconds, "max").min() / 1e9)
