"""Puts backends through every collective, type and op, and prints how each case went as JSON."""

import json
import os
import sys
from itertools import product
from unittest import mock

import numpy as np

from allreduce_bench.backends.registry import require_backend
from allreduce_bench.backends.staged import with_host_arrays
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLTOALLV, BARRIER, COLLECTIVES
from allreduce_bench.cases.dtypes import DTYPES, OPS, dtype_named, name_of
from allreduce_bench.cases.traffic import TrafficMatrix
from allreduce_bench.measure.runner import started_backend
from tests.programs import joined
from tests.programs.reference import agrees_with_numpy

WAYS = {  # of running a backend, which a name asks for after a slash
    "": {},
    "graph+local": {"graph_launches": 2, "register": "local"},
    "symmetric": {"register": "symmetric"},
    "overlap": {"compute": "cache", "dtypes": ["float32", "int8"]},
}


def uneven_traffic(ranks):
    """Rank 0 sends nothing, the last rank receives nothing, and the other pairs all differ."""
    entries = np.arange(ranks * ranks).reshape(ranks, ranks) + 1
    if ranks > 1:
        entries[0] = entries[:, -1] = 0
    return TrafficMatrix.of(1024 * entries)


def cases(ranks, dtypes, **settings):
    yield Case((), BARRIER, **settings)
    for collective, dtype, in_place in product(COLLECTIVES.values(), dtypes, (False, True)):
        counts = (16 * ranks, 1008 * ranks) if collective.has_chunks else (1, 1001)
        if collective is ALLTOALLV:
            if not in_place:
                traffic = uneven_traffic(ranks)
                yield Case(counts, collective, dtype_named(dtype), traffic=traffic, **settings)
            continue
        for op in OPS if collective.reduces else ["sum"] if collective.moves_data else []:
            yield Case(counts, collective, dtype_named(dtype), op, in_place, **settings)


def outcome(backend, case, world):
    if reason := backend.unsupported(case, world):
        return f"unsupported: {reason}"
    operation = backend.prepare(case, world)
    on_host = with_host_arrays(operation)
    step = operation.run_as_timed if case.compute else None
    right = agrees_with_numpy(on_host, 0, step)
    steps = 2 if case.dtype.name == "float32" else 1
    seconds = operation.time(steps)
    right_again = agrees_with_numpy(on_host, 1)
    operation.close()
    timed = seconds.shape == (steps,) and seconds.min() > 0
    return f"ok: {operation.note}" if right and right_again and timed else "wrong"


def outcomes_of(backend, world, dtypes=DTYPES, **settings):
    own = {
        f"{case.collective.name} {name_of(case.dtype)} {case.op}"
        + " in-place" * case.in_place: outcome(backend, case, world)
        for case in cases(world.size, dtypes, **settings)
    }
    wrong = world.allgather([case for case, found in own.items() if found == "wrong"])
    return own | {case: "wrong" for ranks_cases in wrong for case in ranks_cases}


def outcomes_by_name(name, world):
    if name == "mpi-in-segments":  # the paths for counts of 2^31 and more, on small buffers
        with mock.patch("allreduce_bench.backends.mpi.COUNT_LIMIT", 600):
            return outcomes_by_name("mpi", world)
    name, _, way = name.partition("/")
    require_backend(name, world)
    with started_backend(name, world) as backend:
        return outcomes_of(backend, world, **WAYS[way])


if __name__ == "__main__":
    with joined() as world:
        outcomes = {name: outcomes_by_name(name, world) for name in sys.argv[1:]}
        if world.rank == 0:
            # Under PYTHONUNBUFFERED, `print` drops the rest of a long write that is cut short.
            with os.fdopen(sys.stdout.fileno(), "w", closefd=False) as out:
                print(json.dumps(outcomes), file=out)
