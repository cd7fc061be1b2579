"""Holds the cpu backend's algorithms against numpy on seeded random cases, and prints as JSON
how many cases each was right in, and those it was wrong in."""

import itertools
import json
import random
import sys
from functools import cache

import numpy as np

from allreduce_bench.cases.algorithms import ALGORITHMS
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import DTYPES, FP8, OPS, dtype_named
from allreduce_bench.measure.runner import started_backend
from tests.programs import joined
from tests.programs.reference import agrees_with_numpy

BEYOND_SCRATCH = (1 << 20) + 3  # of float64
shifts = itertools.count()


@cache
def own_term_and_total(count, rank, ranks):
    terms = np.random.default_rng(count).integers(-9999, 9999, (ranks, count), np.int16)
    return terms[rank], terms.sum(axis=0)


def large_sum_is_exact(operation, seed):
    """Does the work of `agrees_with_numpy` on terms that are drawn once, and shifted each time."""
    world, (values,), (output,) = operation.world, operation.inputs, operation.outputs
    own, total = own_term_and_total(values.size, world.rank, world.size)
    shift = next(shifts)
    output[:] = np.nan
    values[:] = own + shift
    operation.write()
    operation.run()
    operation.read()
    return all(world.allgather(np.array_equal(output, total + world.size * shift)))


def cases(algorithm, ranks, count):
    """Yields each case with the function that runs and checks one step of it."""
    dice = random.Random(f"{algorithm} {ranks}")
    yield (
        Case((BEYOND_SCRATCH,), dtype=np.dtype("float64"), algorithm=algorithm),
        large_sum_is_exact,
    )
    yield Case((1 << 17,), algorithm=algorithm, buffers="resident"), large_sum_is_exact
    for _ in range(count - 2):
        sizes = [dice.randint(1, ranks), dice.randint(1, 300) | 1, int(2 ** dice.uniform(8, 17))]
        case = Case(
            tuple(dice.sample(sizes, dice.randint(1, 3))),
            dtype=dtype_named(dice.choice([name for name in DTYPES if name not in FP8])),
            op=dice.choice(list(OPS)),
            in_place=dice.random() < 0.5,
            algorithm=algorithm,
            buffers=dice.choice(["private", "resident"]),
        )
        yield case, agrees_with_numpy


with joined() as world, started_backend("cpu", world) as backend:
    right, wrong = {}, []
    for algorithm in (*ALGORITHMS, "tree:1K/shm:64K/ring"):
        for case, check in cases(algorithm, world.size, int(sys.argv[1])):
            if backend.unsupported(case, world):
                continue
            operation = backend.prepare(case, world)
            # While it settles, shm copies in each of its modes.
            steps = max(2, operation.settling_steps if algorithm == "shm" else 0)
            is_right = all(check(operation, seed) for seed in range(steps))
            if not case.in_place:
                # As training does: the inputs move, and the plan must not be built again.
                operation.build = None
                operation.use_inputs([values.copy() for values in operation.inputs])
                is_right &= check(operation, steps)
            if is_right:
                right[algorithm] = right.get(algorithm, 0) + 1
            else:
                wrong.append(repr(case))
            operation.close()
    if world.rank == 0:
        print(json.dumps({"right": right, "wrong": wrong, "loop": operation.loop}))
