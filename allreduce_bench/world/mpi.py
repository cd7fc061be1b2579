"""A World over an MPI communicator."""

import time
from dataclasses import replace
from typing import Literal, TypeVar

import numpy as np
from mpi4py import MPI

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.frameworks.mpi_library import thread_level_in_force
from allreduce_bench.host.facts import RankFacts
from allreduce_bench.rendezvous.launchers import Launcher
from allreduce_bench.units import GIB
from allreduce_bench.world.base import World
from allreduce_bench.world.progress import Progress

T = TypeVar("T")


def wait_asleep(request: MPI.Request) -> None:
    """MPI's own waits spin. This sleeps, for longer the longer it has waited."""
    start = time.monotonic()
    while not any(request.Test() for _ in range(4)):
        time.sleep(min(0.005, (time.monotonic() - start) / 20))


def with_mpi_host(facts: RankFacts, comm: MPI.Intracomm) -> RankFacts:
    """Containers of one name on one machine are still two hosts if MPI keeps them apart."""
    shared = comm.Split_type(MPI.COMM_TYPE_SHARED, comm.rank)
    first = shared.bcast(comm.rank)
    shared.Free()
    return replace(facts, host_id=f"{facts.host_id} {first}")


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
        self.comm = comm
        super().__init__(comm.rank, comm.size, launcher, facts, progress, parent)

    @property
    def thread_level(self) -> str:
        return thread_level_in_force()

    def barrier(self) -> None:
        self.arrive()
        self.comm.Barrier()

    def sleeping_barrier(self) -> None:
        self.arrive()
        wait_asleep(self.comm.Ibarrier())

    def allgather(self, value: T) -> list[T]:
        self.arrive()
        return self.comm.allgather(value)

    def gather(self, value: T) -> list[T]:
        self.arrive()
        return self.comm.gather(value) or []

    def broadcast(self, value: T) -> T:
        self.arrive()
        received: T = self.comm.bcast(value)
        return received

    def broadcast_array(self, values: Array) -> None:
        self.arrive()
        raw = values.view(np.uint8)
        for start in range(0, raw.size, GIB):  # MPI's counts are 32-bit
            self.comm.Bcast(raw[start : start + GIB])

    def reduce(self, values: Array, op: Literal["max", "sum"]) -> Array:
        self.arrive()
        result = np.empty_like(values)
        self.comm.Allreduce(values, result, MPI.MAX if op == "max" else MPI.SUM)
        return result

    def split(self, color: int | None) -> "MpiWorld | None":
        self.arrive()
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
