"""Training with one strategy: the parts that plain, multi-pass and elastic runs share."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from allreduce_bench.analysis.naming import name_case
from allreduce_bench.analysis.row_findings import wrong_result_finding
from allreduce_bench.job import Run
from allreduce_bench.measure.conditions import conditions
from allreduce_bench.results.findings import Finding, Status
from allreduce_bench.results.rows import TrainingRow, format_parameters, now
from allreduce_bench.units import counted
from model_bench import checkpoint, checks
from model_bench.catalog import STRATEGIES
from model_bench.datasets import Dataset
from model_bench.metrics import fill_metrics, find_slow_ranks, mean_loss
from model_bench.output import header_lines, rate_decimals, result_lines
from model_bench.sampling import repeated_passes
from model_bench.settings import Settings
from model_bench.timing import Countdown, Interval, run_interval
from model_bench.trainer import Framework, Step, Trainer

_DIVERGED_LOSS = 1e4  # Guessing among a million classes has a loss of only 14.
_RATE_REMEDY = "Lower --learning-rate"


class Trial:
    """The training of one model with one strategy, and the rows that it gives."""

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
        self.device, self.framework = framework.device, framework
        self.seed = settings.seed or 0
        self.position = checkpoint.CheckpointPosition(
            model,
            settings.optimizer,
            self.seed,
            passes=0,
            strategy=strategy,
            data=settings.data_name,
            data_digest=data.digest if data else None,
        )
        self.trainer = framework.make_trainer(strategy)
        if data:
            shape = self.trainer.configuration.input_shape
            run.world.run_or_fail_all(lambda: data.check_input_shape(shape))
        self.rows: list[TrainingRow] = []
        self.intervals: list[Interval] = []  # every rank's, of the last row
        self.is_finite = True
        self._has_diverged = False
        self._broadcast_ms: float | None = None
        self._saved: checkpoint.CheckpointPosition | None = None  # in --checkpoint-dir

    def print_header(self) -> None:
        row, run = self.base_row(), self.run
        job = f"{run.describe()}; {counted(self.framework.threads, 'thread')} a rank"
        shape = self.trainer.configuration.input_shape
        for line in header_lines(row, job, self.settings, shape, self.data):
            run.say(line)

    def resume(self, start: checkpoint.StartingPoint) -> None:
        """Load a checkpoint on rank 0, and continue its passes if it is this run's own."""
        folder, saved = start.folder, start.position
        self.run.world.run_on_rank_0(lambda: checkpoint.restore(start, self.position, self.trainer))
        step = self.trainer.steps_taken
        if not start.is_own:
            self.run.say(f"Starting from {folder}, at step {step}")
            return
        self._saved, self.position = saved, replace(self.position, passes=saved.passes)
        self.run.say(f"Resuming from {folder}, at step {step}, after pass {saved.passes}")
        if difference := checkpoint.strategy_difference(saved, self.position):
            message = f"the checkpoint in {folder} {difference}"
            remedy = "To start afresh, use another --checkpoint-dir"
            self.run.warn(Finding("checkpoint", "warn", message, remedy=remedy))

    def save_checkpoint(self) -> None:
        """Save into --checkpoint-dir, unless the run is wrong or has diverged. Collective."""
        folder = self.settings.checkpoint_dir
        if not folder or any(row.status == "wrong" for row in self.rows):
            return
        self.run.world.progress.enter("the checkpoint")
        self.trainer.gather_state()
        if self.run.world.rank != 0:
            return
        state = self.trainer.snapshot()
        is_finite = self.is_finite and all(np.isfinite(values).all() for values in state)
        if not is_finite or (self._saved and self._has_diverged):
            problem = "has diverged" if is_finite else "is not finite"
            message = f"the model {problem}, so it is not saved, and {folder} is left as it was"
            self.run.warn(Finding("checkpoint", "fail", message, remedy=_RATE_REMEDY))
            return
        if copy := checkpoint.back_up_if_data_unknown(folder, self._saved):
            self.run.say(f"The checkpoint that this run resumed from is kept as {copy}")
        checkpoint.save(folder, self.position, state, replaces=self._saved)
        self._saved = self.position

    def broadcast_and_check(self) -> bool:
        """Time the broadcast of rank 0's state, and return the result of `check_exchange`."""
        world = self.trainer.world
        world.progress.enter("the broadcast")
        world.barrier()
        start = time.perf_counter()
        self.trainer.broadcast_state()
        self._broadcast_ms = 1e3 * max(world.allgather(time.perf_counter() - start))
        return self.check_exchange("the broadcast")

    def check_exchange(self, after: str, phase: int | None = None) -> bool:
        """Return whether all weights are equal and a known sum arrives, or publish a wrong row."""
        self.trainer.world.progress.enter("the check of the exchange", slow=True)
        if problem := checks.find_unequal_weights(self.trainer):
            note = f"after {after}, {problem}"
        elif problem := checks.find_wrong_sum(self.trainer):
            note = f"in a known sum, {problem}"
        else:
            return True
        self.publish(replace(self.base_row(), status="wrong", phase=phase, note=note))
        return False

    def steps(self, trainer: Trainer, count: int, first_pass: int = 0) -> Iterator[Step]:
        """Return at least `count` steps with full batches."""
        if not self.data:
            return trainer.synthetic_steps()
        needed = max(1, count) * trainer.assignment.batch_size * trainer.assignment.workers
        return trainer.real_steps(repeated_passes(self.data, needed, self.seed, first_pass))

    def warm_up(self, trainer: Trainer, timed_steps: int) -> Countdown:
        """Run the warm-up steps, and return a countdown of the `timed_steps` that follow."""
        count = self.settings.num_warmup_batches
        self.run.world.progress.enter("warm-up", slow=True)
        countdown = Countdown(self.run, count + timed_steps)
        run_interval(trainer, self.steps(trainer, count), count, int(count > 0), countdown)
        self.run.world.progress.enter("training", slow=count == 0)
        return countdown

    def benchmark(self, trainer: Trainer, say: Callable[[str], None]) -> Interval:
        """Warm up and then time the iterations, as Horovod's benchmark does."""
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

    def iteration_line(self, index: int, rate: float) -> str:
        return f"Iter #{index}: {rate:.{rate_decimals(rate)}f} img/sec per {self.device}"

    def make_row(self, interval: Interval, part: str = "") -> TrainingRow:
        """Check the weights, and return the interval's row with its metrics. Collective."""
        trainer, world, row = self.trainer, self.trainer.world, self.base_row()
        world.progress.enter("checking")
        sums_gradients = trainer.assignment.sums_gradients
        if sums_gradients and (problem := checks.find_unequal_weights(trainer)):
            return replace(row, status="wrong", note=f"after training, {problem}")
        intervals = self.intervals = world.allgather(interval)
        fill_metrics(row, intervals, is_pass=bool(self.settings.num_passes))
        self.is_finite = checks.weights_are_finite(trainer)
        if self.is_finite:
            row.replica_distance = 0.0 if sums_gradients else checks.replica_distance(trainer)
        row.staleness = trainer.staleness()
        warnings = find_slow_ranks(intervals, world.hosts)
        loss = mean_loss(intervals, sums_gradients)
        self._has_diverged = not math.isfinite(loss) or loss > _DIVERGED_LOSS
        if math.isfinite(loss):
            row.loss = loss
        if self._has_diverged or not self.is_finite:
            warnings.append(self._divergence_finding(row))
        if not self.settings.num_warmup_batches and not self.rows:
            message = "with no warm-up, the first iteration includes compiling or first allocations"
            warnings.append(Finding("setup", "warn", message, subject="warm-up"))
        for warning in warnings:
            self.run.warn(warning)
        row.note = "; ".join(filter(None, [row.note, *map(str, warnings)])) or None
        label = f"{row.model} {self.strategy} {row.backend} {part}".strip()
        self.run.record_samples(label, interval.step_seconds, world)
        return row

    def _divergence_finding(self, row: TrainingRow) -> Finding:
        is_bad = {"the loss is": row.loss is None, "the weights are": not self.is_finite}
        status: Status = "warn"
        if not_finite := " and ".join(f"{part} not finite" for part in is_bad if is_bad[part]):
            message = f"{not_finite}, so the model is not learning"
            if self.settings.num_passes:  # Learning is the purpose of such a run.
                status = "fail"
        else:
            message = f"the loss is {row.loss:.3g}, so the model has diverged"
        return Finding("learning", status, message, remedy=_RATE_REMEDY, subject=name_case(row))

    def publish(self, row: TrainingRow) -> None:
        """Record the row, report its verdict, and print its lines."""
        self.rows.append(row)
        self.run.record(row)
        if row.status == "wrong":
            self.run.report(wrong_result_finding(row))
        elif self.is_finite:
            case = name_case(row)
            self.run.report(Finding("result", "pass", f"{case} passed its checks", subject=case))
        for line in result_lines(row, self.device):
            self.run.say(line)

    def base_row(self) -> TrainingRow:
        """Return a row that describes this run but has no results yet."""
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
            data=settings.data_name,
            gradient_bytes=sum(used.parameter_counts) * used.gradient_itemsize,
            broadcast_ms=self._broadcast_ms,
            parameters=format_parameters(self._parameters()),
            framework=settings.framework,
            sequence_length=used.sequence_length,
            precision=used.precision,
        )

    def _parameters(self) -> dict[str, object]:
        """Return the row's `parameters`: the conditions that can change the speed."""
        settings, framework = self.settings, self.framework
        found = conditions(self.run.world, self.trainer.configuration.backend, framework.packages)
        found |= {"threads": framework.threads, **framework.parameters}
        found["cprofile"] = "on" if settings.cprofile else None
        if STRATEGIES[self.strategy].uses_backend:
            # These are the flags as given. Their defaults follow from the row's other columns.
            size = "all" if settings.fuse else settings.fusion_size
            found |= {"overlap": settings.overlap, "fusion_size": size}
        return found
