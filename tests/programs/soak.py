"""Runs STEPS mixed collectives with no barrier between them, and prints how many were right on
every rank. Each has new inputs, so a stale or early read shows."""

import random
import sys

import numpy as np

from allreduce_bench.comm import Communicator
from tests.support.library import COLLECTIVES, call, wanted

# In a cache line, in one turn, and in two; and now and then, in several pieces.
USUAL, LARGE = (1, 70, 2100), (50_001, 150_001)
STEPS_PER_LARGE = 200


def trial(comm, name, chunk, root):
    """Inputs, and the result, for step 0 and for each step more."""
    draws = np.random.default_rng(chunk).integers(1 << 20, size=(comm.size, comm.size * chunk))
    terms = list(draws.astype(np.int32))
    first = wanted(name, terms, "sum", root, comm.rank)
    return terms[comm.rank], first, comm.size if "reduce" in name else 1


with Communicator() as comm:
    dice, trials = random.Random(0), {}
    wrong = np.zeros(int(sys.argv[1]), np.int8)
    for step in range(wrong.size):
        chunks = USUAL if step % STEPS_PER_LARGE else LARGE
        name, _, root = key = (
            dice.choice(COLLECTIVES),
            dice.choice(chunks),
            dice.randrange(comm.size),
        )
        own, first, growth = trials.get(key) or trials.setdefault(key, trial(comm, *key))
        found = call(comm, name, own + step, "sum", root, in_place=dice.random() < 0.5)
        if first is None:
            wrong[step] = found is not None
        else:
            wrong[step] = found.tobytes() != (first + step * growth).tobytes()
        if step % 97 == 0:
            comm.barrier()
    right = np.count_nonzero(comm.allreduce(wrong, "max") == 0)
    if comm.rank == 0:
        print(right)
