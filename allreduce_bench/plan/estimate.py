"""A layout's cost in time and memory, and which of several layouts is ahead beyond the noise."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from allreduce_bench.plan.layout import Layout
from allreduce_bench.plan.memory import peak_memory
from allreduce_bench.plan.model import Model
from allreduce_bench.plan.rules import HIDEABLE_DIMENSIONS, PlannedCall, step_calls
from allreduce_bench.plan.stage import Step, distinct_stages
from allreduce_bench.replay.traces.calls import TracedCall

_TIE = 1.01  # Layouts with the same compute have the same time if everything hides.


class Timing(NamedTuple):
    """The seconds of one call. They may be too high or too low by a factor of 1 + `noise`."""

    seconds: float
    noise: float


@dataclass
class Timings:
    """The times of distinct calls, and for those that have none the reason."""

    backend: str = "plan"
    of_call: dict[TracedCall, Timing] = field(default_factory=dict)
    missing: dict[TracedCall, str] = field(default_factory=dict)
    wrong: str | None = None  # the first wrong result
    projection: str | None = None  # what the times were projected from, unless they were measured


class StepTime(NamedTuple):
    """A step's seconds if all that can hide behind compute does so, and if nothing does."""

    all_hidden: float
    none_hidden: float


class Plan:
    """One layout's calls, memory and compute. Each is that of the stage that has most of it.

    `stage` is the one whose calls are shown. Until they are timed, it is the one with most bytes.
    """

    def __init__(self, model: Model, layout: Layout, step: Step) -> None:
        self.model, self.layout, self.step = model, layout, step
        stages = list(distinct_stages(model, layout, step))
        self._calls = {stage.index: step_calls(stage) for stage in stages}
        self._flops = {stage.index: stage.flops() for stage in stages}
        self.stage = max(self._calls, key=lambda index: bytes_of(self._calls[index]))
        self.memory = max(map(peak_memory, stages), key=sum)
        self.flops = max(self._flops.values())

    @property
    def calls(self) -> Counter[PlannedCall]:
        return self._calls[self.stage]

    @property
    def calls_of_all_stages(self) -> list[TracedCall]:
        return [planned.call for calls in self._calls.values() for planned in calls]

    def show_slowest_stage(self, timings: Timings) -> None:
        """Show the stage whose calls take longest, or else one that has a call with no time."""

        def seconds(stage: int) -> float:
            if any(planned.call in timings.missing for planned in self._calls[stage]):
                return math.inf
            return sum(_seconds_by_dimension(self._calls[stage], timings).values())

        if timings.of_call:
            self.stage = max(self._calls, key=seconds)

    @property
    def tokens(self) -> int:
        """The tokens of a step, on all replicas."""
        return self.step.tokens * self.step.micro_batches * self.layout.replicas

    @property
    def bubble(self) -> float:
        """The share of a step in which a stage waits for the pipeline to fill or to drain."""
        return (self.layout.pp - 1) / (self.step.micro_batches + self.layout.pp - 1)

    def is_timed(self, timings: Timings) -> bool:
        return all(call in timings.of_call for call in self.calls_of_all_stages)

    def hideable_seconds(self, timings: Timings) -> float:
        return _hideable_part(_seconds_by_dimension(self.calls, timings))

    def step_time(self, timings: Timings, tflops: float | None, shift: int = 0) -> StepTime:
        """Return the slowest stage's step, or without `tflops` its communication at both ends.

        A `shift` of ±1 takes either end of the noise.
        """

        def of_stage(stage: int) -> StepTime:
            seconds = _seconds_by_dimension(self._calls[stage], timings, shift)
            total, hideable = sum(seconds.values()), _hideable_part(seconds)
            if not tflops:
                return StepTime(total, total)
            work = (self._flops[stage] / tflops / 1e12 + total - hideable) / (1 - self.bubble)
            return StepTime(max(work, hideable), work + hideable)

        return StepTime(*map(max, zip(*map(of_stage, self._calls), strict=True)))


def _seconds_by_dimension(
    calls: Counter[PlannedCall], timings: Timings, shift: int = 0
) -> dict[str, float]:
    totals = dict[str, float]()
    for (dimension, call), count in calls.items():
        seconds, noise = timings.of_call[call]
        totals[dimension] = totals.get(dimension, 0) + count * seconds * (1 + noise) ** shift
    return totals


def bytes_of(calls: Counter[PlannedCall]) -> int:
    return sum(count * planned.call.size_bytes for planned, count in calls.items())


def _hideable_part(by_dimension: Mapping[str, float]) -> float:
    return sum(by_dimension.get(dimension, 0) for dimension in HIDEABLE_DIMENSIONS)


def rank_plans(
    plans: Sequence[Plan], timings: Timings, tflops: float | None
) -> tuple[list[Plan], list[Plan]]:
    """Return the plans by the middle of their range, and those that may be the best.

    The first one beats another only beyond the noise, and only if it does so whatever hides.
    """
    first, *others = sorted(plans, key=lambda plan: sum(plan.step_time(timings, tflops)))
    worst = first.step_time(timings, tflops, +1)

    def is_beaten(plan: Plan) -> bool:
        best = plan.step_time(timings, tflops, -1)
        return worst.none_hidden < best.none_hidden and worst.all_hidden <= _TIE * best.all_hidden

    return [first, *others], [first, *(plan for plan in others if not is_beaten(plan))]
