"""Measuring how much of a collective hides behind compute. docs/overlap.md has the method."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from allreduce_bench.backends.compute import MAX_LOGGED_STEPS, Compute
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.measure.checking import CheckedOperation
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import counted

_CALIBRATIONS, _CALIBRATION_STEPS = 5, 3
_MIN_ROUNDS, _MAX_ROUNDS, _BUDGET_SECONDS = 7, 31, 0.5
_BATCH_SECONDS = 0.002
_MAX_COMPUTE_PER_CALL = 4  # With more, the compute's noise would drown the call's time.
_POLL_COUNTS = (1, 4, 16, 64, 256)
_MAX_STEADY_SPREAD = 0.25
_MIN_GAIN = 0.1  # in the hidden share, for calls of MPI_Test to be worth making


class Overlap(NamedTuple):
    hidden_share: float
    compute_slowdown: float


class OverlapResult(NamedTuple):
    """What was measured. A call that is too short to compute beside has no `plain` figures."""

    plain: Overlap | None
    polls: int | None = None  # the calls of MPI_Test that suffice, where there are any to make
    share_with_polls: float | None = None
    spread: float = 0.0  # the widest range between any time's quartiles, as a share of its median

    def add_to(self, row: CollectiveRow) -> None:
        if not self.plain:
            row.add_note("its overlap was not measured, as the call is too short to compute beside")
            return
        row.overlap, row.compute_slowdown = self.plain
        row.mpi_tests, row.overlap_with_tests = self.polls, self.share_with_polls
        if self.polls:
            tests = f"{counted(self.polls, 'call')} of MPI_Test"
            row.add_note(f"the overlap would be {self.share_with_polls:.2f} with {tests}")
        elif self.polls == 0:
            row.add_note("calls of MPI_Test during the compute do not help")
        if self.spread > _MAX_STEADY_SPREAD:
            row.add_note(f"the overlap is rough, as its times vary by {self.spread:.0%}")


def overlap_of(
    collective: float, compute: float, together: float, compute_beside: float
) -> Overlap:
    """Return the figures from the times of each alone, of both, and of the compute among both."""
    saved = (collective + compute - together) / min(collective, compute)
    return Overlap(min(1.0, max(0.0, saved)), compute_beside / compute)


class OverlapMeter:
    """Times an operation with as much compute as takes `seconds` alone. It is collective."""

    def __init__(self, checked: CheckedOperation, compute: Compute, seconds: float) -> None:
        self._checked, self._compute, self._job = checked, compute, checked.world.job
        seconds = max(self._job.allgather(seconds))
        self._batch = int(min(MAX_LOGGED_STEPS, max(1, _BATCH_SECONDS / seconds)))
        self._units, self._spread = 16, 0.0
        for _ in range(_CALIBRATIONS):
            alone = self._job.reduce(self._time_compute(_CALIBRATION_STEPS), "max")
            factor = min(100.0, seconds / float(np.median(alone)))
            self._units = max(1, round(self._units * factor))
        compute.choose(0)
        self._is_too_short = factor < 1 / _MAX_COMPUTE_PER_CALL and self._units == 1

    def measure(self) -> OverlapResult:
        """Return the overlap, and for MPI how many calls of MPI_Test improve it."""
        if self._is_too_short:
            return OverlapResult(None)
        if not self._compute.can_poll:
            return OverlapResult(self._measure([0])[0], spread=self._spread)
        # The best of several noisy figures is too high, so the chosen count is measured anew.
        polls = self._choose_poll_count()
        plain, (share, _) = self._measure([0, polls])
        if share > plain.hidden_share + _MIN_GAIN:
            return OverlapResult(plain, polls, share, self._spread)
        return OverlapResult(plain, 0, spread=self._spread)

    def _choose_poll_count(self) -> int:
        """Return the fewest polls that hide nearly as much as any number does."""
        shares = np.array([found.hidden_share for found in self._measure(_POLL_COUNTS)])
        return self._job.broadcast(_POLL_COUNTS[(shares >= shares.max() - _MIN_GAIN).argmax()])

    def _measure(self, poll_counts: Sequence[int]) -> list[Overlap]:
        """Return the figures for each count of polls. All are timed in turn, so drift cancels."""
        rounds, began, has_time = list[Array](), time.monotonic(), True
        while len(rounds) < _MIN_ROUNDS or (has_time and len(rounds) < _MAX_ROUNDS):
            times = [self._time_steps(0, 0)[0], self._time_compute(self._batch)]
            for polls in poll_counts:
                times += self._time_steps(self._units, polls)
            rounds.append(self._checked.world.reduce(np.array(times), "max"))
            has_time = self._job.broadcast(time.monotonic() - began < _BUDGET_SECONDS)
        self._compute.choose(0)
        low, median, high = np.percentile(np.concatenate(rounds, axis=1), (25, 50, 75), axis=1)
        self._spread = float(((high - low) / median).max())
        collective, compute, *rest = median.tolist()
        return [
            overlap_of(collective, compute, *rest[at : at + 2]) for at in range(0, len(rest), 2)
        ]

    def _time_steps(self, units: int, polls: int) -> list[Array]:
        """Return the seconds of each checked step of a batch, and those of its compute."""
        self._compute.choose(units, polls)
        return [self._checked.time(self._batch), self._compute.seconds[-self._batch :]]

    def _time_compute(self, steps: int) -> Array:
        self._compute.choose(self._units)
        self._job.barrier()
        for _ in range(steps):
            self._compute.run()
        return self._compute.seconds
