"""What the timed loop needs of a framework. It sees steps and arrays, never the framework's own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, SupportsFloat

from allreduce_bench.backends.registry import default_training_backend
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.results.findings import Finding
from allreduce_bench.world import World
from model_bench.datasets import Dataset, Shape
from model_bench.sampling import Assignment
from model_bench.settings import Settings


class Step(NamedTuple):
    batches: list[Any]  # one for each of this process's workers, in the framework's form
    samples: int


class StepResult(NamedTuple):
    """Either may still be on a device, and reading it then waits for that."""

    loss: SupportsFloat  # this process's weighted part
    computed_at: SupportsFloat  # the wall clock when its gradients were ready


class Received(NamedTuple):
    """What a rank got, which should be the sum of these workers' values."""

    values: list[Array]
    workers: Sequence[int]


@dataclass(frozen=True)
class Configuration:
    """How a trainer ended up working, for the header and the row."""

    backend: str
    input_shape: Shape
    parameter_counts: Sequence[int]
    gradient_itemsize: int = 4
    compression: str = "none"
    fusion: str | None = None
    note: str | None = None
    sequence_length: int | None = None
    precision: str = "fp32"


class Transfer(NamedTuple):
    """A step's all-gathers of weights, or its reductions of gradients, with no training."""

    kind: Literal["gather", "reduce"]
    size_bytes: int
    run: Callable[[], None]


class Trainer(ABC):
    """One model under one strategy. Every method but `step` is called on all ranks together.

    Steps come in intervals: the workers each take the same number, with no other collective
    between them, and then every rank calls `finish_interval`.
    """

    configuration: Configuration

    @property
    @abstractmethod
    def world(self) -> World:
        """The ranks that train together now."""

    @property
    @abstractmethod
    def assignment(self) -> Assignment: ...

    @abstractmethod
    def synthetic_steps(self) -> Iterator[Step]:
        """The same batch for ever."""

    @abstractmethod
    def real_steps(self, samples: Array) -> Iterator[Step]:
        """One pass over these samples of the dataset, in their order."""

    @abstractmethod
    def step(self, step: Step) -> StepResult: ...

    @abstractmethod
    def wait_for_devices(self) -> None: ...

    def finish_interval(self) -> None:  # noqa: B027
        """Leave each worker with the weights that it should have."""

    def staleness(self) -> float | None:
        """The mean number of updates between a pull and its push, in the last interval."""
        return None

    @abstractmethod
    def count_correct(self, step: Step) -> int: ...

    @abstractmethod
    def synchronise(self) -> None:
        """Give every rank the variables and optimizer state of rank 0."""

    @abstractmethod
    def weights(self) -> list[list[Array]]:
        """The trainable weights of each copy that this process holds."""

    def collect(self) -> None:  # noqa: B027
        """Bring state that is held elsewhere into rank 0's snapshot."""

    @abstractmethod
    def snapshot(self) -> list[Array]:
        """This rank's variables and optimizer state. Not collective, nor is `restore`.

        After a step, `collect` comes first.
        """

    @abstractmethod
    def restore(self, values: Sequence[Array]) -> None: ...

    @property
    @abstractmethod
    def steps_taken(self) -> int: ...

    def regroup(self, world: World) -> None:
        """After `close`, go on with these ranks, from their highest step and rank 0's state."""
        raise NotImplementedError("the command line lets only those that have it be resized")

    @abstractmethod
    def send(self, values_of: Callable[[int], list[Array]]) -> Received | None:
        """Pass each worker's values, one flat array per parameter, along the path of its updates.

        The model is left as it was. None on a rank that receives nothing.
        """

    def paused(self) -> AbstractContextManager[object]:
        """Stop the exchange, whose threads would slow what the next two methods measure."""
        return nullcontext()

    def bare_exchange(self, settings: Settings) -> AbstractContextManager[list[Transfer]]:
        """What a step would send with these settings."""
        return nullcontext([])

    @abstractmethod
    def without_communication(self) -> "Trainer":
        """A trainer of the same model that sends nothing."""

    @abstractmethod
    def tracing(self, folder: Path) -> AbstractContextManager[object]: ...

    def close(self) -> None:  # noqa: B027
        """Stop whatever the exchange started."""


class Framework(ABC):
    """A loaded framework, with this rank's threads and devices set."""

    device: str  # CPU or GPU
    threads: int
    gpus: int = 0  # that it could use on this rank, which took one
    to_get_gpus = ""
    packages: Sequence[str]  # whose versions can change its speed
    parameters: Mapping[str, object] = {}  # what else tells this run from others
    caveats: Sequence[Finding] = ()

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def default_backend(self, world: World) -> str:
        return default_training_backend(world, on_gpu=self.device == "GPU")

    def advised_cpu_backend(self, world: World) -> str:
        return default_training_backend(world, on_gpu=False)

    @abstractmethod
    def find_model(self, settings: Settings, data: Dataset | None) -> str:
        """Take the run's final settings, and return the model's proper name. Collective."""

    @abstractmethod
    def make_trainer(self, strategy: str) -> Trainer:
        """Raises MemoryShortfall on every rank if a step plainly cannot fit."""


class MemoryShortfall(Exception):
    """Says what is needed and what is free."""
