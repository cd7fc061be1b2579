"""Latency and bandwidth between pairs of ranks, many disjoint pairs at a time."""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from allreduce_bench.backends.buffers import allocate
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.world import World

Pair = tuple[int, int]
Reading = tuple[int, int, float, float]  # source, destination, latency in us, GB/s

_PINGS = 50
_TRANSFERS = 3


def all_pairs_in_rounds(members: int) -> Iterator[list[Pair]]:
    """A round-robin tournament: every pair once, in `members` rounds at most."""
    circle = members - 1 + members % 2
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


class LinkMeter:
    """`ranks[i]` is the rank that stands for member i."""

    def __init__(self, world: World, ranks: Sequence[int], size_bytes: int) -> None:
        self._world, self._ranks = world, ranks
        self._send, self._receive = world.point_to_point("links")
        self._member = ranks.index(world.rank) if world.rank in ranks else None
        self._payload = allocate(1 if self._member is None else size_bytes)
        self._payload[:] = 1
        self._token = np.zeros(8, np.uint8)

    def measure_round(self, pairs: Sequence[Pair]) -> list[Reading]:
        """Both directions of each pair, one after the other. Returns what this rank sent."""
        readings = []
        for pair in pairs:
            if self._member in pair:
                for source, destination in (pair, pair[::-1]):
                    if self._member == source:
                        readings.append(
                            (source, destination, *self._lead(self._ranks[destination]))
                        )
                    else:
                        self._follow(self._ranks[source])
        self._world.sleeping_barrier()
        return readings

    def _lead(self, peer: int) -> tuple[float, float]:
        seconds = []
        for message in self._messages():
            start = time.perf_counter()
            self._send(message, peer)
            self._receive(self._token, peer)
            seconds.append(time.perf_counter() - start)
            self._world.progress.beat()
        latency = float(np.median(seconds[:_PINGS])) / 2
        # The best transfer: noise only ever slows one, and a slow link slows them all.
        return latency * 1e6, self._payload.size / min(seconds[_PINGS:]) / 1e9

    def _follow(self, peer: int) -> None:
        for message in self._messages():
            self._receive(message, peer)
            self._send(self._token, peer)
            self._world.progress.beat()

    def _messages(self) -> list[Array]:
        return [self._token] * _PINGS + [self._payload] * _TRANSFERS
