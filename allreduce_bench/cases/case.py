"""A case, which is one thing to measure, and a workload, which lists a command's cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from allreduce_bench.cases.algorithms import AUTO
from allreduce_bench.cases.collectives import ALLREDUCE, ALLTOALL, COLLECTIVES, SENDRECV, Collective
from allreduce_bench.cases.dtypes import DType, dtype_named, name_of
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.units import format_bytes

SWEEP = "sweep"
PIPELINED_CALLS = 20  # as in nccl-tests


@dataclass(frozen=True)
class Case:
    """The settings of one measurement. A step runs `collective` once per buffer in `counts`."""

    counts: tuple[int, ...] = ()
    collective: Collective = ALLREDUCE
    dtype: DType = field(default=dtype_named("float32"))
    op: str = "sum"
    in_place: bool = False
    algorithm: str = AUTO
    buffers: str = "private"
    timing: str = "isolated"
    workload: str = SWEEP  # or the name of a model
    tensors: int = 1  # before fusion
    fusion: Fusion = field(default_factory=Fusion)
    asked_bytes: int | None = None  # before rounding down
    in_background: bool = False  # it runs beside other work, so its waits should sleep
    rotates: bool = False  # each call is on buffers that have left the cache
    # nccl-tests' -e. Its rotation has as many buffers as fit into that, whatever the cache holds.
    rotation_bytes: int | None = None
    pipelined_calls: int = PIPELINED_CALLS
    graph_launches: int = 0  # per step, of a graph that holds `calls_in_a_row` calls
    register: str | None = None  # how the buffers are registered with NCCL

    def sized(self, sizes: Sequence[int], ranks: int) -> "Case":
        """Return this case on buffers of `sizes` bytes, rounded down. Any too small are dropped."""
        itemsize = self.dtype.itemsize
        unit = self.collective.size_unit(itemsize, ranks)
        counts = tuple((size - size % unit) // itemsize for size in sizes if size >= unit)
        return replace(self, counts=counts, asked_bytes=sum(sizes))

    @property
    def size_bytes(self) -> int:
        return sum(self.counts) * self.dtype.itemsize

    @property
    def calls_in_a_row(self) -> int:
        return self.pipelined_calls if self.timing == "pipelined" else 1

    @property
    def calls_per_step(self) -> int:
        return self.calls_in_a_row * max(1, self.graph_launches)

    @property
    def largest_count(self) -> int:
        return max(self.counts, default=0)

    def divisor(self, ranks: int) -> int:
        """Return what a sum over `ranks` ranks is divided by to give the result."""
        return ranks if self.op == "avg" else 1

    def input_counts(self, ranks: int) -> list[int]:
        return [n // ranks if self.collective.input_is_chunk else n for n in self.counts]

    def output_counts(self, ranks: int) -> list[int]:
        return [n // ranks if self.collective.output_is_chunk else n for n in self.counts]

    def buffer_bytes(self, ranks: int) -> int:
        """Return the bytes of one rank's inputs and outputs together."""
        if self.in_place:
            return self.size_bytes
        elements = sum(self.input_counts(ranks)) + sum(self.output_counts(ranks))
        return elements * self.dtype.itemsize

    def __str__(self) -> str:
        if not self.collective.moves_data:
            return self.collective.name
        what = format_bytes(self.size_bytes) if self.workload == SWEEP else self.workload
        op = f" {self.op}" if self.collective.reduces else ""
        return f"{self.collective.name} {what} {name_of(self.dtype)}{op}"


@dataclass(frozen=True)
class Workload:
    """A sweep over `sizes`, or a model's `tensors`. `base` has the settings that all share."""

    base: Case
    sizes: Sequence[int] = ()  # bytes
    tensors: Sequence[int] = ()  # elements
    collectives: Sequence[str] = ("allreduce",)
    dtypes: Sequence[str] = ("float32",)
    ops: Sequence[str] = ("sum",)
    algorithms: Sequence[str] = (AUTO,)  # this and `buffers` are for a backend with algorithms
    buffers: str = "private"
    # As in nccl-tests, buffers rotate, and each size runs out of place and then in place.
    is_like_nccl_tests: bool = False

    def cases(self, ranks: int, has_algorithms: bool) -> list[Case]:
        """List the cases. Sizes that round alike, and ops that a collective ignores, run once."""
        unique = {
            (replace(case, asked_bytes=None) if case.counts else case): case
            for case in self._cases_with_duplicates(ranks, has_algorithms)
        }
        return list(unique.values())

    def _cases_with_duplicates(self, ranks: int, has_algorithms: bool) -> Iterator[Case]:
        base = replace(self.base, buffers=self.buffers) if has_algorithms else self.base
        if self.is_like_nccl_tests:
            base = replace(base, rotation_bytes=base.rotation_bytes or max(self.sizes))
        algorithms = self.algorithms if has_algorithms else [AUTO]
        variants = product(self.collectives, map(dtype_named, self.dtypes), self.ops, algorithms)
        for name, dtype, op, algorithm in variants:
            collective = COLLECTIVES[name]
            if not collective.moves_data:
                barrier = Case(collective=collective, timing=base.timing, algorithm=algorithm)
                calls, launches = base.pipelined_calls, base.graph_launches
                yield replace(barrier, pipelined_calls=calls, graph_launches=launches)
                continue
            op = op if collective.reduces else "sum"
            case = replace(base, collective=collective, dtype=dtype, op=op, algorithm=algorithm)
            if self.tensors:
                counts = base.fusion.apply(self.tensors, dtype.itemsize)
                yield case.sized([count * dtype.itemsize for count in counts], ranks)
            for size in self.sizes:
                yield case.sized([size], ranks)
                # NCCL lacks these two in place, and nccl-tests does not check them there.
                if self.is_like_nccl_tests and collective not in (ALLTOALL, SENDRECV):
                    yield replace(case, in_place=True).sized([size], ranks)
