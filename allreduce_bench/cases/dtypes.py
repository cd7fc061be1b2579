"""Element types and reductions."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

DTYPES: dict[str, DType] = {
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
    "int8": np.dtype(np.int8),
    "int32": np.dtype(np.int32),
    "int64": np.dtype(np.int64),
}

# `avg` is a sum, then `divide`.
OPS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "avg": np.add,
}


def is_integer(dtype: DType) -> bool:
    return dtype.kind == "i"


def exact_limit(dtype: DType) -> int:
    """The type holds every whole number of this magnitude or less."""
    if is_integer(dtype):
        return int(np.iinfo(dtype).max)
    return 2 << int(ml_dtypes.finfo(dtype).nmant)


def divide(values: Array, divisor: int) -> None:
    """Divide in place. Integers round toward zero, as in C and NCCL."""
    if is_integer(values.dtype):
        wide = np.int64(divisor)
        values[:] = (values - np.fmod(values, wide)) // wide
    elif values.itemsize == 2:
        # A half type cannot hold every rank count.
        values[:] = values.astype(np.float32) / np.float32(divisor)
    else:
        values /= divisor
