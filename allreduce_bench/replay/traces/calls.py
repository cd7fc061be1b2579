"""A trace's calls, in our own terms."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from allreduce_bench.errors import BadInput

MOST_DISTINCT_CALLS = 200_000
# Each dtype's bytes, and its other names in PyTorch's traces.
_DTYPES = {
    "float16": (2, "half"),
    "bfloat16": (2,),
    "float32": (4, "float"),
    "float64": (8, "double"),
    "int8": (1, "char", "signed char"),
    "uint8": (1, "byte", "unsigned char"),
    "int16": (2, "short", "short int"),
    "uint16": (2, "unsigned short", "short unsigned int"),
    "int32": (4, "int"),
    "uint32": (4, "unsigned int"),
    "int64": (8, "long", "long int", "long long", "long long int"),
    "uint64": (8, "unsigned long", "long unsigned int"),
    "bool": (1,),
    "complex64": (8, "complexfloat", "complex<float>"),
    "complex128": (16, "complexdouble", "complex<double>"),
    "f8e4m3": (1, "float8_e4m3fn", "float8_e4m3fnuz"),
    "f8e5m2": (1, "float8_e5m2", "float8_e5m2fnuz"),
}
_OUR_DTYPES = {name: ours for ours, (_, *theirs) in _DTYPES.items() for name in (ours, *theirs)}
# In the order that they are looked for in a name. The two ends of a message are paired later.
_COLLECTIVES = (
    *("barrier", "reduce_scatter", "allreduce", "allgather", "alltoall", "broadcast", "reduce"),
    *("gather", "scatter", "send", "recv"),
)


def our_dtype(name: str) -> str:
    """Raises KeyError for one that we do not know."""
    return _OUR_DTYPES[name.lower().removeprefix("c10::")]


def our_collective(name: str) -> str | None:
    """Of names such as `_all_gather_base`, `all_to_allv` and `ReduceScatter`."""
    plain = name.lower().replace("_", "")
    return next((ours for ours in _COLLECTIVES if ours.replace("_", "") in plain), None)


class Kind(NamedTuple):
    """What a row sums over."""

    collective: str
    dtype: str | None
    group_size: int | None  # None where the trace says neither that nor the job's ranks


class Call(NamedTuple):
    kind: Kind
    elements: int  # in S
    op: str = "sum"
    is_strided: bool = False  # its group's ranks are not neighbours

    @property
    def size_bytes(self) -> int:
        return self.elements * int(_DTYPES[self.kind.dtype][0]) if self.kind.dtype else 0


def new_call(collective: str, dtype: str, count: int, group_size: int | None) -> Call:
    """Raises KeyError or ValueError for what no trace should hold."""
    if collective == "barrier":
        return Call(Kind(collective, None, group_size), 0)
    is_whole = isinstance(count, int) and isinstance(group_size or 1, int)
    if not (is_whole and 0 <= count < 1 << 56 and (group_size or 1) > 0):
        raise ValueError(count)
    return Call(Kind(collective, our_dtype(dtype), group_size), count)


class CallTable(dict[Call, int]):
    """Numbers the distinct calls, so that a long trace costs a few bytes for each."""

    def __missing__(self, call: Call) -> int:
        if len(self) >= MOST_DISTINCT_CALLS:
            raise BadInput(
                f"the trace has more than {MOST_DISTINCT_CALLS:,} different calls. Record fewer "
                "steps"
            )
        self[call] = len(self)
        return self[call]


@dataclass
class Trace:
    """One rank's."""

    format: str
    ranks: int | None = None
    calls: list[Call] = field(default_factory=list)  # in order
    has_ops: bool = False  # if not, each reduction is taken for a sum
    steps: int | None = None
    in_steps: Counter[Call] = field(default_factory=Counter)  # the calls that the steps made
    time_us: dict[Kind, float] = field(default_factory=dict)  # where it has one for every call
    total_us: float | None = None
    notes: list[str] = field(default_factory=list)  # what was assumed
    gaps: list[str] = field(default_factory=list)  # what is missing
    left_out: Counter[str] = field(default_factory=Counter)  # calls, by the reason
