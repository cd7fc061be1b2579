"""MPI's datatype and operation for a case."""

import ctypes
from functools import cache

import numpy as np
from mpi4py import MPI

from allreduce_bench import native
from allreduce_bench.cases.dtypes import OPS, DType
from allreduce_bench.comm.calls import kernel_codes
from allreduce_bench.frameworks.mpi_library import function_address

_DATATYPES = {
    "float16": MPI.UINT16_T,
    "bfloat16": MPI.UINT16_T,
    "float32": MPI.FLOAT,
    "float64": MPI.DOUBLE,
    "int8": MPI.INT8_T,
    "uint8": MPI.UINT8_T,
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
        # Not through mpi4py, whose operations call back into Python.
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
        create = prototype(function_address("MPI_Op_create"))
        created, commutes = MPI.Op(), True
        function = native.extension.user_function_for(*kernel_codes(dtype, op))
        if error := create(function, commutes, MPI._addressof(created)):
            raise MPI.Exception(error)
        return created

    def combine(term: MPI.buffer, total: MPI.buffer, _: MPI.Datatype) -> None:
        totals = np.asarray(total).view(dtype)
        OPS[op](np.asarray(term).view(dtype), totals, totals)

    return MPI.Op.Create(combine, commute=True)  # type: ignore[arg-type]
