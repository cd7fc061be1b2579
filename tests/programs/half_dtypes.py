"""Prints the loop of a float16 all-reduce on mpi, and how often Python ran inside its steps."""

import sys

import numpy as np

from allreduce_bench.cases.case import Case
from allreduce_bench.measure.runner import started_backend
from tests.programs import joined


def python_calls_in(operation, steps):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame) if event == "call" else None)
    operation.time(steps)
    sys.setprofile(None)
    return len(calls)


with joined() as world, started_backend("mpi", world) as backend:
    operation = backend.prepare(Case((1000,), dtype=np.dtype("float16")), world)
    operation.time(1)
    extra = sum(world.allgather(python_calls_in(operation, 50) - python_calls_in(operation, 1)))
    if world.rank == 0:
        print(operation.loop, extra)
