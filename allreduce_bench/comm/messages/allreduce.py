"""All-reduce algorithms over point-to-point messages, for two ranks or more.

Each leaves the reduction of every rank's `source` in `result`, which may be the same array.
"""

from collections.abc import Callable, Iterator
from functools import partial

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import split
from allreduce_bench.comm.messages.schedule import (
    PIECES_IN_FLIGHT,
    SCRATCH_BYTES,
    Schedule,
    Transfer,
)

Algorithm = Callable[[Schedule, Array, Array], None]


def ring(s: Schedule, source: Array, result: Array, divisor: int = 1) -> None:
    """Chunks go once round the ring being summed, then once more being copied.

    They travel in pieces, several at a time, so the link stays busy while a piece is summed.
    The rank that completes a piece's sum divides it by `divisor`.
    """
    pieces = -(-result.nbytes // (s.size * s.piece_bytes))
    sources, results = split(source, s.size * pieces), split(result, s.size * pieces)
    depth = min(pieces, PIECES_IN_FLIGHT)

    def add_term(index: int, term: Array, is_last: bool) -> None:
        s.combine(sources[index], term, results[index])
        if is_last:
            s.plan.divide(results[index], divisor)

    def transfers() -> Iterator[Transfer]:
        for number in range(2 * (s.size - 1) * pieces):
            step, piece = divmod(number, pieces)
            outgoing = (results if step else sources)[(s.rank - step) % s.size * pieces + piece]
            index = (s.rank - step - 1) % s.size * pieces + piece
            incoming, then = results[index], None
            if step < s.size - 1:
                incoming = s.slot(incoming, number % depth)
                then = partial(add_term, index, incoming, step == s.size - 2)
            yield Transfer(outgoing, s.rank + 1, incoming, s.rank - 1, then)

    s.pipeline(transfers(), depth)


def recursive_doubling(
    s: Schedule, held: Array, incoming: Array, merge: Callable[[Array, Array], None]
) -> None:
    """Partners swap all that they hold, and each merges the two into `held`, lower rank first.

    `incoming` may be longer than `held`. Ranks beyond the largest power of two hand their work to
    a rank within it.
    """
    group, term = 1 << s.size.bit_length() - 1, incoming[: held.size]
    if s.rank >= group:
        s.swap(held, incoming, s.rank - group)
        s.copy(term, held)
        return
    helps = s.rank + group < s.size
    if helps:
        s.receive(incoming, s.rank + group)
        merge(held, term)
    for level in range(group.bit_length() - 1):
        partner = s.rank ^ 1 << level
        s.swap(held, incoming, partner)
        merge(*((held, term) if s.rank < partner else (term, held)))
    if helps:
        s.send(held, s.rank + group)


def partners(rank: int, ranks: int) -> list[int]:
    """Those that a rank meets in `recursive_doubling`, and perhaps more."""
    return [rank ^ 1 << level for level in range(ranks.bit_length()) if rank ^ 1 << level < ranks]


def halving_doubling(s: Schedule, source: Array, result: Array) -> None:
    """Partners swap ever smaller halves to sum, then ever larger ones to copy.

    Ranks beyond the largest power of two hand their work to a rank within it.
    """
    group = 1 << s.size.bit_length() - 1
    if s.rank >= group:
        s.send(source, s.rank - group)
        s.receive(result, s.rank - group)
        return
    helps = s.rank + group < s.size
    if helps:
        s.combine(source, s.receive(s.scratch(result), s.rank + group), result)

    def halve(held: Array, target: Array, distance: int) -> None:
        partner, keep = s.rank ^ distance, int(bool(s.rank & distance))
        helds, targets = split(held, 2), split(target, 2)
        term = s.swap(helds[1 - keep], s.scratch(targets[keep]), partner)
        s.combine(helds[keep], term, targets[keep])
        if distance > 1:
            halve(targets[keep], targets[keep], distance // 2)
        s.swap(targets[keep], targets[1 - keep], partner)

    halve(result if helps else source, result, group // 2)
    if helps:
        s.send(result, s.rank + group)


def tree(s: Schedule, source: Array, result: Array) -> None:
    """Sums climb a binomial tree to rank 0, and the result comes back down it."""
    _through_parent(s, source, result, *binomial_tree(s, 0))


def binomial_tree(s: Schedule, root: int) -> tuple[int | None, list[int]]:
    """This rank's parent and children."""
    place = (s.rank - root) % s.size
    lowest_bit = place & -place or s.size
    steps = [1 << level for level in range(s.size.bit_length())]
    children = [s.rank + step for step in steps if step < lowest_bit and place + step < s.size]
    return s.rank - lowest_bit if place else None, children


def star(s: Schedule, source: Array, result: Array) -> None:
    """Rank 0 is a parameter server: it sums everything and sends it back."""
    if s.rank == 0:
        _through_parent(s, source, result, None, list(range(1, s.size)))
    else:
        _through_parent(s, source, result, 0, [])


def _through_parent(
    s: Schedule, source: Array, result: Array, parent: int | None, children: list[int]
) -> None:
    held = source
    for child in children:
        s.combine(held, s.receive(s.scratch(result), child), result)
        held = result
    if parent is not None:
        s.send(held, parent)
        s.receive(result, parent)
    s.wait(*[s.start_send(result, child) for child in reversed(children)])


def sharded_star(s: Schedule, source: Array, result: Array) -> None:
    """Every rank is the parameter server of one shard."""
    sources, results = split(source, s.size), split(result, s.size)
    peers = [(s.rank + step) % s.size for step in range(1, s.size)]
    held, own = sources[s.rank], results[s.rank]
    pushes = [s.start_send(sources[peer], peer) for peer in peers]
    for peer in reversed(peers):
        s.combine(held, s.receive(s.scratch(own), peer), own)
        held = own
    s.wait(*pushes)
    pulls = [s.start_receive(results[peer], peer) for peer in peers]
    s.wait(*pulls, *[s.start_send(own, peer) for peer in peers])


def _in_segments(algorithm: Algorithm) -> Algorithm:
    """Run a large tensor a scratch buffer's worth at a time, which bounds memory and counts."""

    def segmented(s: Schedule, source: Array, result: Array) -> None:
        length = SCRATCH_BYTES // result.itemsize
        for start in range(0, result.size, length):
            algorithm(s, source[start : start + length], result[start : start + length])

    return segmented


POINT_TO_POINT: dict[str, Algorithm] = {
    "halving-doubling": _in_segments(halving_doubling),
    "tree": _in_segments(tree),
    "star": _in_segments(star),
    "sharded-star": _in_segments(sharded_star),
}
