"""Messages through MPI."""

import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from mpi4py import MPI

from allreduce_bench import native
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.messages.transport import Transport
from allreduce_bench.comm.plan import Plan, PythonPlan, bind, mpi_address, new_plan
from allreduce_bench.comm.watch import ASKING_SECONDS, Patience

_DATA_TAG, _FAILURE_TAG = 0, 1


class MpiTransport(Transport):
    # Under the eager limit of Open MPI's TCP transport: a larger message first waits for a
    # go-ahead, which queues behind the data flowing the other way.
    piece_bytes = 60 << 10

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm.Dup()  # so that our messages cannot meet anyone else's
        self._requests: list[Array] = []
        self._idle_requests: list[Array] = []
        self._farewells: list[MPI.Request] = []

    def new_plan(self) -> Plan:
        return new_plan()

    def start_send(self, plan: Plan, data: Array, peer: int) -> Array:
        return self._start(plan, "MPI_Isend", data, peer)

    def start_receive(self, plan: Plan, data: Array, peer: int) -> Array:
        return self._start(plan, "MPI_Irecv", data, peer)

    def _start(self, plan: Plan, name: str, data: Array, peer: int) -> Array:
        if not self._idle_requests:
            self._requests.append(np.zeros(1, np.uint64))
            self._idle_requests.append(self._requests[-1])
        request = self._idle_requests.pop()
        plan.mpi(name, data, data.nbytes, MPI.BYTE, peer, _DATA_TAG, self._comm, request)
        return request

    def wait(self, plan: Plan, request: Array, peer: int, patience: Patience) -> None:
        test = mpi_address("MPI_Test")
        if isinstance(plan, PythonPlan):
            done = np.zeros(1, np.intc)
            plan.python(
                partial(_wait, bind(test, request, done, plan.status), done, peer, patience)
            )
        else:
            plan.c(native.extension.wait_for_request, patience, test, request, plan.status, peer)
        self._idle_requests.append(request)

    def heard_failure(self) -> str | None:
        message = self._comm.improbe(tag=_FAILURE_TAG)
        return message.recv() if message else None

    def abandon(self, failure: str, peers: Iterable[int]) -> None:
        """The communicator is never freed: another that took its place would get its messages."""
        self._farewells = [self._comm.isend(failure, peer, _FAILURE_TAG) for peer in peers]
        deadline = time.monotonic() + 0.5
        while not MPI.Request.Testall(self._farewells) and time.monotonic() < deadline:
            time.sleep(0.001)

    def close(self) -> None:
        if not MPI.Is_finalized():
            self._comm.Free()


def _wait(test: Callable[[], None], done: Array, peer: int, patience: Patience) -> None:
    """native/waiting.c's wait_for_request."""
    start, last_asked = time.monotonic(), 0.0
    while True:
        for _ in range(8):
            test()
            if done[0]:
                return
        waited = time.monotonic() - start
        if waited - last_asked > ASKING_SECONDS:
            patience.ask(peer, last_asked := waited)
        if waited >= patience.awake_seconds:
            time.sleep(min(0.002, 0.0002 + waited / 32))
