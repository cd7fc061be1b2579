"""The interface between the timed loop and a framework, in terms of steps and numpy arrays."""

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
    batches: list[Any]  # one for each of this process's workers, in the framework's own type
    samples: int


class StepResult(NamedTuple):
    """A step's loss and timestamp. Either may still be on a device, so reading it may wait."""

    loss: SupportsFloat  # this process's weighted part of the loss
    computed_at: SupportsFloat  # the wall clock when its gradients were ready


class ReceivedSum(NamedTuple):
    """The values that a rank received, and the workers whose sum they should be."""

    values: list[Array]
    workers: Sequence[int]


@dataclass(frozen=True)
class Configuration:
    """What a trainer really uses, for the header and the row."""

    backend: str
    input_shape: Shape
    parameter_counts: Sequence[int]
    gradient_itemsize: int = 4
    compression: str = "none"
    fusion: str | None = None
    note: str | None = None
    sequence_length: int | None = None
    precision: str = "fp32"


class StandaloneTransfer(NamedTuple):
    """A step's all-gathers of weights or reductions of gradients, to run without training."""

    kind: Literal["gather", "reduce"]
    size_bytes: int
    run: Callable[[], None]


class Trainer(ABC):
    """One model under one strategy. Every method but `step` is called on all ranks together.

    Steps come in intervals: the workers each take the same number, with no other collective
    between them, and then every rank calls `finish_interval`.
    """

    configuration: Configuration
    world: World  # the ranks that train together now

    @property
    @abstractmethod
    def assignment(self) -> Assignment: ...

    @abstractmethod
    def synthetic_steps(self) -> Iterator[Step]:
        """Return an endless repetition of one random batch."""

    @abstractmethod
    def real_steps(self, samples: Array) -> Iterator[Step]:
        """Return the steps of one pass over these samples of the dataset, in their order."""

    @abstractmethod
    def step(self, step: Step) -> StepResult:
        """Run the forward pass, the backward pass and the update."""

    @abstractmethod
    def wait_for_devices(self) -> None: ...

    def finish_interval(self) -> None:  # noqa: B027
        """Leave each worker with the weights that it should have."""

    def staleness(self) -> float | None:
        """Return the mean number of updates between a pull and its push, in the last interval."""
        return None

    @abstractmethod
    def count_correct(self, step: Step) -> int:
        """Return how many of the step's samples the model classifies correctly."""

    @abstractmethod
    def broadcast_state(self) -> None:
        """Give every rank the variables and optimizer state of rank 0."""

    @abstractmethod
    def weights(self) -> list[list[Array]]:
        """Return the trainable weights of each copy of the model that this process holds."""

    def gather_state(self) -> None:  # noqa: B027
        """Bring state that other ranks hold into rank 0's snapshot."""

    @abstractmethod
    def snapshot(self) -> list[Array]:
        """Return this rank's variables and optimizer state. After a step, `gather_state` first."""

    @abstractmethod
    def restore(self, values: Sequence[Array]) -> None:
        """Load a snapshot. Like `snapshot`, it is not collective."""

    @property
    @abstractmethod
    def steps_taken(self) -> int: ...

    def regroup(self, world: World) -> None:
        """After `close`, continue with these ranks, from their highest step and rank 0's state."""
        raise NotImplementedError("the command line refuses to resize this strategy")

    @abstractmethod
    def send_known_values(self, values_for: Callable[[int], list[Array]]) -> ReceivedSum | None:
        """Send each worker's values, a flat array per parameter, along the path of its updates.

        The model is left unchanged. Return what arrived, or None on a rank that receives nothing.
        """

    def exchange_paused(self) -> AbstractContextManager[object]:
        """Stop the exchange for the block, as its threads would slow what --explain measures."""
        return nullcontext()

    def standalone_transfers(
        self, settings: Settings
    ) -> AbstractContextManager[list[StandaloneTransfer]]:
        """Provide the transfers that a step would make with these settings."""
        return nullcontext([])

    @abstractmethod
    def without_communication(self) -> "Trainer":
        """Return a trainer of the same model that sends nothing."""

    @abstractmethod
    def tracing(self, folder: Path) -> AbstractContextManager[object]:
        """Write the framework's trace of the block into `folder`."""

    def close(self) -> None:  # noqa: B027
        """Stop whatever the exchange started."""


class Framework(ABC):
    """A loaded framework, with this rank's threads and devices set."""

    device: str  # CPU or GPU
    threads: int
    gpus: int = 0  # how many this rank could use, before it chose one
    gpu_remedy = ""  # what to try if a host's GPU goes unused
    packages: Sequence[str]  # whose versions can change its speed
    parameters: Mapping[str, object] = {}  # added to the rows' `parameters`
    caveats: Sequence[Finding] = ()

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def default_backend(self, world: World) -> str:
        return default_training_backend(world, on_gpu=self.device == "GPU")

    def advised_cpu_backend(self, world: World) -> str:
        """Return the backend that --explain tries as an alternative on CPUs."""
        return default_training_backend(world, on_gpu=False)

    @abstractmethod
    def select_model(self, settings: Settings, data: Dataset | None) -> str:
        """Take the run's final settings, and return the model's canonical name. Collective."""

    @abstractmethod
    def make_trainer(self, strategy: str) -> Trainer:
        """Build the model and its trainer. If a step cannot fit, all raise MemoryShortfall."""


class MemoryShortfall(Exception):
    """A step needs more memory than is free. The message gives both amounts."""
