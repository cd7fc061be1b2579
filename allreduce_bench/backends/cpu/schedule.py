"""The moves that a point-to-point algorithm is written in."""

import numpy as np
from mpi4py import MPI

from allreduce_bench.backends.buffers import allocate
from allreduce_bench.backends.plan import Plan
from allreduce_bench.cases.dtypes import Array

SCRATCH_BYTES = 8 << 20


class Workspace:
    """Memory that an operation's plans point into."""

    def __init__(self) -> None:
        self.scratch = allocate(SCRATCH_BYTES)
        self.requests: list[Array] = []


class Schedule:
    """Records one rank's moves in a plan. Nothing is sent until the plan runs."""

    def __init__(self, plan: Plan, comm: MPI.Intracomm, workspace: Workspace, asleep: bool) -> None:
        self.rank, self.size = comm.rank, comm.size
        self.combine, self.copy = plan.combine, plan.copy
        self._plan = plan
        self._comm = comm
        self._workspace = workspace
        self._wait = plan.wait_asleep if asleep else plan.wait
        self._idle_requests = list(workspace.requests)

    def scratch(self, like: Array, offset: int = 0) -> Array:
        """Room for an array of this size and type, `offset` elements into the scratch buffer."""
        return self._workspace.scratch.view(like.dtype)[offset : offset + like.size]

    def start_send(self, data: Array, peer: int) -> Array:
        return self._start("MPI_Isend", data, peer)

    def start_receive(self, data: Array, peer: int) -> Array:
        return self._start("MPI_Irecv", data, peer)

    def wait(self, *requests: Array) -> None:
        for request in requests:
            self._wait(request)
            self._idle_requests.append(request)

    def send(self, data: Array, peer: int) -> None:
        self.wait(self.start_send(data, peer))

    def receive(self, data: Array, peer: int) -> Array:
        self.wait(self.start_receive(data, peer))
        return data

    def swap(self, outgoing: Array, incoming: Array, peer: int) -> Array:
        self.wait(self.start_receive(incoming, peer), self.start_send(outgoing, peer))
        return incoming

    def _start(self, name: str, data: Array, peer: int) -> Array:
        if not self._idle_requests:
            self._workspace.requests.append(np.zeros(1, np.uint64))
            self._idle_requests.append(self._workspace.requests[-1])
        request = self._idle_requests.pop()
        self._plan.mpi(name, data, data.nbytes, MPI.BYTE, peer, 0, self._comm, request)
        return request


def split(array: Array, parts: int) -> list[Array]:
    """Nearly equal views. Some are empty if there are fewer elements than parts."""
    return [array[array.size * i // parts : array.size * (i + 1) // parts] for i in range(parts)]
