"""Where a step's time goes: the step, the step without communication, and the exchange alone."""

import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from allreduce_bench.measure.busy import busy_findings
from allreduce_bench.results.formulas import mean_interval
from allreduce_bench.results.rows import TrainingRow
from allreduce_bench.units import format_bytes
from model_bench.settings import Settings
from model_bench.timing import Interval
from model_bench.trial import Trial

_TRANSFER_STEPS = 9
_TRANSFER_WARMUP_STEPS = 2
_GOOD_EFFICIENCY = 0.95
# To be advised, a flag must save this much of the all-reduce, and this much of the step.
_MIN_EXCHANGE_SAVING, _MIN_STEP_SAVING = 0.2, 0.02


class TransferTime(NamedTuple):
    size_bytes: int
    ms: float


@dataclass(frozen=True)
class StepBreakdown:
    """The measured parts of a step, all in milliseconds."""

    step: float
    alone: Sequence[float]  # each rank's step time with no communication
    noise: float  # the uncertainty of `step - compute`
    transfers: Mapping[str, TransferTime]  # by kind, timed without training
    alternatives: Mapping[str, float]  # by flag, the total time of the transfers with it

    @property
    def exchange(self) -> float:
        """The total time of the transfers when they run alone."""
        return _total_ms(self.transfers)

    @property
    def compute(self) -> float:
        """The mean step time with no communication."""
        return statistics.fmean(self.alone)

    @property
    def exposed(self) -> float:
        """The time that communication adds to a step."""
        return max(0.0, self.step - self.compute)

    @property
    def efficiency(self) -> float:
        return min(1.0, self.compute / self.step)


def explain(trial: Trial, row: TrainingRow) -> None:
    """Measure where a step's time goes, add that to the row, and print it with advice."""
    run, world, trainer = trial.run, trial.run.world, trial.trainer
    run.say("Measuring the exchange alone, and training without it...")
    with trainer.exchange_paused():
        transfers = _time_transfers(trial, trial.settings)
        alternatives = {
            flag: _total_ms(_time_transfers(trial, settings))
            for flag, settings in _alternative_flags(trial)
        }
        world.progress.enter("the building", "the run without communication", slow=True)
        alone = world.allgather(trial.benchmark(trainer.without_communication(), lambda _: None))
    assert row.step_ms
    noise_ms = _uncertainty_ms(trial.intervals) + _uncertainty_ms(alone)
    alone_ms = [1e3 * interval.mean_step_seconds for interval in alone]
    times = StepBreakdown(row.step_ms, alone_ms, noise_ms, transfers, alternatives)
    row.compute_ms, row.exposed_comm_ms = times.compute, times.exposed
    row.efficiency, row.reduce_ms = times.efficiency, transfers["reduce"].ms
    row.gather_ms = transfers["gather"].ms if "gather" in transfers else None
    is_efficient = times.efficiency >= _GOOD_EFFICIENCY
    busy = [] if world.broadcast(is_efficient) else busy_findings(world, trial.device == "GPU")
    run.report(*(replace(found, tolerated=True) for found in busy))
    for line in [*_breakdown_lines(times), *map(str, busy), _advice(row, times, bool(busy))]:
        run.say(line)


def _breakdown_lines(times: StepBreakdown) -> Iterator[str]:
    yield (
        f"A step takes {_format_ms(times.step)}, against {_format_ms(times.compute)} with no "
        f"communication: {times.efficiency:.0%} efficiency, {_format_ms(times.exposed)} exposed."
    )
    reduce, gather = times.transfers["reduce"], times.transfers.get("gather")
    size = format_bytes(reduce.size_bytes)
    others = "".join(f", or {_format_ms(t)} with {flag}" for flag, t in times.alternatives.items())
    if not gather:
        yield f"The all-reduce of {size} alone takes {_format_ms(times.exchange)}{others}."
        return
    gathered = format_bytes(gather.size_bytes)
    yield f"Gathering the weights, {gathered} a step, alone takes {_format_ms(gather.ms)}."
    yield f"Reducing the gradients, {size} a step, alone takes {_format_ms(reduce.ms)}."
    yield f"Together they take {_format_ms(times.exchange)}{others}."


