"""Inputs whose right answer is known exactly, and in which every rank and every sign counts.

A rank's input repeats one period of whole numbers. A dtype may have too little room for a term
from every rank, so at each position only one group of ranks counts, and the groups take turns.
Rounds come in pairs of opposite sign, or for an unsigned dtype of ranges that do not meet. They go
on until every group has had a position.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import OPS, Array, exact_limit, is_fp8, is_integer, name_of
from allreduce_bench.comm.wide import largest_safe_term

PERIOD = 4093  # a prime, so that a piece that lands in the wrong place does not line up
_LARGEST = 1 << 62
# Beyond these an integer mean is always 0 or 1, and a narrow float cannot hold the factor 1/ranks.
_MOST_TO_AVERAGE = {"int8": 127, "uint8": 127, "f8e4m3": 64, "f8e5m2": 1 << 14, "float16": 1 << 14}


def why_uncheckable(case: Case, ranks: int) -> str | None:
    name = name_of(case.dtype)
    if (
        not case.collective.reduces
        or case.op != "avg"
        or ranks <= _MOST_TO_AVERAGE.get(name, ranks)
    ):
        return None
    return f"{name} has too few values for a mean over {ranks} ranks to be checked"


class Pattern:
    def __init__(self, case: Case, ranks: int) -> None:
        self._dtype, self._ranks = case.dtype, ranks
        self._op = case.op if case.collective.reduces else "copy"
        self._is_unsigned = case.dtype.kind == "u"
        # No answer has these bits: they are NaN, or beyond the limit.
        poison = 0x80 if case.dtype.kind == "i" else 0xFF
        self.poison = np.full(case.dtype.itemsize, poison, np.uint8).view(case.dtype)
        self._limit = min(exact_limit(case.dtype), _LARGEST) - self._is_unsigned
        self.period = min(PERIOD, sum(case.counts) or 1)
        self._positions = np.arange(self.period)
        self._groups = -(-ranks // self._most_in_a_group())
        self._members = -(-ranks // self._groups)
        self.rounds = 2 * -(-self._groups // self.period)
        # In units in the last place. The factor 1/ranks, each product and each sum may round.
        self.tolerance = 0
        if self._op == "avg" and not is_integer(case.dtype) and ranks & (ranks - 1):
            self.tolerance = 2 if is_fp8(case.dtype) else self._members + 4

    def input(self, rank: int, round_: int) -> Array:
        """One period of a rank's input. No partial result, in any order, leaves the exact range."""
        return self._terms(np.full(self.period, rank), round_).astype(self._dtype)

    def answer(self, ranks: Sequence[int], round_: int) -> Array:
        """One period of the reduction over all ranks, or of the one rank's input that is copied."""
        if self._op == "copy":
            return self.input(ranks[0], round_)
        group = self._group_in_turn(round_)
        total = self._terms(group, round_)
        for member in range(1, self._members):
            rank = group + member * self._groups
            with_term = OPS[self._op](total, self._terms(rank, round_))
            total = np.where(rank < self._ranks, with_term, total)
        if self._op != "avg":
            return total.astype(self._dtype)
        if is_integer(self._dtype):
            total = np.sign(total) * (np.abs(total) // self._ranks)
        else:
            total = total / self._ranks
        return total.astype(self._dtype)

    def _most_in_a_group(self) -> int:
        if self._op in ("min", "max"):
            return 1
        if self._op == "prod":
            return int(math.log(self._limit, 6 if self._is_unsigned else 3))
        if self._op == "sum":
            return self._limit // 8
        if self._op == "avg" and is_integer(self._dtype):
            return max(1, self._limit // (8 * self._ranks))  # each term outweighs the divisor
        if self._op == "avg":
            return max(1, math.isqrt(self._limit) // 4)  # each term outweighs the rounding
        return self._ranks

    def _group_in_turn(self, round_: int) -> Array:
        return (self._positions + round_ // 2 * self.period) % self._groups

    def _terms(self, ranks: Array, round_: int) -> Array:
        """At each position, the input of the rank that `ranks` names there."""
        noise = _scrambled((ranks << 36) + (round_ << 12) + self._positions)
        signs = 2 * ((self._positions + round_) % 2) - 1

        def between(least: int, most: int) -> Array:
            return np.asarray(least + noise % (most - least + 1))

        limit, half = self._limit, self._limit // 2
        counts = ranks % self._groups == self._group_in_turn(round_)
        if self._is_unsigned:
            return self._unsigned_terms(between, signs > 0, counts)
        if self._op == "copy":
            return signs * between(1, limit)
        if self._op in ("min", "max"):
            losing_sign = 1 if self._op == "min" else -1
            return np.where(
                counts, signs * between(1, half), losing_sign * between(half + 1, limit)
            )
        if self._op == "prod":
            # The last of an even group is always negative, so that the product's sign alternates.
            is_last = ranks + self._groups >= self._ranks
            signs = np.where(is_last & (ranks // self._groups % 2 == 1), -1, signs)
            return np.where(counts, signs * between(2, 3), 1)
        # Half the range, so that a term added twice is not rounded away.
        most = half // self._members
        if self._op == "avg" and self._dtype == np.float16:
            # With larger terms the cpu backend would leave the plan that is being timed.
            most = min(most, int(largest_safe_term(self._dtype, self._ranks)))
        least = most // 2 + 1
        if self._op == "avg" and is_integer(self._dtype):
            least, most = max(least, self._ranks), max(most, min(2 * self._ranks, limit))
        return np.where(counts, signs * between(least, most), 0)

    def _unsigned_terms(
        self, between: Callable[[int, int], Array], is_high: Array, counts: Array
    ) -> Array:
        def either_half(least: int, most: int) -> Array:
            middle = (least + most) // 2
            return np.where(is_high, between(middle + 1, most), between(least, middle))

        limit, half = self._limit, self._limit // 2
        if self._op == "copy":
            return either_half(1, limit)
        if self._op == "min":
            return np.where(counts, either_half(1, half), between(half + 1, limit))
        if self._op == "max":
            return np.where(counts, either_half(half + 1, limit), between(1, half))
        if self._op == "prod":
            return np.where(counts, np.where(is_high, 2 * between(1, 2) + 1, 2 * between(1, 3)), 1)
        unit = self._ranks if self._op == "avg" else 1
        return np.where(counts, unit * either_half(1, limit // self._members // unit), 0)


def _scrambled(keys: Array) -> Array:
    """A hash of each key, below 2^63. Unlike a generator's, it can be had for any rank at once."""
    bits: Array = keys.astype(np.uint64) + np.uint64(1)
    for _ in range(3):
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(29)
    bits >>= np.uint64(1)
    return bits.view(np.int64)


def within_tolerance(found: Array, wanted: Array, tolerance: int) -> Array:
    """By their bits, in which neighbouring floats of one sign are neighbouring numbers."""
    bits = np.dtype(f"u{found.itemsize}")
    if not tolerance:
        return np.asarray(found.view(bits) == wanted.view(bits))
    return np.asarray(found.view(bits) - wanted.view(bits) + bits.type(tolerance) <= 2 * tolerance)
