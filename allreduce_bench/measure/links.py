"""Latency and bandwidth between pairs of ranks, many disjoint pairs at a time."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import allocate
from allreduce_bench.measure.runner import Runner, running
from allreduce_bench.results.findings import Finding, Status
from allreduce_bench.world import SharedRefusal, World

Pair = tuple[int, int]
Reading = tuple[int, int, float, float]  # source, destination, latency in us, GB/s

_PINGS = 50
_TRANSFERS = 3


def count_rounds(members: int) -> int:
    return members - 1 + members % 2


def all_pairs_in_rounds(members: int) -> Iterator[list[Pair]]:
    """A round-robin tournament: every pair once, in `members` rounds at most."""
    circle = count_rounds(members)
    for turn in range(circle):
        pairs = [
            ((turn + step) % circle, (turn - step) % circle) for step in range(1, circle // 2 + 1)
        ]
        if members % 2 == 0:
            pairs.append((turn, circle))
        yield pairs


def in_rounds(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Any pairs, in rounds in which no member appears twice."""
    rounds: list[list[Pair]] = []
    busy: dict[int, int] = {}  # each member's rounds, as bits
    for a, b in pairs:
        taken = busy.get(a, 0) | busy.get(b, 0)
        first_free = ~taken & (taken + 1)
        if first_free.bit_length() > len(rounds):
            rounds.append([])
        rounds[first_free.bit_length() - 1].append((a, b))
        busy[a], busy[b] = busy.get(a, 0) | first_free, busy.get(b, 0) | first_free
    return rounds


class LinkMeter(ABC):
    """`ranks[i]` is the rank that stands for member i. Its methods are collective."""

    def __init__(self, world: World, ranks: Sequence[int], size_bytes: int) -> None:
        self._world, self._ranks, self._size_bytes = world, ranks, size_bytes
        self._member = ranks.index(world.rank) if world.rank in ranks else None
        self.findings: list[Finding] = []  # this rank's

    @abstractmethod
    def measure_round(self, pairs: Sequence[Pair]) -> list[Reading]:
        """Both directions of each pair. Returns those that this rank knows."""

    def measure_load(self, pairs: Sequence[Pair]) -> list[Reading]:
        """What each pair's first member can keep up to its second, while all the others do too."""
        return self.measure_round(pairs)

    def _own_pair(self, pairs: Sequence[Pair]) -> Pair | None:
        return next((pair for pair in pairs if self._member in pair), None)


class PointToPointMeter(LinkMeter):
    """The World's own sends, one direction at a time."""

    def __init__(self, world: World, ranks: Sequence[int], size_bytes: int) -> None:
        super().__init__(world, ranks, size_bytes)
        self._send, self._receive = world.point_to_point("links")
        self._payload = allocate(1 if self._member is None else size_bytes)
        self._payload[:] = 1
        self._token = np.zeros(8, np.uint8)

    def measure_round(self, pairs: Sequence[Pair]) -> list[Reading]:
        readings, pair = [], self._own_pair(pairs)
        for source, destination in (pair, pair[::-1]) if pair else ():
            messages = [self._token] * _PINGS + [self._payload] * _TRANSFERS
            if seconds := self._time(source, destination, messages):
                latency_us = float(np.median(seconds[:_PINGS])) / 2 * 1e6
                # The best transfer: noise only ever slows one, and a slow link slows them all.
                gb_s = self._size_bytes / min(seconds[_PINGS:]) / 1e9
                readings.append((source, destination, latency_us, gb_s))
        self._world.sleeping_barrier()
        return readings

    def measure_load(self, pairs: Sequence[Pair]) -> list[Reading]:
        self._world.barrier()
        pair = self._own_pair(pairs)
        seconds = self._time(*pair, [self._payload] * _TRANSFERS) if pair else []
        self._world.sleeping_barrier()
        if not (pair and seconds):
            return []
        return [(*pair, np.nan, self._size_bytes / float(np.mean(seconds)) / 1e9)]

    def _time(self, source: int, destination: int, messages: Sequence[Array]) -> list[float]:
        """On the source, each message's seconds until its receipt came back."""
        seconds = []
        for message in messages:
            if self._member == source:
                start = time.perf_counter()
                self._send(message, self._ranks[destination])
                self._receive(self._token, self._ranks[destination])
                seconds.append(time.perf_counter() - start)
            else:
                self._receive(message, self._ranks[source])
                self._send(self._token, self._ranks[source])
            self._world.progress.beat()
        return seconds


class BackendMeter(LinkMeter):
    """A checked all-reduce in each pair. Its bus bandwidth is what each direction carries."""

    def __init__(self, world: World, ranks: Sequence[int], size_bytes: int, backend: str) -> None:
        super().__init__(world, ranks, size_bytes)
        self._backend = backend

    def measure_round(self, pairs: Sequence[Pair]) -> list[Reading]:
        pair, readings = self._own_pair(pairs), []
        active = self._world.split(0 if pair else None)
        if pair and active:
            both = active.group(pair[0])
            readings = self._measure(pair, both)
            both.close()
            active.close()
        self._world.sleeping_barrier()
        return readings

    def _measure(self, pair: Pair, both: World) -> list[Reading]:
        cases = (Case().sized([size], 2) for size in (8, self._size_bytes))
        try:
            with running(self._backend, both) as backend:
                small, large = (
                    Runner(self._backend, backend, both, "", steps, 1).measure(case).row
                    for case, steps in zip(cases, (_PINGS, _TRANSFERS), strict=True)
                )
        except SharedRefusal as refusal:
            self.findings.append(Finding("backend", "unknown", f"{self._backend}: {refusal}"))
            return []
        for row in (small, large):
            if row.status != "ok":
                message = f"{self._backend} between {' and '.join(both.hosts)} is {row.status}"
                status: Status = "fail" if row.status == "wrong" else "unknown"
                finding = Finding("result", status, f"{message}: {row.note}", hosts=(*both.hosts,))
                self.findings.append(finding)
        if both.rank or not (small.time_us and large.time_min_us and large.size_bytes):
            return []
        figures = (small.time_us, large.size_bytes / large.time_min_us / 1e3)
        return [(*pair, *figures), (pair[1], pair[0], *figures)]