def _advice(row: TrainingRow, times: StepBreakdown, is_busy: bool = False) -> str:
    """Return a sentence that names where most time is lost, and what may reduce it."""
    exposed = times.exposed
    if (row.input_wait_ms or 0) > max(0.1 * times.step, exposed):
        return "Most lost time is loading input: use more cores, a faster disk or smaller images."
    if row.np == 1:
        return "One rank sends nothing, so this says nothing about scaling. Use -np 2 or more."
    if times.efficiency >= _GOOD_EFFICIENCY and times.noise < 0.1 * times.step:
        return "Communication costs little here: only faster compute would help."
    if exposed <= times.noise:
        return "The steps vary too much to tell what communication costs. Raise --num-iters."
    slowest = max(times.alone)
    if slowest - times.compute >= exposed / 2:
        return (
            f"Most lost time is waiting for rank {times.alone.index(slowest)}, whose step takes "
            f"{_format_ms(slowest)} even with no communication: look for a slow or noisy rank."
        )
    if is_busy:
        return "That other work may be what costs the time, so no flag is advised."
    if times.exchange < exposed / 2:
        fix = "start fewer ranks per host" if row.oversubscribed else "raise --batch-size"
        return f"Most lost time is waiting for other ranks or a core, not moving bytes: {fix}."
    fixes = ["a larger --batch-size"]
    min_saving = max(_MIN_EXCHANGE_SAVING * times.exchange, _MIN_STEP_SAVING * times.step)
    fixes += [flag for flag, ms in times.alternatives.items() if times.exchange - ms >= min_saving]
    if (row.hosts or 1) > 1 and "--fp16-allreduce" in fixes:  # fewer bytes took less time
        fixes.append("a faster network")
    what = "moving the gradients"
    if gather := times.transfers.get("gather"):
        share = gather.ms / times.exchange
        what = f"gathering the weights ({share:.0%} of the transfers) and {what} ({1 - share:.0%})"
    return f"Most lost time is {what}: try {', or '.join(fixes)}."


def _alternative_flags(trial: Trial) -> Iterator[tuple[str, Settings]]:
    """Yield each flag that might speed up the exchange, with the settings to measure it by."""
    settings, world = trial.settings, trial.run.world
    if world.size == 1:
        return
    if not settings.fp16_allreduce and trial.strategy == "allreduce":
        yield "--fp16-allreduce", replace(settings, fp16_allreduce=True)
    advised = trial.framework.advised_cpu_backend(world)
    if trial.device == "CPU" and settings.backend != advised:
        yield f"--backend {advised}", replace(settings, backend=advised)


def _time_transfers(trial: Trial, settings: Settings) -> dict[str, TransferTime]:
    """Return the slowest rank's median time for each of a step's transfers, without training."""
    world, timed = trial.run.world, dict[str, TransferTime]()
    world.progress.enter("the exchange alone", slow=True)
    with trial.trainer.standalone_transfers(settings) as transfers:
        for kind, size_bytes, run in transfers:
            seconds = []
            for _ in range(_TRANSFER_STEPS):
                world.barrier()
                start = time.perf_counter()
                run()
                seconds.append(max(world.allgather(time.perf_counter() - start)))
            median = statistics.median(seconds[_TRANSFER_WARMUP_STEPS:])
            timed[kind] = TransferTime(size_bytes, 1e3 * median)
    return timed


def _total_ms(transfers: Mapping[str, TransferTime]) -> float:
    return sum(transfer.ms for transfer in transfers.values())


def _uncertainty_ms(intervals: Sequence[Interval]) -> float:
    """Return half the confidence interval of the mean step time, or infinity for one step."""
    steps = np.mean([interval.step_seconds for interval in intervals], axis=0)
    half_width = mean_interval(steps.tolist())
    return math.inf if half_width is None else 1e3 * half_width


def _format_ms(ms: float) -> str:
    return f"{ms:.1f} ms" if ms >= 10 else f"{ms:.2f} ms"
