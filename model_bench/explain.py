"""Where a step's time goes: the step, the step without communication, and the exchange alone."""

import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from allreduce_bench.results.rows import TrainingRow
from allreduce_bench.results.uncertainty import mean_interval
from allreduce_bench.units import format_bytes
from model_bench.settings import Settings
from model_bench.timing import Interval
from model_bench.trial import Trial

_BARE_STEPS = 9
_BARE_WARMUP_STEPS = 2
_GOOD_EFFICIENCY = 0.95
# To be advised, a flag must save this much of the all-reduce, and this much of the step.
_LEAST_SAVING_OF_EXCHANGE, _LEAST_SAVING_OF_STEP = 0.2, 0.02


class Timed(NamedTuple):
    size_bytes: int
    ms: float


@dataclass(frozen=True)
class Breakdown:
    """All in milliseconds a step."""

    step: float
    alone: Sequence[float]  # each rank's, with no communication
    noise: float  # how far the difference of the two means may be off
    transfers: Mapping[str, Timed]  # by kind, with no training around them
    alternatives: Mapping[str, float]  # all of those together, with each of these flags

    @property
    def exchange(self) -> float:
        return _total_ms(self.transfers)

    @property
    def compute(self) -> float:
        return statistics.fmean(self.alone)

    @property
    def exposed(self) -> float:
        return max(0.0, self.step - self.compute)

    @property
    def efficiency(self) -> float:
        return min(1.0, self.compute / self.step)


def explain(trial: Trial, row: TrainingRow) -> None:
    run, world, trainer = trial.run, trial.run.world, trial.trainer
    run.say("Measuring the exchange alone, and training without it...")
    with trainer.paused():
        transfers = _time_transfers(trial, trial.settings)
        alternatives = {
            flag: _total_ms(_time_transfers(trial, settings))
            for flag, settings in _alternatives(trial)
        }
        world.progress.enter("the building", "the run without communication", slow=True)
        alone = world.allgather(trial.time_trainer(trainer.without_communication(), lambda _: None))
    assert row.step_ms
    noise_ms = _uncertainty_ms(trial.intervals) + _uncertainty_ms(alone)
    alone_ms = [1e3 * interval.mean_step_seconds for interval in alone]
    times = Breakdown(row.step_ms, alone_ms, noise_ms, transfers, alternatives)
    row.compute_ms, row.exposed_comm_ms = times.compute, times.exposed
    row.efficiency, row.reduce_ms = times.efficiency, transfers["reduce"].ms
    row.gather_ms = transfers["gather"].ms if "gather" in transfers else None
    for line in [*figures(row, times), advice(row, times)]:
        run.say(line)


def figures(row: TrainingRow, times: Breakdown) -> Iterator[str]:
    yield (
        f"A step takes {_shown(times.step)}, against {_shown(times.compute)} with no "
        f"communication: {times.efficiency:.0%} efficiency, {_shown(times.exposed)} exposed."
    )
    reduce, gather = times.transfers["reduce"], times.transfers.get("gather")
    size = format_bytes(reduce.size_bytes)
    others = "".join(f", or {_shown(ms)} with {flag}" for flag, ms in times.alternatives.items())
    if not gather:
        yield f"The all-reduce of {size} alone takes {_shown(times.exchange)}{others}."
        return
    gathered = format_bytes(gather.size_bytes)
    yield f"Gathering the weights, {gathered} a step, alone takes {_shown(gather.ms)}."
    yield f"Reducing the gradients, {size} a step, alone takes {_shown(reduce.ms)}."
    yield f"Together they take {_shown(times.exchange)}{others}."


def advice(row: TrainingRow, times: Breakdown) -> str:
    exposed = times.exposed
    if (row.input_wait_ms or 0) > max(0.1 * times.step, exposed):
        return "Input is the larger loss: give it more cores, a faster disk or smaller images."
    if row.np == 1:
        return "One rank sends nothing, so this says nothing of scaling. Use -np 2 or more."
    if times.efficiency >= _GOOD_EFFICIENCY and times.noise < 0.1 * times.step:
        return "Communication costs little here: only faster compute would help."
    if exposed <= times.noise:
        return "The steps vary too much to tell what communication costs. Raise --num-iters."
    slowest = max(times.alone)
    if slowest - times.compute >= exposed / 2:
        return (
            f"Most of the loss is waiting for rank {times.alone.index(slowest)}, whose step takes "
            f"{_shown(slowest)} even with no communication: look for a slow or noisy rank."
        )
    if times.exchange < exposed / 2:
        fix = "start fewer ranks per host" if row.oversubscribed else "raise --batch-size"
        return (
            f"Most of the loss is not moving bytes but waiting, for other ranks or a core: {fix}."
        )
    fixes = ["a larger --batch-size"]
    least = max(_LEAST_SAVING_OF_EXCHANGE * times.exchange, _LEAST_SAVING_OF_STEP * times.step)
    fixes += [flag for flag, ms in times.alternatives.items() if times.exchange - ms >= least]
    if (row.hosts or 1) > 1 and "--fp16-allreduce" in fixes:  # fewer bytes took less time
        fixes.append("a faster network")
    gather = times.transfers.get("gather")
    is_weights = gather and gather.ms > times.transfers["reduce"].ms
    what = "Gathering the weights" if is_weights else "Moving the gradients"
    return f"{what} is the main loss: try {', or '.join(fixes)}."


def _alternatives(trial: Trial) -> Iterator[tuple[str, Settings]]:
    """The flags that might help. Only one that is measured to help is advised."""
    settings, world = trial.settings, trial.run.world
    if world.size == 1:
        return
    if not settings.fp16_allreduce and trial.strategy == "allreduce":
        yield "--fp16-allreduce", replace(settings, fp16_allreduce=True)
    advised = trial.framework.advised_cpu_backend(world)
    if trial.device == "CPU" and settings.backend != advised:
        yield f"--backend {advised}", replace(settings, backend=advised)


def _time_transfers(trial: Trial, settings: Settings) -> dict[str, Timed]:
    world, timed = trial.run.world, dict[str, Timed]()
    world.progress.enter("the exchange alone", slow=True)
    with trial.trainer.bare_exchange(settings) as transfers:
        for kind, size_bytes, run in transfers:
            seconds = []
            for _ in range(_BARE_STEPS):
                world.barrier()
                start = time.perf_counter()
                run()
                seconds.append(max(world.allgather(time.perf_counter() - start)))
            timed[kind] = Timed(size_bytes, 1e3 * statistics.median(seconds[_BARE_WARMUP_STEPS:]))
    return timed


def _total_ms(transfers: Mapping[str, Timed]) -> float:
    return sum(transfer.ms for transfer in transfers.values())


def _uncertainty_ms(intervals: Sequence[Interval]) -> float:
    """Of the mean step. Infinite for a single step."""
    steps = np.mean([interval.step_seconds for interval in intervals], axis=0)
    half_width = mean_interval(steps.tolist())
    return math.inf if half_width is None else 1e3 * half_width


def _shown(ms: float) -> str:
    return f"{ms:.1f} ms" if ms >= 10 else f"{ms:.2f} ms"
