"""Means whose partial sums travel in messages, where a sum in the array's own dtype may overflow.

Such a mean is summed in a wide form instead, which takes two to four times the bytes. Integers
are always widened. Floats are widened only if some rank's values are large enough to overflow,
which the ranks find out as they compare their calls. native/dtypes.h gives the same bits in C.
"""

from functools import cache

import numpy as np

from allreduce_bench.cases.dtypes import Array, DType, is_integer

# For each dtype: the dtype of its wide form, and how many such elements hold one value.
WIDE_FORMS: dict[str, tuple[DType, int]] = {
    "float16": (np.dtype("float32"), 1),
    "bfloat16": (np.dtype("float64"), 1),
    "float32": (np.dtype("float64"), 1),
    "float64": (np.dtype("float64"), 2),
    "int8": (np.dtype("int32"), 1),
    "uint8": (np.dtype("int32"), 1),
    "int32": (np.dtype("int64"), 1),
    "int64": (np.dtype("int64"), 2),
}
_LARGE_FLOAT64, _SCALE = 2.0**900, 2.0**32


class SumMayOverflow(Exception):
    """A mean needs the wide form. Every rank raises this, before any array has changed."""


def widen(values: Array, wide: Array) -> None:
    """Convert values to their wide form. A 64-bit value becomes a high and a low part."""
    if wide.size == values.size:
        wide[:] = values
    elif is_integer(values.dtype):
        wide[0::2], wide[1::2] = values >> 32, values & 0xFFFFFFFF
    else:
        # A large value is scaled down, which is exact. A small one is not, as it could underflow.
        is_large = np.abs(values) > _LARGE_FLOAT64
        wide[0::2] = np.where(is_large, values / _SCALE, 0)
        wide[1::2] = np.where(is_large, 0, values)


def take_means(sums: Array, out: Array, ranks: int) -> None:
    """Divide wide sums into `out`. Integers round toward zero."""
    high, low = sums[0::2], sums[1::2]
    if is_integer(out.dtype):
        if sums.size == out.size:
            floors, remainders = np.divmod(sums, ranks)
        else:
            upper, carried = np.divmod(high, ranks)
            lower, remainders = np.divmod((carried << 32) + low, ranks)
            floors = (upper << 32) + lower
        out[:] = floors + ((floors < 0) & (remainders != 0))
    elif sums.size == out.size:
        out[:] = (sums / ranks).astype(np.float32)
    else:
        out[:] = np.where(high != 0, (high + low / _SCALE) / ranks * _SCALE, low / ranks)


def largest_safe_term(dtype: DType, ranks: int) -> float:
    """Return a float so small that one from each rank cannot overflow, however the sum rounds."""
    below_infinity = _bits_of(np.inf, dtype) - 1
    largest = np.array(below_infinity, f"u{dtype.itemsize}").view(dtype)
    return float(largest) / (2 * ranks)


@cache
def large_range(dtype: DType, ranks: int) -> tuple[int, int]:
    """Return the bits of the two floats between which a magnitude is too large to sum as it is."""
    return _bits_of(largest_safe_term(dtype, ranks), dtype), _bits_of(np.inf, dtype)


def find_large_value(values: Array, ranks: int, found: Array) -> None:
    """Set `found` to whether a value is too large. One that is not finite needs no wide form."""
    limit, infinity = large_range(values.dtype, ranks)
    bits, sign = values.view(f"u{values.itemsize}"), 1 << 8 * values.itemsize - 1
    # These are the largest magnitudes of each sign, and need no temporary array.
    if max(int(values.view(f"i{values.itemsize}").max()), int(bits.max()) - sign) <= limit:
        found[:] = 0
    else:
        magnitudes = bits & sign - 1
        found[:] = ((limit < magnitudes) & (magnitudes < infinity)).any()


def _bits_of(value: float, dtype: DType) -> int:
    return int(np.array(value).astype(dtype).view(f"u{dtype.itemsize}"))
