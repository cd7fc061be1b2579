"""A case, which is one thing to measure, and a workload, which lists a command's cases."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, product

import numpy as np

from allreduce_bench.cases.algorithms import AUTO
from allreduce_bench.cases.collectives import (
    ALLREDUCE,
    ALLTOALL,
    ALLTOALLV,
    COLLECTIVES,
    SENDRECV,
    Collective,
    Segment,
)
from allreduce_bench.cases.dtypes import Array, DType, dtype_named, name_of
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.cases.traffic import Skew, Traffic, TrafficMatrix
from allreduce_bench.units import format_bytes

SWEEP = "sweep"
PIPELINED_CALLS = 20  # as in nccl-tests
COMPUTES = ("cache", "memory", "idle")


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
    traffic: Traffic = field(default_factory=Skew)  # of an alltoallv
    compute: str | None = None  # the kind of work between each call's start and its wait

    def sized(self, sizes: Sequence[int], ranks: int) -> "Case":
        """Return this case on buffers of `sizes` bytes, rounded down. Any too small are dropped."""
        itemsize = self.dtype.itemsize
        unit = self.collective.size_unit(itemsize, ranks)
        if self.collective is ALLTOALLV and [*sizes] == [getattr(self.traffic, "size_bytes", 0)]:
            unit = itemsize  # A matrix at its own size is used as it is.
        counts = tuple((size - size % unit) // itemsize for size in sizes if size >= unit)
        return replace(self, counts=counts, asked_bytes=sum(sizes))

    @property
    def size_bytes(self) -> int:
        return sum(self.counts) * self.dtype.itemsize

    @property
    def is_whole_matrix(self) -> bool:
        """Whether the counts are those of --traffic, with no scaling."""
        return (
            isinstance(self.traffic, TrafficMatrix) and self.size_bytes == self.traffic.size_bytes
        )

    def smallest_bytes(self, ranks: int) -> int:
        """Return the smallest size that can be measured. An alltoallv must keep its pattern."""
        unit = self.collective.size_unit(self.dtype.itemsize, ranks)
        needed = self.traffic.smallest_bytes(ranks) if self.collective is ALLTOALLV else 0
        return unit * max(1, math.ceil(needed / unit))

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

    def pair_counts(self, count: int, ranks: int) -> Array:
        """Return the elements of an alltoallv on one of its buffers, by [sender, receiver]."""
        return _pair_counts(self.traffic, count, self.dtype.itemsize, ranks)

    def expected(self, count: int, rank: int, ranks: int) -> list[Segment]:
        """Return what a rank's output must hold, for one of the case's buffers."""
        if self.collective is not ALLTOALLV:
            return self.collective.expected(count, rank, ranks)
        pairs = self.pair_counts(count, ranks)
        lengths, sources = pairs[:, rank].tolist(), pairs[:, :rank].sum(axis=1).tolist()
        parts = zip(accumulate([0, *lengths]), lengths, sources, strict=False)
        return [Segment(at, n, (peer,), source) for peer, (at, n, source) in enumerate(parts) if n]

    def input_counts(self, ranks: int) -> list[int]:
        """Return the elements of each input, on the rank that has most."""
        return [n // ranks if self.collective.input_is_chunk else n for n in self.counts]

    def output_counts(self, ranks: int) -> list[int]:
        """Return the elements of each output, on the rank that has most."""
        if self.collective is ALLTOALLV:
            return [int(self.pair_counts(n, ranks).sum(axis=0).max()) for n in self.counts]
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


@lru_cache(64)
def _pair_counts(traffic: Traffic, count: int, itemsize: int, ranks: int) -> Array:
    matrix = traffic.matrix(count * itemsize, ranks)
    # A skew's rows are all one row, which saves memory among thousands of ranks.
    return np.broadcast_to(
        (matrix[0] if isinstance(traffic, Skew) else matrix) // itemsize, matrix.shape
    )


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
    computes: Sequence[str | None] = (None,)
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
        dtypes = map(dtype_named, self.dtypes)
        variants = product(self.collectives, dtypes, self.ops, algorithms, self.computes)
        for name, dtype, op, algorithm, compute in variants:
            collective, base = COLLECTIVES[name], replace(base, compute=compute)
            if not collective.moves_data:
                barrier = Case(collective=collective, timing=base.timing, algorithm=algorithm)
                calls, launches = base.pipelined_calls, base.graph_launches
                yield replace(
                    barrier, pipelined_calls=calls, graph_launches=launches, compute=compute
                )
                continue
            op = op if collective.reduces else "sum"
            case = replace(base, collective=collective, dtype=dtype, op=op, algorithm=algorithm)
            if self.tensors:
                counts = base.fusion.apply(self.tensors, dtype.itemsize)
                yield case.sized([count * dtype.itemsize for count in counts], ranks)
            for size in self.sizes:
                yield case.sized([size], ranks)
                # NCCL lacks these in place, and nccl-tests does not check them there.
                if self.is_like_nccl_tests and collective not in (ALLTOALL, ALLTOALLV, SENDRECV):
                    yield replace(case, in_place=True).sized([size], ranks)
