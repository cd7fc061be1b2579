"""Training while the number of workers changes.

All ranks stay in the job. With N workers, ranks 0 to N - 1 form the "group" that trains, and the
others wait. A "phase" is a run of iterations with one group.
"""

import http.client
import time
import urllib.request
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from allreduce_bench.errors import first_line
from allreduce_bench.results.findings import Finding
from allreduce_bench.text import decode
from allreduce_bench.units import counted
from allreduce_bench.world import World
from model_bench.timing import Countdown, run_interval
from model_bench.trial import Trial

_URL_TIMEOUT_SECONDS = 2
_MAX_ANSWER_BYTES = 1 << 20


class ElasticTraining:
    """Trains with the worker counts that --resize-schedule or --resize-from gives."""

    def __init__(self, trial: Trial) -> None:
        settings, world = trial.settings, trial.run.world
        self._trial, self._trainer, self._world = trial, trial.trainer, world
        self._schedule = settings.resize_schedule
        self._iterations = sum(count for count, _ in self._schedule) or settings.num_iters
        source = settings.resize_from
        self._polled = PolledSize(source, world.size, trial.run.warn) if source else None
        # Rank 0 is in every group, so it keeps these current and broadcasts them between phases.
        self._iterations_done = 0
        self._size = self._wanted_size(world.size) if world.rank == 0 else 0

    def _wanted_size(self, current_size: int) -> int:
        """Return the number of workers for the next iteration."""
        if self._polled:
            return self._polled.wanted_size(current_size)
        ends = accumulate(count for count, _ in self._schedule)
        return self._schedule[bisect_right(list(ends), self._iterations_done)][1]

    def train(self) -> None:
        """Train phase by phase, and form a new group before each. Every rank must call this."""
        trial, trainer, world = self._trial, self._trainer, self._world
        # Every rank warms up, so that one that joins later does not compile in a timed step.
        trial.run.say("Running warmup...")
        timed_steps = self._iterations * trial.settings.num_batches_per_iter
        countdown = trial.warm_up(trainer, timed_steps)
        trial.run.say("Running benchmark...")
        group: World | None = world
        while True:
            world.sleeping_barrier()
            progress = (self._iterations_done, self._size, trial.rows)
            self._iterations_done, self._size, trial.rows = world.broadcast(progress)
            has_failed_check = any(row.status != "ok" for row in trial.rows)
            is_over = has_failed_check or self._iterations_done == self._iterations
            start = time.perf_counter()
            group = self._regroup(group, world.size if is_over else self._size)
            if is_over:
                trial.save_checkpoint()
                return
            if group:
                resize_ms = 1e3 * max(group.allgather(time.perf_counter() - start))
                self._train_phase(group, resize_ms, countdown)
            else:
                world.progress.enter("the wait to rejoin training")

    def _regroup(self, old: World | None, size: int) -> World | None:
        """Close the old group. Return a new one of ranks below `size`, or None on other ranks."""
        trainer, world = self._trainer, self._world
        world.progress.enter("resizing")
        if old:
            trainer.close()
            if old is not world:
                old.close()
        group = world.split(0 if world.rank < size else None)
        if group:
            trainer.regroup(group)
        return group

    def _train_phase(self, group: World, resize_ms: float, countdown: Countdown) -> None:
        """Train until the wanted size changes or the run ends, and publish the phase's row."""
        trial, trainer = self._trial, self._trainer
        phase = len(trial.rows) + 1
        step = trainer.steps_taken
        trial.run.say(f"Phase {phase}: {counted(group.size, 'worker')}, from step {step}")
        if not trial.check_exchange("the resize", phase):
            return

        def after_iteration(_: int, rate: float) -> bool:
            """Print the iteration's rate, and return whether this phase should go on."""
            trial.run.say(trial.iteration_line(self._iterations_done, rate))
            self._iterations_done += 1
            if group.rank == 0 and self._iterations_done < self._iterations:
                self._size = self._wanted_size(group.size)
            return group.broadcast(self._size) == group.size

        group.progress.enter(f"phase {phase}", slow=not trial.settings.num_warmup_batches)
        left, per_iter = (
            self._iterations - self._iterations_done,
            trial.settings.num_batches_per_iter,
        )
        steps = trial.steps(trainer, left * per_iter, first_pass=step)
        interval = run_interval(trainer, steps, per_iter, left, countdown, after_iteration)
        row = trial.make_row(interval, f"phase {phase}")
        trial.publish(replace(row, phase=phase, resize_ms=resize_ms))


class PolledSize:
    """The number of workers that a file or URL gives. A bad answer keeps the current size."""

    def __init__(self, source: str, max_size: int, warn: Callable[[Finding], None]) -> None:
        self._source, self._max_size, self._warn = source, max_size, warn
        self._last_problem = ""

    def wanted_size(self, current_size: int) -> int:
        try:
            size = self._read_size()
        except (OSError, ValueError, http.client.HTTPException) as error:
            if first_line(error) != self._last_problem:
                self._last_problem = first_line(error)
                problem = f"--resize-from gave no usable size ({self._last_problem})"
                self._warn(
                    Finding(
                        "resizing",
                        "warn",
                        f"{problem}, so the number of workers stays {current_size}",
                    )
                )
            return current_size
        self._last_problem = ""
        return size

    def _read_size(self) -> int:
        if self._source.startswith(("http://", "https://")):
            with urllib.request.urlopen(self._source, timeout=_URL_TIMEOUT_SECONDS) as response:
                content = response.read(_MAX_ANSWER_BYTES)
        else:
            with Path(self._source.removeprefix("file://")).open("rb") as file:
                content = file.read(_MAX_ANSWER_BYTES)
        answer = decode(content).strip()[:20]
        if not (answer.isdecimal() and 1 <= int(answer) <= self._max_size):
            raise ValueError(f"{answer!r} is not a whole number from 1 to {self._max_size}")
        return int(answer)
