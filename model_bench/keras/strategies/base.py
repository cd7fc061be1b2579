"""The Trainer for Keras that every strategy extends, and the strategy that sends nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.frameworks.loading import wait_for_local_devices
from allreduce_bench.world import World
from model_bench.keras import feeds
from model_bench.keras.exchange.base import GradientExchange
from model_bench.keras.replica import Replica
from model_bench.keras.runtime import Tensor, tf
from model_bench.sampling import Assignment
from model_bench.settings import Settings
from model_bench.trainer import Configuration, ReceivedSum, Step, StepResult, Trainer

TensorsFor = Callable[[int], list[Tensor]]  # worker -> a tensor per variable


@dataclass(frozen=True)
class Context:
    """What a strategy is built from."""

    settings: Settings
    world: World
    device: str
    images: feeds.ImageLoader | None
    make_replica: Callable[[], Replica]


class Strategy(Trainer):
    """A way of sharing updates. A subclass sets `replica` and `backend`, and implements `step`."""

    backend: str
    replica: Replica
    # Workers apply the sum of all their gradients, so their weights must stay equal.
    sums_gradients = False
    exchange: GradientExchange | None = None

    def __init__(self, context: Context) -> None:
        self.context, self.settings, self.world = context, context.settings, context.world
        self.workers = self.world.size
        self.own_workers: Sequence[int] = [self.world.rank]
        self.devices = [f"{context.device}:0"]  # one for each of `own_workers`

    @cached_property
    def configuration(self) -> Configuration:  # type: ignore[override]
        task, exchange = self.replica.task, self.exchange
        return Configuration(
            self.backend,
            task.shape,
            self.replica.counts,
            gradient_itemsize=exchange.dtype.itemsize if exchange else 4,
            compression="fp16" if exchange and self.settings.fp16_allreduce else "none",
            fusion=str(exchange.fusion) if exchange else None,
            note=exchange.note if exchange else None,
            sequence_length=task.sequence_length,
            precision=task.precision,
        )

    @property
    def assignment(self) -> Assignment:
        batch_size = self.settings.batch_size
        return Assignment(self.own_workers, self.workers, self.sums_gradients, batch_size)

    def synthetic_steps(self) -> Iterator[Step]:
        return feeds.synthetic_steps(self.assignment, self.replica.task.samples, self.devices)

    def real_steps(self, samples: Array) -> Iterator[Step]:
        images, shape = self.context.images, self.replica.task.shape
        assert images
        return feeds.real_steps(images, samples, self.assignment, shape)

    def wait_for_devices(self) -> None:
        wait_for_local_devices()

    def count_correct(self, step: Step) -> int:
        return sum(int(self.replica.count_correct(batch)) for batch in step.batches)

    def broadcast_state(self) -> None:
        for variable in self.replica.state_variables():
            values = np.array(variable.numpy())
            self.world.broadcast_array(values.reshape(-1))
            variable.assign(values)

    def weights(self) -> list[list[Array]]:
        return [[v.numpy() for v in self.replica.variables]] if self.own_workers else []

    def snapshot(self) -> list[Array]:
        return [np.array(variable.numpy()) for variable in self.replica.state_variables()]

    def restore(self, values: Sequence[Array]) -> None:
        for variable, value in zip(self.replica.state_variables(), values, strict=True):
            variable.assign(value.copy())

    @property
    def steps_taken(self) -> int:
        return int(self.replica.optimizer.iterations)

    def send_known_values(self, values_for: Callable[[int], list[Array]]) -> ReceivedSum | None:
        def tensors_for(worker: int) -> list[Tensor]:
            pairs = zip(values_for(worker), self.replica.variables, strict=True)
            return [tf.cast(values.reshape(v.shape), v.dtype) for values, v in pairs]

        tensors, workers = self.send_tensors(tensors_for)
        if not workers:
            return None
        return ReceivedSum([np.ravel(tf.cast(tensor, tf.float32)) for tensor in tensors], workers)

    def send_tensors(self, tensors_for: TensorsFor) -> tuple[list[Tensor], Sequence[int]]:
        """Send these tensors as updates. Return what arrives, and whose sum that should be."""
        if not self.exchange:
            return [], []
        return self.exchange.sum_tensors(tensors_for(self.world.rank)), range(self.workers)

    def without_communication(self) -> Trainer:
        return Independent(self.context)

    @contextmanager
    def tracing(self, folder: Path) -> Iterator[None]:
        with tf.profiler.experimental.Profile(str(folder)):
            yield

    def close(self) -> None:
        if self.exchange:
            self.exchange.disconnect()


class Independent(Strategy):
    """No communication, which gives the upper bound for every other strategy."""

    backend = "none"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.replica = context.make_replica()
        self._step = self.replica.compile(self.replica.train)

    def step(self, step: Step) -> StepResult:
        return self._step(step.batches[0])
