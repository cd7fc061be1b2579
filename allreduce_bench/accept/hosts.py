"""Each host alone, against the others: its memory rate, and a checked all-reduce inside it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from allreduce_bench.analysis.links.verdict import healthy_level
from allreduce_bench.backends.registry import record_of
from allreduce_bench.cases.case import Case
from allreduce_bench.comm.memory import allocate
from allreduce_bench.host.limits import largest_cache
from allreduce_bench.measure.runner import Runner, running
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.host_lists import fold_hosts
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import MIB
from allreduce_bench.world import SharedRefusal, World

# Wider than for links: a host's speed differs more from one minute to the next.
TOLERANCE = 0.4
_SECOND_LOOKS = 3
_PAUSE_SECONDS = 1.0  # for whatever else was running to pass
_COPIES = 5
_LEAST_COPIED_BYTES = 64 * MIB
_REDUCED_BYTES = {"cpu": 16 * MIB, "gpu": 256 * MIB}
_MEMORY, _INSIDE = "the memory rate", "the all-reduce inside it"


@dataclass
class Reading:
    host: str
    ranks: int
    gb_s: dict[str, float]  # by what was measured
    row: CollectiveRow | None = None
    problem: str | None = None


class HostSurvey:
    """Every rank holds every host's best readings."""

    def __init__(self, world: World, backend: str, run_id: str) -> None:
        self._world, self._backend, self._run_id = world, backend, run_id
        self._host = world.split(world.local_ranks[0])
        self.readings: dict[int, Reading] = {}  # by each host's first rank
        self._measure(world.leaders)
        for _ in range(_SECOND_LOOKS):
            if suspects := sorted({leader for leader, *_ in self._slow()}):
                time.sleep(_PAUSE_SECONDS)
                self._measure(suspects)
        assert self._host
        self._host.close()

    @property
    def memory_gb_s(self) -> dict[str, float]:
        return {r.host: r.gb_s[_MEMORY] for r in self.readings.values() if _MEMORY in r.gb_s}

    def _measure(self, leaders: Sequence[int]) -> None:
        """Hosts that share a machine take turns."""
        world = self._world
        queues: dict[str, list[int]] = {}
        for leader in leaders:
            queues.setdefault(world.facts[leader].machine, []).append(leader)
        own, queue = None, queues.get(world.facts[world.rank].machine, [])
        for turn in range(max(map(len, queues.values()))):
            if queue[turn : turn + 1] == world.local_ranks[:1]:
                own = self._measure_own()
            world.sleeping_barrier()
        for rank, reading in enumerate(world.allgather(own if world.local_rank == 0 else None)):
            if reading:
                self._keep(rank, reading)

    def _keep(self, leader: int, new: Reading) -> None:
        best = self.readings.setdefault(leader, new)
        is_wrong = new.row and new.row.status == "wrong"
        was_wrong = best.row and best.row.status == "wrong"
        if is_wrong or (not was_wrong and new.gb_s.get(_INSIDE, 0) > best.gb_s.get(_INSIDE, 0)):
            best.row = new.row
        for what, rate in new.gb_s.items():
            best.gb_s[what] = max(rate, best.gb_s.get(what, 0))

    def _measure_own(self) -> Reading:
        host = self._host
        assert host
        reading = Reading(host.hosts[0], host.size, {})
        host.progress.enter(_MEMORY, "each host")
        size = max(_LEAST_COPIED_BYTES, 2 * largest_cache() // host.size)
        if shortfall := host.memory_shortfall(2 * size):
            reading.problem = f"{_MEMORY} {shortfall}"
            return reading
        reading.gb_s[_MEMORY] = _copy_gb_s(host, size)
        try:
            with running(self._backend, host) as backend:
                case = Case().sized([_REDUCED_BYTES[backend.device]], host.size)
                place = {"stage": "hosts", "host": reading.host}
                runner = Runner(self._backend, backend, host, self._run_id, parameters=place)
                row = reading.row = runner.measure(case).row
        except SharedRefusal as refusal:
            reading.problem = str(refusal)
            return reading
        if row.busbw_gb_s:
            reading.gb_s[_INSIDE] = row.busbw_gb_s
        elif row.status in ("skipped", "unsupported"):
            reading.problem = f"{_INSIDE} is {row.status}: {row.note}"
        return reading

    def _peers(self) -> Iterator[tuple[str, dict[int, float]]]:
        """Each figure of the hosts that have the same number of ranks."""
        for ranks in sorted({reading.ranks for reading in self.readings.values()}):
            for what in (_MEMORY, _INSIDE):
                rates = {
                    leader: reading.gb_s[what]
                    for leader, reading in self.readings.items()
                    if reading.ranks == ranks and what in reading.gb_s
                }
                if len(rates) > 1:
                    yield what, rates

    def _slow(self) -> Iterator[tuple[int, str, float, float]]:
        for what, rates in self._peers():
            level = _healthy(rates)
            for leader, rate in rates.items():
                if rate < (1 - TOLERANCE) * level:
                    yield leader, what, rate, level

    def findings(self) -> list[Finding]:
        found = [*self._problems()]
        slow = [*self._slow()]
        for leader, what, rate, level in slow:
            name = self.readings[leader].host
            figures = f"{what} is {number(rate)} GB/s against the healthy {number(level)}"
            found.append(
                Finding.against_limit(
                    "hosts",
                    f"{name} ({figures})",
                    value=rate,
                    limit=(1 - TOLERANCE) * level,
                    unit="GB/s",
                    kind="SLOW NODE",
                    subject=what,
                    hosts=(name,),
                    drains=True,
                    expected=level,
                    headline=f"{name} is slow by itself: {figures}",
                )
            )
        for what, rates in self._peers():
            if all(what != other for _, other, *_ in slow):
                least, limit = min(rates.values()), (1 - TOLERANCE) * _healthy(rates)
                message = f"On each host {what} is {number(least)} GB/s or more"
                found.append(
                    Finding.against_limit(
                        "hosts", message, value=least, limit=limit, unit="GB/s", subject=what
                    )
                )
        return [*found, *self._gaps()]

    def _problems(self) -> Iterator[Finding]:
        for reading in self.readings.values():
            name, row = reading.host, reading.row
            if row and row.status == "wrong":
                message = f"the all-reduce inside {name} gives a wrong result: {row.note}"
                yield Finding("result", "fail", message, kind="WRONG", hosts=(name,), drains=True)
            if reading.problem:
                message = f"{name} ({reading.problem})"
                yield Finding("hosts", "unknown", message, kind="NOT MEASURED", hosts=(name,))

    def _gaps(self) -> Iterator[Finding]:
        readings = self.readings
        judged = {leader for _, rates in self._peers() for leader in rates}
        if len(readings) > 1 and (
            odd := [r.host for at, r in readings.items() if at not in judged]
        ):
            message = f"no other host has as many ranks as {fold_hosts(odd)}, to be held against"
            remedy = "Give the hosts equal slots"
            yield Finding("hosts", "unknown", message, remedy=remedy, hosts=tuple(odd))
        facts, on_gpus = self._world.facts, record_of(self._backend).count_gpus
        if idle := [
            r.host for at, r in readings.items() if on_gpus and r.ranks < len(facts[at].gpus)
        ]:
            message = (
                f"there are more GPUs than ranks on {fold_hosts(idle)}, so some are not tested"
            )
            yield Finding(
                "hosts", "unknown", message, remedy="Give a slot for each GPU", hosts=tuple(idle)
            )
        elif lone := [reading.host for reading in readings.values() if reading.ranks == 1]:
            message = f"with one rank each, {fold_hosts(lone)} have no traffic inside them to time"
            yield Finding("hosts", "warn", message, remedy="Give each host two slots or more")


def _healthy(rates: dict[int, float]) -> float:
    """One lucky host does not set the standard, unless there is only one other."""
    ordered = np.sort([*rates.values()])
    return healthy_level(ordered[:-1] if len(ordered) > 2 else ordered, TOLERANCE)


def _copy_gb_s(host: World, size: int) -> float:
    """Bytes read and written by all of the host's ranks at once, in the best of a few copies."""
    source, target = allocate(size), allocate(size)
    source[:] = target[:] = 1
    seconds = np.empty(_COPIES)
    for copy in range(_COPIES):
        host.barrier()
        start = time.perf_counter()
        np.copyto(target, source)
        seconds[copy] = time.perf_counter() - start
    return float(2 * size * host.size / host.reduce(seconds, "max").min() / 1e9)
