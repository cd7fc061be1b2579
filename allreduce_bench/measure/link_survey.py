"""Measuring every pair of hosts, and the pairs that look slow again."""

from collections.abc import Callable, Iterable

import numpy as np

from allreduce_bench.analysis.slow_links import LinkMatrix, Verdict
from allreduce_bench.measure.links import LinkMeter, Pair, all_pairs_in_rounds, in_rounds
from allreduce_bench.results.rows import LinkRow
from allreduce_bench.world import SharedRefusal, World

_SECOND_LOOKS = 2


class LinkSurvey:
    """Its members are the hosts, or on one host the ranks. Only rank 0 holds the matrix."""

    def __init__(self, world: World, size_bytes: int) -> None:
        if shortfall := world.memory_shortfall(size_bytes):
            raise SharedRefusal(f"links {shortfall}. Lower --size")
        self._world, self._size_bytes = world, size_bytes
        self._ranks = world.leaders if world.host_count > 1 else range(world.size)
        names = [world.hosts[rank] for rank in self._ranks]
        if len(set(names)) < len(names):
            names = [f"{world.hosts[rank]}:{rank}" for rank in self._ranks]
        self.matrix = LinkMatrix.empty(names if world.rank == 0 else [])
        self._meter = LinkMeter(world, self._ranks, size_bytes)

    def measure(self, tolerance: float, say: Callable[[str], None]) -> None:
        world = self._world
        self._measure_rounds(all_pairs_in_rounds(len(self._ranks)))
        for _ in range(_SECOND_LOOKS):
            slow = Verdict(self.matrix, tolerance).slow_pairs() if world.rank == 0 else []
            suspects = world.broadcast(slow)
            if not suspects:
                return
            say(f"# Measuring {len(suspects)} suspect pairs again")
            # Alone, if there is time, so that a pair is not blamed for its neighbours' traffic.
            alone = len(suspects) <= 2 * len(self._ranks)
            self._measure_rounds([[pair] for pair in suspects] if alone else in_rounds(suspects))

    def rows(self, run_id: str) -> list[LinkRow]:
        matrix = self.matrix
        gb_s, latency_us = matrix.gb_s.tolist(), matrix.latency_us.tolist()
        return [
            LinkRow(
                run_id=run_id,
                src=src,
                dst=dst,
                size_bytes=self._size_bytes,
                latency_us=latency_us[a][b],
                gb_s=gb_s[a][b],
            )
            for a, src in enumerate(matrix.names)
            for b, dst in enumerate(matrix.names)
            if a != b
        ]

    def _measure_rounds(self, rounds: Iterable[list[Pair]]) -> None:
        matrix, readings = self.matrix, []
        for index, pairs in enumerate(rounds, 1):
            self._world.progress.enter(f"round {index}", "links")
            readings += self._meter.measure_round(pairs)
        for sent in self._world.gather(readings):
            for source, destination, latency_us, gb_s in sent:
                at = source, destination
                matrix.gb_s[at] = np.fmax(matrix.gb_s[at], gb_s)
                matrix.latency_us[at] = np.fmin(matrix.latency_us[at], latency_us)
