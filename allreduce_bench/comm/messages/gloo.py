"""Messages through torch.distributed's Gloo."""

import ctypes
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import product
from typing import TypeVar

import torch
from torch._C._distributed_c10d import Store, Work

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.errors import CommunicatorError
from allreduce_bench.comm.memory import address
from allreduce_bench.comm.messages.transport import Transport
from allreduce_bench.comm.placement import Placement
from allreduce_bench.comm.plan import Plan, PythonPlan
from allreduce_bench.comm.waiting import CHECK_INTERVAL_SECONDS, WaitPolicy
from allreduce_bench.rendezvous.gloo import count_gloo_interfaces, new_gloo_group

T = TypeVar("T")
Works = list[Work]  # a request: it holds a Work from when its plan starts it until the wait
_DATA_TAG, _CLOSE_TAG, _UNUSED_TAG = 0, 1, 2
_CLOSE_SECONDS = 3


class GlooTransport(Transport):
    piece_bytes = 256 << 10

    def __init__(self, store: Store, placement: Placement) -> None:
        self._store = store  # rank 0 may be serving it
        self._rank, self._size, self._placement = placement.rank, placement.size, placement
        self._gloo = new_gloo_group(store, self._rank, self._size)
        self._rails = count_gloo_interfaces()
        self._partners: set[int] = set()
        # Nothing interrupts one of Gloo's waits, so another thread makes them.
        self._waiter = futures.ThreadPoolExecutor(1)

    def new_plan(self) -> Plan:
        return PythonPlan()

    def start_send(self, plan: Plan, data: Array, peer: int) -> Works:
        return self._start(plan, self._gloo.send, data, peer)

    def start_receive(self, plan: Plan, data: Array, peer: int) -> Works:
        return self._start(plan, self._gloo.recv, data, peer)

    def _start(self, plan: Plan, start: Callable[..., Work], data: Array, peer: int) -> Works:
        assert isinstance(plan, PythonPlan)
        self._partners.add(peer)
        memory = (ctypes.c_char * data.nbytes).from_address(address(data))  # even if read-only
        works: Works = []
        tag = self._tag(_DATA_TAG, peer)
        call = partial(start, [torch.frombuffer(memory, dtype=torch.uint8)], peer, tag)
        plan.python(lambda: works.append(self._explain_lost_peer(peer, call)))
        return works

    def _tag(self, kind: int, peer: int) -> int:
        """Return a tag that sends a pair's messages over the rail of its lower rank."""
        rail = self._placement.local_rank_of[min(self._rank, peer)] % self._rails
        return kind * self._rails + rail

    def wait(self, plan: Plan, request: Works, peer: int, policy: WaitPolicy) -> None:
        assert isinstance(plan, PythonPlan)
        plan.python(partial(self._wait, request, peer, policy))

    def _wait(self, works: Works, peer: int, policy: WaitPolicy) -> None:
        start, waiting = time.monotonic(), self._waiter.submit(works.pop().wait)
        while futures.wait([waiting], CHECK_INTERVAL_SECONDS).not_done:
            policy.check(peer, time.monotonic() - start)
        self._explain_lost_peer(peer, waiting.result)

    def _explain_lost_peer(self, peer: int, call: Callable[[], T]) -> T:
        """Return `call()`, and turn an error of Gloo's into one that names the peer."""
        try:
            return call()
        except RuntimeError as error:
            raise CommunicatorError(
                f"rank {self._rank} lost its connection to rank {peer}, which has ended, given up "
                "or closed the communicator. Look there for the cause"
            ) from error

    def abandon(self, failure: str, peers: Iterable[int]) -> None:
        """Close all of Gloo's connections, in the only way there is: by a wait that times out."""
        for peer in set(range(self._size)) - {self._rank}:
            with suppress(RuntimeError):
                never = self._gloo.recv([torch.zeros(1)], peer, self._tag(_UNUSED_TAG, peer))
                never.wait(timedelta(milliseconds=1))
        self._waiter.shutdown(wait=False)

    def close(self) -> None:
        """Give the peers time to finish, then disconnect, which drops messages still in flight."""
        deadline, works = time.monotonic() + _CLOSE_SECONDS, []
        for peer, transfer in product(self._partners, (self._gloo.send, self._gloo.recv)):
            with suppress(RuntimeError):
                works.append(transfer([torch.zeros(1)], peer, self._tag(_CLOSE_TAG, peer)))
        for work in works:
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=max(0.001, deadline - time.monotonic())))
        self._waiter.shutdown(wait=False)
        del self._gloo
