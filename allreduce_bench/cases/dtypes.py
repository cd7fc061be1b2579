"""Element types and reductions."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.errors import choose

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

# The keys are nccl-tests' names, which imported rows have too. The values are numpy's.
FP8 = {"f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2"}
DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64", *FP8)
_OUR_NAMES = {theirs: ours for ours, theirs in FP8.items()}
_SIGNIFICANT_BITS = {
    "f8e5m2": 3,
    "f8e4m3": 4,
    "bfloat16": 8,
    "float16": 11,
    "float32": 24,
    "float64": 53,
}

# `avg` is a sum, then `divide`.
OPS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "avg": np.add,
}


def choose_dtype(text: str) -> str:
    """Return the name in DTYPES that `text` spells. numpy's and torch's fp8 names work too."""
    return choose("dtype", _OUR_NAMES.get(text.strip().lower(), text), DTYPES)


def dtype_named(name: str) -> DType:
    if name == "bfloat16" or name in FP8:
        import ml_dtypes  # only here, as the import can take a second on every rank

        dtype: DType = np.dtype(getattr(ml_dtypes, FP8.get(name, name)))
        return dtype
    return np.dtype(name)


def name_of(dtype: DType) -> str:
    """Return the dtype's name in DTYPES, which for fp8 differs from numpy's."""
    return _OUR_NAMES.get(dtype.name, dtype.name)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_fp8(dtype: DType) -> bool:
    return dtype.name in _OUR_NAMES


def max_exact_integer(dtype: DType) -> int:
    """Return the magnitude up to which the dtype holds every whole number exactly."""
    if is_integer(dtype):
        return int(np.iinfo(dtype).max)
    return 1 << _SIGNIFICANT_BITS[name_of(dtype)]


def divide(values: Array, divisor: int) -> None:
    """Divide in place. Integers round toward zero, as in C and NCCL."""
    if is_integer(values.dtype):
        wide = np.int64(divisor)
        values[:] = (values - np.fmod(values, wide)) // wide
    elif values.itemsize <= 2:
        # A narrow dtype cannot hold every rank count.
        values[:] = values.astype(np.float32) / np.float32(divisor)
    else:
        values /= divisor
