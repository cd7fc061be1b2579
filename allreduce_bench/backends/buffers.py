"""The block of memory that holds a case's inputs and outputs."""

import mmap
from collections.abc import Callable, Sequence

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLTOALLV
from allreduce_bench.cases.dtypes import Array, DType
from allreduce_bench.comm.memory import address, round_up

Step = Callable[[], None]
_TENSOR_ALIGNMENT = 64


def block_bytes(case: Case, ranks: int) -> int:
    """Return the size of the block that `split_block` divides into inputs and outputs."""
    sides = (
        [case.counts] if case.in_place else [case.input_counts(ranks), case.output_counts(ranks)]
    )
    return sum(_padded_bytes(counts, case.dtype) for counts in sides)


def split_block(case: Case, rank: int, ranks: int, block: Array) -> tuple[list[Array], list[Array]]:
    """Return the inputs and outputs as views of `block`. In place, a rank uses its own chunk."""
    if not case.in_place:
        inputs = _aligned_views(block, case.input_counts(ranks), case.dtype)
        rest = block[_padded_bytes(case.input_counts(ranks), case.dtype) :]
        outputs = _aligned_views(rest, case.output_counts(ranks), case.dtype)
        for index, count in enumerate(case.counts if case.collective is ALLTOALLV else ()):
            sent, received = own_counts(case, count, rank, ranks)
            inputs[index], outputs[index] = (
                inputs[index][: sent.sum()],
                outputs[index][: received.sum()],
            )
        return inputs, outputs
    wholes = _aligned_views(block, case.counts, case.dtype)
    chunks = [w[rank * (w.size // ranks) : (rank + 1) * (w.size // ranks)] for w in wholes]
    inputs = chunks if case.collective.input_is_chunk else wholes
    return inputs, chunks if case.collective.output_is_chunk else list(wholes)


def own_counts(case: Case, count: int, rank: int, ranks: int) -> tuple[Array, Array]:
    """Return the elements that a rank sends to each in an alltoallv, and receives from each."""
    pairs = case.pair_counts(count, ranks)
    return pairs[rank], pairs[:, rank]


def rebase_views(views: Sequence[Array], block: Array, other: Array) -> list[Array]:
    """Return views of `other` at the offsets that `views` have in `block`."""
    return [other[address(v) - address(block) :][: v.nbytes].view(v.dtype) for v in views]


def _padded_bytes(counts: Sequence[int], dtype: DType) -> int:
    """Return the bytes that these tensors take when aligned, rounded up to whole pages."""
    padded = sum(round_up(count * dtype.itemsize, _TENSOR_ALIGNMENT) for count in counts)
    return round_up(padded, mmap.PAGESIZE)


def _aligned_views(block: Array, counts: Sequence[int], dtype: DType) -> list[Array]:
    """Cut `block` into consecutive tensors of `counts` elements, each at an aligned offset."""
    views, start = [], 0
    for count in counts:
        views.append(block[start : start + count * dtype.itemsize].view(dtype))
        start += round_up(count * dtype.itemsize, _TENSOR_ALIGNMENT)
    return views


def chain_calls(calls: Sequence[Callable[[], object]]) -> Step:
    def run() -> None:
        for call in calls:
            call()

    return run
