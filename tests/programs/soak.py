"""Runs STEPS mixed collectives with no barrier between them, and prints how many were right on
every rank. Each has new inputs, so a stale or early read shows. Half are on shared arrays."""

import random
import sys

import numpy as np

from allreduce_bench.comm import Communicator
from tests.support.library import COLLECTIVES, Placer, call, ordinary_copy, wanted

# The elements of a whole array: in a cache line, in one turn, and in two. Now and then one has
# several pieces, or is long enough for eight ranks to sum it in a ring.
USUAL, LARGE = (1, 150, 4200, 12_000), (100_001, 530_001)
STEPS_PER_LARGE = 200


def trial(comm, name, count, root):
    """Inputs, and the result, for step 0 and for each step more."""
    length = -(-count // comm.size) * (1 if name == "allgather" else comm.size)
    draws = np.random.default_rng(count).integers(1 << 20, size=length + comm.size, dtype=np.int32)
    terms = [draws[rank : rank + length] for rank in range(comm.size)]
    first = wanted(name, terms, "sum", root, comm.rank)
    return terms[comm.rank], first, comm.size if "reduce" in name else 1


with Communicator() as comm:
    dice, trials, placer = random.Random(0), {}, Placer(comm, 4 * LARGE[-1])
    wrong = np.zeros(int(sys.argv[1]), np.int8)
    for step in range(wrong.size):
        counts = USUAL if step % STEPS_PER_LARGE else LARGE
        name, _, root = key = (
            dice.choice(COLLECTIVES),
            dice.choice(counts),
            dice.choice([0, comm.size // 2, comm.size - 1]),
        )
        own, first, growth = trials.get(key) or trials.setdefault(key, trial(comm, *key))
        place = placer.for_next_call() if dice.random() < 0.5 else ordinary_copy
        found = call(comm, name, own + step, "sum", root, dice.random() < 0.5, place)
        if first is None:
            wrong[step] = found is not None
        else:
            wrong[step] = found.tobytes() != (first + step * growth).tobytes()
        if step % 97 == 0:
            comm.barrier()
    right = np.count_nonzero(comm.allreduce(wrong, "max") == 0)
    if comm.rank == 0:
        print(right)
