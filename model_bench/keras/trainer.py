"""The Trainer and the Framework for Keras, over a Strategy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.frameworks.loading import count_tensorflow_gpus, wait_for_local_devices
from allreduce_bench.world import World
from allreduce_bench.world.tensorflow_cluster import multi_worker_strategy
from model_bench.datasets import Dataset
from model_bench.keras import feeds, resources
from model_bench.keras.exchange.choice import make_exchange
from model_bench.keras.framework import Tensor, keras, tf
from model_bench.keras.images import Images, images_of
from model_bench.keras.models import ModelMaker
from model_bench.keras.replica import Replica
from model_bench.keras.strategies.allreduce import AllReduce
from model_bench.keras.strategies.base import Context, make_strategy
from model_bench.sampling import Assignment
from model_bench.settings import Settings
from model_bench.trainer import (
    Configuration,
    Framework,
    MemoryShortfall,
    Received,
    Step,
    StepResult,
    Trainer,
    Transfer,
)


class KerasFramework(Framework):
    packages = ("tensorflow", "keras")
    to_get_gpus = (
        "Check nvidia-smi and CUDA_VISIBLE_DEVICES, run: pip install 'tensorflow[and-cuda]'"
    )

    def __init__(self, settings: Settings, world: World) -> None:
        self._world = world
        self.device, self.threads = resources.configure(settings, world)
        self.gpus = count_tensorflow_gpus()
        if "multi-worker" in settings.strategies:
            multi_worker_strategy(world)  # it must come before any other TensorFlow work

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError | tf.errors.ResourceExhaustedError)

    def find_model(self, settings: Settings, data: Dataset | None) -> str:
        self._settings, self._data = settings, data
        self._images = images_of(data) if data else None
        self._make_model = self._world.run_or_fail_all(lambda: ModelMaker(settings, data))
        return self._make_model.name

    def make_trainer(self, strategy: str) -> Trainer:
        context = Context(self._settings, self._world, self.device, self._make_replica)
        return KerasTrainer(strategy, context, self._images)

    def _make_replica(self) -> Replica:
        settings, world = self._settings, self._world
        # Different on every rank, so that a missing broadcast cannot go unnoticed.
        keras.utils.set_random_seed((settings.seed or 0) + world.rank)
        task = world.run_or_fail_all(self._make_model)
        if self.device == "CPU":
            samples = settings.batch_size * (settings.towers or 1)
            if self._data:
                samples = min(samples, self._data.train.size)
            if shortfall := world.memory_shortfall(task.least_memory(samples)):
                raise MemoryShortfall(shortfall)
        return Replica(task, settings)


class KerasTrainer(Trainer):
    def __init__(self, strategy: str, context: Context, images: Images | None) -> None:
        self._context, self._images = context, images
        self._strategy = make_strategy(strategy, context)
        self._replica, exchange = self._strategy.replica, self._strategy.exchange
        task = self._task = self._replica.task
        self.configuration = Configuration(
            self._strategy.backend,
            task.shape,
            self._replica.counts,
            gradient_itemsize=exchange.dtype.itemsize if exchange else 4,
            compression="fp16" if exchange and context.settings.fp16_allreduce else "none",
            fusion=str(exchange.fusion) if exchange else None,
            note=exchange.note if exchange else None,
            sequence_length=task.sequence_length,
            precision=task.precision,
        )

    @property
    def world(self) -> World:
        return self._strategy.world

    @property
    def assignment(self) -> Assignment:
        return self._strategy.assignment

    def synthetic_steps(self) -> Iterator[Step]:
        return feeds.synthetic_steps(self.assignment, self._task.samples, self._strategy.devices)

    def real_steps(self, samples: Array) -> Iterator[Step]:
        assert self._images
        return feeds.real_steps(self._images, samples, self.assignment, self._task.shape)

    def step(self, step: Step) -> StepResult:
        outcome = self._strategy.step(step.batches)
        return StepResult(outcome.loss, outcome.computed_at)

    def wait_for_devices(self) -> None:
        wait_for_local_devices()

    def finish_interval(self) -> None:
        self._strategy.finish()

    def staleness(self) -> float | None:
        return self._strategy.staleness()

    def count_correct(self, step: Step) -> int:
        return sum(int(self._replica.count_correct(batch)) for batch in step.batches)

    def synchronise(self) -> None:
        self._strategy.synchronise()

    def weights(self) -> list[list[Array]]:
        return self._strategy.weights()

    def collect(self) -> None:
        self._strategy.collect()

    def snapshot(self) -> list[Array]:
        return self._replica.snapshot()

    def restore(self, values: Sequence[Array]) -> None:
        self._replica.restore(values)

    @property
    def steps_taken(self) -> int:
        return int(self._replica.optimizer.iterations)

    def regroup(self, world: World) -> None:
        assert isinstance(self._strategy, AllReduce)
        self._strategy.join(world)
        self._replica.optimizer.iterations.assign(max(world.allgather(self.steps_taken)))
        self.synchronise()

    def send(self, values_of: Callable[[int], list[Array]]) -> Received | None:
        def tensors_of(worker: int) -> list[Tensor]:
            pairs = zip(values_of(worker), self._replica.variables, strict=True)
            return [tf.cast(values.reshape(v.shape), v.dtype) for values, v in pairs]

        tensors, workers = self._strategy.send(tensors_of)
        if not workers:
            return None
        return Received([np.ravel(tf.cast(tensor, tf.float32)) for tensor in tensors], workers)

    @contextmanager
    def paused(self) -> Iterator[None]:
        exchange = self._strategy.exchange
        assert exchange
        exchange.disconnect()
        yield
        exchange.connect(self.world)

    @contextmanager
    def bare_exchange(self, settings: Settings) -> Iterator[list[Transfer]]:
        exchange = make_exchange(settings, self._replica, self.world, self._context.device)
        exchange.connect(self.world)
        tensors = [tf.random.uniform(v.shape, dtype=v.dtype) for v in self._replica.variables]
        witness = tf.Variable(0.0)

        def consume(sums: list[Tensor], _: object) -> None:
            # A graph drops an all-reduce whose result nothing uses.
            firsts = [tf.cast(tf.reshape(total, [-1])[0], tf.float32) for total in sums]
            witness.assign(tf.add_n(firsts))

        step = exchange.make_step(lambda given, offer: offer(given), consume)

        def call() -> None:
            step(tensors)
            wait_for_local_devices()

        yield [Transfer("reduce", sum(exchange.counts) * exchange.dtype.itemsize, call)]
        exchange.disconnect()

    def without_communication(self) -> Trainer:
        return KerasTrainer("independent", self._context, self._images)

    def tracing(self, folder: Path) -> AbstractContextManager[object]:
        profile: AbstractContextManager[object] = tf.profiler.experimental.Profile(str(folder))
        return profile

    def close(self) -> None:
        self._strategy.close()
