"""The transport that sends messages through MPI."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from allreduce_bench import native
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.messages.transport import Transport
from allreduce_bench.comm.plan import Plan, PythonPlan, bind, mpi_address, new_plan
from allreduce_bench.comm.waiting import CHECK_INTERVAL_SECONDS, WaitPolicy

_DATA_TAG, _FAILURE_TAG = 0, 1
# Open MPI takes a host's ports in turn for short messages, but MPI_Isend skips every other one. So
# with two ports it uses only one. A persistent send skips none, and costs a little more to start.
_MIN_PERSISTENT_BYTES = 8 << 10


class _Request(NamedTuple):
    handle: Array  # holds the MPI_Request
    is_persistent: bool = False


class MpiTransport(Transport):
    # Under the eager limit of Open MPI's TCP transport: a larger message first waits for a
    # handshake, which queues behind the data flowing the other way.
    piece_bytes = 60 << 10

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm.Dup()  # so that our messages cannot match anyone else's
        self._handles: list[Array] = []  # keeps every MPI_Request alive
        self._idle_handles: list[Array] = []

    def new_plan(self) -> Plan:
        return new_plan()

    def start_send(self, plan: Plan, data: Array, peer: int) -> _Request:
        if data.nbytes < _MIN_PERSISTENT_BYTES:
            return _Request(self._add_request(plan, "MPI_Isend", data, peer))
        handle = self._add_request(plan, "MPI_Send_init", data, peer)
        plan.mpi("MPI_Start", handle)
        return _Request(handle, is_persistent=True)

    def start_receive(self, plan: Plan, data: Array, peer: int) -> _Request:
        return _Request(self._add_request(plan, "MPI_Irecv", data, peer))

    def _add_request(self, plan: Plan, name: str, data: Array, peer: int) -> Array:
        """Add a call of an MPI function that makes a request, and return where it puts that."""
        if not self._idle_handles:
            self._handles.append(np.zeros(1, np.uint64))
            self._idle_handles.append(self._handles[-1])
        handle = self._idle_handles.pop()
        plan.mpi(name, data, data.nbytes, MPI.BYTE, peer, _DATA_TAG, self._comm, handle)
        return handle

    def wait(self, plan: Plan, request: _Request, peer: int, policy: WaitPolicy) -> None:
        test, handle = mpi_address("MPI_Test"), request.handle
        if isinstance(plan, PythonPlan):
            done = np.zeros(1, np.intc)
            poll = bind(test, handle, done, plan.status)
            plan.python(partial(_wait_for_request, poll, done, peer, policy))
        else:
            plan.c(native.extension.wait_for_request, policy, test, handle, plan.status, peer)
        if request.is_persistent:
            plan.mpi("MPI_Request_free", handle)
        self._idle_handles.append(handle)

    def poll_failure(self) -> str | None:
        message = self._comm.improbe(tag=_FAILURE_TAG)
        return message.recv() if message else None

    def abandon(self, failure: str, peers: Iterable[int]) -> None:
        """Send the failure. Never free the communicator: its successor would get its messages."""
        self._failure_sends = [self._comm.isend(failure, peer, _FAILURE_TAG) for peer in peers]
        deadline = time.monotonic() + 0.5
        while not MPI.Request.Testall(self._failure_sends) and time.monotonic() < deadline:
            time.sleep(0.001)

    def close(self) -> None:
        if not MPI.Is_finalized():
            self._comm.Free()


def _wait_for_request(test: Callable[[], None], done: Array, peer: int, policy: WaitPolicy) -> None:
    """Poll until `test` sets `done`, as wait_for_request does in native/wait_policy.c."""
    start, last_checked = time.monotonic(), 0.0
    while True:
        for _ in range(8):
            test()
            if done[0]:
                return
        waited = time.monotonic() - start
        if waited - last_checked > CHECK_INTERVAL_SECONDS:
            policy.check(peer, last_checked := waited)
        if waited >= policy.awake_seconds:
            time.sleep(min(0.002, 0.0002 + waited / 32))
