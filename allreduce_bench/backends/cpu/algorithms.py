"""All-reduce algorithms over point-to-point messages, for two ranks or more.

Each leaves the reduction of every rank's `source` in `result`, which may be the same array.
"""

from collections import deque
from collections.abc import Callable

from allreduce_bench.backends.cpu.schedule import SCRATCH_BYTES, Schedule, split
from allreduce_bench.cases.dtypes import Array

Algorithm = Callable[[Schedule, Array, Array], None]

# Under the eager limit of Open MPI's TCP transport: a larger message first waits for a
# go-ahead, which queues behind the data flowing the other way.
RING_PIECE_BYTES = 60 << 10
RING_PIECES_IN_FLIGHT = 16


def ring(s: Schedule, source: Array, result: Array) -> None:
    """Chunks go once round the ring being summed, then once more being copied.

    They travel in pieces, several at a time, so the link stays busy while a piece is summed.
    """
    pieces = -(-result.nbytes // (s.size * RING_PIECE_BYTES))
    sources, results = split(source, s.size * pieces), split(result, s.size * pieces)
    window = min(pieces, RING_PIECES_IN_FLIGHT)
    stride = -(-result.size // (s.size * pieces))
    in_flight: deque[tuple[Array, Array, int, Array | None]] = deque()

    def finish_oldest() -> None:
        receiving, sending, index, term = in_flight.popleft()
        s.wait(receiving)
        if term is not None:
            s.combine(sources[index], term, results[index])
        s.wait(sending)

    for transfer in range(2 * (s.size - 1) * pieces):
        if len(in_flight) == window:
            finish_oldest()
        step, piece = divmod(transfer, pieces)
        outgoing = (s.rank - step) % s.size * pieces + piece
        incoming = (s.rank - step - 1) % s.size * pieces + piece
        summing = step < s.size - 1
        term = s.scratch(results[incoming], transfer % window * stride) if summing else None
        receiving = s.start_receive(
            results[incoming] if term is None else term, (s.rank - 1) % s.size
        )
        sending = s.start_send((results if step else sources)[outgoing], (s.rank + 1) % s.size)
        in_flight.append((receiving, sending, incoming, term))
    while in_flight:
        finish_oldest()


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
    lowest_bit = s.rank & -s.rank or s.size
    steps = [1 << level for level in range(s.size.bit_length())]
    children = [s.rank + step for step in steps if step < lowest_bit and s.rank + step < s.size]
    _through_parent(s, source, result, s.rank - lowest_bit if s.rank else None, children)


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
    "ring": ring,
    "halving-doubling": _in_segments(halving_doubling),
    "tree": _in_segments(tree),
    "star": _in_segments(star),
    "sharded-star": _in_segments(sharded_star),
}
