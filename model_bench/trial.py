"""One strategy's training: the steps that every kind of run is made of."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from allreduce_bench.job import Run
from allreduce_bench.results.console import result_line
from allreduce_bench.results.rows import TrainingRow, now
from allreduce_bench.units import counted, format_bytes
from model_bench import checkpoint
from model_bench.agreement import disagreement, replica_distance
from model_bench.catalog import STRATEGIES
from model_bench.datasets import Dataset
from model_bench.figures import fill_figures, mean_loss, slow_ranks
from model_bench.sampling import unbroken_passes
from model_bench.settings import Settings
from model_bench.timing import Countdown, Interval, run_interval
from model_bench.trainer import Framework, Step, Trainer


class Trial:
    def __init__(
        self,
        strategy: str,
        settings: Settings,
        run: Run,
        framework: Framework,
        model: str,
        data: Dataset | None,
    ) -> None:
        self.strategy, self.settings, self.run, self.data = strategy, settings, run, data
        self.device, self._threads = framework.device, framework.threads
        self.seed = settings.seed or 0
        self.position = checkpoint.CheckpointPosition(model, settings.optimizer, self.seed, 0)
        self.trainer = framework.make_trainer(strategy)
        self.rows: list[TrainingRow] = []
        self._broadcast_ms: float | None = None

    def print_header(self) -> None:
        row, settings, say = self.blank_row(), self.settings, self.run.say
        say(f"Model: {row.model}")
        say(f"Batch size: {row.batch_size}")
        say(f"Number of {self.device}s: {row.workers}")
        say(f"# {self.run.describe()}; {counted(self._threads, 'thread')} a rank")
        in_force = {
            "strategy": self.strategy,
            "backend": row.backend,
            "servers": row.num_ps,
            "fusion": row.fusion,
            "compression": row.compression,
            "optimizer": row.optimizer,
            "learning rate": settings.rate,
            "execution": row.execution,
            "input": "x".join(map(str, self.trainer.configuration.input_shape)),
            "gradients": format_bytes(row.gradient_bytes or 0),
            "data": row.data,
            "training samples": self.data and self.data.train.size,
            "test samples": self.data and self.data.test.size,
            "seed": self.seed,
        }
        shown = [f"{key} {value}" for key, value in in_force.items() if value is not None]
        say("# " + ", ".join(filter(None, [*shown, row.note])))

    def resume(self, saved: checkpoint.CheckpointPosition) -> None:
        world, folder = self.run.world, self.settings.checkpoint_dir
        assert folder
        world.together(
            lambda: (
                checkpoint.restore(folder, saved, self.position, self.trainer)
                if world.rank == 0
                else None
            )
        )
        self.position = replace(self.position, passes=saved.passes)
        step = self.trainer.steps_taken
        self.run.say(f"Resuming from {folder}, at step {step}, after pass {saved.passes}")

    def save_checkpoint(self) -> None:
        if self.settings.checkpoint_dir and not any(row.status == "wrong" for row in self.rows):
            self.run.world.progress.enter("the checkpoint")
            self.trainer.collect()
            if self.run.world.rank == 0:
                checkpoint.save(self.settings.checkpoint_dir, self.position, self.trainer)

    def broadcast(self) -> bool:
        """Time the broadcast of rank 0's state, and say whether all weights are then equal."""
        world = self.trainer.world
        world.progress.enter("the broadcast")
        world.barrier()
        start = time.perf_counter()
        self.trainer.synchronise()
        self._broadcast_ms = 1e3 * max(world.allgather(time.perf_counter() - start))
        problem = disagreement(self.trainer)
        if problem:
            self.publish(
                replace(self.blank_row(), status="wrong", note=f"after the broadcast, {problem}")
            )
        return not problem

    def steps(self, trainer: Trainer, count: int, first_pass: int = 0) -> Iterator[Step]:
        """At least `count` full steps."""
        if not self.data:
            return trainer.synthetic_steps()
        needed = max(1, count) * trainer.assignment.batch_size * trainer.assignment.workers
        return trainer.real_steps(unbroken_passes(self.data, needed, self.seed, first_pass))

    def warm_up(self, trainer: Trainer, timed_steps: int) -> Countdown:
        count = self.settings.num_warmup_batches
        self.run.world.progress.enter("warm-up", slow=True)
        countdown = Countdown(self.run, count + timed_steps)
        run_interval(trainer, self.steps(trainer, count), count, int(count > 0), countdown)
        self.run.world.progress.enter("training", slow=count == 0)
        return countdown

    def time_trainer(self, trainer: Trainer, say: Callable[[str], None]) -> Interval:
        """Horovod's benchmark: warm up, then time the iterations."""
        settings = self.settings
        timed_steps = settings.num_iters * settings.num_batches_per_iter
        say("Running warmup...")
        countdown = self.warm_up(trainer, timed_steps)
        steps = self.steps(trainer, timed_steps, first_pass=1)
        say("Running benchmark...")

        def report(index: int, rate: float) -> bool:
            say(self.iteration_line(index, rate))
            return True

        return run_interval(
            trainer, steps, settings.num_batches_per_iter, settings.num_iters, countdown, report
        )

    def time_iterations(self) -> TrainingRow:
        return self.row_for(self.time_trainer(self.trainer, self.run.say))

    def iteration_line(self, index: int, rate: float) -> str:
        return f"Iter #{index}: {rate:.1f} img/sec per {self.device}"

    def row_for(self, interval: Interval, part: str = "") -> TrainingRow:
        """Check the weights, and work out the figures. Collective."""
        trainer, world, row = self.trainer, self.trainer.world, self.blank_row()
        world.progress.enter("checking")
        if trainer.assignment.summed and (problem := disagreement(trainer)):
            return replace(row, status="wrong", note=f"after training, {problem}")
        intervals = world.allgather(interval)
        fill_figures(row, intervals, is_pass=bool(self.settings.num_passes))
        row.replica_distance = 0.0 if trainer.assignment.summed else replica_distance(trainer)
        row.staleness = trainer.staleness()
        notes = slow_ranks(intervals, world.hosts)
        loss = mean_loss(intervals, trainer.assignment.summed)
        if math.isfinite(loss):
            row.loss = loss
        else:
            notes.append(
                "the loss is not finite, so the model is not learning. Lower --learning-rate"
            )
        if not self.settings.num_warmup_batches and not self.rows:
            notes.append("with no warm-up, the first iteration includes compiling the model")
        for note in notes:
            self.run.warn(note)
        row.note = "; ".join(filter(None, [row.note, *notes])) or None
        self.run.record_samples(
            f"{row.model} {self.strategy} {row.backend} {part}".strip(),
            interval.step_seconds,
            world,
        )
        return row

    def publish(self, row: TrainingRow) -> None:
        self.rows.append(row)
        self.run.record(row)
        say, device = self.run.say, self.device
        if row.img_sec is None or not row.workers:
            say(f"WRONG: {row.note}")
            return

        def with_spread(scale: int) -> str:
            assert row.img_sec is not None
            spread = "" if row.img_sec_1p96sd is None else f" +-{scale * row.img_sec_1p96sd:.1f}"
            return f"{scale * row.img_sec:.1f}{spread}"

        say(f"Img/sec per {device}: {with_spread(1)}")
        say(f"Total img/sec on {row.workers} {device}(s): {with_spread(row.workers)}")
        attributes = {
            "np": row.np,
            "bs": row.batch_size,
            "model": row.model,
            "strategy": row.strategy,
        }
        say(result_line(row.img_sec, row.img_sec_1p96sd, attributes))
        extras = {
            "broadcast {:.1f} ms": row.broadcast_ms,
            "resize {:.1f} ms": row.resize_ms,
            "step {:.1f} ms": row.step_ms,
            "of which waiting for input {:.1f} ms": row.input_wait_ms,
            "staleness {:.2f} updates": row.staleness,
            "replica distance {:.2g}": row.replica_distance or None,
            "weights equal on all workers": row.replica_distance == 0 or None,
        }
        say("# " + ", ".join(text.format(v) for text, v in extras.items() if v is not None))

    def blank_row(self) -> TrainingRow:
        settings, trainer, world = self.settings, self.trainer, self.trainer.world
        used, shape = trainer.configuration, trainer.configuration.input_shape
        notes = [used.note, settings.cprofile and "slowed by --cprofile"]
        has_servers = STRATEGIES[self.strategy].has_servers
        placement = "whole" if has_servers and settings.no_split_var else None
        return TrainingRow(
            run_id=self.run.id,
            timestamp=now(),
            backend=used.backend,
            device=self.device.lower(),
            np=world.size,
            hosts=world.host_count,
            fusion=used.fusion or placement,
            oversubscribed=world.oversubscribed,
            status="ok",
            note="; ".join(note for note in notes if note) or None,
            model=self.position.model,
            strategy=self.strategy,
            optimizer=settings.optimizer,
            workers=trainer.assignment.workers,
            num_ps=settings.num_ps if has_servers else None,
            batch_size=settings.batch_size,
            image_size=shape[0] if len(shape) == 3 else None,
            compression=used.compression,
            execution=settings.execution,
            data=settings.data_dir.resolve().name if settings.data_dir else "synthetic",
            gradient_bytes=sum(used.parameter_counts) * used.gradient_itemsize,
            broadcast_ms=self._broadcast_ms,
        )
