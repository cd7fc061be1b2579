"""Checking the arguments of a collective."""

import math
import operator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from allreduce_bench import native
from allreduce_bench.cases.dtypes import OPS, Array, DType, dtype_named
from allreduce_bench.comm import calls
from allreduce_bench.comm.calls import NATIVE_CODES, Call, Rejection, dtype_name
from allreduce_bench.comm.counts import Counts
from allreduce_bench.comm.memory import address
from allreduce_bench.errors import BadInput
from allreduce_bench.units import counted

# The code and item size of each dtype that has passed the checks. `call_on_arrays` takes no others.
_known_dtypes: dict[DType, tuple[int, int]] = {}
if native.AVAILABLE:
    _op_codes = {op: code for code, op in enumerate(NATIVE_CODES.ops)}
    native.extension.set_lookup_tables(np.ndarray, _known_dtypes, _op_codes)


class BadArgument(BadInput):
    """A rank's own argument is invalid. The other ranks are told only the `reason`."""

    def __init__(self, message: str, reason: Rejection = Rejection.NOT_AN_ARRAY) -> None:
        super().__init__(message)
        self.reason = reason


class CheckedCall(NamedTuple):
    """A valid call, with flat views of its arrays. A rank that only sends has `source` twice."""

    call: Call
    source: Array
    result: Array
    counts: Counts | None = None  # of an alltoallv


def check_arguments(
    collective: str, array: object, out: object, op: str, root: int, rank: int, ranks: int
) -> CheckedCall:
    """Return the call that these arguments describe, or raise BadArgument."""
    if not (isinstance(op, str) and op in OPS):
        raise BadArgument(f"unknown op {op!r:.40}. Choose from: {', '.join(OPS)}", Rejection.BAD_OP)
    if not (hasattr(root, "__index__") and np.ndim(root) == 0 and 0 <= root < ranks):
        message = f"root {root!r:.40} is not a rank. Give 0 to {ranks - 1}"
        raise BadArgument(message, Rejection.BAD_ROOT)
    only_sends = collective == ("broadcast" if rank == root else "reduce")
    source = _flat_view(array, "the array", is_written=out is array and not only_sends)
    _check_dtype(collective, source.dtype)
    if collective in ("reduce_scatter", "alltoall") and source.size % ranks:
        raise BadArgument(
            f"{collective} splits the array evenly, and {counted(source.size, 'element')} cannot "
            f"be divided among {ranks} ranks. Pad it",
            Rejection.BAD_SIZE,
        )
    result = source if only_sends or out is array else _flat_view(out, "out", is_written=True)
    _check_result(collective, source, result, rank, ranks)
    size_bytes = max(source.nbytes, result.nbytes)
    call = Call(collective, dtype_name(source.dtype), size_bytes, op, operator.index(root))
    return CheckedCall(call, source, result)


def check_alltoallv(
    array: object, out: object, send_counts: object, receive_counts: object, ranks: int
) -> CheckedCall:
    """Return the alltoallv that these arguments describe, or raise BadArgument."""
    source = _flat_view(array, "the array", is_written=False)
    _check_dtype("alltoallv", source.dtype)
    sent = _bytes_by_rank(array, "the array", check_counts(send_counts, "send_counts", ranks))
    rows = check_counts(receive_counts, "receive_counts", ranks)
    result = _flat_view(out, "out", is_written=True)
    _check_same_dtype(source, result)
    if np.may_share_memory(source, result):
        message = "out overlaps the array, and alltoallv does not work in place. Give another array"
        raise BadArgument(message, Rejection.OVERLAP)
    counts = Counts(sent, _bytes_by_rank(out, "out", rows))
    return CheckedCall(Call("alltoallv", dtype_name(source.dtype)), source, result, counts)


def check_empty(shape: object, dtype: object) -> Array:
    """Return an array of this shape and dtype that takes no memory, or raise BadArgument."""
    if isinstance(dtype, str) and dtype in calls.REDUCED_DTYPES:
        dtype = dtype_named(dtype)  # numpy alone does not know bfloat16
    try:
        element = np.zeros((), dtype).reshape(())  # type: ignore[call-overload]
    except (TypeError, ValueError):
        message = f"{dtype!r:.40} is not a dtype. Give one of numpy's, such as np.float32"
        raise BadArgument(message, Rejection.BAD_DTYPE) from None
    _check_dtype("empty", element.dtype)
    try:
        return np.broadcast_to(element, shape)  # type: ignore[call-overload,no-any-return]
    except (TypeError, ValueError):
        message = f"{shape!r:.60} is not a shape that an array can have. Give sizes from 0 up"
        raise BadArgument(message, Rejection.BAD_SHAPE) from None


