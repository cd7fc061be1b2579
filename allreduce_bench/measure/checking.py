"""Inputs whose right answer is known exactly, and the comparison with it.

A rank's input repeats a random pattern of whole numbers. Its length is prime, so a piece that
lands in the wrong place does not line up, and the answer is worked out for one period only.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from allreduce_bench.backends.base import Operation
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import OPS, SIGNIFICANT_BITS, Array, exact_limit, is_integer

PERIOD = 4093
_PERIODS_PER_BLOCK = 32
_POISON_BYTE = 0xFF  # NaN in every floating-point dtype; -1, which no answer is, in the others


def pattern(case: Case, rank: int, ranks: int, round_: int) -> Array:
    """One period of a rank's input. No partial result, in any order, leaves the exact range."""
    random = np.random.default_rng([round_, rank])
    limit = min(exact_limit(case.dtype), 1 << 62)
    op = case.op if case.collective.reduces else "copy"
    # Where the dtype has too little room for every rank, they take turns by position.
    turn = (np.arange(PERIOD) + rank) % ranks
    if op == "prod":
        factors = np.where(turn < int(np.log(limit) / np.log(3)), random.integers(2, 4, PERIOD), 1)
        return factors * np.where(rank == 0 and round_ % 2, -1, 1)
    contributors = min(ranks, limit // 4) if op in ("sum", "avg") else 1
    half = limit // contributors // 2
    # Odd and even rounds share no value, so even one stale element cannot pass.
    values = random.integers(1, half + 1, PERIOD) + half * (round_ % 2)
    return np.where(turn < contributors, values, 0) if op in ("sum", "avg") else values


def relative_bound(case: Case, ranks: int) -> float:
    """0, but for a floating-point mean: each rank's term, and the division, may round once."""
    is_exact = not case.collective.reduces or case.op != "avg" or ranks & (ranks - 1) == 0
    if is_exact or is_integer(case.dtype):
        return 0.0
    return (ranks + 1) / (1 << SIGNIFICANT_BITS[case.dtype.name])


class Checker:
    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self._case = operation.case
        self._rank, self._ranks = operation.world.rank, operation.world.size
        # Each tensor takes up the pattern at its own place, so that swapped tensors are caught.
        self._offsets = [0, *accumulate(self._case.counts)]
        self._round = 0

    def load(self, round_: int) -> None:
        """Poison the outputs, and fill the inputs for this round."""
        self._round = round_
        for output in self._operation.outputs:
            output.view(np.uint8)[:] = _POISON_BYTE
        tiled = _tiled(
            pattern(self._case, self._rank, self._ranks, round_).astype(self._case.dtype)
        )
        for values, offset in zip(self._operation.inputs, self._offsets, strict=False):
            for _, block, wanted in _blocks(values, tiled, offset):
                block[:] = wanted
        self._operation.write()

    def load_fixed_point(self) -> None:
        """Inputs that stay finite however often a step in place is repeated."""
        case = self._case
        if not case.collective.reduces or case.op not in ("sum", "prod"):
            return  # they already do, and some processors move zeros faster than other data
        for values in self._operation.inputs:
            values[:] = case.op == "prod"
        self._operation.write()

    def first_error(self) -> str | None:
        """A description of this rank's first wrong element, or None."""
        self._operation.read()
        case, bound = self._case, relative_bound(self._case, self._ranks)
        known, tiled = None, np.empty(0)
        for index, output in enumerate(self._operation.outputs):
            for segment in case.collective.expected(case.counts[index], self._rank, self._ranks):
                if segment.ranks != known:
                    known, tiled = segment.ranks, _tiled(self._answer(segment.ranks, bound))
                part = output[segment.start : segment.start + segment.length]
                for start, block, wanted in _blocks(
                    part, tiled, self._offsets[index] + segment.source
                ):
                    right = _matches(block, wanted, bound)
                    if not right.all():
                        at = int(right.argmin())
                        tensor = f" of tensor {index}" if len(case.counts) > 1 else ""
                        return (
                            f"element {segment.start + start + at}{tensor} is {block[at]}, "
                            f"not {wanted[at]}"
                        )
        return None

    def _answer(self, ranks: Sequence[int], bound: float) -> Array:
        case = self._case
        terms = (pattern(case, rank, self._ranks, self._round) for rank in ranks)
        total = next(terms)
        for term in terms:
            total = OPS[case.op](total, term)
        if case.collective.reduces and case.op == "avg":
            total = total // self._ranks if is_integer(case.dtype) else total / self._ranks
        return total if bound else total.astype(case.dtype)


def _tiled(period: Array) -> Array:
    return np.tile(period, _PERIODS_PER_BLOCK + 1)


def _blocks(values: Array, tiled: Array, offset: int) -> Iterator[tuple[int, Array, Array]]:
    """Stretches of `values` beside the matching stretch of pattern. Small, to bound memory."""
    length, phase = PERIOD * _PERIODS_PER_BLOCK, offset % PERIOD
    for start in range(0, values.size, length):
        block = values[start : start + length]
        yield start, block, tiled[phase : phase + block.size]


def _matches(found: Array, wanted: Array, bound: float) -> Array:
    if bound:
        right: Array = np.abs(found.astype(np.float64) - wanted) <= bound * wanted
    else:
        bits = f"u{found.itemsize}"  # far quicker than comparing half-precision values
        right = found.view(bits) == wanted.view(bits)
    return right
