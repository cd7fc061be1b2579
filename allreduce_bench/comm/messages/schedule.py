"""The moves that a point-to-point algorithm is written in."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.messages.transport import Request, Transport
from allreduce_bench.comm.plan import Plan
from allreduce_bench.comm.watch import Patience

SCRATCH_BYTES = 8 << 20
PIECES_IN_FLIGHT = 16

Pending = tuple[Request, int] | None  # None for an empty message, which is not sent


class Transfer(NamedTuple):
    """A send and a receive, and what to do once both are over."""

    outgoing: Array
    to: int
    incoming: Array
    sender: int
    then: Callable[[], None] | None = None


class Schedule:
    """Records one rank's moves in a plan. Nothing is sent until the plan runs.

    The algorithm sees only `members`, numbered from 0.
    """

    def __init__(
        self,
        plan: Plan,
        transport: Transport,
        patience: Patience,
        scratch: Array,
        rank: int,
        members: Sequence[int],
        op: str,
    ) -> None:
        self.plan, self.piece_bytes = plan, transport.piece_bytes
        self.rank, self.size = members.index(rank), len(members)
        self.copy = plan.copy
        self._transport, self._patience, self._scratch = transport, patience, scratch
        self._members, self._op = members, op

    def combine(self, a: Array, b: Array, out: Array) -> None:
        self.plan.combine(self._op, a, b, out)

    def scratch(self, like: Array, offset: int = 0) -> Array:
        """Room for an array of this size and type, `offset` elements into the scratch buffer."""
        return self._scratch.view(like.dtype)[offset : offset + like.size]

    def slot(self, like: Array, index: int) -> Array:
        """One of 2 × PIECES_IN_FLIGHT places for a piece."""
        return self.scratch(like, index * (self.piece_bytes // like.itemsize))

    def start_send(self, data: Array, peer: int) -> Pending:
        return self._start(self._transport.start_send, data, peer)

    def start_receive(self, data: Array, peer: int) -> Pending:
        return self._start(self._transport.start_receive, data, peer)

    def _start(
        self, start: Callable[[Plan, Array, int], Request], data: Array, peer: int
    ) -> Pending:
        rank = self._members[peer % self.size]
        return (start(self.plan, data, rank), rank) if data.size else None

    def wait(self, *pending: Pending) -> None:
        for request, rank in filter(None, pending):
            self._transport.wait(self.plan, request, rank, self._patience)

    def send(self, data: Array, peer: int) -> None:
        self.wait(self.start_send(data, peer))

    def receive(self, data: Array, peer: int) -> Array:
        self.wait(self.start_receive(data, peer))
        return data

    def swap(self, outgoing: Array, incoming: Array, peer: int) -> Array:
        self.pipeline([Transfer(outgoing, peer, incoming, peer)], 1)
        return incoming

    def pipeline(self, transfers: Iterable[Transfer], depth: int) -> None:
        """Keep `depth` under way. Each may use what the one that many before it has left."""
        under_way: deque[tuple[Pending, Pending, Transfer]] = deque()

        def finish_oldest() -> None:
            receiving, sending, transfer = under_way.popleft()
            self.wait(receiving, sending)
            if transfer.then:
                transfer.then()

        for transfer in transfers:
            if len(under_way) == depth:
                finish_oldest()
            receiving = self.start_receive(transfer.incoming, transfer.sender)
            under_way.append((receiving, self.start_send(transfer.outgoing, transfer.to), transfer))
        while under_way:
            finish_oldest()
