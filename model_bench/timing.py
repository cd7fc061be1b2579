"""The timed loop."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from allreduce_bench.job import Run
from allreduce_bench.units import counted, format_clock
from model_bench.trainer import Step, Trainer

_SECONDS_BETWEEN_UPDATES = 1.0
_SECONDS_BETWEEN_LINES = 30.0


@dataclass
class Interval:
    """One rank's measurements: `samples` and `seconds` per iteration, and the rest per step."""

    workers: int
    samples: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    compute_seconds: list[float] = field(default_factory=list)
    input_seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    step_samples: list[int] = field(default_factory=list)

    @property
    def mean_step_seconds(self) -> float:
        return sum(self.seconds) / len(self.step_seconds)


class Countdown:
    """Shows the time left on a terminal's status line, and now and then as a line on stderr."""

    def __init__(self, run: Run, steps: int) -> None:
        self._run, self._left = run, steps
        self._step_seconds: float | None = None
        self._shown = self._printed = time.monotonic()
        self._is_first = True

    def tick(self, seconds: float) -> None:
        """Count one step that took `seconds`, and tell the watchdog that this rank is alive."""
        progress, now = self._run.world.progress, time.monotonic()
        self._left -= 1
        if self._is_first:  # This step compiled the model, so its time predicts nothing.
            self._is_first = False
            progress.enter(progress.phase)
            return
        self._step_seconds = 0.8 * (self._step_seconds or seconds) + 0.2 * seconds
        progress.heartbeat()
        if now - self._shown > _SECONDS_BETWEEN_UPDATES and self._left > 0:
            self._shown = now
            clock = format_clock(self._left * self._step_seconds)
            left = f"{counted(self._left, 'step')} and about {clock} left"
            progress.enter(progress.phase, remark=f"({left})")
            if now - self._printed > _SECONDS_BETWEEN_LINES and self._run.world.rank == 0:
                self._printed = now
                self._run.console.say_on_stderr(f"# {left}")


def run_interval(
    trainer: Trainer,
    steps: Iterator[Step],
    steps_per_iteration: int,
    iterations: int,
    countdown: Countdown,
    after_iteration: Callable[[int, float], bool] = lambda index, rate: True,
) -> Interval:
    """Run and time iterations of steps, and return this rank's measurements. Collective.

    `after_iteration` gets the index and this rank's img/sec per worker, and returns False to stop.
    """
    interval = Interval(len(trainer.assignment.own_workers))
    trainer.world.barrier()
    for index in range(iterations if interval.workers else 0):
        first = len(interval.step_seconds)
        results = []
        start = requested_at = time.perf_counter()
        for step in itertools.islice(steps, steps_per_iteration):
            loaded_at, wall_clock = time.perf_counter(), time.time()
            results.append((wall_clock, trainer.step(step)))
            interval.input_seconds.append(loaded_at - requested_at)
            interval.step_samples.append(step.samples)
            now = time.perf_counter()
            interval.step_seconds.append(now - requested_at)
            countdown.tick(now - requested_at)
            requested_at = now
        trainer.wait_for_devices()
        interval.seconds.append(time.perf_counter() - start)
        for began, result in results:
            interval.losses.append(float(result.loss))
            interval.compute_seconds.append(float(result.computed_at) - began)
        interval.samples.append(sum(interval.step_samples[first:]))
        rate = interval.samples[-1] / interval.seconds[-1] / interval.workers
        if not after_iteration(index, rate):
            break
    trainer.finish_interval()
    return interval
