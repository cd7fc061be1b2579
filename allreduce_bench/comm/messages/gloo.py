"""Messages through torch.distributed's Gloo."""

import ctypes
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import product
from typing import Any

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.errors import CommunicatorError
from allreduce_bench.comm.memory import address
from allreduce_bench.comm.messages.transport import Transport
from allreduce_bench.comm.plan import Plan, PythonPlan
from allreduce_bench.comm.watch import ASKING_SECONDS, Patience
from allreduce_bench.frameworks.torch import load_torch
from allreduce_bench.world.torch import new_gloo

_DATA_TAG, _FAREWELL_TAG, _UNUSED_TAG = 0, 1, 2
_FAREWELL_SECONDS = 3


class GlooTransport(Transport):
    piece_bytes = 256 << 10

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._torch, self._store = load_torch(), store
        self._gloo = new_gloo(store, rank, size)
        self._rank, self._size = rank, size
        self._partners: set[int] = set()
        # Nothing interrupts one of Gloo's waits, so another thread makes them.
        self._waiter = futures.ThreadPoolExecutor(1)

    def new_plan(self) -> Plan:
        return PythonPlan()

    def start_send(self, plan: Plan, data: Array, peer: int) -> list[Any]:
        return self._start(plan, self._gloo.send, data, peer)

    def start_receive(self, plan: Plan, data: Array, peer: int) -> list[Any]:
        return self._start(plan, self._gloo.recv, data, peer)

    def _start(self, plan: Plan, transfer: Callable[..., Any], data: Array, peer: int) -> list[Any]:
        assert isinstance(plan, PythonPlan)
        self._partners.add(peer)
        memory = (ctypes.c_char * data.nbytes).from_address(address(data))  # even if read-only
        tensors, works = [self._torch.frombuffer(memory, dtype=self._torch.uint8)], []
        plan.python(lambda: works.append(self._with(peer, transfer, tensors, peer, _DATA_TAG)))
        return works

    def wait(self, plan: Plan, request: list[Any], peer: int, patience: Patience) -> None:
        assert isinstance(plan, PythonPlan)
        plan.python(partial(self._wait, request, peer, patience))

    def _wait(self, works: list[Any], peer: int, patience: Patience) -> None:
        start, waiting = time.monotonic(), self._waiter.submit(works.pop().wait)
        while futures.wait([waiting], ASKING_SECONDS).not_done:
            patience.ask(peer, time.monotonic() - start)
        self._with(peer, waiting.result)

    def _with(self, peer: int, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except RuntimeError as error:
            raise CommunicatorError(
                f"rank {self._rank} lost its connection to rank {peer}, which has ended, given up "
                "or closed the communicator. Look there for the cause"
            ) from error

    def abandon(self, failure: str, peers: Iterable[int]) -> None:
        """A wait that times out is the one thing that makes Gloo close all its connections."""
        for peer in set(range(self._size)) - {self._rank}:
            with suppress(RuntimeError):
                never = self._gloo.recv([self._torch.zeros(1)], peer, _UNUSED_TAG)
                never.wait(timedelta(milliseconds=1))
        self._waiter.shutdown(wait=False)

    def close(self) -> None:
        """Hanging up drops what is still on its way, so first give the peers time to finish."""
        deadline, farewells = time.monotonic() + _FAREWELL_SECONDS, []
        for peer, transfer in product(self._partners, (self._gloo.send, self._gloo.recv)):
            with suppress(RuntimeError):
                farewells.append(transfer([self._torch.zeros(1)], peer, _FAREWELL_TAG))
        for farewell in farewells:
            with suppress(RuntimeError):
                farewell.wait(timedelta(seconds=max(0.001, deadline - time.monotonic())))
        self._waiter.shutdown(wait=False)
        del self._gloo
