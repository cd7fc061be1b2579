"""The interface that every backend implements."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from allreduce_bench.backends.buffers import Step, block_bytes, own_counts, split_block
from allreduce_bench.backends.compute import Compute, GpuCompute, HostCompute
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import allocate
from allreduce_bench.devices.arrays import NUMPY, ArrayLibrary
from allreduce_bench.world import World


class InsufficientMemory(Exception):
    """Raised by `prepare`, on every rank, when the case does not fit. The row is `skipped`."""


class Operation(ABC):
    """One case, ready to run.

    `inputs` and `outputs` are flat arrays, one of each per tensor, in the memory that
    `allocate_block` gives. A backend whose data lives elsewhere copies from them in `write`, and
    back in `read`.
    """

    loop = "python"  # this and the next three go into the CSV columns of the same names
    algorithm: str | None = None
    buffers: str | None = None
    note: str | None = None
    settling_steps = 0  # the warm-up steps that it needs to reach its steady speed
    # Switches between two alignments of the library's queues, which may differ in speed.
    switch_alignment: Callable[[], None] | None = None
    array_library: ArrayLibrary = NUMPY  # reads and writes the memory of `allocate_block`

    def __init__(self, case: Case, world: World, block: Array | None = None) -> None:
        self.case = case
        self.world = world
        self.block = self.allocate_block(block_bytes(case, world.size)) if block is None else block
        self.inputs, self.outputs = split_block(case, world.rank, world.size, self.block)

    @cached_property
    def compute(self) -> Compute:
        """The work between `start` and `wait`, for a case that has any. It begins with none."""
        assert self.case.compute
        if self.array_library is NUMPY or self.case.compute == "idle":
            return HostCompute(self.case.compute, self.world.job.local_size)
        try:
            return GpuCompute(self.case.compute, self.array_library)
        except (ImportError, MemoryError, RuntimeError) as error:  # as when cuBLAS is missing
            raise InsufficientMemory(f"the GPU cannot run the compute: {error}") from error

    def counts_by_rank(self, tensor: int) -> tuple[Array, Array]:
        """Return the elements of an alltoallv's tensor that go to each rank, and come from each."""
        return own_counts(self.case, self.case.counts[tensor], self.world.rank, self.world.size)

    def allocate_block(self, size_bytes: int) -> Array:
        """Return bytes that last until `close`, or raise InsufficientMemory on every rank."""
        return allocate(size_bytes)

    @property
    def keeps_data_elsewhere(self) -> bool:
        """Whether `inputs` and `outputs` are only copies, which it is no use to overwrite."""
        return type(self).write is not Operation.write or type(self).read is not Operation.read

    def write(self) -> None:  # noqa: B027
        """Copy `inputs` and `outputs` to wherever the backend keeps its data."""

    @abstractmethod
    def run(self) -> None:
        """Run one step, and return only when it is complete on this rank."""

    def start(self) -> None:
        """Begin one step, and return as soon as the library allows. See `Backend.can_overlap`."""
        raise NotImplementedError

    def wait(self) -> None:
        """Return when the step that was started is complete on this rank."""
        raise NotImplementedError

    def run_as_timed(self) -> None:
        """Run one step in the way that it is timed: with the case's compute, if it has any."""
        if not self.case.compute:
            self.run_back_to_back(1) if self.case.timing == "pipelined" else self.run()
            return
        self.start()
        self.compute.run()
        self.wait()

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

    def make_step_on(self, blocks: Sequence[Array]) -> Step:
        """Return a function that runs the collective on each block in turn, and waits for all.

        The blocks are laid out like the operation's own.
        """
        raise NotImplementedError

    def line_up(self) -> None:
        """Wait at a barrier, so that every rank of the job starts the next step together."""
        self.world.job.barrier()

    @property
    def calls_per_step(self) -> int:
        return self.case.calls_per_step

    def time(self, steps: int) -> Array:
        """Run `steps` steps, each after an untimed barrier, and return this rank's seconds."""
        return self.time_calls(self.calls_per_step, steps)

    def time_calls(self, calls: int, steps: int) -> Array:
        """Run `steps` steps of `calls` calls each, and return the seconds per call of each step."""
        run = self.run if calls == 1 else lambda: self.run_back_to_back(calls)
        return self._time_in_python(self.run_as_timed if self.case.compute else run, steps) / calls

    def time_on(self, blocks: Sequence[Array]) -> float:
        """Run one step with a call on each of these blocks, and return the seconds per call."""
        return float(self._time_in_python(self.make_step_on(blocks), 1)[0]) / self.calls_per_step

    def _time_in_python(self, run: Step, steps: int) -> Array:
        seconds, clock = np.empty(steps), time.perf_counter
        for step in range(steps):
            self.line_up()
            start = clock()
            run()
            seconds[step] = clock() - start
        return seconds

    def close(self) -> None:  # noqa: B027
        """Free what the garbage collector cannot. Called on every rank."""


class Backend(ABC):
    """A collective library, which turns each case into an `Operation`."""

    device = "cpu"
    # The host memory that it uses, as a multiple of the input and output.
    memory_factor = 1.0
    can_rotate = False  # its operations implement `make_step_on`
    can_overlap = False  # its operations implement `start` and `wait`
    has_graphs_and_registration = False  # it takes --graph and --register
    # `start` may set this to what it found or chose, such as the transport, for `parameters`.
    connection: Mapping[str, str] = {}
    # `start` may set this to why the figures will be misleading, with the remedy.
    caveat: str | None = None

    def missing(self, world: World) -> str | None:
        """Return why this backend cannot run at all, and the remedy. Called on every rank."""
        return None

    def library_facts(self, world: World) -> dict[str, str]:
        """Return the libraries and devices in use, under the same keys on every rank."""
        return {}

    def max_gpu_bytes(self, world: World) -> int | None:
        """Return the bytes of buffers that fit on every GPU, if it keeps them there. Collective."""
        return None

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
