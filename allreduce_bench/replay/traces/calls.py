"""A trace and its calls, in a form that all formats share."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from allreduce_bench.errors import BadInput

MAX_DISTINCT_CALLS = 200_000
# Each dtype's size in bytes, and its other names in PyTorch's traces.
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
# A name is searched for these in order. Sends and receives are paired into `sendrecv` later.
_COLLECTIVES = (
    *("barrier", "reduce_scatter", "allreduce", "allgather", "alltoall", "broadcast", "reduce"),
    *("gather", "scatter", "send", "recv"),
)


def collective_named(name: str) -> str | None:
    """Return the collective that a name such as `_all_gather_base` or `ReduceScatter` means."""
    plain = name.lower().replace("_", "")
    return next((ours for ours in _COLLECTIVES if ours.replace("_", "") in plain), None)


class CallKind(NamedTuple):
    """What the calls that are summed into one row have in common."""

    collective: str
    dtype: str | None
    group_size: int | None  # None if the trace gives neither the group's size nor the job's


class Splits(NamedTuple):
    """The elements that the traced rank sent to each rank of its group, and received from each."""

    sent: tuple[int, ...]
    received: tuple[int, ...]


class TracedCall(NamedTuple):
    kind: CallKind
    elements: int  # of the whole message, so of all ranks' chunks where it has any
    op: str = "sum"
    stride: int = 1  # the distance between neighbouring ranks of its group
    splits: Splits | None = None  # of an alltoallv

    @property
    def itemsize(self) -> int:
        return int(_DTYPES[self.kind.dtype][0]) if self.kind.dtype else 0

    @property
    def size_bytes(self) -> int:
        return self.elements * self.itemsize


def new_call(collective: str, dtype: str, count: int, group_size: int | None) -> TracedCall:
    """Return a call. Raise KeyError for an unknown dtype, and ValueError for a bad size."""
    if collective == "barrier":
        return TracedCall(CallKind(collective, None, group_size), 0)
    are_integers = isinstance(count, int) and isinstance(group_size or 1, int)
    if not (are_integers and 0 <= count < 1 << 56 and (group_size or 1) > 0):
        raise ValueError(count)
    our_dtype = _OUR_DTYPES[dtype.lower().removeprefix("c10::")]
    return TracedCall(CallKind(collective, our_dtype, group_size), count)


def with_splits(call: TracedCall, splits: Splits) -> TracedCall:
    """Return an alltoall as an alltoallv among the splits' ranks, unless its chunks are equal."""
    if len(splits.sent) != len(splits.received) or sum(splits.sent) != call.elements:
        raise ValueError(splits)
    kind = call.kind._replace(group_size=len(splits.sent))
    if len({*splits.sent, *splits.received}) == 1:
        return call._replace(kind=kind)
    elements = max(map(sum, splits))  # A rank that only receives is busy too.
    return call._replace(
        kind=kind._replace(collective="alltoallv"), elements=elements, splits=splits
    )


class CallTable(dict[TracedCall, int]):
    """Numbers the distinct calls, so that a long trace costs only a few bytes a call."""

    def __missing__(self, call: TracedCall) -> int:
        if len(self) >= MAX_DISTINCT_CALLS:
            raise BadInput(
                f"the trace has more than {MAX_DISTINCT_CALLS:,} different calls. Record fewer "
                "steps"
            )
        self[call] = len(self)
        return self[call]


@dataclass
class Trace:
    """The calls of one rank of a job."""

    format: str
    ranks: int | None = None
    calls: list[TracedCall] = field(default_factory=list)  # in order
    has_ops: bool = False  # whether it names each reduction's operation; if not, all are sums
    steps: int | None = None
    in_steps: Counter[TracedCall] = field(default_factory=Counter)  # the calls that the steps made
    time_us: dict[CallKind, float] = field(
        default_factory=dict
    )  # if all of a kind's calls have one
    total_us: float | None = None
    notes: list[str] = field(default_factory=list)  # what was assumed
    gaps: list[str] = field(default_factory=list)  # what is missing
    left_out: Counter[str] = field(default_factory=Counter)  # how many calls, by reason
