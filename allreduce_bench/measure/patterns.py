"""Inputs whose right answer is known exactly, and which every rank and every sign affects.

A rank's input repeats one period of whole numbers. A dtype may be too narrow for a term from every
rank, so at each position only one group of ranks affects the result, and the groups take turns.
Rounds come in pairs of opposite sign, or of disjoint ranges for an unsigned dtype. There are enough
rounds for every group to have had a position.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import OPS, Array, is_fp8, is_integer, max_exact_integer, name_of
from allreduce_bench.comm.wide import largest_safe_term
from allreduce_bench.devices.arrays import Integers

PERIOD = 4093  # a prime, so that a piece that lands in the wrong place does not line up
_MAX_MAGNITUDE = 1 << 62
# Beyond these an integer mean is always 0 or 1, and a narrow float cannot hold the factor 1/ranks.
_MAX_AVG_RANKS = {"int8": 127, "uint8": 127, "f8e4m3": 64, "f8e5m2": 1 << 14, "float16": 1 << 14}


def why_uncheckable(case: Case, ranks: int) -> str | None:
    """Return why the case's result cannot be checked on this many ranks, or None."""
    name = name_of(case.dtype)
    if case.collective.reduces and case.op == "avg" and ranks > _MAX_AVG_RANKS.get(name, ranks):
        return f"{name} has too few values for a mean over {ranks} ranks to be checked"
    return None


class Pattern:
    """The inputs and the right answers for one case, each given as one period."""

    def __init__(self, case: Case, ranks: int) -> None:
        self._dtype, self._ranks = case.dtype, ranks
        self._op = case.op if case.collective.reduces else "copy"
        self._is_unsigned = case.dtype.kind == "u"
        # No answer has these bits: they are NaN, or beyond the limit.
        poison = 0x80 if case.dtype.kind == "i" else 0xFF
        self.poison = np.full(case.dtype.itemsize, poison, np.uint8).view(case.dtype)
        self._limit = min(max_exact_integer(case.dtype), _MAX_MAGNITUDE) - self._is_unsigned
        self.period = min(PERIOD, sum(case.counts) or 1)
        self._positions = np.arange(self.period)
        self._groups = -(-ranks // self._max_group_size())
        self._group_size = -(-ranks // self._groups)
        self.rounds = 2 * -(-self._groups // self.period)
        # This is in units in the last place. The factor 1/ranks, products and sums may round.
        self.tolerance = 0
        if self._op == "avg" and not is_integer(case.dtype) and ranks & (ranks - 1):
            self.tolerance = 2 if is_fp8(case.dtype) else self._group_size + 4

    def input(self, rank: int, round_: int) -> Array:
        """Return one period of a rank's input. Every partial result is exact, in any order."""
        return self._terms(np.full(self.period, rank), round_).astype(self._dtype)

    def answer(self, ranks: Sequence[int], round_: int) -> Array:
        """Return one period of the reduction over all ranks, or of the input that is copied."""
        if self._op == "copy":
            return self.input(ranks[0], round_)
        group = self._active_groups(round_)
        total = self._terms(group, round_)
        for member in range(1, self._group_size):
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

    def _max_group_size(self) -> int:
        """Return how many ranks can affect one position before the dtype runs out of room."""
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

    def _active_groups(self, round_: int) -> Array:
        """Return, for each position, the group whose terms affect the result in this round."""
        return (self._positions + round_ // 2 * self.period) % self._groups

    def _terms(self, ranks: Array, round_: int) -> Array:
        """Return, for each position, the input of the rank that `ranks` names there."""
        noise = _hash((ranks << 36) + (round_ << 12) + self._positions)
        signs = 2 * ((self._positions + round_) % 2) - 1

        def random_in(low: int, high: int) -> Array:
            return np.asarray(low + noise % (high - low + 1))

        limit, half = self._limit, self._limit // 2
        is_active = ranks % self._groups == self._active_groups(round_)
        if self._is_unsigned:
            return self._unsigned_terms(random_in, signs > 0, is_active)
        if self._op == "copy":
            return signs * random_in(1, limit)
        if self._op in ("min", "max"):
            losing_sign = 1 if self._op == "min" else -1
            losers = losing_sign * random_in(half + 1, limit)
            return np.where(is_active, signs * random_in(1, half), losers)
        if self._op == "prod":
            # The last of an even group is always negative, so that the product's sign alternates.
            is_last = ranks + self._groups >= self._ranks
            signs = np.where(is_last & (ranks // self._groups % 2 == 1), -1, signs)
            return np.where(is_active, signs * random_in(2, 3), 1)
        # Use half the range, so that a term added twice is not rounded away.
        high = half // self._group_size
        if self._op == "avg" and self._dtype == np.float16:
            # Larger terms would send the cpu backend down its overflow path, which is not timed.
            high = min(high, int(largest_safe_term(self._dtype, self._ranks)))
        low = high // 2 + 1
        if self._op == "avg" and is_integer(self._dtype):
            low, high = max(low, self._ranks), max(high, min(2 * self._ranks, limit))
        return np.where(is_active, signs * random_in(low, high), 0)

    def _unsigned_terms(
        self, random_in: Callable[[int, int], Array], is_high: Array, is_active: Array
    ) -> Array:
        """Return the terms for an unsigned dtype, which alternates ranges in place of signs."""

        def random_in_half(low: int, high: int) -> Array:
            middle = (low + high) // 2
            return np.where(is_high, random_in(middle + 1, high), random_in(low, middle))

        limit, half = self._limit, self._limit // 2
        if self._op == "copy":
            return random_in_half(1, limit)
        if self._op == "min":
            return np.where(is_active, random_in_half(1, half), random_in(half + 1, limit))
        if self._op == "max":
            return np.where(is_active, random_in_half(half + 1, limit), random_in(1, half))
        if self._op == "prod":
            factors = np.where(is_high, 2 * random_in(1, 2) + 1, 2 * random_in(1, 3))
            return np.where(is_active, factors, 1)
        unit = self._ranks if self._op == "avg" else 1
        return np.where(is_active, unit * random_in_half(1, limit // self._group_size // unit), 0)


def _hash(keys: Array) -> Array:
    """Hash each key to below 2^63. Unlike a random generator, this works for all ranks at once."""
    bits: Array = keys.astype(np.uint64) + np.uint64(1)
    for _ in range(3):
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(29)
    bits >>= np.uint64(1)
    return bits.view(np.int64)


def mismatches(found: Integers, wanted: Integers, tolerance: int) -> Integers:
    """Return which elements are more than `tolerance` units in the last place from `wanted`.

    Both hold the elements' bits, since adjacent floats of one sign have adjacent bit patterns.
    """
    if not tolerance:
        return found != wanted
    distance = found - wanted
    return (distance > tolerance) | (distance < -tolerance)
