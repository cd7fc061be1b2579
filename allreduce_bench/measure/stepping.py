"""How many steps to take. Every rank decides from the same reduced times, so all agree."""

import time
from dataclasses import dataclass

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.measure.checking import CheckedOperation
from allreduce_bench.results.uncertainty import median_interval

WARMUP_SECONDS = 0.01
MIN_SECONDS = 0.04
MAX_STEPS = 20_000
STEADY_WITHIN = 0.01
# Batches are short so that the watchdog sees progress between them.
_BATCH_SECONDS = 0.02
_MOST_WALL_TIME_PER_TIMED = 3
_ALIGNMENT_MATTERS_BELOW_SECONDS = 5e-6
_STEPS_PER_ALIGNMENT = 500


@dataclass(frozen=True)
class Effort:
    """How long a case is timed for, if its median does not become steady first."""

    min_warmup_steps: int = 2
    min_steps: int = 7
    budget_seconds: float = 0.3


USUAL_EFFORT = Effort()


@dataclass(frozen=True)
class Steps:
    """Seconds per step: this rank's own, and the slowest rank's."""

    own: Array
    slowest: Array


class _Series:
    def __init__(self, operation: CheckedOperation) -> None:
        self._operation = operation
        # `pace` is the whole job's slowest, so that groups side by side take the same steps.
        self.own = self.slowest = self.pace = np.empty(0)
        self.seconds = 0.0  # of the budget

    def extend(self, most: int) -> None:
        """Take one batch. Batches start at one step, and grow once its cost is known."""
        operation, taken = self._operation, self.slowest.size
        affordable = int(_BATCH_SECONDS * taken / max(self.seconds, 1e-9))
        start = time.perf_counter()
        own = operation.time(max(1, min(most - taken, affordable, 8 * taken)))
        with_checks = time.perf_counter() - start
        world = operation.world
        slowest = world.reduce(np.append(own, with_checks), "max")
        pace = slowest if world.job is world else world.job.reduce(slowest, "max")
        self.own = np.append(self.own, own)
        self.slowest = np.append(self.slowest, slowest[:-1])
        self.pace = np.append(self.pace, pace[:-1])
        timed = float(pace[:-1].sum()) * operation.calls_per_step
        # Copying a result back from a device to check it can take far longer than the step.
        self.seconds += max(timed, float(pace[-1]) / _MOST_WALL_TIME_PER_TIMED)

    def fill(self, steps: int) -> Steps:
        while self.slowest.size < steps:
            self.extend(steps)
        return Steps(self.own, self.slowest)


def warm_up(operation: CheckedOperation, steps: int | None, effort: Effort = USUAL_EFFORT) -> Steps:
    series = _Series(operation)
    if steps is None:
        steps = max(effort.min_warmup_steps, operation.settling_steps)
        while series.seconds < WARMUP_SECONDS and series.slowest.size < MAX_STEPS // 10:
            series.extend(MAX_STEPS // 10)
        if np.median(series.pace) < _ALIGNMENT_MATTERS_BELOW_SECONDS:
            _keep_quicker_alignment(operation)
    return series.fill(steps)


def _keep_quicker_alignment(operation: CheckedOperation) -> None:
    """Try both alignments of the library's queues. None of these steps counts in the result."""

    def median_step() -> float:
        series = _Series(operation)
        series.fill(_STEPS_PER_ALIGNMENT)
        return float(np.median(series.pace))

    if switch := operation.switch_alignment:
        first = median_step()
        switch()
        if first <= median_step():
            switch()


def take_steps(
    operation: CheckedOperation, steps: int | None, effort: Effort = USUAL_EFFORT
) -> Steps:
    series = _Series(operation)
    if steps is None:
        steps = effort.min_steps
        while series.slowest.size < MAX_STEPS and series.seconds < effort.budget_seconds:
            if series.seconds >= MIN_SECONDS and _is_steady(series.pace):
                break
            series.extend(MAX_STEPS)
    return series.fill(steps)


def _is_steady(times: Array) -> bool:
    interval = median_interval(times) if times.size >= USUAL_EFFORT.min_steps else None
    if interval is None:
        return False
    return bool(interval[1] - interval[0] <= 2 * STEADY_WITHIN * np.median(times))
