"""The work that runs between the start of a collective and the wait for it, for --overlap."""

import time
from abc import ABC, abstractmethod
from functools import cache

import numpy as np

from allreduce_bench import native
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import allocate, round_up
from allreduce_bench.comm.plan import NativePlan
from allreduce_bench.devices.arrays import ArrayLibrary
from allreduce_bench.host.limits import largest_cache
from allreduce_bench.units import KIB, MIB

MAX_LOGGED_STEPS = 256
_CACHE_BYTES = 256 * KIB  # which fits in a core's own cache
_MIN_MEMORY_BYTES = 64 * MIB
# On a GPU, a unit is one row of this many floats. The rows of `memory` outgrow every GPU's cache.
_GPU_COLUMNS, _GPU_ROWS = 2048, {"cache": 2048, "memory": 65536}


class Compute(ABC):
    """An amount of work, in units whose time is found by calibration."""

    can_poll = False  # whether it can stop now and then, to let the library make progress

    def __init__(self) -> None:
        self._units, self._polls, self._steps = np.zeros((3, 1), np.uint64)
        self._seconds = np.zeros(MAX_LOGGED_STEPS)

    def choose(self, units: int, polls: int = 0) -> None:
        """Set the work of the next steps, and forget the times of the earlier ones."""
        self._units[0], self._polls[0], self._steps[0] = units, polls, 0

    @property
    def seconds(self) -> Array:
        """How long the work took in each step since `choose`."""
        return self._seconds[: int(self._steps[0])].copy()

    @abstractmethod
    def run(self) -> None: ...


class HostCompute(Compute):
    """Work in C on one core: `cache` and `memory` update an array, and `idle` sleeps."""

    def __init__(self, kind: str, local_ranks: int) -> None:
        super().__init__()
        share_of_cache = round_up(2 * largest_cache() // local_ranks, MIB)
        sizes = {"cache": _CACHE_BYTES, "memory": max(_MIN_MEMORY_BYTES, share_of_cache), "idle": 0}
        self._values, self._position = _touched_floats(sizes[kind]), np.zeros(1, np.uint64)
        self._alone = NativePlan()
        self.add_to(self._alone, NativePlan())

    def add_to(self, plan: NativePlan, poll: NativePlan) -> None:
        """Add the work to a plan. `poll` is what it runs when it stops."""
        self._poll, self.can_poll = poll, bool(len(poll))
        work = (self._units, self._polls, self._values, self._values.size, self._position)
        log = (self._seconds, self._seconds.size, self._steps)
        plan.c(native.extension.run_compute, *work, *poll.table(), *log)

    def run(self) -> None:
        self._alone.run()


@cache
def _touched_floats(size_bytes: int) -> Array:
    values = allocate(size_bytes).view(np.float32)
    values[:] = 1
    return values


class GpuCompute(Compute):
    """Work on the array library's stream: `cache` multiplies matrices, and `memory` scales one."""

    def __init__(self, kind: str, library: ArrayLibrary) -> None:
        super().__init__()
        self._kind, self._library = kind, library
        self._rows = library.ones(_GPU_ROWS[kind], _GPU_COLUMNS)
        self.choose(1)
        self.run()  # The first call compiles or loads its kernel.
        self.choose(0)

    def run(self) -> None:
        start, units = time.perf_counter(), int(self._units[0])
        for done in range(0, units, len(self._rows)):
            rows = self._rows[: units - done]
            if self._kind == "cache":
                _ = rows @ self._rows
            else:
                rows *= -1
        self._library.wait()
        self._seconds[int(self._steps[0]) % self._seconds.size] = time.perf_counter() - start
        self._steps += 1
