"""Adapting a trace's calls to this job's number of ranks, and to the dtypes that backends have."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import (
    ALLREDUCE,
    BROADCAST,
    CHUNK_ALIGNMENT_BYTES,
    COLLECTIVES,
    REDUCE,
)
from allreduce_bench.cases.dtypes import DTYPES, Array, dtype_named
from allreduce_bench.cases.traffic import TrafficMatrix
from allreduce_bench.replay.traces.calls import Splits, TracedCall

# For each dtype that no backend has, a substitute that moves and sums as many bytes.
_SUBSTITUTE_DTYPES = {
    "bool": "uint8",
    "int16": "float16",
    "uint16": "float16",
    "uint32": "int32",
    "uint64": "int64",
    "complex64": "float32",
    "complex128": "float64",
}


class Grouping(NamedTuple):
    """A division of the job's ranks into groups of one size, which all run at once."""

    size: int
    stride: int = 1  # the distance between neighbouring ranks of a group

    def group_of(self, rank: int) -> int:
        return rank // (self.size * self.stride) * self.stride + rank % self.stride


def grouping_of(call: TracedCall) -> Grouping:
    """Return the groups of a call that states its group's size."""
    return Grouping(call.kind.group_size or 1, call.stride)


def grouping_for(call: TracedCall, traced_ranks: int | None, ranks: int) -> Grouping:
    """Return all ranks for a call that was on all, or else the nearest size that divides them."""
    traced = call.kind.group_size
    if traced is None or traced == traced_ranks:
        return Grouping(ranks)
    if ranks == traced_ranks and ranks % (traced * call.stride) == 0:
        return grouping_of(call)
    sizes = [size for size in range(2, ranks) if ranks % size == 0]
    size = min([*sizes, ranks], key=lambda size: max(size / traced, traced / size))
    return Grouping(size, ranks // size if call.stride > 1 else 1)


def _traffic_for(splits: Splits, ranks: int) -> Array:
    """Return the elements by [sender, receiver] that keep the traced rank's own row and column.

    One rank's trace shows no more. Tokens are routed alike on all ranks, so on their way to the
    experts all rows are alike, and on their way back all columns are. The more uneven of the two
    is repeated. On another number of ranks, neighbouring chunks are merged or divided.
    """
    sent, received = (np.array(side) for side in splits)
    own = int((sent == received).argmax()) * ranks // sent.size  # It gets what it sends itself.
    places = np.arange(ranks + 1) * sent.size / ranks
    row, column = (
        np.diff(np.interp(places, np.arange(side.size + 1), np.r_[0, side.cumsum()]).round())
        for side in (sent, received)
    )
    is_dispatch = sent.std() * received.mean() >= received.std() * sent.mean()
    matrix = np.empty((ranks, ranks), np.int64)
    matrix[:] = row if is_dispatch and sent.any() else column[:, None]
    matrix[:, own], matrix[own] = column, row
    return matrix


def cases_for(call: TracedCall, group_size: int) -> Iterator[Case]:
    """Yield ways to run the call, the most faithful first. Sizes round up to whole chunks."""
    collective, dtype = COLLECTIVES[call.kind.collective], call.kind.dtype
    if not dtype:
        yield Case(collective=collective)
        return
    names = [dtype if dtype in DTYPES else _SUBSTITUTE_DTYPES[dtype]]
    if not collective.reduces:
        names.append("uint8")
    unit = group_size if collective.has_chunks else 1
    for name in names:
        if call.splits:
            matrix = _traffic_for(call.splits, group_size) * call.itemsize
            if not matrix.any():  # Only other ranks had anything to send.
                matrix += CHUNK_ALIGNMENT_BYTES
            traffic, own = TrafficMatrix.of(matrix), dtype_named(name)
            yield Case((traffic.size_bytes // own.itemsize,), collective, own, traffic=traffic)
            continue
        chunks = max(1, -(-call.size_bytes // (dtype_named(name).itemsize * unit)))
        case = Case((chunks * unit,), collective, dtype_named(name), call.op)
        if collective in (ALLREDUCE, BROADCAST, REDUCE):  # as frameworks call them
            yield replace(case, in_place=True)
        yield case
