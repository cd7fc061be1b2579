"""The collectives: for each, its size rule, bus factor and expected result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

ROOT = 0
# nccl-tests rounds each rank's chunk down to a multiple of this. We do too, to stay comparable.
CHUNK_ALIGNMENT_BYTES = 16


class Segment(NamedTuple):
    """A part of a rank's output, which reduces the inputs of `ranks` from index `source` on."""

    start: int
    length: int
    ranks: Sequence[int]
    source: int = 0


@dataclass(frozen=True)
class Collective:
    """One collective. `count` is the number of elements in S, the size behind the rates."""

    name: str
    expected: Callable[[int, int, int], list[Segment]]  # a rank's output, by (count, rank, ranks)
    bus_factor: Callable[[int], float] = lambda ranks: 1  # busbw / algbw
    reduces: bool = False
    has_chunks: bool = False  # S is divided into one chunk per rank
    input_is_chunk: bool = False
    output_is_chunk: bool = False
    has_root: bool = False
    moves_data: bool = True

    def size_unit(self, itemsize: int, ranks: int) -> int:
        """Return the number of bytes that S is rounded down to a multiple of."""
        return ranks * CHUNK_ALIGNMENT_BYTES if self.has_chunks else itemsize


def _chunk_from_each(chunk: int, ranks: int, source: int) -> list[Segment]:
    """Return an output that holds `chunk` elements of each rank's input, from index `source`."""
    return [Segment(peer * chunk, chunk, (peer,), source) for peer in range(ranks)]


_chunked = partial(Collective, bus_factor=lambda n: (n - 1) / n, has_chunks=True)

ALLREDUCE = Collective(
    "allreduce",
    expected=lambda count, rank, n: [Segment(0, count, range(n))],
    bus_factor=lambda n: 2 * (n - 1) / n,
    reduces=True,
)
BROADCAST = Collective(
    "broadcast", expected=lambda count, rank, n: [Segment(0, count, (ROOT,))], has_root=True
)
REDUCE = Collective(
    "reduce",
    expected=lambda count, rank, n: [Segment(0, count, range(n))] if rank == ROOT else [],
    reduces=True,
    has_root=True,
)
ALLGATHER = _chunked(
    "allgather",
    expected=lambda count, rank, n: _chunk_from_each(count // n, n, 0),
    input_is_chunk=True,
)
REDUCE_SCATTER = _chunked(
    "reduce_scatter",
    expected=lambda count, rank, n: [Segment(0, count // n, range(n), rank * (count // n))],
    reduces=True,
    output_is_chunk=True,
)
ALLTOALL = _chunked(
    "alltoall", expected=lambda count, rank, n: _chunk_from_each(count // n, n, rank * (count // n))
)
# With even counts it is an alltoall. `Case.expected` has the answer for its own counts.
ALLTOALLV = _chunked("alltoallv", expected=ALLTOALL.expected)
SENDRECV = Collective(
    "sendrecv", expected=lambda count, rank, n: [Segment(0, count, ((rank - 1) % n,))]
)
GATHER = _chunked(
    "gather",
    expected=lambda count, rank, n: _chunk_from_each(count // n, n, 0) if rank == ROOT else [],
    input_is_chunk=True,
    has_root=True,
)
SCATTER = _chunked(
    "scatter",
    expected=lambda count, rank, n: [Segment(0, count // n, (ROOT,), rank * (count // n))],
    output_is_chunk=True,
    has_root=True,
)
BARRIER = Collective(
    "barrier", expected=lambda count, rank, n: [], bus_factor=lambda n: 0, moves_data=False
)

COLLECTIVES = {
    collective.name: collective
    for collective in (
        *(ALLREDUCE, BROADCAST, REDUCE, ALLGATHER, REDUCE_SCATTER, ALLTOALL, ALLTOALLV),
        *(SENDRECV, GATHER, SCATTER, BARRIER),
    )
}
