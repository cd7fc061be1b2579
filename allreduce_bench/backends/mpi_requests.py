"""Turning a plan's blocking MPI calls into non-blocking ones, with compute before the wait."""

import numpy as np

from allreduce_bench.backends.compute import HostCompute
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.plan import NativePlan


class NonBlockingPlan(NativePlan):
    """A plan whose MPI calls only start, until `add_compute_and_waits` completes them."""

    def __init__(self) -> None:
        super().__init__()
        self._requests: list[Array] = []
        self._divisions: list[tuple[Array, int]] = []

    def mpi(self, name: str, *arguments: object) -> None:
        self._requests.append(np.zeros(1, np.uint64))
        super().mpi(f"MPI_I{name.removeprefix('MPI_').lower()}", *arguments, self._requests[-1])

    def mpi_with_status(self, name: str, *arguments: object) -> None:
        assert name == "MPI_Sendrecv"  # Its non-blocking form is only in MPI 4.
        self.mpi("MPI_Recv", *arguments[5:])
        self.mpi("MPI_Send", *arguments[:5], arguments[-1])

    def divide(self, total: Array, divisor: int) -> None:
        self._divisions.append((total, divisor))

    def add_compute_and_waits(self, compute: HostCompute) -> None:
        poll = NativePlan()  # A test of any one request advances them all.
        poll.mpi_with_status("MPI_Test", self._requests[-1], poll.keep_alive(np.zeros(1, np.intc)))
        compute.add_to(self, poll)
        for request in self._requests:
            super().mpi("MPI_Wait", request, self.status)
        for total, divisor in self._divisions:
            super().divide(total, divisor)
