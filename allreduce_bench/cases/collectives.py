"""The collectives: for each, its size rule, bus factor and expected result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

ROOT = 0
# nccl-tests rounds each rank's chunk down to this, and equal sizes keep the two comparable.
CHUNK_ALIGNMENT_BYTES = 16


class Segment(NamedTuple):
    """A part of one rank's output: the inputs of `ranks` from `source` on, reduced."""

    start: int
    length: int
    ranks: Sequence[int]
    source: int = 0


@dataclass(frozen=True)
class Collective:
    """`count` is everywhere the elements in S, the size that the rates are computed from."""

    name: str
    bus_factor: Callable[[int], float]
    expected: Callable[[int, int, int], list[Segment]]  # (count, rank, ranks)
    reduces: bool = False
    has_chunks: bool = False
    input_is_chunk: bool = False
    output_is_chunk: bool = False
    has_root: bool = False
    moves_data: bool = True

    def size_unit(self, itemsize: int, ranks: int) -> int:
        """S is rounded down to a multiple of this many bytes."""
        return ranks * CHUNK_ALIGNMENT_BYTES if self.has_chunks else itemsize

    def input_count(self, count: int, ranks: int) -> int:
        return count // ranks if self.input_is_chunk else count

    def output_count(self, count: int, ranks: int) -> int:
        return count // ranks if self.output_is_chunk else count


def _all_but_own_chunk(ranks: int) -> float:
    return (ranks - 1) / ranks


def _chunk_from_each(chunk: int, ranks: int, source: int) -> list[Segment]:
    return [Segment(peer * chunk, chunk, (peer,), source) for peer in range(ranks)]


ALLREDUCE = Collective(
    "allreduce",
    bus_factor=lambda n: 2 * (n - 1) / n,
    expected=lambda count, rank, n: [Segment(0, count, range(n))],
    reduces=True,
)
BROADCAST = Collective(
    "broadcast",
    bus_factor=lambda n: 1,
    expected=lambda count, rank, n: [Segment(0, count, (ROOT,))],
    has_root=True,
)
REDUCE = Collective(
    "reduce",
    bus_factor=lambda n: 1,
    expected=lambda count, rank, n: [Segment(0, count, range(n))] if rank == ROOT else [],
    reduces=True,
    has_root=True,
)
ALLGATHER = Collective(
    "allgather",
    bus_factor=_all_but_own_chunk,
    expected=lambda count, rank, n: _chunk_from_each(count // n, n, 0),
    has_chunks=True,
    input_is_chunk=True,
)
REDUCE_SCATTER = Collective(
    "reduce_scatter",
    bus_factor=_all_but_own_chunk,
    expected=lambda count, rank, n: [Segment(0, count // n, range(n), rank * (count // n))],
    reduces=True,
    has_chunks=True,
    output_is_chunk=True,
)
ALLTOALL = Collective(
    "alltoall",
    bus_factor=_all_but_own_chunk,
    expected=lambda count, rank, n: _chunk_from_each(count // n, n, rank * (count // n)),
    has_chunks=True,
)
SENDRECV = Collective(
    "sendrecv",
    bus_factor=lambda n: 1,
    expected=lambda count, rank, n: [Segment(0, count, ((rank - 1) % n,))],
)
GATHER = Collective(
    "gather",
    bus_factor=_all_but_own_chunk,
    expected=lambda count, rank, n: _chunk_from_each(count // n, n, 0) if rank == ROOT else [],
    has_chunks=True,
    input_is_chunk=True,
    has_root=True,
)
SCATTER = Collective(
    "scatter",
    bus_factor=_all_but_own_chunk,
    expected=lambda count, rank, n: [Segment(0, count // n, (ROOT,), rank * (count // n))],
    has_chunks=True,
    output_is_chunk=True,
    has_root=True,
)
BARRIER = Collective(
    "barrier", bus_factor=lambda n: 0, expected=lambda count, rank, n: [], moves_data=False
)

COLLECTIVES = {
    collective.name: collective
    for collective in (
        *(ALLREDUCE, BROADCAST, REDUCE, ALLGATHER, REDUCE_SCATTER, ALLTOALL, SENDRECV),
        *(GATHER, SCATTER, BARRIER),
    )
}
