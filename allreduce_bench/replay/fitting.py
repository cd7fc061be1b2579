"""Fitting a trace's calls to this job's ranks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLREDUCE, BROADCAST, COLLECTIVES, REDUCE
from allreduce_bench.cases.dtypes import DTYPES, dtype_named
from allreduce_bench.replay.traces import Call

# For dtypes that no backend has, one that moves and sums the same bytes.
_STAND_INS = {
    "bool": "uint8",
    "int16": "float16",
    "uint16": "float16",
    "uint32": "int32",
    "uint64": "int64",
    "complex64": "float32",
    "complex128": "float64",
}


class Layout(NamedTuple):
    """The job's ranks in groups of one size, which all run at once."""

    size: int
    is_strided: bool = False

    def color(self, rank: int, ranks: int) -> int:
        return rank % (ranks // self.size) if self.is_strided else rank // self.size


def layout_of(call: Call, traced_ranks: int | None, ranks: int) -> Layout:
    """A group of all ranks stays that. Another takes the nearest size that divides the job."""
    traced = call.kind.group_size
    if traced is None or traced == traced_ranks:
        return Layout(ranks)
    sizes = [size for size in range(2, ranks) if ranks % size == 0]
    size = min([*sizes, ranks], key=lambda size: max(size / traced, traced / size))
    return Layout(size, call.is_strided and size < ranks)


def ways_to_run(call: Call, group_size: int) -> Iterator[Case]:
    """From the most faithful on. The size stays the traced one, rounded up to whole chunks."""
    collective, dtype = COLLECTIVES[call.kind.collective], call.kind.dtype
    if not dtype:
        yield Case(collective=collective)
        return
    names = [dtype if dtype in DTYPES else _STAND_INS[dtype]]
    if not collective.reduces:
        names.append("uint8")
    unit = group_size if collective.has_chunks else 1
    for name in names:
        chunks = max(1, -(-call.size_bytes // (dtype_named(name).itemsize * unit)))
        case = Case((chunks * unit,), collective, dtype_named(name), call.op)
        if collective in (ALLREDUCE, BROADCAST, REDUCE):  # as frameworks call them
            yield replace(case, in_place=True)
        yield case
