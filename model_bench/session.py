"""One launch of model_bench on one rank: set up, then train with each strategy in turn."""

import cProfile
import io
import pstats
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from allreduce_bench.analysis.summary import strategy_table
from allreduce_bench.errors import BadInput
from allreduce_bench.job import Run
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.rows import TrainingRow
from allreduce_bench.units import counted
from allreduce_bench.world import SharedRefusal
from allreduce_bench.world.gpus import describe_shared_gpu, hosts_with_gpus
from model_bench import checkpoint
from model_bench.catalog import STRATEGIES
from model_bench.datasets import open_dataset
from model_bench.elastic import ElasticTraining
from model_bench.explain import explain
from model_bench.passes import train_passes
from model_bench.settings import Settings
from model_bench.timing import Countdown, run_interval
from model_bench.trainer import Framework, MemoryShortfall
from model_bench.trial import Trial

_TRACED_STEPS = 3
_PROFILE_LINES = 25


class Session:
    def __init__(self, settings: Settings, run: Run, framework: Framework) -> None:
        self._run, self._framework, world = run, framework, run.world
        self._start = start = world.run_on_rank_0(lambda: checkpoint.find_start(settings))
        seed = settings.seed
        if seed is None:
            seed = start.position.seed if start else world.broadcast(secrets.randbelow(10**6))
        backend = settings.backend
        if not backend and any(STRATEGIES[name].uses_backend for name in settings.strategies):
            backend = framework.default_backend(world)
        self._settings = replace(settings, seed=seed, backend=backend)
        run.print_libraries()
        self._warn_about_gpu_use()
        for caveat in framework.caveats:
            run.warn(caveat)
        path = settings.data_dir
        self._data = world.run_or_fail_all(
            lambda: open_dataset(path, bool(settings.num_passes)) if path else None
        )
        if start and start.is_own:
            digest = self._data.digest if self._data else None
            world.run_on_rank_0(lambda: checkpoint.require_same_training(start, settings, digest))
        self._model = framework.select_model(self._settings, self._data)

    def _warn_about_gpu_use(self) -> None:
        run, framework = self._run, self._framework
        if shared := describe_shared_gpu(run.world, uses_gpu=bool(framework.gpus)):
            run.warn(Finding("setup", "warn", shared, subject="GPUs"))
        idle = hosts_with_gpus(run.world)
        if idle and framework.device == "CPU" and not self._settings.no_cuda:
            others = f" and {counted(len(idle) - 1, 'more host')}" if idle[1:] else ""
            message = f"training runs on the CPU, though there is a GPU on {idle[0]}{others}"
            remedy = f"{framework.gpu_remedy}, or pass --no-cuda"
            run.warn(
                Finding("setup", "warn", message, remedy=remedy, subject="GPUs", hosts=tuple(idle))
            )

    def train(self) -> None:
        run, names = self._run, self._settings.strategies
        rows: list[TrainingRow] = []
        if not self._settings.is_elastic:
            passes = self._settings.num_passes
            done = self._start.position.passes if self._start and self._start.is_own else 0
            run.planned_rows = len(names) * (passes - done if passes else 1)
        try:
            for name in names:
                rows += self._train_with(name)
        except MemoryShortfall as shortfall:
            raise SharedRefusal(self._too_large_message(str(shortfall))) from None
        except Exception as error:
            if not self._framework.is_out_of_memory(error):
                raise
            raise BadInput(self._too_large_message("ran out of memory")) from None
        if len(names) > 1:
            for line in ["", *strategy_table(rows).lines()]:
                run.say(line)

    def _train_with(self, strategy: str) -> list[TrainingRow]:
        """Train with one strategy, and return its rows."""
        settings, run = self._settings, self._run
        run.world.progress.enter("the building", f"{self._model} with {strategy}", slow=True)
        trial = Trial(strategy, settings, run, self._framework, self._model, self._data)
        trial.print_header()
        if self._start:
            trial.resume(self._start)
        if trial.broadcast_and_check():
            with _python_profile(run, settings.cprofile):
                if settings.num_passes:
                    train_passes(trial)
                elif settings.is_elastic:
                    ElasticTraining(trial).train()
                else:
                    row = trial.make_row(trial.benchmark(trial.trainer, run.say))
                    if settings.explain and row.status == "ok":
                        explain(trial, row)
                    trial.publish(row)
                    trial.save_checkpoint()
            if settings.profile:
                _write_trace(trial, settings.profile)
        run.world.progress.enter("shutdown")
        trial.trainer.close()
        return trial.rows

    def _too_large_message(self, problem: str) -> str:
        return (
            f"{self._model} at batch size {self._settings.batch_size} {problem}. Lower "
            "--batch-size, --image-size or --sequence-length"
        )


def _write_trace(trial: Trial, folder: Path) -> None:
    """Trace a few extra steps after the timed ones, so that tracing slows nothing reported."""
    run, trainer = trial.run, trial.trainer
    run.world.progress.enter("tracing", slow=True)
    steps = trial.steps(trainer, _TRACED_STEPS)
    with trainer.tracing(folder / f"{trial.strategy}-rank{run.world.rank}"):
        run_interval(trainer, steps, _TRACED_STEPS, 1, Countdown(run, _TRACED_STEPS))
    run.say(f"Wrote a trace of {_TRACED_STEPS} steps per rank into {folder}")


@contextmanager
def _python_profile(run: Run, enabled: bool) -> Iterator[None]:
    """Run the block under cProfile on rank 0, and print its most expensive calls."""
    if not enabled or run.world.rank != 0:
        yield
        return
    with cProfile.Profile() as profile:
        yield
    text = io.StringIO()
    pstats.Stats(profile, stream=text).sort_stats("cumulative").print_stats(_PROFILE_LINES)
    for line in text.getvalue().strip().splitlines():
        run.say(line)
