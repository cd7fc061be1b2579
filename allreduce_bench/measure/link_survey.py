"""Measuring every pair of hosts, the pairs that look slow again, and the bisection under load."""

import math
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from allreduce_bench.analysis.links.matrix import LinkMatrix
from allreduce_bench.analysis.links.verdict import LinkVerdict
from allreduce_bench.backends.registry import require_backend
from allreduce_bench.measure.links import (
    BackendMeter,
    LinkMeter,
    Pair,
    PointToPointMeter,
    Reading,
    all_pairs_in_rounds,
    count_rounds,
    in_rounds,
)
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.results.host_lists import fold_hosts
from allreduce_bench.results.rows import LinkRow, now
from allreduce_bench.units import counted, time_left
from allreduce_bench.world import SharedRefusal, World

USUAL_SIZE = "8M"
_SECOND_LOOKS = 2
_SAMPLED_SUSPECTS = 8
_LEAST_TO_BISECT = 4


class LinkSurvey:
    """Its members are the hosts, or on one host the ranks. Only rank 0 holds the matrix."""

    def __init__(
        self,
        world: World,
        size_bytes: int,
        backend: str | None,
        tolerance: float,
        link_gb_s: float | None,
    ) -> None:
        if backend:
            require_backend(backend, world)
        if shortfall := world.memory_shortfall(size_bytes):
            raise SharedRefusal(f"links {shortfall}. Lower --size")
        self._world, self._size_bytes = world, size_bytes
        self._tolerance, self._link_gb_s = tolerance, link_gb_s
        self._ranks = world.leaders if world.host_count > 1 else range(world.size)
        names = [world.hosts[rank] for rank in self._ranks]
        if len(set(names)) < len(names):
            names = [f"{world.hosts[rank]}:{rank}" for rank in self._ranks]
        self.matrix = LinkMatrix.empty(names if world.rank == 0 else [])
        own = "mpi" if world.thread_level else "torch-gloo"
        self.backend = backend or own
        self._meter: LinkMeter
        if self.backend == own and world.launcher.transport != "horovod":
            self._meter = PointToPointMeter(world, self._ranks, size_bytes)
        else:
            self._meter = BackendMeter(world, self._ranks, size_bytes, self.backend)

    @property
    def verdict(self) -> LinkVerdict:
        return LinkVerdict(self.matrix, self._tolerance, self._link_gb_s)

    def measure(
        self, say: Callable[[str], None], strictness: Strictness = Strictness.NORMAL
    ) -> list[Finding]:
        """On rank 0, returns the findings."""
        members = len(self._ranks)
        self._measure_rounds(all_pairs_in_rounds(members), count_rounds(members))
        suspects = self._suspects()
        for _ in range(_SECOND_LOOKS):
            if not suspects:
                break
            say(f"# Measuring {counted(len(suspects), 'suspect pair')} again")
            self._look_again(suspects)
            before, suspects = suspects, self._suspects()
            if suspects == before:
                break
        bisection = self._bisection()
        others = [found for own in self._world.gather(self._meter.findings) for found in own]
        if self._world.rank:
            return []
        judged = self.verdict.findings(strictness)
        return [*judged, *bisection, *dict.fromkeys(others), *self._bypassed(strictness)]

    def rows(self, run_id: str) -> list[LinkRow]:
        matrix, timestamp = self.matrix, now()
        gb_s, latency_us = (
            np.where(np.isnan(values), None, values).tolist()  # type: ignore[call-overload]
            for values in (matrix.gb_s, matrix.latency_us)
        )
        return [
            LinkRow(
                run_id=run_id,
                src=src,
                dst=dst,
                size_bytes=self._size_bytes,
                latency_us=latency_us[a][b],
                gb_s=gb_s[a][b],
                timestamp=timestamp,
                backend=self.backend,
            )
            for a, src in enumerate(matrix.names)
            for b, dst in enumerate(matrix.names)
            if a != b
        ]

    def _suspects(self) -> list[Pair]:
        return self._world.broadcast(self.verdict.slow_pairs() if self._world.rank == 0 else [])

    def _look_again(self, suspects: list[Pair]) -> None:
        """Alone, or few at a time, so that a pair is not blamed for its neighbours' traffic."""
        members = len(self._ranks)
        if len(suspects) <= 2 * members:
            self._measure_rounds([pair] for pair in suspects)
            return
        sample, before = suspects[:: len(suspects) // _SAMPLED_SUSPECTS], self.matrix.both_ways()
        self._measure_rounds([pair] for pair in sample)
        gain = 1.0
        if self._world.rank == 0:
            after = self.matrix.both_ways()
            gain = max(after[pair] / before[pair] for pair in sample)
        gain = self._world.broadcast(gain)
        is_crowding = gain > 1 / (1 - self._tolerance)
        width = max(1, members // math.ceil(4 * gain)) if is_crowding else members
        rounds = in_rounds(suspects)
        self._measure_rounds(
            pairs[start : start + width]
            for pairs in rounds
            for start in range(0, len(pairs), width)
        )

    def _measure_rounds(self, rounds: Iterable[list[Pair]], count: int | None = None) -> None:
        matrix, readings, began = self.matrix, [], time.monotonic()
        for done, pairs in enumerate(rounds):
            left = time_left(time.monotonic() - began, done / count) if count else ""
            self._world.progress.enter(f"round {done + 1}", "links", remark=left)
            readings += self._meter.measure_round(pairs)
        for source, destination, latency_us, gb_s in self._gathered(readings):
            at = source, destination
            matrix.gb_s[at] = np.fmax(matrix.gb_s[at], gb_s)
            matrix.latency_us[at] = np.fmin(matrix.latency_us[at], latency_us)

    def _gathered(self, own: list[Reading]) -> list[Reading]:
        every = self._world.gather(own)
        return [reading for sent in every for reading in sent] if self._world.rank == 0 else []

    def _bisection(self) -> list[Finding]:
        """Half of the hosts send to the other half, all at once. The worst way to halve counts."""
        world = self._world
        if world.host_count < _LEAST_TO_BISECT:
            return []
        world.progress.enter("the bisection", "links")
        worst: tuple[float, list[Pair]] = (0.0, [])
        for pairs in _bisections(len(self._ranks)):
            ratio = self._slowdown(pairs)
            if ratio > 1 / (1 - self._tolerance):
                ratio = min(ratio, self._slowdown(pairs))
            worst = max(worst, (ratio, pairs))
        ratio, pairs = worst
        if world.rank or not ratio:
            return []
        limit = 1 / (1 - self._tolerance)
        message = f"With half of the hosts sending at once, a pair is {ratio:.1f} times as slow"
        found = Finding.against_limit(
            "bisection",
            message,
            value=ratio,
            limit=limit,
            unit="ratio",
            limit_is_maximum=True,
            on_miss="warn",
        )
        if found.status == "pass":
            return [found]
        senders, receivers = (
            fold_hosts(self.matrix.names[p[end]] for p in pairs) for end in (0, 1)
        )
        return [
            replace(
                found,
                kind="OVERSUBSCRIBED",
                detail=f"{ratio:.1f} to 1, when {senders} send to {receivers}",
                remedy="Many fabrics are built that way",
                headline=f"The network is oversubscribed {ratio:.1f} to 1, as many are by design",
            )
        ]

    def _slowdown(self, pairs: list[Pair]) -> float:
        """The pairs' time together over their time apart; 0 if none was measured. Collective."""
        readings = self._gathered(self._meter.measure_load(pairs))
        times = [(1 / gb_s, 1 / self.matrix.gb_s[a, b]) for a, b, _, gb_s in readings]
        known = [pair for pair in times if not math.isnan(pair[1])]
        ratio = max(t for t, _ in known) / max(t for _, t in known) if known else 0.0
        return self._world.broadcast(float(ratio))

    def _bypassed(self, strictness: Strictness) -> Iterator[Finding]:
        has_rdma = any(rank.rdma_ports for rank in self._world.facts)
        if has_rdma and self.backend == "torch-gloo" and self._world.host_count > 1:
            message = "Gloo measured the links over TCP, not over the hosts' RDMA ports"
            remedy = "Use --backend torch-nccl, or start it with mpirun"
            tolerated = strictness.tolerates(optional=True)
            yield Finding(
                "links", "unknown", message, remedy=remedy, subject="RDMA", tolerated=tolerated
            )


def _bisections(members: int) -> Iterator[list[Pair]]:
    """In the hosts' order, which usually follows the racks; alternately; and shuffled."""
    listed, half = list(range(members)), members // 2
    for order in (listed, listed[::2] + listed[1::2], random.Random(0).sample(listed, members)):
        first, second = order[:half], order[-half:]
        yield list(zip(first, second, strict=True))
        yield list(zip(second, first, strict=True))
