"""Sums one large term and many small ones in each half dtype, and prints `right` on each rank.

Added to the large term one at a time, every small one would be rounded away.
"""

import sys
from itertools import product

import ml_dtypes
import numpy as np

from allreduce_bench.comm import Communicator
from tests.support.library import call

with Communicator() as comm:
    cases = product(
        (ml_dtypes.bfloat16, np.float16),
        ("allreduce", "reduce", "reduce_scatter"),
        ("sum", "avg"),
        (comm.size**2, 8000 * comm.size**2),
    )
    for dtype, name, op, count in cases:
        large = 2 / float(ml_dtypes.finfo(dtype).eps)  # the floats above it are 2 apart
        own = np.where(np.arange(count) % comm.size == comm.rank, large, 1).astype(dtype)
        if (found := call(comm, name, own, op)) is not None:
            totals = found.astype(np.float64) * (comm.size if op == "avg" else 1)
            error = np.abs(totals - (large + comm.size - 1)).max()
            assert error < 4, (dtype, name, op, count, error)
sys.stdout.write("right\n")
