"""Holds an operation against numpy, on random data. Shares no code with the product's checker."""

from functools import cache, reduce

import numpy as np

OPS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def expected(case, terms, rank, size_bytes):
    """What this rank must hold, given every rank's input; None if that is not defined."""
    ranks, name = len(terms), case.collective.name
    if name in ("allreduce", "reduce", "reduce_scatter"):
        total = reduce(OPS[case.op], terms)
        if case.op == "avg":
            total = np.trunc(total / ranks) if case.dtype.kind in "iu" else total / ranks
        if name == "reduce":
            return None if rank else total
        return np.split(total, ranks)[rank] if name == "reduce_scatter" else total
    if name == "alltoall":
        return np.concatenate([np.split(term, ranks)[rank] for term in terms])
    if name == "alltoallv":
        rows = zip(
            terms, case.traffic.matrix(size_bytes, ranks) // case.dtype.itemsize, strict=True
        )
        return np.concatenate([term[row[:rank].sum() :][: row[rank]] for term, row in rows])
    if name in ("allgather", "gather"):
        return None if name == "gather" and rank else np.concatenate(terms)
    if name == "scatter":
        return np.split(terms[0], ranks)[rank]
    return terms[0] if name == "broadcast" else terms[rank - 1]


@cache
def random_terms(seed, least, most, ranks, *counts):
    """For each tensor, every rank's input. The same case comes again for each algorithm."""
    random = np.random.default_rng(seed)
    return [random.integers(least, most + 1, (ranks, count), np.int16) for count in counts]


def is_close(found, wanted, slack):
    return (abs(found - wanted) <= slack if slack else found == wanted).all()


def agrees_with_numpy(operation, seed, step=None):
    case, world = operation.case, operation.world
    # Small enough for int8 and bfloat16 to hold every partial result on five ranks.
    limit = 2 if case.op == "prod" else 25
    if case.dtype.name.startswith("float8"):
        limit = 1 if case.collective.reduces else 8
    least = 0 if case.dtype.kind == "u" else -limit
    inputs = random_terms(seed, least, limit, world.size, *case.input_counts(world.size))
    for output in operation.outputs:
        output[:] = 99
    for values, terms in zip(operation.inputs, inputs, strict=True):
        values[:] = terms[world.rank][: values.size]
    operation.write()
    (step or operation.run)()
    operation.read()
    is_rounded = case.op == "avg" and case.dtype.kind not in "iu"
    slack = (
        limit * world.size * {1: 2.0**-4, 2: 2.0**-8, 4: 2.0**-24, 8: 2.0**-53}[case.dtype.itemsize]
        if is_rounded
        else 0
    )
    right = all(
        (wanted := expected(case, terms, world.rank, terms[0].size * case.dtype.itemsize)) is None
        or is_close(found.astype(np.float64, copy=False), wanted, slack)
        for found, terms in zip(operation.outputs, inputs, strict=True)
    )
    return all(world.allgather(right))
