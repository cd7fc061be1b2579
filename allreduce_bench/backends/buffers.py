"""Laying a case's inputs and outputs out in memory."""

import mmap
from collections.abc import Sequence

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array, DType
from allreduce_bench.comm.memory import address, round_up

_TENSOR_ALIGNMENT = 64


def moved(views: Sequence[Array], block: Array, other: Array) -> list[Array]:
    """Views of `block`, as the same views of another block."""
    starts = [address(view) - address(block) for view in views]
    return [
        other[start : start + view.nbytes].view(view.dtype)
        for start, view in zip(starts, views, strict=True)
    ]


def block_bytes(case: Case, ranks: int) -> int:
    """The size of the one block that `lay_out` divides up."""
    if case.in_place:
        return _span(case.counts, case.dtype)
    return _span(case.input_counts(ranks), case.dtype) + _span(
        case.output_counts(ranks), case.dtype
    )


def lay_out(case: Case, rank: int, ranks: int, block: Array) -> tuple[list[Array], list[Array]]:
    """The inputs and the outputs, as views of `block`. In place, a chunk is the rank's own."""
    if not case.in_place:
        counts = case.input_counts(ranks)
        rest = block[_span(counts, case.dtype) :]
        return _carve(block, counts, case.dtype), _carve(
            rest, case.output_counts(ranks), case.dtype
        )
    wholes = _carve(block, case.counts, case.dtype)
    chunks = [w[rank * (w.size // ranks) : (rank + 1) * (w.size // ranks)] for w in wholes]
    return (
        chunks if case.collective.input_is_chunk else wholes,
        chunks if case.collective.output_is_chunk else list(wholes),
    )


def _span(counts: Sequence[int], dtype: DType) -> int:
    padded = sum(round_up(count * dtype.itemsize, _TENSOR_ALIGNMENT) for count in counts)
    return round_up(padded, mmap.PAGESIZE)


def _carve(block: Array, counts: Sequence[int], dtype: DType) -> list[Array]:
    views, start = [], 0
    for count in counts:
        views.append(block[start : start + count * dtype.itemsize].view(dtype))
        start += round_up(count * dtype.itemsize, _TENSOR_ALIGNMENT)
    return views
