"""What carries messages between ranks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.plan import Plan
from allreduce_bench.comm.watch import Patience

Request = Any


class Transport(ABC):
    """Messages from one rank to another arrive in order. One may be shorter than its receive."""

    piece_bytes: int  # what a long message is best cut into

    @abstractmethod
    def new_plan(self) -> Plan: ...

    @abstractmethod
    def start_send(self, plan: Plan, data: Array, peer: int) -> Request: ...

    @abstractmethod
    def start_receive(self, plan: Plan, data: Array, peer: int) -> Request: ...

    @abstractmethod
    def wait(self, plan: Plan, request: Request, peer: int, patience: Patience) -> None: ...

    def heard_failure(self) -> str | None:
        """What a peer's `abandon` said, if the transport can carry that."""
        return None

    @abstractmethod
    def abandon(self, failure: str, peers: Iterable[int]) -> None:
        """Let at least these peers know that no more will come. Takes the place of `close`."""

    @abstractmethod
    def close(self) -> None:
        """Not collective: it waits for others only briefly, if at all."""
