"""What a backend must offer."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from allreduce_bench.backends.buffers import block_bytes, lay_out
from allreduce_bench.backends.pool import Pool
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import allocate
from allreduce_bench.world import World

PIPELINED_CALLS = 20  # as nccl-tests


class NoRoom(Exception):
    """Raised by `prepare`, on every rank, when the case does not fit. The row is `skipped`."""


class Operation(ABC):
    """One case, ready to run.

    `inputs` and `outputs` are flat host arrays, one of each per tensor. A backend whose data
    lives elsewhere copies from them in `write`, and back in `read`.
    """

    loop = "python"
    algorithm: str | None = None
    buffers: str | None = None
    note: str | None = None
    settling_steps = 0  # that it takes to reach its lasting speed
    # Switches between two alignments of the library's queues, which may differ in speed.
    switch_alignment: Callable[[], None] | None = None

    def __init__(self, case: Case, world: World, block: Array | None = None) -> None:
        self.case = case
        self.world = world
        self.block = allocate(block_bytes(case, world.size)) if block is None else block
        self.inputs, self.outputs = lay_out(case, world.rank, world.size, self.block)

    def write(self) -> None:  # noqa: B027
        """Take up what is now in `inputs` and `outputs`."""

    @abstractmethod
    def run(self) -> None:
        """Run one step, and return only when it is complete on this rank."""

    def read(self) -> None:  # noqa: B027
        """Bring the last step's results into `outputs`."""

    def use_inputs(self, arrays: Sequence[Array]) -> None:
        """Make `arrays` the inputs, without copying if the backend can. Out of place only."""
        for own, array in zip(self.inputs, arrays, strict=True):
            if own is not array:
                own[:] = array

    def run_back_to_back(self, calls: int) -> None:
        for _ in range(calls):
            self.run()

    def make_pool(self, slots: int) -> Pool:
        """For a backend that `can_rotate`. May raise NoRoom, on every rank."""
        raise NotImplementedError

    def line_up(self) -> None:
        """Have every rank of the job start the next step together."""
        self.world.job.barrier()

    @property
    def calls_per_step(self) -> int:
        return PIPELINED_CALLS if self.case.timing == "pipelined" else 1

    def time(self, steps: int) -> Array:
        """This rank's seconds for each of `steps` steps. An untimed barrier comes before each."""
        return self.time_calls(self.calls_per_step, steps)

    def time_calls(self, calls: int, steps: int) -> Array:
        """Seconds per call, for `steps` steps of `calls` calls."""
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
    device = "cpu"
    # Host memory used, as a multiple of the input and output.
    memory_factor = 1.0
    can_rotate = False
    # Set by `start`: what will make its figures mislead, with the remedy.
    caveat: str | None = None

    def missing(self, world: World) -> str | None:
        """What keeps this backend from running at all, with the remedy. Called on every rank."""
        return None

    def library_facts(self, world: World) -> dict[str, str]:
        """What it runs on that no package's version tells. The same keys on every rank."""
        return {}

    def start(self, world: World) -> None:  # noqa: B027
        """Called on every rank before this backend's first case."""

    def unsupported(self, case: Case, world: World) -> str | None:
        """Why this backend lacks this case, if it does."""
        return None

    @abstractmethod
    def prepare(self, case: Case, world: World) -> Operation: ...

    def stop(self) -> None:  # noqa: B027
        """Called on every rank after this backend's last case."""
