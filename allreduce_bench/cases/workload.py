"""Everything that one command measures, as a list of cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from allreduce_bench.cases.algorithms import AUTO
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.cases.dtypes import dtype_named


@dataclass(frozen=True)
class Workload:
    """A sweep over `sizes`, or a model's `tensors`. `base` has what every case shares."""

    base: Case
    sizes: Sequence[int] = ()  # bytes
    tensors: Sequence[int] = ()  # elements
    collectives: Sequence[str] = ("allreduce",)
    dtypes: Sequence[str] = ("float32",)
    ops: Sequence[str] = ("sum",)
    # For a backend that has algorithms.
    algorithms: Sequence[str] = (AUTO,)
    buffers: str = "private"

    def cases(self, ranks: int, has_algorithms: bool) -> list[Case]:
        # Sizes that round to the same count, and ops that a collective ignores, run once.
        unique = {
            (replace(case, asked_bytes=None) if case.counts else case): case
            for case in self._all_cases(ranks, has_algorithms)
        }
        return list(unique.values())

    def _all_cases(self, ranks: int, has_algorithms: bool) -> Iterator[Case]:
        base = replace(self.base, buffers=self.buffers) if has_algorithms else self.base
        algorithms = self.algorithms if has_algorithms else [AUTO]
        for name, dtype, op, algorithm in product(
            self.collectives, self.dtypes, self.ops, algorithms
        ):
            collective, itemsize = COLLECTIVES[name], dtype_named(dtype).itemsize
            if not collective.moves_data:
                yield Case(collective=collective, timing=base.timing, algorithm=algorithm)
                continue
            case = replace(
                base,
                collective=collective,
                dtype=dtype_named(dtype),
                op=op if collective.reduces else "sum",
                algorithm=algorithm,
            )
            if self.tensors:
                counts = base.fusion.apply(self.tensors, itemsize)
                yield case.sized([count * itemsize for count in counts], ranks)
            for size in self.sizes:
                yield case.sized([size], ranks)
