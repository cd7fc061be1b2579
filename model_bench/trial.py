"""One strategy's training: the steps that every kind of run is made of."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from allreduce_bench.job.base import Run
from allreduce_bench.results.console import result_line
from allreduce_bench.results.rows import TrainingRow, now
from allreduce_bench.units import counted, format_bytes
from model_bench import checkpoint
from model_bench.agreement import disagreement, replica_distance
from model_bench.catalog import STRATEGIES
from model_bench.datasets import Dataset
from model_bench.figures import fill_figures, mean_loss, slow_ranks
from model_bench.keras import feeds
from model_bench.keras.strategies.base import Context, Strategy, make_strategy
from model_bench.timing import Countdown, Interval, run_interval


class Trial:
    def __init__(
        self, name: str, context: Context, run: Run, model: str, data: Dataset | None
    ) -> None:
        self.name, self.context, self.run, self.data = name, context, run, data
        self.settings = context.settings
        self.seed = self.settings.seed or 0
        self.position = checkpoint.CheckpointPosition(
            model, self.settings.optimizer, self.seed, passes=0
        )
        self.strategy = make_strategy(name, context)
        self.rows: list[TrainingRow] = []
        self._broadcast_ms: float | None = None

    def print_header(self, threads: int) -> None:
        row, settings, say = self.blank_row(), self.settings, self.run.say
        say(f"Model: {row.model}")
        say(f"Batch size: {row.batch_size}")
        say(f"Number of {self.context.device}s: {row.workers}")
        say(f"# {self.run.describe()}; {counted(threads, 'thread')} a rank")
        in_force = {
            "strategy": self.name,
            "backend": row.backend,
            "servers": row.num_ps,
            "fusion": row.fusion,
            "compression": row.compression,
            "optimizer": row.optimizer,
            "learning rate": settings.rate,
            "execution": row.execution,
            "input": "x".join(map(str, self.strategy.replica.shape)),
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
        replica = self.strategy.replica
        world.together(
            lambda: (
                checkpoint.restore(folder, saved, self.position, replica)
                if world.rank == 0
                else None
            )
        )
        self.position = replace(self.position, passes=saved.passes)
        step = int(replica.optimizer.iterations)
        self.run.say(f"Resuming from {folder}, at step {step}, after pass {saved.passes}")

    def save_checkpoint(self) -> None:
        if self.settings.checkpoint_dir and not any(row.status == "wrong" for row in self.rows):
            self.run.world.progress.enter("the checkpoint")
            self.strategy.collect()
            if self.run.world.rank == 0:
                checkpoint.save(self.settings.checkpoint_dir, self.position, self.strategy.replica)

    def broadcast(self) -> bool:
        """Time the broadcast of rank 0's state, and say whether all weights are then equal."""
        world = self.strategy.world
        world.progress.enter("the broadcast")
        world.barrier()
        start = time.perf_counter()
        self.strategy.synchronise()
        self._broadcast_ms = 1e3 * max(world.allgather(time.perf_counter() - start))
        problem = disagreement(self.strategy)
        if problem:
            self.publish(
                replace(self.blank_row(), status="wrong", note=f"after the broadcast, {problem}")
            )
        return not problem

    def steps(self, strategy: Strategy, count: int, first_pass: int = 0) -> Iterator[feeds.Step]:
        """At least `count` full steps."""
        replica, assignment = strategy.replica, strategy.assignment
        if self.data:
            needed = max(1, count) * assignment.batch_size * assignment.workers
            samples = feeds.unbroken_passes(self.data, needed, self.seed, first_pass)
            return feeds.real_steps(self.data, samples, assignment, replica.shape)
        return feeds.synthetic_steps(
            strategy.assignment, replica.shape, replica.model.output_shape[1], self.seed
        )

    def warm_up(self, strategy: Strategy, timed_steps: int) -> Countdown:
        count = self.settings.num_warmup_batches
        self.run.world.progress.enter("warm-up", slow=True)
        countdown = Countdown(self.run, count + timed_steps)
        run_interval(strategy, self.steps(strategy, count), count, int(count > 0), countdown)
        self.run.world.progress.enter("training", slow=count == 0)
        return countdown

    def time_strategy(self, strategy: Strategy, say: Callable[[str], None]) -> Interval:
        """Horovod's benchmark: warm up, then time the iterations."""
        settings = self.settings
        timed_steps = settings.num_iters * settings.num_batches_per_iter
        say("Running warmup...")
        countdown = self.warm_up(strategy, timed_steps)
        steps = self.steps(strategy, timed_steps, first_pass=1)
        say("Running benchmark...")

        def report(index: int, rate: float) -> bool:
            say(self.iteration_line(index, rate))
            return True

        return run_interval(
            strategy, steps, settings.num_batches_per_iter, settings.num_iters, countdown, report
        )

    def time_iterations(self) -> TrainingRow:
        return self.row_for(self.time_strategy(self.strategy, self.run.say))

    def iteration_line(self, index: int, rate: float) -> str:
        return f"Iter #{index}: {rate:.1f} img/sec per {self.context.device}"

    def row_for(self, interval: Interval, part: str = "") -> TrainingRow:
        """Check the weights, and work out the figures. Collective."""
        strategy, world, row = self.strategy, self.strategy.world, self.blank_row()
        world.progress.enter("checking")
        if strategy.sums_gradients and (problem := disagreement(strategy)):
            return replace(row, status="wrong", note=f"after training, {problem}")
        intervals = world.allgather(interval)
        fill_figures(row, intervals, is_pass=bool(self.settings.num_passes))
        row.replica_distance = 0.0 if strategy.sums_gradients else replica_distance(strategy)
        row.staleness = strategy.staleness()
        notes = slow_ranks(intervals, world.hosts)
        loss = mean_loss(intervals, strategy.sums_gradients)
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
            f"{row.model} {self.name} {row.backend} {part}".strip(), interval.step_seconds, world
        )
        return row

    def publish(self, row: TrainingRow) -> None:
        self.rows.append(row)
        self.run.record(row)
        say, device = self.run.say, self.context.device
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
        settings, strategy, world = self.settings, self.strategy, self.strategy.world
        exchange, shape = strategy.exchange, strategy.replica.shape
        notes = [exchange and exchange.note, settings.cprofile and "slowed by --cprofile"]
        has_servers = STRATEGIES[self.name].has_servers
        placement = "whole" if has_servers and settings.no_split_var else None
        return TrainingRow(
            run_id=self.run.id,
            timestamp=now(),
            backend=strategy.backend,
            device=self.context.device.lower(),
            np=world.size,
            hosts=world.host_count,
            fusion=str(exchange.fusion) if exchange else placement,
            oversubscribed=world.oversubscribed,
            status="ok",
            note="; ".join(note for note in notes if note) or None,
            model=self.position.model,
            strategy=self.name,
            optimizer=settings.optimizer,
            workers=strategy.workers,
            num_ps=settings.num_ps if has_servers else None,
            batch_size=settings.batch_size,
            image_size=shape[0] if len(shape) == 3 else None,
            compression="fp16" if exchange and settings.fp16_allreduce else "none",
            execution=settings.execution,
            data=settings.data_dir.resolve().name if settings.data_dir else "synthetic",
            gradient_bytes=sum(strategy.replica.counts)
            * (exchange.dtype.itemsize if exchange else 4),
            broadcast_ms=self._broadcast_ms,
        )
