"""The interface of a library that carries messages between ranks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.plan import Plan
from allreduce_bench.comm.waiting import WaitPolicy


class Transport(ABC):
    """Adds sends and receives to plans. Messages arrive in order, and need not fill the receive."""

    piece_bytes: int  # the best size for the pieces of a long message

    @abstractmethod
    def new_plan(self) -> Plan: ...

    @abstractmethod
    def start_send(self, plan: Plan, data: Array, peer: int) -> object: ...

    @abstractmethod
    def start_receive(self, plan: Plan, data: Array, peer: int) -> object: ...

    @abstractmethod
    def wait(self, plan: Plan, request: Any, peer: int, wait_policy: WaitPolicy, /) -> None:
        """Add a wait for a request that `start_send` or `start_receive` returned."""

    def poll_failure(self) -> str | None:
        """Return the failure that a peer's `abandon` sent, if the transport can carry one."""
        return None

    @abstractmethod
    def abandon(self, failure: str, peers: Iterable[int]) -> None:
        """Tell at least these peers that this rank has failed. Call it instead of `close`."""

    @abstractmethod
    def close(self) -> None:
        """Disconnect. This is not collective, and waits for other ranks only briefly, if at all."""
