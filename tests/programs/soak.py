"""Runs STEPS shared-memory all-reduces with no barrier between them, and prints how many were
right on every rank. Each has new inputs, so a stale or early read shows."""

import sys

import numpy as np

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import dtype_named
from allreduce_bench.measure.runner import running
from tests.programs import joined

# One cache line, a mailbox and a piece, in turn through one window; and then several pieces.
MIXED, LARGE = (3, 200, 8300), (150_001, 1)
STEPS_PER_LARGE = 500


class Trial:
    def __init__(self, backend, world, counts, **settings):
        case = Case(counts, dtype=dtype_named("int32"), algorithm="shm", **settings)
        self.operation, self.ranks = backend.prepare(case, world), world.size
        draws = [np.random.default_rng(n).integers(1 << 20, size=(world.size, n)) for n in counts]
        self.own = [draw[world.rank].astype(np.int32) for draw in draws]
        self.totals = [draw.sum(axis=0).astype(np.int32) for draw in draws]

    def is_right(self, step):
        for values, own in zip(self.operation.inputs, self.own, strict=True):
            np.add(own, step, values)
        self.operation.run()
        return all(
            found.tobytes() == (total + step * self.ranks).tobytes()
            for found, total in zip(self.operation.outputs, self.totals, strict=True)
        )


with joined() as world, running("cpu", world) as backend:
    mixed, large = (
        [
            Trial(backend, world, counts, buffers=buffers, in_place=in_place)
            for buffers in ("private", "resident")
            for in_place in (False, True)
        ]
        for counts in (MIXED, LARGE)
    )
    wrong = np.zeros(int(sys.argv[1]), np.int8)
    for step in range(wrong.size):
        trials = mixed if step % STEPS_PER_LARGE > 1 else large
        wrong[step] = not trials[step // STEPS_PER_LARGE % 4].is_right(step)
    right = np.count_nonzero(world.reduce(wrong, "max") == 0)
    for trial in mixed + large:
        trial.operation.close()
    if world.rank == 0:
        print(right)
