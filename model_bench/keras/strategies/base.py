"""What a strategy must offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.world import World
from model_bench.catalog import STRATEGIES
from model_bench.keras.exchange.base import GradientExchange
from model_bench.keras.feeds import Batch
from model_bench.keras.framework import Tensor
from model_bench.keras.replica import Outcome, Replica
from model_bench.sampling import Assignment
from model_bench.settings import Settings

TensorsOf = Callable[[int], list[Tensor]]  # for a worker, a tensor per variable


@dataclass(frozen=True)
class Context:
    settings: Settings
    world: World
    device: str
    make_replica: Callable[[], Replica]


class Strategy(ABC):
    """How updates are shared. KerasTrainer calls it, under the rules of Trainer."""

    backend: str
    replica: Replica
    # Workers apply the sum of all their gradients, so their weights must stay equal.
    sums_gradients = False
    exchange: GradientExchange | None = None

    def __init__(self, context: Context) -> None:
        self.settings, self.world = context.settings, context.world
        self.workers = self.world.size
        self.own_workers: Sequence[int] = [self.world.rank]
        self.devices = [f"{context.device}:0"]  # of those workers

    @property
    def assignment(self) -> Assignment:
        return Assignment(
            self.own_workers, self.workers, self.sums_gradients, self.settings.batch_size
        )

    def synchronise(self) -> None:
        """Give every rank the variables and optimizer state of rank 0."""
        for variable in self.replica.state():
            values = np.array(variable.numpy())
            self.world.broadcast_array(values.reshape(-1))
            variable.assign(values)

    @abstractmethod
    def step(self, batches: list[Batch]) -> Outcome: ...

    def send(self, tensors_of: TensorsOf) -> tuple[list[Tensor], Sequence[int]]:
        """What arrives when workers send these as their updates, and whose sum that should be."""
        if not self.exchange:
            return [], []
        return self.exchange.sum_of(tensors_of(self.world.rank)), range(self.workers)

    def finish(self) -> None:  # noqa: B027
        """End an interval, leaving in each worker's replica the weights that it should have."""

    def collect(self) -> None:  # noqa: B027
        """Bring optimizer state that is held elsewhere into rank 0's replica."""

    def weights(self) -> list[list[Array]]:
        """The trainable weights of each copy that this process holds."""
        return (
            [[variable.numpy() for variable in self.replica.variables]] if self.own_workers else []
        )

    def staleness(self) -> float | None:
        """The mean number of updates made between a pull and its push, in the last interval."""
        return None

    def close(self) -> None:
        if self.exchange:
            self.exchange.disconnect()


def make_strategy(name: str, context: Context) -> Strategy:
    module, _, class_name = STRATEGIES[name].path.partition(":")
    strategy: Strategy = getattr(
        import_module(f"model_bench.keras.strategies.{module}"), class_name
    )(context)
    return strategy
