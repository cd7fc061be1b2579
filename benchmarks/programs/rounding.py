"""Prints the share of a bfloat16 sum's elements that equal the float32 sum, rounded once."""

from functools import reduce

import ml_dtypes
import numpy as np

from allreduce_bench.comm import Communicator

with Communicator() as comm:
    terms = np.random.default_rng(0).normal(size=(comm.size, 1 << 20)).astype(ml_dtypes.bfloat16)
    wanted = reduce(np.add, terms.astype(np.float32)).astype(terms.dtype)
    share = comm.allreduce(np.array(np.mean(comm.allreduce(terms[comm.rank]) == wanted)), "min")
    if comm.rank == 0:
        print(share)
