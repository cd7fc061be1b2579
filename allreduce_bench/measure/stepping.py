"""Deciding how many steps to take. Every rank decides from the same reduced times, so all agree."""

import time
from dataclasses import dataclass

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.measure.checking import CheckedOperation
from allreduce_bench.results.formulas import median_interval

WARMUP_SECONDS = 0.01
MIN_SECONDS = 0.04
MAX_STEPS = 20_000
STEADY_WITHIN = 0.01  # half the width of the median's 95% interval, as a fraction of the median
# Batches are short so that the watchdog sees progress between them.
_BATCH_SECONDS = 0.02
_MAX_WALL_TIME_RATIO = 3  # steps and their checks together may take this many budgets
_ALIGNMENT_MATTERS_BELOW_SECONDS = 5e-6
_STEPS_PER_ALIGNMENT = 500


@dataclass(frozen=True)
class TimingBudget:
    """The limits on timing a case. Timing ends sooner if the median becomes steady."""

    min_warmup_steps: int = 2
    min_steps: int = 7
    max_seconds: float = 0.3


DEFAULT_BUDGET = TimingBudget()


@dataclass(frozen=True)
class StepTimes:
    """The seconds of each step, on this rank and on the slowest rank."""

    own: Array
    slowest: Array
    wall_seconds: float  # of all the steps, with their barriers and checks, on the slowest rank


class _StepTimer:
    """A series of timed steps, which grows one batch at a time."""

    def __init__(self, operation: CheckedOperation) -> None:
        self._operation = operation
        # Decisions use the slowest rank of the whole job, so that all groups take the same steps.
        self.own = self.slowest = self.job_slowest = np.empty(0)
        self.seconds = 0.0  # spent of the budget
        self._wall_seconds = 0.0

    def run_batch(self, max_steps: int) -> None:
        """Time one batch. Batches start at one step, and grow once the cost of a step is known."""
        operation, taken = self._operation, self.slowest.size
        affordable = int(_BATCH_SECONDS * taken / max(self.seconds, 1e-9))
        start = time.perf_counter()
        own = operation.time(max(1, min(max_steps - taken, affordable, 8 * taken)))
        with_checks = time.perf_counter() - start
        world = operation.world
        slowest = world.reduce(np.append(own, with_checks), "max")
        job_slowest = slowest if world.job is world else world.job.reduce(slowest, "max")
        self.own = np.append(self.own, own)
        self.slowest = np.append(self.slowest, slowest[:-1])
        self.job_slowest = np.append(self.job_slowest, job_slowest[:-1])
        timed = float(job_slowest[:-1].sum()) * operation.calls_per_step
        self._wall_seconds += float(job_slowest[-1])
        # A check from Python can take far longer than the step.
        self.seconds += max(timed, float(job_slowest[-1]) / _MAX_WALL_TIME_RATIO)

    def run_until(self, steps: int) -> StepTimes:
        """Run batches until `steps` steps have been taken, and return the times of all."""
        while self.slowest.size < steps:
            self.run_batch(steps)
        return StepTimes(self.own, self.slowest, self._wall_seconds)


def warm_up(
    operation: CheckedOperation, steps: int | None, budget: TimingBudget = DEFAULT_BUDGET
) -> StepTimes:
    """Run `steps` warm-up steps, or with None as many as the operation and the budget need."""
    timer = _StepTimer(operation)
    if steps is None:
        steps = max(budget.min_warmup_steps, operation.settling_steps)
        while timer.seconds < WARMUP_SECONDS and timer.slowest.size < MAX_STEPS // 10:
            timer.run_batch(MAX_STEPS // 10)
        if np.median(timer.job_slowest) < _ALIGNMENT_MATTERS_BELOW_SECONDS:
            _choose_faster_alignment(operation)
    return timer.run_until(steps)


def _choose_faster_alignment(operation: CheckedOperation) -> None:
    """Try both alignments of the library's queues. None of these steps counts in the result."""

    def median_step_seconds() -> float:
        timer = _StepTimer(operation)
        timer.run_until(_STEPS_PER_ALIGNMENT)
        return float(np.median(timer.job_slowest))

    if switch := operation.switch_alignment:
        first = median_step_seconds()
        switch()
        if first <= median_step_seconds():
            switch()


def take_steps(
    operation: CheckedOperation, steps: int | None, budget: TimingBudget = DEFAULT_BUDGET
) -> StepTimes:
    """Time `steps` steps, or with None until the median is steady or the budget is spent."""
    timer = _StepTimer(operation)
    if steps is None:
        steps = budget.min_steps
        while timer.slowest.size < MAX_STEPS and timer.seconds < budget.max_seconds:
            if timer.seconds >= MIN_SECONDS and _is_median_precise(timer.job_slowest):
                break
            timer.run_batch(MAX_STEPS)
    return timer.run_until(steps)


def _is_median_precise(times: Array) -> bool:
    interval = median_interval(times) if times.size >= DEFAULT_BUDGET.min_steps else None
    return bool(interval and interval[1] - interval[0] <= 2 * STEADY_WITHIN * np.median(times))
