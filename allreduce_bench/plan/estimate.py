"""A layout's cost in time and memory, and which of several layouts is ahead beyond the noise."""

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
    """The seconds of one call, and how far they may be off either way."""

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
    """One layout's calls, memory and compute. Each is that of the stage that has most of it."""

    def __init__(self, model: Model, layout: Layout, step: Step) -> None:
        self.model, self.layout, self.step = model, layout, step
        stages = list(distinct_stages(model, layout, step))
        by_stage = {stage.index: step_calls(stage) for stage in stages}
        self.stage = max(by_stage, key=lambda index: bytes_of(by_stage[index]))
        self.calls = by_stage[self.stage]
        self.memory = max(map(peak_memory, stages), key=sum)
        self.flops = max(stage.flops() for stage in stages)

    @property
    def tokens(self) -> int:
        """The tokens of a step, on all replicas."""
        return self.step.tokens * self.step.micro_batches * self.layout.replicas

    @property
    def bubble(self) -> float:
        """The share of a step in which a stage waits for the pipeline to fill or to drain."""
        return (self.layout.pp - 1) / (self.step.micro_batches + self.layout.pp - 1)

    def is_timed(self, timings: Timings) -> bool:
        return all(planned.call in timings.of_call for planned in self.calls)

    def seconds_by_dimension(self, timings: Timings, shift: int = 0) -> dict[str, float]:
        """Return each dimension's seconds a step. A `shift` of ±1 takes either end of the noise."""
        totals = dict[str, float]()
        for (dimension, call), count in self.calls.items():
            seconds, noise = timings.of_call[call]
            totals[dimension] = totals.get(dimension, 0) + count * (seconds + shift * noise)
        return totals

    def step_time(self, timings: Timings, tflops: float | None, shift: int = 0) -> StepTime:
        """Return the step's time, or without `tflops` that of its communication at both ends."""
        seconds = self.seconds_by_dimension(timings, shift)
        total, hideable = sum(seconds.values()), hideable_part(seconds)
        if not tflops:
            return StepTime(total, total)
        work = (self.flops / tflops / 1e12 + total - hideable) / (1 - self.bubble)
        return StepTime(max(work, hideable), work + hideable)


def bytes_of(calls: Counter[PlannedCall]) -> int:
    return sum(count * planned.call.size_bytes for planned, count in calls.items())


def hideable_part(by_dimension: Mapping[str, float]) -> float:
    return sum(by_dimension.get(dimension, 0) for dimension in HIDEABLE_DIMENSIONS)


def rank_plans(
    plans: Sequence[Plan], timings: Timings, tflops: float | None
) -> tuple[list[Plan], int]:
    """Return the plans by the middle of their range, and how many of them may be the best.

    The first one beats another only beyond the noise, and only if it does so whatever hides.
    Those that it does not beat are moved up behind it.
    """
    first, *others = sorted(plans, key=lambda plan: sum(plan.step_time(timings, tflops)))
    worst = first.step_time(timings, tflops, +1)

    def is_beaten(plan: Plan) -> bool:
        best = plan.step_time(timings, tflops, -1)
        return worst.none_hidden < best.none_hidden and worst.all_hidden <= _TIE * best.all_hidden

    close = [plan for plan in others if not is_beaten(plan)]
    return [first, *close, *(plan for plan in others if plan not in close)], 1 + len(close)
