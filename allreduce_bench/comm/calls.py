"""What all ranks must agree on in a call, and its form as two words."""

from collections.abc import Iterable
from enum import Enum
from functools import cache
from typing import NamedTuple

from allreduce_bench.cases.dtypes import DType
from allreduce_bench.comm.errors import ranks_in_words

# native/team.h and native.h number all of these in the same order.
COLLECTIVES = (
    *("barrier", "allreduce", "reduce", "reduce_scatter", "broadcast", "allgather", "alltoall"),
)
_REFUSAL = len(COLLECTIVES)
REDUCTIONS = ("allreduce", "reduce", "reduce_scatter")
OP_CODES = {op: code for code, op in enumerate(("sum", "prod", "min", "max", "avg"))}
HALF_DTYPES = ("float16", "bfloat16")
REDUCED_DTYPES = (*HALF_DTYPES, "float32", "float64", "int8", "uint8", "int32", "int64")
MOVED_DTYPES = (
    *REDUCED_DTYPES,
    *("bool", "int16", "uint16", "uint32", "uint64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2"),
)
_DTYPE_SHIFT, _OP_SHIFT, _ROOT_SHIFT = 3, 8, 11

Signature = tuple[int, int]


@cache
def dtype_name(dtype: DType) -> str:
    """numpy takes microseconds to work it out."""
    return dtype.name


def kernel_codes(dtype: DType, op: str) -> tuple[int, int]:
    return REDUCED_DTYPES.index(dtype_name(dtype)), OP_CODES[op]


class Flaw(Enum):
    """Why a rank refused its own arguments, as the others hear of it."""

    NOT_AN_ARRAY = "something that is not an array"
    READ_ONLY = "an array that is read-only"
    NOT_CONTIGUOUS = "an array that is not contiguous"
    BAD_DTYPE = "a dtype that it does not take"
    BAD_SIZE = "arrays of the wrong sizes"
    OVERLAP = "arrays that overlap"
    BAD_OP = "an unknown op"
    BAD_ROOT = "a root that is no rank"


class Call(NamedTuple):
    collective: str = "barrier"
    dtype: str = MOVED_DTYPES[0]
    size_bytes: int = 0  # of the larger of input and output
    op: str = "sum"
    root: int = 0
    flaw: Flaw | None = None  # a refused call only takes part in finding the disagreement

    @property
    def signature(self) -> Signature:
        collective = COLLECTIVES.index(self.collective)
        if self.flaw:
            return _REFUSAL | collective << _OP_SHIFT | [*Flaw].index(self.flaw) << _ROOT_SHIFT, 0
        dtype, op = MOVED_DTYPES.index(self.dtype), OP_CODES[self.op]
        what = collective | dtype << _DTYPE_SHIFT | op << _OP_SHIFT | self.root << _ROOT_SHIFT
        return what, self.size_bytes

    @classmethod
    def signed(cls, what: int, size_bytes: int) -> "Call":
        collective, dtype = what & 7, what >> _DTYPE_SHIFT & 31
        op, root = what >> _OP_SHIFT & 7, what >> _ROOT_SHIFT
        if collective == _REFUSAL:
            return cls(COLLECTIVES[op], flaw=[*Flaw][root])
        return cls(COLLECTIVES[collective], MOVED_DTYPES[dtype], size_bytes, [*OP_CODES][op], root)

    @property
    def moves_data(self) -> bool:
        return bool(self.size_bytes)

    def divisor(self, ranks: int) -> int:
        return ranks if self.op == "avg" else 1

    def __str__(self) -> str:
        if self.flaw:
            return f"{self.collective} with {self.flaw.value}"
        if self.collective == "barrier":
            return self.collective
        op = f", op {self.op}" if self.collective in REDUCTIONS else ""
        root = f", root {self.root}" if self.collective in ("reduce", "broadcast") else ""
        return f"{self.collective} on {self.size_bytes:,} bytes of {self.dtype}{op}{root}"


def describe_disagreement(signatures: Iterable[Iterable[int]]) -> str:
    """From every rank's signature, in rank order."""
    callers: dict[Call, list[int]] = {}
    for rank, words in enumerate(signatures):
        callers.setdefault(Call.signed(*map(int, words)), []).append(rank)
    told = "; ".join(
        f"{ranks_in_words(ranks)} called {call}" for call, ranks in [*callers.items()][:4]
    )
    if any(call.flaw for call in callers):
        return f"a rank refused its arguments: {told}. That rank's own error has the remedy"
    aspects = {"dtype": "dtype", "size_bytes": "size", "op": "op", "root": "root"}
    if len({call.collective for call in callers}) > 1:
        aspects = {"collective": "collective"}
    differing = [
        word for name, word in aspects.items() if len({getattr(c, name) for c in callers}) > 1
    ]
    return (
        f"the ranks disagree on the {' and '.join(differing)}: {told}. Every rank must make the "
        "same calls in the same order"
    )
