"""Measuring every pair of hosts, then the pairs that look slow again, then the bisection."""

import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from allreduce_bench.analysis.links.matrix import LinkMatrix
from allreduce_bench.analysis.links.verdict import (
    LinkVerdict,
    bisection_finding,
    bypassed_rdma_findings,
    max_slowdown,
)
from allreduce_bench.backends.registry import require_backend
from allreduce_bench.host.network import sent_bytes
from allreduce_bench.measure.gpu_sizes import largest_allreduce
from allreduce_bench.measure.links import (
    BackendMeter,
    LinkMeter,
    Pair,
    PointToPointMeter,
    all_pairs_in_rounds,
    count_rounds,
    disjoint_rounds,
)
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.results.rows import LinkRow, now
from allreduce_bench.units import MIB, counted, time_left
from allreduce_bench.world import SharedRefusal, World

DEFAULT_LINK_BYTES = 8 * MIB
DEFAULT_GPU_LINK_BYTES = 256 * MIB  # At 8 MiB, NCCL reaches only 70% of a 400 Gbit/s link.
_MAX_REMEASUREMENTS = 2
_SAMPLED_SUSPECTS = 8
_MIN_HOSTS_TO_BISECT = 4
_MAX_REFERENCE_PAIRS = 16
_UNDISTURBED_SHARE = 0.9  # of the healthy rate
_Item = TypeVar("_Item")


