"""The Framework for Keras."""

from collections.abc import Callable
from pkgutil import resolve_name

from allreduce_bench.frameworks.loading import count_tensorflow_gpus
from allreduce_bench.world import World
from allreduce_bench.world.framework_groups import multi_worker_strategy
from model_bench.catalog import STRATEGIES
from model_bench.datasets import Dataset
from model_bench.keras.feeds import image_loader
from model_bench.keras.models import ModelMaker
from model_bench.keras.replica import Replica
from model_bench.keras.runtime import keras, set_up_devices, tf
from model_bench.keras.strategies.base import Context
from model_bench.settings import Settings
from model_bench.trainer import Framework, MemoryShortfall, Trainer


class KerasFramework(Framework):
    packages = ("tensorflow", "keras")
    gpu_remedy = (
        "Check nvidia-smi and CUDA_VISIBLE_DEVICES, run: pip install 'tensorflow[and-cuda]'"
    )

    def __init__(self, settings: Settings, world: World) -> None:
        self._world = world
        self.device, self.threads = set_up_devices(settings, world)
        self.gpus = count_tensorflow_gpus()
        if "multi-worker" in settings.strategies:
            multi_worker_strategy(world)  # it must come before any other TensorFlow work

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError | tf.errors.ResourceExhaustedError)

    def select_model(self, settings: Settings, data: Dataset | None) -> str:
        self._settings, self._data = settings, data
        self._images = image_loader(data) if data else None
        self._make_model = self._world.run_or_fail_all(lambda: ModelMaker(settings, data))
        return self._make_model.name

    def make_trainer(self, strategy: str) -> Trainer:
        path = f"model_bench.keras.strategies.{STRATEGIES[strategy].path}"
        trainer_type: Callable[[Context], Trainer] = resolve_name(path)
        return trainer_type(
            Context(self._settings, self._world, self.device, self._images, self._make_replica)
        )

    def _make_replica(self) -> Replica:
        settings, world = self._settings, self._world
        # Different on every rank, so that a missing broadcast cannot go unnoticed.
        keras.utils.set_random_seed((settings.seed or 0) + world.rank)
        task = world.run_or_fail_all(self._make_model)
        if self.device == "CPU":
            samples = settings.batch_size * (settings.towers or 1)
            if self._data:
                samples = min(samples, self._data.train.size)
            if shortfall := world.memory_shortfall(task.min_memory_bytes(samples)):
                raise MemoryShortfall(shortfall)
        return Replica(task, settings)
