"""Training while the number of workers changes. The group is always the lowest ranks."""

import time
from dataclasses import replace

from allreduce_bench.units import counted
from allreduce_bench.world import World
from model_bench.sizing import PolledSize, ScheduledSize
from model_bench.timing import Countdown, run_interval
from model_bench.trial import Trial


def train_elastically(trial: Trial) -> None:
    _Elastic(trial).train()


class _Elastic:
    def __init__(self, trial: Trial) -> None:
        settings = trial.settings
        self._trial, self._trainer, self._world = trial, trial.trainer, trial.run.world
        self._sizer: ScheduledSize | PolledSize = ScheduledSize(settings.resize_schedule)
        if settings.resize_from:
            self._sizer = PolledSize(
                settings.resize_from, settings.num_iters, self._world.size, trial.run.warn
            )
        # Kept up by rank 0, which is in every group, and sent to the rest between phases.
        self._done = 0
        self._size = self._sizer.wanted(0, self._world.size) if self._world.rank == 0 else 0

    def train(self) -> None:
        trial, trainer, world = self._trial, self._trainer, self._world
        # Every rank warms up, so that one that joins later does not compile in a timed step.
        trial.run.say("Running warmup...")
        timed_steps = self._sizer.iterations * trial.settings.num_batches_per_iter
        countdown = trial.warm_up(trainer, timed_steps)
        trial.run.say("Running benchmark...")
        group: World | None = world
        while True:
            world.sleeping_barrier()
            self._done, self._size, trial.rows = world.broadcast(
                (self._done, self._size, trial.rows)
            )
            is_over = self._done == self._sizer.iterations or any(
                r.status != "ok" for r in trial.rows
            )
            start = time.perf_counter()
            group = self._regroup(group, world.size if is_over else self._size)
            if is_over:
                trial.save_checkpoint()
                return
            if group:
                self._phase(
                    group, 1e3 * max(group.allgather(time.perf_counter() - start)), countdown
                )
            else:
                world.progress.enter("a wait outside the group")

    def _regroup(self, old: World | None, size: int) -> World | None:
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

    def _phase(self, group: World, resize_ms: float, countdown: Countdown) -> None:
        trial, trainer = self._trial, self._trainer
        phase = len(trial.rows) + 1
        step = trainer.steps_taken
        trial.run.say(f"Phase {phase}: {counted(group.size, 'worker')}, from step {step}")
        if not trial.check("the resize", phase):
            return

        def go_on(_: int, rate: float) -> bool:
            trial.run.say(trial.iteration_line(self._done, rate))
            self._done += 1
            if group.rank == 0 and self._done < self._sizer.iterations:
                self._size = self._sizer.wanted(self._done, group.size)
            return group.broadcast(self._size) == group.size

        group.progress.enter(f"phase {phase}", slow=not trial.settings.num_warmup_batches)
        left = self._sizer.iterations - self._done
        steps = trial.steps(trainer, left * trial.settings.num_batches_per_iter, first_pass=step)
        interval = run_interval(
            trainer, steps, trial.settings.num_batches_per_iter, left, countdown, go_on
        )
        trial.publish(
            replace(trial.row_for(interval, f"phase {phase}"), phase=phase, resize_ms=resize_ms)
        )
