"""The collectives other than all-reduce, over point-to-point messages, for two ranks or more."""

from collections.abc import Iterator
from functools import partial

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import split
from allreduce_bench.comm.messages.allreduce import binomial_tree
from allreduce_bench.comm.messages.schedule import MAX_IN_FLIGHT, Pending, Schedule, SendRecv


def broadcast(s: Schedule, data: Array, root: int, is_tree: bool) -> None:
    """Forward the root's data down a tree or a chain, a piece at a time."""
    parent, children = _parent_and_children(s, root, is_tree)
    pieces = split(data, _piece_count(s, data))
    sends = _SendQueue(s)
    for piece, _ in _receive_pieces(s, pieces, [] if parent is None else [parent], in_slots=False):
        sends.send(piece, *reversed(children))
    sends.wait_for_all()


def reduce(s: Schedule, source: Array, result: Array, root: int, is_tree: bool) -> None:
    """Reduce along a tree or a chain. Only the root's `result` is written."""
    parent, children = _parent_and_children(s, root, is_tree)
    count = _piece_count(s, source)
    results, sends = split(result, count), _SendQueue(s)
    arrivals = _receive_pieces(s, split(source, count), children, in_slots=True)
    for index, (current, terms) in enumerate(arrivals):
        sends.wait_for_room()  # which frees the slot that the total goes in
        total = results[index] if parent is None else s.slot(current, index % MAX_IN_FLIGHT)
        for term in terms:
            s.combine(current, term, total)
            current = total
        if parent is not None:
            sends.send(current, parent)
    sends.wait_for_all()


def allgather(s: Schedule, source: Array, results: list[Array]) -> None:
    """Pass the chunks once round a ring. `results` has the place for each rank's."""
    pieces = _piece_count(s, source)
    chunks = [split(chunk, pieces) for chunk in results]
    s.copy(source, results[s.rank])
    steps = (
        SendRecv(outgoing, s.rank + 1, incoming, s.rank - 1)
        for step in range(s.size - 1)
        for outgoing, incoming in zip(chunks[s.rank - step], chunks[s.rank - step - 1], strict=True)
    )
    s.pipeline(steps, min(pieces, MAX_IN_FLIGHT))


def reduce_scatter(s: Schedule, source: Array, result: Array) -> None:
    """Sum the chunks once round a ring, as many pieces at a time as there are slots for."""
    depth = min(_piece_count(s, result), MAX_IN_FLIGHT)
    batches = -(-_piece_count(s, result) // depth)
    results = split(result, batches * depth)
    chunks = [split(chunk, batches * depth) for chunk in split(source, s.size)]

    def steps(first: int) -> Iterator[SendRecv]:
        current = chunks[s.rank - 1][first : first + depth]
        for step in range(s.size - 1):
            turn = first // depth * (s.size - 1) + step
            for lane in range(depth):
                own = chunks[s.rank - step - 2][first + lane]
                term = s.slot(own, turn % 2 * depth + lane)
                total = results[first + lane] if step == s.size - 2 else term
                add = partial(s.combine, own, term, total)
                yield SendRecv(current[lane], s.rank + 1, term, s.rank - 1, add)
                current[lane] = total

    s.pipeline((one for first in range(0, len(results), depth) for one in steps(first)), depth)


def alltoall(s: Schedule, source: Array, result: Array, is_in_place: bool) -> None:
    """Exchange chunks between every two ranks, in turns in which no rank has two partners."""
    sources, results = split(source, s.size), split(result, s.size)
    pieces = _piece_count(s, sources[0])
    s.copy(sources[s.rank], results[s.rank])
    swaps = (
        (peer, *pair)
        for peer in ((turn - s.rank) % s.size for turn in range(s.size))
        if peer != s.rank
        for pair in zip(split(sources[peer], pieces), split(results[peer], pieces), strict=True)
    )

    def make_step(number: int, peer: int, outgoing: Array, target: Array) -> SendRecv:
        incoming = s.slot(target, number % MAX_IN_FLIGHT) if is_in_place else target
        return SendRecv(outgoing, peer, incoming, peer, partial(s.copy, incoming, target))

    s.pipeline((make_step(number, *swap) for number, swap in enumerate(swaps)), MAX_IN_FLIGHT)


def alltoallv(s: Schedule, sources: list[Array], results: list[Array]) -> None:
    """Exchange chunks of any sizes, all at the same relative pace.

    So the busiest rank's port is in use from the first piece to the last. Both ends of a piece
    give it the same place in one order, which keeps them from waiting for each other in a circle.
    """
    s.copy(sources[s.rank], results[s.rank])
    nothing, steps = sources[0][:0], []
    for distance in range(1, s.size):
        to, sender = (s.rank + distance) % s.size, (s.rank - distance) % s.size
        for chunk, source in ((sources[to], s.rank), (results[sender], sender)):
            pieces = split(chunk, _piece_count(s, chunk))
            for number, piece in enumerate(pieces):
                outgoing, incoming = (piece, nothing) if source == s.rank else (nothing, piece)
                place = number / len(pieces), distance, source
                steps.append((place, SendRecv(outgoing, to, incoming, sender)))
    s.pipeline((step for _, step in sorted(steps, key=lambda one: one[0])), 2 * MAX_IN_FLIGHT)


def _piece_count(s: Schedule, array: Array) -> int:
    return -(-array.nbytes // s.piece_bytes)


def _parent_and_children(s: Schedule, root: int, is_tree: bool) -> tuple[int | None, list[int]]:
    """Return this rank's parent and children in a binomial tree or a chain from `root`."""
    # A tree has the fewest hops, which suits one piece. In a chain, no rank sends a byte twice.
    if is_tree:
        return binomial_tree(s, root)
    position = (s.rank - root) % s.size
    return s.rank - 1 if position else None, [s.rank + 1] if position + 1 < s.size else []


def _receive_pieces(
    s: Schedule, pieces: list[Array], senders: list[int], in_slots: bool
) -> Iterator[tuple[Array, list[Array]]]:
    """Yield each piece and every sender's copy of it, once those have arrived.

    They are received into the piece itself or, with `in_slots`, into the upper scratch slots.
    """
    ahead = max(1, MAX_IN_FLIGHT // max(1, len(senders)))
    in_flight: list[tuple[list[Array], list[Pending]]] = []
    for index in range(len(pieces) + ahead):
        if index >= ahead:
            arrived, pending = in_flight[index - ahead]
            s.wait(*pending)
            yield pieces[index - ahead], arrived
        if index < len(pieces):
            first = MAX_IN_FLIGHT + index % ahead * len(senders)
            buffers = [
                s.slot(pieces[index], first + number) if in_slots else pieces[index]
                for number in range(len(senders))
            ]
            in_flight.append((buffers, [*map(s.start_receive, buffers, senders)]))


class _SendQueue:
    """The sends in progress, of at most MAX_IN_FLIGHT pieces."""

    def __init__(self, s: Schedule) -> None:
        self._s = s
        self._in_flight: list[list[Pending]] = []

    def wait_for_room(self) -> None:
        if len(self._in_flight) == MAX_IN_FLIGHT:
            self._s.wait(*self._in_flight.pop(0))

    def send(self, piece: Array, *peers: int) -> None:
        self.wait_for_room()
        self._in_flight.append([self._s.start_send(piece, peer) for peer in peers])

    def wait_for_all(self) -> None:
        self._s.wait(*(pending for piece in self._in_flight for pending in piece))
