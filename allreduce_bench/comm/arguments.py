"""Checking what a caller gives a collective."""

import operator
from typing import Any, NamedTuple

import numpy as np

from allreduce_bench import native
from allreduce_bench.cases.dtypes import Array, DType
from allreduce_bench.comm.calls import (
    MOVED_DTYPES,
    OP_CODES,
    REDUCED_DTYPES,
    REDUCTIONS,
    Call,
    Flaw,
    dtype_name,
)
from allreduce_bench.comm.memory import address
from allreduce_bench.errors import BadInput

# Those that have passed here, each with its code and size. native/entry.c takes no others.
_known_dtypes: dict[DType, tuple[int, int]] = {}
if native.AVAILABLE:
    native.extension.know_arrays(np.ndarray, _known_dtypes, OP_CODES)


class Refusal(BadInput):
    def __init__(self, message: str, flaw: Flaw = Flaw.NOT_AN_ARRAY) -> None:
        super().__init__(message)
        self.flaw = flaw


class Checked(NamedTuple):
    """The arrays are flat views. `result` is `source` where the rank gets none."""

    call: Call
    source: Array
    result: Array


def check(
    collective: str, array: object, out: object, op: Any, root: Any, rank: int, ranks: int
) -> Checked:
    if not (isinstance(op, str) and op in OP_CODES):
        choices = ", ".join(OP_CODES)
        raise Refusal(f"unknown op {op!r:.40}. Choose from: {choices}", Flaw.BAD_OP)
    if not (hasattr(root, "__index__") and np.ndim(root) == 0 and 0 <= root < ranks):
        raise Refusal(f"root {root!r:.40} is no rank. Give 0 to {ranks - 1}", Flaw.BAD_ROOT)
    only_sends = collective == ("broadcast" if rank == root else "reduce")
    source = _flat(array, "the array", is_written=out is array and not only_sends)
    _check_dtype(collective, source.dtype)
    if collective in ("reduce_scatter", "alltoall") and source.size % ranks:
        raise Refusal(
            f"{collective} splits the array evenly, and {source.size:,} elements do not divide "
            f"among {ranks} ranks. Pad it",
            Flaw.BAD_SIZE,
        )
    result = source if only_sends or out is array else _flat(out, "out", is_written=True)
    _check_pair(collective, source, result, rank, ranks)
    size_bytes = max(source.nbytes, result.nbytes)
    call = Call(collective, dtype_name(source.dtype), size_bytes, op, operator.index(root))
    return Checked(call, source, result)


def new_result(collective: str, array: Any, ranks: int) -> Array | None:
    """Longer or shorter along the first axis. None for what `check` will refuse."""
    try:
        array = _as_array(array, "the array")
    except Refusal:
        return None
    rows, *rest = array.shape or (1,)
    if collective == "allgather":
        return np.empty((rows * ranks, *rest), array.dtype)
    return np.empty(array.size // ranks if rows % ranks else (rows // ranks, *rest), array.dtype)


def _as_array(given: Any, name: str) -> Array:
    if hasattr(given, "mask") and isinstance(given, np.ndarray):
        raise Refusal(f"{name} is masked, and the mask would be ignored. Pass array.filled()")
    if isinstance(given, np.ndarray):
        return np.asarray(given)
    try:
        if not isinstance(given, np.generic):  # a scalar would lose its result
            return np.asarray(memoryview(given))
    except (TypeError, ValueError):
        pass
    remedy = "Pass tensor.numpy()" if hasattr(given, "numpy") else "Pass a numpy array"
    raise Refusal(f"{name} is a {type(given).__name__}, not an array. {remedy}", Flaw.NOT_AN_ARRAY)


def _flat(given: object, name: str, is_written: bool) -> Array:
    array = _as_array(given, name)
    if not (array.flags.c_contiguous and array.flags.aligned):
        fault = "aligned" if array.flags.c_contiguous else "contiguous in C order"
        raise Refusal(f"{name} is not {fault}. Pass a copy: array.copy()", Flaw.NOT_CONTIGUOUS)
    if is_written and not array.flags.writeable:
        raise Refusal(
            f"{name} is read-only, and the result goes there. Pass one that can be written",
            Flaw.READ_ONLY,
        )
    return array.reshape(-1)


def _check_dtype(collective: str, dtype: DType) -> None:
    taken = REDUCED_DTYPES if collective in REDUCTIONS else MOVED_DTYPES
    if dtype_name(dtype) not in taken or not dtype.isnative:
        raise Refusal(
            f"{collective} does not take {dtype}. Convert it to one of: {', '.join(taken)}",
            Flaw.BAD_DTYPE,
        )
    _known_dtypes[dtype] = MOVED_DTYPES.index(dtype_name(dtype)), dtype.itemsize


def _check_pair(collective: str, source: Array, result: Array, rank: int, ranks: int) -> None:
    if result.dtype != source.dtype:
        raise Refusal(
            f"out is {result.dtype} and the array {source.dtype}. Give them one dtype",
            Flaw.BAD_DTYPE,
        )
    counts = {"allgather": source.size * ranks, "reduce_scatter": source.size // ranks}
    if result.size != (wanted := counts.get(collective, source.size)):
        raise Refusal(
            f"out has {result.size:,} elements. Give it {wanted:,}, for {collective} of "
            f"{source.size:,} on {ranks} ranks",
            Flaw.BAD_SIZE,
        )
    if source is not result and np.may_share_memory(source, result):
        chunk, whole = sorted((source, result), key=len)
        if address(chunk) != address(whole) + (rank * chunk.nbytes if collective in counts else 0):
            raise Refusal(
                "out overlaps the array. In place they must be the same, or one must be this "
                "rank's chunk of the other",
                Flaw.OVERLAP,
            )
