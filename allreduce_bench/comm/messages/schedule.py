"""The operations in which a point-to-point algorithm is written."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.messages.transport import Transport
from allreduce_bench.comm.plan import Plan
from allreduce_bench.comm.waiting import WaitPolicy

SCRATCH_BYTES = 8 << 20
MAX_IN_FLIGHT = 16  # pieces

Pending = tuple[object, int] | None  # a request and its peer; an empty message is not sent


class SendRecv(NamedTuple):
    """A send and a receive, and what to do once both have finished."""

    outgoing: Array
    to: int
    incoming: Array
    sender: int
    then: Callable[[], None] | None = None


class Schedule:
    """Records one rank's sends, receives and reductions in a plan, which runs them later.

    The algorithm sees only `members`, numbered from 0. A peer's number wraps around.
    """

    def __init__(
        self,
        plan: Plan,
        transport: Transport,
        wait_policy: WaitPolicy,
        scratch: Array,
        rank: int,
        members: Sequence[int],
        op: str,
    ) -> None:
        self.plan, self.piece_bytes = plan, transport.piece_bytes
        self.rank, self.size = members.index(rank), len(members)
        self.copy = plan.copy
        self._transport, self._wait_policy, self._scratch = transport, wait_policy, scratch
        self._members, self._op = members, op

    def combine(self, a: Array, b: Array, out: Array) -> None:
        """Reduce `a` and `b` into `out`, with the call's op."""
        self.plan.combine(self._op, a, b, out)

    def scratch(self, like: Array, offset: int = 0) -> Array:
        """Return an array of this size and dtype, `offset` elements into the scratch buffer."""
        return self._scratch.view(like.dtype)[offset : offset + like.size]

    def slot(self, like: Array, index: int) -> Array:
        """Return one of 2 × MAX_IN_FLIGHT areas of the scratch buffer that each hold a piece."""
        return self.scratch(like, index * (self.piece_bytes // like.itemsize))

    def start_send(self, data: Array, peer: int) -> Pending:
        return self._start(self._transport.start_send, data, peer)

    def start_receive(self, data: Array, peer: int) -> Pending:
        return self._start(self._transport.start_receive, data, peer)

    def _start(
        self, start: Callable[[Plan, Array, int], object], data: Array, peer: int
    ) -> Pending:
        """Start a send or a receive, unless it is empty."""
        rank = self._members[peer % self.size]
        return (start(self.plan, data, rank), rank) if data.size else None

    def wait(self, *pending: Pending) -> None:
        for request, rank in filter(None, pending):
            self._transport.wait(self.plan, request, rank, self._wait_policy)

    def send(self, data: Array, peer: int) -> None:
        self.wait(self.start_send(data, peer))

    def receive(self, data: Array, peer: int) -> Array:
        self.wait(self.start_receive(data, peer))
        return data

    def sendrecv(self, outgoing: Array, incoming: Array, peer: int) -> Array:
        self.pipeline([SendRecv(outgoing, peer, incoming, peer)], 1)
        return incoming

    def pipeline(self, steps: Iterable[SendRecv], depth: int) -> None:
        """Run the steps, `depth` at a time. Step i may use the result of step i − depth."""
        in_flight: deque[tuple[Pending, Pending, SendRecv]] = deque()

        def finish_oldest() -> None:
            receiving, sending, step = in_flight.popleft()
            self.wait(receiving, sending)
            if step.then:
                step.then()

        for step in steps:
            if len(in_flight) == depth:
                finish_oldest()
            receiving = self.start_receive(step.incoming, step.sender)
            in_flight.append((receiving, self.start_send(step.outgoing, step.to), step))
        while in_flight:
            finish_oldest()
