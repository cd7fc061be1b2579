"""MPI's datatype and operation for a case."""

import ctypes
from functools import cache

import numpy as np
from mpi4py import MPI

from allreduce_bench import native
from allreduce_bench.cases.dtypes import OPS, DType

_DATATYPES = {
    "float16": MPI.UINT16_T,
    "bfloat16": MPI.UINT16_T,
    "float32": MPI.FLOAT,
    "float64": MPI.DOUBLE,
    "int8": MPI.INT8_T,
    "int32": MPI.INT32_T,
    "int64": MPI.INT64_T,
}
_OPS = {"sum": MPI.SUM, "avg": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}


def mpi_lacks(dtype: DType) -> bool:
    return dtype.itemsize == 2


def datatype(dtype: DType) -> MPI.Datatype:
    return _DATATYPES[dtype.name]


def operation(dtype: DType, op: str) -> MPI.Op:
    return _user_operation(dtype, op) if mpi_lacks(dtype) else _OPS[op]


@cache
def _user_operation(dtype: DType, op: str) -> MPI.Op:
    if native.AVAILABLE:
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
        kernel = prototype(native.extension.kernels(dtype.name)[op])

    def combine(term: MPI.buffer, total: MPI.buffer, _: MPI.Datatype) -> None:
        if native.AVAILABLE:
            kernel(term.address, total.address, total.address, total.nbytes // 2)
        else:
            totals = np.asarray(total).view(dtype)
            OPS[op](np.asarray(term).view(dtype), totals, totals)

    return MPI.Op.Create(combine, commute=True)  # type: ignore[arg-type]
