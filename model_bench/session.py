"""One launch of model_bench on one rank: set up, then train with each strategy in turn."""

import secrets
from dataclasses import replace

from allreduce_bench.analysis.summary import strategy_table
from allreduce_bench.errors import EXIT_FAULT_FOUND, EXIT_OK, BadInput
from allreduce_bench.job.base import Run
from allreduce_bench.results.rows import TrainingRow
from allreduce_bench.world.base import SharedRefusal
from allreduce_bench.world.tensorflow_cluster import multi_worker_strategy
from model_bench import checkpoint
from model_bench.catalog import STRATEGIES
from model_bench.datasets import open_dataset
from model_bench.elastic import train_elastically
from model_bench.explain import explain
from model_bench.keras import resources
from model_bench.keras.exchange.choice import default_backend
from model_bench.keras.framework import keras, tf
from model_bench.keras.models import ModelMaker, least_memory
from model_bench.keras.replica import Replica
from model_bench.keras.strategies.base import Context
from model_bench.passes import train_passes
from model_bench.profiling import python_profile, trace
from model_bench.settings import Settings
from model_bench.trial import Trial


class Session:
    def __init__(self, settings: Settings, run: Run) -> None:
        self._run, world = run, run.world
        self._device, self._threads = resources.configure(settings, world)
        if "multi-worker" in settings.strategies:
            multi_worker_strategy(world)  # it must come before any other TensorFlow work
        folder = settings.checkpoint_dir if world.rank == 0 else None
        self._saved = world.broadcast(
            world.together(lambda: folder and checkpoint.read_position(folder))
        )
        fresh_seed = self._saved.seed if self._saved else world.broadcast(secrets.randbelow(10**6))
        backend = settings.backend
        if not backend and any(STRATEGIES[name].uses_backend for name in settings.strategies):
            backend = default_backend(world, self._device)
        self._seed = fresh_seed if settings.seed is None else settings.seed
        self._settings = replace(settings, seed=self._seed, backend=backend)
        path = settings.data_dir
        data = self._data = world.together(
            lambda: open_dataset(path, bool(settings.num_passes)) if path else None
        )
        real = (data.shape, data.classes) if data else ()
        self._make_model = world.together(
            lambda: ModelMaker(settings.model, settings.image_size, *real)
        )

    def train(self) -> int:
        run, names = self._run, self._settings.strategies
        rows: list[TrainingRow] = []
        try:
            for name in names:
                rows += self._train_with(name)
        except (tf.errors.ResourceExhaustedError, MemoryError):
            raise BadInput(self._too_large("ran out of memory")) from None
        if len(names) > 1:
            for line in ["", *strategy_table(rows).lines()]:
                run.say(line)
        return EXIT_FAULT_FOUND if any(row.status == "wrong" for row in rows) else EXIT_OK

    def _train_with(self, name: str) -> list[TrainingRow]:
        settings, run = self._settings, self._run
        run.world.progress.enter("the building", f"{self._make_model.name} with {name}", slow=True)
        context = Context(settings, run.world, self._device, self._make_replica)
        trial = Trial(name, context, run, self._make_model.name, self._data)
        trial.print_header(self._threads)
        if self._saved:
            trial.resume(self._saved)
        if trial.broadcast():
            with python_profile(run, settings.cprofile):
                if settings.num_passes:
                    train_passes(trial)
                elif settings.is_elastic:
                    train_elastically(trial)
                else:
                    row = trial.time_iterations()
                    if settings.explain and row.status == "ok":
                        explain(trial, row)
                    trial.publish(row)
                    trial.save_checkpoint()
            if settings.profile:
                trace(trial, settings.profile)
        run.world.progress.enter("shutdown")
        trial.strategy.close()
        return trial.rows

    def _make_replica(self) -> Replica:
        settings, world = self._settings, self._run.world
        # Different on every rank, so that a missing broadcast cannot go unnoticed.
        keras.utils.set_random_seed(self._seed + world.rank)
        model = world.together(self._make_model)
        shape = world.together(lambda: self._make_model.input_shape(model))
        if self._device == "CPU":
            has_towers = any(STRATEGIES[name].has_towers for name in settings.strategies)
            samples = settings.batch_size * (settings.num_towers if has_towers else 1)
            if self._data:
                samples = min(samples, self._data.train.size)
            if shortfall := world.memory_shortfall(least_memory(model, shape, samples)):
                raise SharedRefusal(self._too_large(shortfall))
        return Replica(model, shape, settings)

    def _too_large(self, problem: str) -> str:
        return (
            f"{self._make_model.name} at batch size {self._settings.batch_size} {problem}. Lower "
            "--batch-size or --image-size"
        )
