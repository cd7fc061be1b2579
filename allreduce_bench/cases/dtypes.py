"""Element types and reductions."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "int32", "int64")
SIGNIFICANT_BITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}

# `avg` is a sum, then `divide`.
OPS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "avg": np.add,
}


def dtype_named(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes  # can take a second, which every rank would pay

        bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(name)


def is_integer(dtype: DType) -> bool:
    return dtype.kind == "i"


def exact_limit(dtype: DType) -> int:
    """The dtype holds every whole number of this magnitude or less."""
    if is_integer(dtype):
        return int(np.iinfo(dtype).max)
    return 1 << SIGNIFICANT_BITS[dtype.name]


def divide(values: Array, divisor: int) -> None:
    """Divide in place. Integers round toward zero, as in C and NCCL."""
    if is_integer(values.dtype):
        wide = np.int64(divisor)
        values[:] = (values - np.fmod(values, wide)) // wide
    elif values.itemsize == 2:
        # A half dtype cannot hold every rank count.
        values[:] = values.astype(np.float32) / np.float32(divisor)
    else:
        values /= divisor