class LinkSurvey:
    """A survey of the links between hosts, or on one host between ranks. Rank 0 has the matrix."""

    def __init__(
        self,
        world: World,
        size_bytes: int | None,
        backend: str | None,
        tolerance: float,
        link_gb_s: float | None,
        speeds_gb_s: Mapping[str, float] = {},
    ) -> None:
        if backend:
            require_backend(backend, world)
        size_bytes = size_bytes or _default_size(backend, world)
        if shortfall := world.memory_shortfall(size_bytes):
            raise SharedRefusal(f"links {shortfall}. Lower --size")
        self._world, self.size_bytes = world, size_bytes
        self._tolerance, self._link_gb_s = tolerance, link_gb_s
        self._ranks = world.leaders if world.host_count > 1 else range(world.size)
        names = [world.hosts[rank] for rank in self._ranks]
        if len(set(names)) < len(names):
            names = [f"{world.hosts[rank]}:{rank}" for rank in self._ranks]
        self.matrix = LinkMatrix.empty(names if world.rank == 0 else [])
        self.matrix.speeds_gb_s = speeds_gb_s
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
        """Run the survey on every rank. Return its findings on rank 0, and none elsewhere."""
        world, members = self._world, len(self._ranks)
        sent_before = sent_bytes()
        self._measure_rounds(all_pairs_in_rounds(members), count_rounds(members))
        self._note_ports(sent_before)
        suspects = self._slow_pairs()
        for _ in range(_MAX_REMEASUREMENTS):
            if not suspects:
                break
            say(f"# Measuring {counted(len(suspects), 'suspect pair')} again")
            self._remeasure(suspects)
            before, suspects = suspects, self._slow_pairs()
            if suspects == before:
                break
        bisection = self._measure_bisection()
        problems = dict.fromkeys(self._gather_on_rank_0(self._meter.findings))
        if world.rank:
            return []
        has_rdma = any(rank.rdma_ports for rank in world.facts)
        bypassed = bypassed_rdma_findings(self.backend, world.host_count, has_rdma, strictness)
        return [*self.verdict.findings(strictness), *bisection, *problems, *bypassed]

    def rows(self, run_id: str) -> list[LinkRow]:
        """Return a row for each direction of each pair on rank 0, and none elsewhere."""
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
                size_bytes=self.size_bytes,
                latency_us=latency_us[a][b],
                gb_s=gb_s[a][b],
                timestamp=timestamp,
                backend=self.backend,
            )
            for a, src in enumerate(matrix.names)
            for b, dst in enumerate(matrix.names)
            if a != b
        ]

    def _note_ports(self, sent_before: Mapping[str, int]) -> None:
        """Record which port of each host carried the survey, by what their counters show."""
        sent = {port: count - sent_before.get(port, count) for port, count in sent_bytes().items()}
        carriers = [port for port, count in sent.items() if count >= self.size_bytes]
        is_a_sender = self._world.host_count > 1 and self._world.rank in self._ranks
        own = [(self._world.hosts[self._world.rank], "+".join(carriers))] * is_a_sender
        self.matrix.ports = dict(self._gather_on_rank_0(own))

    def _slow_pairs(self) -> list[Pair]:
        return self._world.broadcast(self.verdict.slow_pairs() if self._world.rank == 0 else [])

    def _remeasure(self, suspects: list[Pair]) -> None:
        """Measure pairs again, alone or few at a time, so that others' traffic cannot slow them."""
        members = len(self._ranks)
        if len(suspects) <= 2 * members:
            self._measure_rounds([pair] for pair in suspects)
            return
        # There are too many to measure alone. A sample shows how much congestion slowed them.
        sample = suspects[:: len(suspects) // _SAMPLED_SUSPECTS]
        before = self.matrix.slower_direction_gb_s()
        self._measure_rounds([pair] for pair in sample)
        gain = 1.0
        if self._world.rank == 0:
            after = self.matrix.slower_direction_gb_s()
            gain = max(after[pair] / before[pair] for pair in sample)
        gain = self._world.broadcast(gain)
        is_congested = gain > max_slowdown(self._tolerance)
        width = max(1, members // math.ceil(4 * gain)) if is_congested else members
        rounds = disjoint_rounds(suspects)
        self._measure_rounds(r[i : i + width] for r in rounds for i in range(0, len(r), width))

    def _measure_rounds(self, rounds: Iterable[list[Pair]], count: int | None = None) -> None:
        """Measure each round, and keep the best readings so far. `count` gives the time left."""
        matrix, readings, began = self.matrix, [], time.monotonic()
        for done, pairs in enumerate(rounds):
            left = time_left(time.monotonic() - began, done / count) if count else ""
            self._world.progress.enter(f"round {done + 1}", "links", remark=left)
            readings += self._meter.measure_round(pairs)
        for source, destination, latency_us, gb_s in self._gather_on_rank_0(readings):
            at = source, destination
            matrix.gb_s[at] = np.fmax(matrix.gb_s[at], gb_s)
            matrix.latency_us[at] = np.fmin(matrix.latency_us[at], latency_us)

    def _gather_on_rank_0(self, own: list[_Item]) -> list[_Item]:
        return [item for sent in self._world.gather(own) for item in sent]

    def _measure_bisection(self) -> list[Finding]:
        """Have half of the hosts send to the other half at once, and report the worst split."""
        world = self._world
        if world.host_count < _MIN_HOSTS_TO_BISECT:
            return []
        world.progress.enter("the bisection", "links")
        self._remeasure_reference_rates()
        splits = [(self._slowdown_under_load(p), p) for p in _bisection_pairs(len(self._ranks))]
        slowdown, pairs = max(splits)
        if world.rank or not slowdown:
            return []
        named = [(self.matrix.names[a], self.matrix.names[b]) for a, b in pairs]
        return [bisection_finding(slowdown, named, self._tolerance)]

    def _remeasure_reference_rates(self) -> None:
        """Measure the bisection's slowest pairs alone, if they are below the healthy rate.

        Others in their round may have slowed them by less than the tolerance, and the slowdown
        under load would then be understated.
        """
        slowest: list[Pair] = []
        if self._world.rank == 0:
            rates, limit = self.matrix.gb_s, _UNDISTURBED_SHARE * self.verdict.healthy_gb_s
            pairs = {pair for split in _bisection_pairs(len(self._ranks)) for pair in split}
            slowest = sorted((pair for pair in pairs if rates[pair] < limit), key=rates.item)
        self._measure_rounds([p] for p in self._world.broadcast(slowest[:_MAX_REFERENCE_PAIRS]))

    def _slowdown_under_load(self, pairs: list[Pair], retries: int = 1) -> float:
        """Return the pairs' longest time together over their longest apart, or 0 if unknown.

        A slowdown beyond the tolerance is measured again, and the lower figure counts.
        """
        readings = self._gather_on_rank_0(self._meter.measure_under_load(pairs))
        times = [(1 / gb_s, 1 / self.matrix.gb_s[a, b]) for a, b, _, gb_s in readings]
        known = [pair for pair in times if not math.isnan(pair[1])]
        ratio = max(t for t, _ in known) / max(t for _, t in known) if known else 0.0
        slowdown = self._world.broadcast(float(ratio))
        if retries and slowdown > max_slowdown(self._tolerance):
            return min(slowdown, self._slowdown_under_load(pairs, retries - 1))
        return slowdown


def _bisection_pairs(members: int) -> Iterator[list[Pair]]:
    """Yield (sender, receiver) pairs, each way, for three splits of the members into halves.

    The splits are by the listed order, which usually follows the racks, alternately and at random.
    """
    listed, half = list(range(members)), members // 2
    for order in (listed, listed[::2] + listed[1::2], random.Random(0).sample(listed, members)):
        first, second = order[:half], order[-half:]
        yield list(zip(first, second, strict=True))
        yield list(zip(second, first, strict=True))


def _default_size(backend: str | None, world: World) -> int:
    if not backend:
        return DEFAULT_LINK_BYTES
    return largest_allreduce(backend, world, DEFAULT_LINK_BYTES, DEFAULT_GPU_LINK_BYTES)
