"""A World over an MPI communicator."""

import time
from typing import Literal, cast

import numpy as np
from mpi4py import MPI

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.frameworks.mpi_library import current_thread_level
from allreduce_bench.host.facts import RankFacts
from allreduce_bench.rendezvous.launchers import Launcher
from allreduce_bench.units import GIB
from allreduce_bench.world.base import T, World
from allreduce_bench.world.progress import Progress


def wait_without_spinning(request: MPI.Request) -> None:
    """Wait as `request.Wait()` does, but sleep between tests, for longer as the wait goes on."""
    start = time.monotonic()
    while not any(request.Test() for _ in range(4)):
        time.sleep(min(0.005, (time.monotonic() - start) / 20))


class MpiWorld(World):
    comm: MPI.Intracomm

    def __init__(
        self,
        comm: MPI.Intracomm,
        launcher: Launcher,
        facts: RankFacts,
        progress: Progress,
        parent: World | None = None,
    ) -> None:
        self.comm, self.thread_level = comm, current_thread_level()
        super().__init__(comm.rank, comm.size, launcher, facts, progress, parent)

    def barrier(self) -> None:
        self.count_arrival()
        self.comm.Barrier()

    def sleeping_barrier(self) -> None:
        self.count_arrival()
        wait_without_spinning(self.comm.Ibarrier())

    def allgather(self, value: T) -> list[T]:
        self.count_arrival()
        return self.comm.allgather(value)

    def gather(self, value: T) -> list[T]:
        self.count_arrival()
        return self.comm.gather(value) or []

    def broadcast(self, value: T) -> T:
        self.count_arrival()
        return cast(T, self.comm.bcast(value))

    def broadcast_array(self, values: Array) -> None:
        self.count_arrival()
        raw = values.view(np.uint8)
        for start in range(0, raw.size, GIB):  # MPI's counts are 32-bit
            self.comm.Bcast(raw[start : start + GIB])

    def reduce(self, values: Array, op: Literal["max", "sum"]) -> Array:
        self.count_arrival()
        result = np.empty_like(values)
        self.comm.Allreduce(values, result, MPI.MAX if op == "max" else MPI.SUM)
        return result

    def split(self, color: int | None) -> "MpiWorld | None":
        self.count_arrival()
        comm = self.comm.Split(MPI.UNDEFINED if color is None else color, self.rank)
        if color is None:
            return None
        facts = self.facts[self.rank]
        return MpiWorld(MPI.Intracomm(comm), self.launcher, facts, self.progress, self)

    def close(self) -> None:
        self.comm.Free()

    def leave(self) -> None:
        if not MPI.Is_finalized():
            self.close()
            MPI.Finalize()

    def abort(self, exit_code: int) -> None:
        if not MPI.Is_finalized():
            MPI.COMM_WORLD.Abort(exit_code)
