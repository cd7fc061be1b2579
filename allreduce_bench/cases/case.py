"""One thing to measure."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from allreduce_bench.cases.collectives import ALLREDUCE, Collective
from allreduce_bench.cases.dtypes import DType, dtype_named, name_of
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.units import format_bytes

SWEEP = "sweep"


@dataclass(frozen=True)
class Case:
    """One step runs `collective` once on each buffer in `counts`, in order."""

    counts: tuple[int, ...] = ()
    collective: Collective = ALLREDUCE
    dtype: DType = field(default=dtype_named("float32"))
    op: str = "sum"
    in_place: bool = False
    algorithm: str = "auto"
    buffers: str = "private"
    timing: str = "isolated"
    workload: str = SWEEP
    tensors: int = 1
    fusion: Fusion = field(default_factory=Fusion)
    asked_bytes: int | None = None
    in_background: bool = False  # it runs beside other work, so its waits should sleep
    rotates: bool = False  # each call is on buffers that have left the cache

    def sized(self, sizes: Sequence[int], ranks: int) -> "Case":
        """This case on buffers of `sizes` bytes, each rounded down. It may be left with none."""
        itemsize = self.dtype.itemsize
        unit = self.collective.size_unit(itemsize, ranks)
        counts = tuple((size - size % unit) // itemsize for size in sizes if size >= unit)
        return replace(self, counts=counts, asked_bytes=sum(sizes))

    @property
    def size_bytes(self) -> int:
        return sum(self.counts) * self.dtype.itemsize

    @property
    def largest_count(self) -> int:
        return max(self.counts, default=0)

    def divisor(self, ranks: int) -> int:
        """What turns a sum over these ranks into the result."""
        return ranks if self.op == "avg" else 1

    def input_counts(self, ranks: int) -> list[int]:
        return [self.collective.input_count(count, ranks) for count in self.counts]

    def output_counts(self, ranks: int) -> list[int]:
        return [self.collective.output_count(count, ranks) for count in self.counts]

    def buffer_bytes(self, ranks: int) -> int:
        """What one rank's input and output take together."""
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