def check_counts(given: object, name: str, ranks: int) -> Array:
    """Return a count for each rank as an array, or raise BadArgument."""
    with suppress(TypeError, ValueError):
        counts = np.asarray(given)
        if (
            counts.shape == (ranks,)
            and counts.dtype.kind in "iu"
            and 0 <= counts.min() <= counts.max() < 1 << 48
        ):
            return counts.astype(np.int64)
    message = f"{name} is {given!r:.60}. Give {ranks} whole numbers from 0 to 2^48, one a rank"
    raise BadArgument(message, Rejection.BAD_COUNTS)


def _bytes_by_rank(given: object, name: str, counts: Array) -> Array:
    """Return the bytes of each rank's rows, if the counts add up to the array's first axis."""
    array = _as_array(given, name)
    rows, *rest = array.shape or (1,)
    if counts.sum() != rows:
        message = f"{name} has {counted(rows, 'row')}, but its counts add up to {counts.sum()}"
        raise BadArgument(f"{message}. Make them agree", Rejection.BAD_COUNTS)
    return counts * (math.prod(rest) * array.itemsize)


def new_rows(array: Array, counts: object, ranks: int) -> Array:
    """Allocate the result of an alltoallv, with the array's own kind of rows."""
    try:
        array, rows = _as_array(array, "the array"), check_counts(counts, "", ranks).sum()
    except BadArgument:
        return array  # the call rejects it later, where the other ranks can be told
    return np.empty((rows, *array.shape[1:]), array.dtype)


def new_result(collective: str, array: Array, ranks: int) -> Array:
    """Allocate the result of an allgather or a reduce_scatter, scaled along the first axis."""
    try:
        array = _as_array(array, "the array")
    except BadArgument:
        return array  # the call rejects it later, where the other ranks can be told
    rows, *rest = array.shape or (1,)
    if collective == "allgather":
        return np.empty((rows * ranks, *rest), array.dtype)
    return np.empty(array.size // ranks if rows % ranks else (rows // ranks, *rest), array.dtype)


def _as_array(given: object, name: str) -> Array:
    """Return a numpy array on the same memory as an array or a buffer."""
    if hasattr(given, "mask") and isinstance(given, np.ndarray):
        raise BadArgument(f"{name} is masked, and the mask would be ignored. Pass array.filled()")
    if isinstance(given, np.ndarray):
        return np.asarray(given)
    if not isinstance(given, np.generic):  # a scalar would lose its result
        with suppress(TypeError, ValueError):
            return np.asarray(memoryview(given))  # type: ignore[arg-type]
    remedy = "Pass tensor.numpy()" if hasattr(given, "numpy") else "Pass a numpy array"
    raise BadArgument(f"{name} is a {type(given).__name__}, not an array. {remedy}")


def _flat_view(given: object, name: str, is_written: bool) -> Array:
    array = _as_array(given, name)
    if not (array.flags.c_contiguous and array.flags.aligned):
        needed = "aligned" if array.flags.c_contiguous else "contiguous in C order"
        raise BadArgument(f"{name} is not {needed}. Pass array.copy()", Rejection.NOT_CONTIGUOUS)
    if is_written and not array.flags.writeable:
        message = f"{name} is read-only, but the result goes there. Pass a writable array"
        raise BadArgument(message, Rejection.READ_ONLY)
    return array.reshape(-1)


def _check_dtype(collective: str, dtype: DType) -> None:
    """Check that the collective takes this dtype, and register it for `call_on_arrays`."""
    allowed = calls.REDUCED_DTYPES if collective in calls.REDUCTIONS else calls.MOVED_DTYPES
    if dtype_name(dtype) not in allowed or not dtype.isnative:
        message = f"{collective} does not take {dtype}. Use one of: {', '.join(allowed)}"
        raise BadArgument(message, Rejection.BAD_DTYPE)
    _known_dtypes[dtype] = NATIVE_CODES.dtypes.index(dtype_name(dtype)), dtype.itemsize


def _check_same_dtype(source: Array, result: Array) -> None:
    if result.dtype != source.dtype:
        message = f"out is {result.dtype}, but the array is {source.dtype}. Give them one dtype"
        raise BadArgument(message, Rejection.BAD_DTYPE)


def _check_result(collective: str, source: Array, result: Array, rank: int, ranks: int) -> None:
    """Check that `result` has the right dtype and size, and overlaps `source` only in place."""
    _check_same_dtype(source, result)
    counts = {"allgather": source.size * ranks, "reduce_scatter": source.size // ranks}
    if result.size != (wanted := counts.get(collective, source.size)):
        raise BadArgument(
            f"out has {counted(result.size, 'element')}. Give it {wanted}, which {collective} of "
            f"{counted(source.size, 'element')} on {counted(ranks, 'rank')} needs",
            Rejection.BAD_SIZE,
        )
    if source is not result and np.may_share_memory(source, result):
        chunk, whole = sorted((source, result), key=len)
        if address(chunk) != address(whole) + (rank * chunk.nbytes if collective in counts else 0):
            raise BadArgument(
                "out overlaps the array. In place they must be the same, or one must be this "
                "rank's chunk of the other",
                Rejection.OVERLAP,
            )
