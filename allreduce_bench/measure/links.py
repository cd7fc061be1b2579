"""Measuring latency and bandwidth between pairs of ranks, many disjoint pairs at a time.

A "member" is one end of a link: a host, or a rank if the job has only one host.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import allocate
from allreduce_bench.measure.runner import Runner, started_backend
from allreduce_bench.results.findings import Finding, Status
from allreduce_bench.world import SharedRefusal, World

Pair = tuple[int, int]
PairReading = tuple[int, int, float, float]  # source, destination, latency in us, GB/s

_PINGS = 50
_TRANSFERS = 3


def count_rounds(members: int) -> int:
    """Return how many rounds `all_pairs_in_rounds` yields."""
    return members - 1 + members % 2


def all_pairs_in_rounds(members: int) -> Iterator[list[Pair]]:
    """Yield every pair once, as the disjoint pairs of each round of a round-robin tournament."""
    # An odd number of members sit in a ring, and each in turn has no partner there. If the total
    # is even, the last member stays outside the ring and partners that one.
    ring_size = count_rounds(members)
    for turn in range(ring_size):
        steps = range(1, ring_size // 2 + 1)
        pairs = [((turn + step) % ring_size, (turn - step) % ring_size) for step in steps]
        if members % 2 == 0:
            pairs.append((turn, ring_size))
        yield pairs


def disjoint_rounds(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Divide the pairs into rounds in which no member appears twice."""
    rounds: list[list[Pair]] = []
    busy: dict[int, int] = {}  # by member; bit i is set if it already has a pair in round i
    for a, b in pairs:
        taken = busy.get(a, 0) | busy.get(b, 0)
        first_free = ~taken & (taken + 1)  # the lowest bit that is not set
        if first_free.bit_length() > len(rounds):
            rounds.append([])
        rounds[first_free.bit_length() - 1].append((a, b))
        busy[a], busy[b] = busy.get(a, 0) | first_free, busy.get(b, 0) | first_free
    return rounds


class LinkMeter(ABC):
    """Measures the links between members. `ranks[i]` is the rank that sends for member i.

    Every rank of the job must call each method, even if it is in no pair.
    """

    def __init__(self, world: World, ranks: Sequence[int], size_bytes: int) -> None:
        self._world, self._ranks, self._size_bytes = world, ranks, size_bytes
        self._member = ranks.index(world.rank) if world.rank in ranks else None
        self.findings: list[Finding] = []  # the problems that this rank saw

    @abstractmethod
    def measure_round(self, pairs: Sequence[Pair]) -> list[PairReading]:
        """Measure both directions of disjoint pairs, and return the readings this rank took."""

    def measure_under_load(self, pairs: Sequence[Pair]) -> list[PairReading]:
        """Measure the rates while the first member of every pair sends to the second at once."""
        return self.measure_round(pairs)

    def _own_pair(self, pairs: Sequence[Pair]) -> Pair | None:
        """Return the pair that this rank belongs to, if there is one."""
        return next((pair for pair in pairs if self._member in pair), None)


class PointToPointMeter(LinkMeter):
    """A meter that uses the World's point-to-point messages, one direction at a time."""

    def __init__(self, world: World, ranks: Sequence[int], size_bytes: int) -> None:
        super().__init__(world, ranks, size_bytes)
        self._send, self._receive = world.point_to_point("links")
        self._payload = allocate(1 if self._member is None else size_bytes)
        self._payload[:] = 1
        self._small_message = np.zeros(8, np.uint8)  # for pings and acknowledgements

    def measure_round(self, pairs: Sequence[Pair]) -> list[PairReading]:
        readings, pair = [], self._own_pair(pairs)
        for source, destination in (pair, pair[::-1]) if pair else ():
            messages = [self._small_message] * _PINGS + [self._payload] * _TRANSFERS
            if seconds := self._time_messages(source, destination, messages):
                latency_us = float(np.median(seconds[:_PINGS])) / 2 * 1e6
                # Take the fastest: noise only slows a transfer, and a slow link slows them all.
                gb_s = self._size_bytes / min(seconds[_PINGS:]) / 1e9
                readings.append((source, destination, latency_us, gb_s))
        self._world.sleeping_barrier()
        return readings

    def measure_under_load(self, pairs: Sequence[Pair]) -> list[PairReading]:
        self._world.barrier()
        pair = self._own_pair(pairs)
        seconds = self._time_messages(*pair, [self._payload] * _TRANSFERS) if pair else []
        self._world.sleeping_barrier()
        if not (pair and seconds):
            return []
        return [(*pair, np.nan, self._size_bytes / float(np.mean(seconds)) / 1e9)]

    def _time_messages(
        self, source: int, destination: int, messages: Sequence[Array]
    ) -> list[float]:
        """Send each message. On the source, return the seconds until each was acknowledged."""
        seconds = []
        for message in messages:
            if self._member == source:
                start = time.perf_counter()
                self._send(message, self._ranks[destination])
                self._receive(self._small_message, self._ranks[destination])
                seconds.append(time.perf_counter() - start)
            else:
                self._receive(message, self._ranks[source])
                self._send(self._small_message, self._ranks[source])
            self._world.progress.heartbeat()
        return seconds


class BackendMeter(LinkMeter):
    """A meter that runs a checked all-reduce in each pair. Both directions get its busbw."""

    def __init__(self, world: World, ranks: Sequence[int], size_bytes: int, backend: str) -> None:
        super().__init__(world, ranks, size_bytes)
        self._backend = backend

    def measure_round(self, pairs: Sequence[Pair]) -> list[PairReading]:
        pair, readings = self._own_pair(pairs), []
        active = self._world.split(0 if pair else None)
        if pair and active:
            pair_world = active.split_into_groups(pair[0])
            readings = self._measure_pair(pair, pair_world)
            pair_world.close()
            active.close()
        self._world.sleeping_barrier()
        return readings

    def _measure_pair(self, pair: Pair, pair_world: World) -> list[PairReading]:
        """Time an all-reduce of 8 bytes for latency, and one of the full size for bandwidth."""
        cases = (Case().sized([size], 2) for size in (8, self._size_bytes))
        try:
            with started_backend(self._backend, pair_world) as backend:
                small, large = (
                    Runner(self._backend, backend, pair_world, "", steps, 1).measure(case).row
                    for case, steps in zip(cases, (_PINGS, _TRANSFERS), strict=True)
                )
        except SharedRefusal as refusal:
            self.findings.append(Finding("backend", "unknown", f"{self._backend}: {refusal}"))
            return []
        names = pair_world.hosts
        if len(set(names)) == 1:
            names = [f"{names[0]}:{self._ranks[member]}" for member in sorted(pair)]
        for row in (small, large):
            if row.status != "ok":
                message = f"{self._backend} between {' and '.join(names)} is {row.status}"
                status: Status = "fail" if row.status == "wrong" else "unknown"
                finding = Finding(
                    "result", status, f"{message}: {row.note}", hosts=(*pair_world.hosts,)
                )
                self.findings.append(finding)
        if pair_world.rank or not (small.time_us and large.time_min_us and large.size_bytes):
            return []
        figures = (small.time_us, large.size_bytes / large.time_min_us / 1e3)
        return [(*pair, *figures), (pair[1], pair[0], *figures)]
