"""The description of a call that all ranks must agree on, and its encoding as two integers."""

import re
from collections.abc import Sequence
from enum import Enum
from functools import cache
from typing import NamedTuple

from allreduce_bench import native
from allreduce_bench.cases.dtypes import OPS, Array, DType
from allreduce_bench.comm.errors import format_ranks

REDUCTIONS = ("allreduce", "reduce", "reduce_scatter")
COLLECTIVES = ("barrier", *REDUCTIONS, "broadcast", "allgather", "alltoall", "alltoallv")
HALF_DTYPES = ("float16", "bfloat16")
REDUCED_DTYPES = (*HALF_DTYPES, "float32", "float64", "int8", "uint8", "int32", "int64")
MOVED_DTYPES = (  # for the collectives that only move data
    *REDUCED_DTYPES,
    *("bool", "int16", "uint16", "uint32", "uint64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2"),
)


@cache
def dtype_name(dtype: DType) -> str:
    """Return `dtype.name`, which numpy takes microseconds to work out each time."""
    return dtype.name


class Rejection(Enum):
    """The reason why a rank rejected its own arguments, as the other ranks report it."""

    NOT_AN_ARRAY = "something that is not an array"
    READ_ONLY = "an array that is read-only"
    NOT_CONTIGUOUS = "an array that is not contiguous"
    BAD_DTYPE = "a dtype that it does not take"
    BAD_SIZE = "arrays of the wrong sizes"
    OVERLAP = "arrays that overlap"
    BAD_OP = "an unknown op"
    BAD_ROOT = "a root that is not a rank"
    BAD_COUNTS = "counts that do not fit its arrays"
    BAD_SHAPE = "a bad shape"


class Call(NamedTuple):
    """Everything about one collective call that must be the same on all ranks."""

    collective: str = "barrier"
    dtype: str = MOVED_DTYPES[0]
    size_bytes: int = 0  # of the larger of input and output; 0 in an alltoallv, where ranks differ
    op: str = "sum"
    root: int = 0
    rejection: Rejection | None = None  # a rejected call only takes part in comparing the calls

    def divisor(self, ranks: int) -> int:
        """Return what the reduction over this many ranks must be divided by."""
        return ranks if self.op == "avg" else 1

    def __str__(self) -> str:
        if self.rejection:
            return f"{self.collective} with {self.rejection.value}"
        if self.collective in ("barrier", "empty"):
            return self.collective
        if self.collective == "alltoallv":
            return f"alltoallv of {self.dtype}"
        op = f", op {self.op}" if self.collective in REDUCTIONS else ""
        root = f", root {self.root}" if self.collective in ("reduce", "broadcast") else ""
        return f"{self.collective} on {self.size_bytes:,} bytes of {self.dtype}{op}{root}"


class Encoding(NamedTuple):
    """A way to pack a call into a signature: a code and a size. A name's code is its position."""

    collectives: Sequence[str]
    dtypes: Sequence[str]
    ops: Sequence[str]
    shifts: tuple[int, int, int]  # of the dtype, op and root; the collective has the lowest bits

    def encode(self, call: Call) -> tuple[int, int]:
        collective, dtype = self.collectives.index(call.collective), self.dtypes.index(call.dtype)
        op, root = self.ops.index(call.op), call.root
        if call.rejection:  # the dtype's field holds the collective, and the root's the reason
            collective, dtype = self.collectives.index("rejected"), collective
            root = [*Rejection].index(call.rejection)
        code = collective | dtype << self.shifts[0] | op << self.shifts[1] | root << self.shifts[2]
        return code, call.size_bytes

    def decode(self, code: int, size_bytes: int) -> Call:
        root, code = divmod(code, 1 << self.shifts[2])
        op, code = divmod(code, 1 << self.shifts[1])
        dtype, collective = divmod(code, 1 << self.shifts[0])
        if (name := self.collectives[collective]) == "rejected":
            return Call(self.collectives[dtype], rejection=[*Rejection][root])
        return Call(name, self.dtypes[dtype], size_bytes, self.ops[op], root)


def _read_native_encoding() -> Encoding:
    c = native.extension
    collectives, dtypes, ops = (
        re.findall(r"\w+", names.lower()) for names in (c.COLLECTIVES, c.DTYPES, c.OPS)
    )
    dtypes += [name for name in MOVED_DTYPES if name not in dtypes]  # C only copies these
    return Encoding(collectives, dtypes, ops, (c.DTYPE_SHIFT, c.OP_SHIFT, c.ROOT_SHIFT))


# Ranks with and without the extension exchange messages, so these cannot use its codes.
MESSAGE_CODES = Encoding((*COLLECTIVES, "empty", "rejected"), MOVED_DTYPES, [*OPS], (8, 16, 24))
NATIVE_CODES = _read_native_encoding() if native.AVAILABLE else MESSAGE_CODES


def kernel_codes(dtype: DType, op: str) -> tuple[int, int]:
    """Return the extension's codes for a dtype and an op."""
    return NATIVE_CODES.dtypes.index(dtype_name(dtype)), NATIVE_CODES.ops.index(op)


def describe_disagreement(signatures: Array, encoding: Encoding) -> str:
    """Return a message that says which ranks called what, given a signature for each rank."""
    callers: dict[Call, list[int]] = {}
    for rank, signature in enumerate(signatures.tolist()):
        callers.setdefault(encoding.decode(*signature), []).append(rank)
    listed = "; ".join(f"{format_ranks(callers[call])} called {call}" for call in [*callers][:4])
    if any(call.rejection for call in callers):
        return f"a rank rejected its arguments: {listed}. That rank's own error has the remedy"
    differing = [name for name in Call._fields if len({getattr(c, name) for c in callers}) > 1]
    aspects = "collective" if "collective" in differing else " and ".join(differing)
    return (
        f"the ranks disagree on the {aspects.replace('size_bytes', 'size')}: {listed}. Every rank "
        "must make the same calls in the same order"
    )
