"""The collectives other than all-reduce, over point-to-point messages, for two ranks or more."""

from collections.abc import Iterator
from functools import partial

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import split
from allreduce_bench.comm.messages.allreduce import binomial_tree
from allreduce_bench.comm.messages.schedule import PIECES_IN_FLIGHT, Pending, Schedule, Transfer


def broadcast(s: Schedule, data: Array, root: int, is_tree: bool) -> None:
    parent, children = _family(s, root, is_tree)
    pieces = split(data, _pieces_in(s, data))
    sends = _Sends(s)
    for piece, _ in _as_they_arrive(s, pieces, [] if parent is None else [parent], in_slots=False):
        sends.start(piece, *reversed(children))
    sends.finish()


def reduce(s: Schedule, source: Array, result: Array, root: int, is_tree: bool) -> None:
    """Only the root's `result` is written."""
    parent, children = _family(s, root, is_tree)
    count = _pieces_in(s, source)
    results, sends = split(result, count), _Sends(s)
    arrivals = _as_they_arrive(s, split(source, count), children, in_slots=True)
    for index, (held, terms) in enumerate(arrivals):
        sends.make_room()  # which frees the slot that the total goes in
        total = results[index] if parent is None else s.slot(held, index % PIECES_IN_FLIGHT)
        for term in terms:
            s.combine(held, term, total)
            held = total
        if parent is not None:
            sends.start(held, parent)
    sends.finish()


def allgather(s: Schedule, source: Array, result: Array) -> None:
    """Chunks go once round a ring."""
    pieces = _pieces_in(s, source)
    chunks = [split(chunk, pieces) for chunk in split(result, s.size)]
    s.copy(source, split(result, s.size)[s.rank])
    transfers = (
        Transfer(outgoing, s.rank + 1, incoming, s.rank - 1)
        for step in range(s.size - 1)
        for outgoing, incoming in zip(chunks[s.rank - step], chunks[s.rank - step - 1], strict=True)
    )
    s.pipeline(transfers, min(pieces, PIECES_IN_FLIGHT))


def reduce_scatter(s: Schedule, source: Array, result: Array) -> None:
    """Chunks go once round a ring being summed, as many pieces at a time as there are slots for."""
    depth = min(_pieces_in(s, result), PIECES_IN_FLIGHT)
    batches = -(-_pieces_in(s, result) // depth)
    results = split(result, batches * depth)
    chunks = [split(chunk, batches * depth) for chunk in split(source, s.size)]

    def transfers(first: int) -> Iterator[Transfer]:
        held = chunks[s.rank - 1][first : first + depth]
        for step in range(s.size - 1):
            turn = first // depth * (s.size - 1) + step
            for lane in range(depth):
                own = chunks[s.rank - step - 2][first + lane]
                term = s.slot(own, turn % 2 * depth + lane)
                total = results[first + lane] if step == s.size - 2 else term
                add = partial(s.combine, own, term, total)
                yield Transfer(held[lane], s.rank + 1, term, s.rank - 1, add)
                held[lane] = total

    s.pipeline((one for first in range(0, len(results), depth) for one in transfers(first)), depth)


def alltoall(s: Schedule, source: Array, result: Array, is_in_place: bool) -> None:
    """Every two ranks swap chunks, in turns in which no rank has two partners."""
    sources, results = split(source, s.size), split(result, s.size)
    pieces = _pieces_in(s, sources[0])
    s.copy(sources[s.rank], results[s.rank])
    swaps = (
        (partner, *pair)
        for partner in ((turn - s.rank) % s.size for turn in range(s.size))
        if partner != s.rank
        for pair in zip(
            split(sources[partner], pieces), split(results[partner], pieces), strict=True
        )
    )

    def transfer(number: int, partner: int, outgoing: Array, target: Array) -> Transfer:
        incoming = s.slot(target, number % PIECES_IN_FLIGHT) if is_in_place else target
        return Transfer(outgoing, partner, incoming, partner, partial(s.copy, incoming, target))

    s.pipeline((transfer(number, *swap) for number, swap in enumerate(swaps)), PIECES_IN_FLIGHT)


def _pieces_in(s: Schedule, array: Array) -> int:
    return -(-array.nbytes // s.piece_bytes)


def _family(s: Schedule, root: int, is_tree: bool) -> tuple[int | None, list[int]]:
    """A tree has the fewest hops, and is for one piece. A chain sends no byte twice from a rank."""
    if is_tree:
        return binomial_tree(s, root)
    place = (s.rank - root) % s.size
    return s.rank - 1 if place else None, [s.rank + 1] if place + 1 < s.size else []


def _as_they_arrive(
    s: Schedule, pieces: list[Array], senders: list[int], in_slots: bool
) -> Iterator[tuple[Array, list[Array]]]:
    """Each piece, once every sender's has come: into the piece itself, or into the later slots."""
    ahead = max(1, PIECES_IN_FLIGHT // max(1, len(senders)))
    under_way: list[tuple[list[Array], list[Pending]]] = []
    for index in range(len(pieces) + ahead):
        if index >= ahead:
            arrived, pending = under_way[index - ahead]
            s.wait(*pending)
            yield pieces[index - ahead], arrived
        if index < len(pieces):
            first = PIECES_IN_FLIGHT + index % ahead * len(senders)
            places = [
                s.slot(pieces[index], first + number) if in_slots else pieces[index]
                for number in range(len(senders))
            ]
            under_way.append((places, [*map(s.start_receive, places, senders)]))


class _Sends:
    """At most PIECES_IN_FLIGHT pieces on their way out."""

    def __init__(self, s: Schedule) -> None:
        self._s = s
        self._under_way: list[list[Pending]] = []

    def make_room(self) -> None:
        if len(self._under_way) == PIECES_IN_FLIGHT:
            self._s.wait(*self._under_way.pop(0))

    def start(self, piece: Array, *peers: int) -> None:
        self.make_room()
        self._under_way.append([self._s.start_send(piece, peer) for peer in peers])

    def finish(self) -> None:
        self._s.wait(*(pending for piece in self._under_way for pending in piece))
