"""Communicator.allreduce and mpi4py's Allreduce. Prints "name size microseconds" for each size."""

import sys
from functools import partial

import numpy as np
from mpi4py import MPI

from allreduce_bench.comm import Communicator
from benchmarks.programs.timing import median_us

world = MPI.COMM_WORLD
with Communicator() as comm:
    for size in map(int, sys.argv[1:]):
        own, total = np.full(size // 4, comm.rank + 1, np.float32), np.empty(size // 4, np.float32)
        calls = {
            "ours": partial(comm.allreduce, own, out=total),
            "mpi4py": partial(world.Allreduce, own, total),
        }
        for name, call in calls.items():
            total[:] = 0
            us = median_us(call, world.Barrier, partial(comm.allreduce, op="max"))
            assert (total == 3).all()
            if comm.rank == 0:
                print(name, size, us)
