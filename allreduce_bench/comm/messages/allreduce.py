"""All-reduce algorithms over point-to-point messages, for two ranks or more.

Each leaves the reduction of every rank's `source` in `result`, which may be the same array.
"""

from collections.abc import Callable, Iterator
from functools import partial

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import split
from allreduce_bench.comm.messages.schedule import MAX_IN_FLIGHT, SCRATCH_BYTES, Schedule, SendRecv

Algorithm = Callable[[Schedule, Array, Array], None]


def ring(s: Schedule, source: Array, result: Array, divisor: int = 1) -> None:
    """Pass chunks once round the ring to sum them, then once more to copy the sums.

    They travel in pieces, several at a time, so the link stays busy while a piece is summed.
    The rank that completes a piece's sum divides it by `divisor`.
    """
    pieces = -(-result.nbytes // (s.size * s.piece_bytes))
    s.pipeline(ring_steps(s, source, result, divisor, pieces), min(pieces, MAX_IN_FLIGHT))


def ring_steps(
    s: Schedule, source: Array, result: Array, divisor: int, pieces: int
) -> Iterator[SendRecv]:
    """Yield the steps of a ring whose chunks each have this many pieces."""
    sources, results = split(source, s.size * pieces), split(result, s.size * pieces)

    def add_term(index: int, term: Array, is_last: bool) -> None:
        s.combine(sources[index], term, results[index])
        if is_last:
            s.plan.divide(results[index], divisor)

    for number in range(2 * (s.size - 1) * pieces):
        step, piece = divmod(number, pieces)
        outgoing = (results if step else sources)[(s.rank - step) % s.size * pieces + piece]
        index = (s.rank - step - 1) % s.size * pieces + piece
        incoming, then = results[index], None
        if step < s.size - 1:
            incoming = s.slot(incoming, number % min(pieces, MAX_IN_FLIGHT))
            then = partial(add_term, index, incoming, step == s.size - 2)
        yield SendRecv(outgoing, s.rank + 1, incoming, s.rank - 1, then)


def recursive_doubling(
    s: Schedule, current: Array, incoming: Array, merge: Callable[[Array, Array], None]
) -> None:
    """Exchange `current` with log2(n) others in turn, merging each pair with the lower rank first.

    `incoming` may be longer than `current`. Each extra rank, beyond the largest power of two, hands
    its work to a rank within it.
    """
    power_of_two, term = 1 << s.size.bit_length() - 1, incoming[: current.size]
    if s.rank >= power_of_two:
        s.sendrecv(current, incoming, s.rank - power_of_two)
        s.copy(term, current)
        return
    has_extra = s.rank + power_of_two < s.size
    if has_extra:
        s.receive(incoming, s.rank + power_of_two)
        merge(current, term)
    for level in range(power_of_two.bit_length() - 1):
        partner = s.rank ^ 1 << level
        s.sendrecv(current, incoming, partner)
        merge(*((current, term) if s.rank < partner else (term, current)))
    if has_extra:
        s.send(current, s.rank + power_of_two)


def recursive_doubling_partners(rank: int, ranks: int) -> list[int]:
    """Return the ranks that a rank exchanges with in `recursive_doubling`, and perhaps more."""
    return [rank ^ 1 << level for level in range(ranks.bit_length()) if rank ^ 1 << level < ranks]


def halving_doubling(s: Schedule, source: Array, result: Array) -> None:
    """Exchange ever smaller halves to sum them, then ever larger ones to copy the sums."""
    power_of_two = 1 << s.size.bit_length() - 1
    if s.rank >= power_of_two:  # each extra rank hands its work to a lower one
        s.send(source, s.rank - power_of_two)
        s.receive(result, s.rank - power_of_two)
        return
    has_extra = s.rank + power_of_two < s.size
    if has_extra:
        s.combine(source, s.receive(s.scratch(result), s.rank + power_of_two), result)

    def halve(current: Array, target: Array, distance: int) -> None:
        """Sum one half with the rank at this distance, recurse on it, and exchange the sums."""
        partner, keep = s.rank ^ distance, int(bool(s.rank & distance))
        halves, targets = split(current, 2), split(target, 2)
        term = s.sendrecv(halves[1 - keep], s.scratch(targets[keep]), partner)
        s.combine(halves[keep], term, targets[keep])
        if distance > 1:
            halve(targets[keep], targets[keep], distance // 2)
        s.sendrecv(targets[keep], targets[1 - keep], partner)

    halve(result if has_extra else source, result, power_of_two // 2)
    if has_extra:
        s.send(result, s.rank + power_of_two)


def tree(s: Schedule, source: Array, result: Array) -> None:
    """Reduce up a binomial tree to rank 0, and broadcast the result back down it."""
    _reduce_up_and_broadcast_down(s, source, result, *binomial_tree(s, 0))


def binomial_tree(s: Schedule, root: int) -> tuple[int | None, list[int]]:
    """Return this rank's parent and children."""
    position = (s.rank - root) % s.size
    lowest_bit = position & -position or s.size
    steps = [1 << level for level in range(s.size.bit_length())]
    children = [s.rank + step for step in steps if step < lowest_bit and position + step < s.size]
    return s.rank - lowest_bit if position else None, children


def star(s: Schedule, source: Array, result: Array) -> None:
    """Use rank 0 as a parameter server, which sums everything and sends it back."""
    parent, children = (0, []) if s.rank else (None, list(range(1, s.size)))
    _reduce_up_and_broadcast_down(s, source, result, parent, children)


def _reduce_up_and_broadcast_down(
    s: Schedule, source: Array, result: Array, parent: int | None, children: list[int]
) -> None:
    current = source
    for child in children:
        s.combine(current, s.receive(s.scratch(result), child), result)
        current = result
    if parent is not None:
        s.send(current, parent)
        s.receive(result, parent)
    s.wait(*[s.start_send(result, child) for child in reversed(children)])


def sharded_star(s: Schedule, source: Array, result: Array) -> None:
    """Use every rank as the parameter server of one shard."""
    sources, results = split(source, s.size), split(result, s.size)
    peers = [(s.rank + step) % s.size for step in range(1, s.size)]
    current, own = sources[s.rank], results[s.rank]
    pushes = [s.start_send(sources[peer], peer) for peer in peers]
    for peer in reversed(peers):
        s.combine(current, s.receive(s.scratch(own), peer), own)
        current = own
    s.wait(*pushes)
    pulls = [s.start_receive(results[peer], peer) for peer in peers]
    s.wait(*pulls, *[s.start_send(own, peer) for peer in peers])


def _in_segments(algorithm: Algorithm) -> Algorithm:
    """Make an algorithm take a scratch buffer's worth at a time, to bound memory and counts."""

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
