"""The interface that every backend implements."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from allreduce_bench.backends.buffers import Pool, block_bytes, split_block
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import allocate
from allreduce_bench.world import World

PIPELINED_CALLS = 20  # as in nccl-tests


class InsufficientMemory(Exception):
    """Raised by `prepare`, on every rank, when the case does not fit. The row is `skipped`."""


class Operation(ABC):
    """One case, ready to run.

    `inputs` and `outputs` are flat host arrays, one of each per tensor. A backend whose data
    lives elsewhere copies from them in `write`, and back in `read`.
    """

    loop = "python"  # this and the next three go into the CSV columns of the same names
    algorithm: str | None = None
    buffers: str | None = None
    note: str | None = None
    settling_steps = 0  # the warm-up steps that it needs to reach its steady speed
    # Switches between two alignments of the library's queues, which may differ in speed.
    switch_alignment: Callable[[], None] | None = None

    def __init__(self, case: Case, world: World, block: Array | None = None) -> None:
        self.case = case
        self.world = world
        self.block = allocate(block_bytes(case, world.size)) if block is None else block
        self.inputs, self.outputs = split_block(case, world.rank, world.size, self.block)

    def write(self) -> None:  # noqa: B027
        """Copy `inputs` and `outputs` to wherever the backend keeps its data."""

    @abstractmethod
    def run(self) -> None:
        """Run one step, and return only when it is complete on this rank."""

    def read(self) -> None:  # noqa: B027
        """Copy the last step's results into `outputs`."""

    def use_inputs(self, arrays: Sequence[Array]) -> None:
        """Make `arrays` the inputs of an out-of-place case, without copying if the backend can."""
        for own, array in zip(self.inputs, arrays, strict=True):
            if own is not array:
                own[:] = array

    def run_back_to_back(self, calls: int) -> None:
        for _ in range(calls):
            self.run()

    def make_pool(self, slots: int) -> Pool:
        """Allocate the pool for --rotate, or raise InsufficientMemory on every rank."""
        raise NotImplementedError

    def line_up(self) -> None:
        """Wait at a barrier, so that every rank of the job starts the next step together."""
        self.world.job.barrier()

    @property
    def calls_per_step(self) -> int:
        return PIPELINED_CALLS if self.case.timing == "pipelined" else 1

    def time(self, steps: int) -> Array:
        """Run `steps` steps, each after an untimed barrier, and return this rank's seconds."""
        return self.time_calls(self.calls_per_step, steps)

    def time_calls(self, calls: int, steps: int) -> Array:
        """Run `steps` steps of `calls` calls each, and return the seconds per call of each step."""
        seconds, clock = np.empty(steps), time.perf_counter
        run = self.run if calls == 1 else lambda: self.run_back_to_back(calls)
        for step in range(steps):
            self.line_up()
            start = clock()
            run()
            seconds[step] = (clock() - start) / calls
        return seconds

    def close(self) -> None:  # noqa: B027
        """Free what the garbage collector cannot. Called on every rank."""


class Backend(ABC):
    """A collective library, which turns each case into an `Operation`."""

    device = "cpu"
    # The host memory that it uses, as a multiple of the input and output.
    memory_factor = 1.0
    can_rotate = False  # its operations implement `make_pool`
    # `start` may set this to why the figures will be misleading, with the remedy.
    caveat: str | None = None

    def missing(self, world: World) -> str | None:
        """Return why this backend cannot run at all, and the remedy. Called on every rank."""
        return None

    def library_facts(self, world: World) -> dict[str, str]:
        """Return the libraries and devices in use, under the same keys on every rank."""
        return {}

    def start(self, world: World) -> None:  # noqa: B027
        """Set up the library. Called on every rank before this backend's first case."""

    def unsupported(self, case: Case, world: World) -> str | None:
        """Return why this backend cannot run this case, or None if it can."""
        return None

    @abstractmethod
    def prepare(self, case: Case, world: World) -> Operation:
        """Allocate the buffers of a case, and return its operation. Called on every rank."""

    def stop(self) -> None:  # noqa: B027
        """Shut down the library. Called on every rank after this backend's last case."""
