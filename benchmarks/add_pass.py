"""A yardstick: one numpy add over the buffer on every rank at once. Run under mpirun."""

import sys
import time

import numpy as np
from mpi4py import MPI

from allreduce_bench.comm.memory import allocate


def median_us(size: int) -> float:
    a, b, out = (allocate(size).view(np.float32) for _ in range(3))
    a[:], b[:], out[:] = 1, 2, 0
    seconds = np.empty(max(9, (200 << 20) // size))
    for step in range(seconds.size):
        MPI.COMM_WORLD.Barrier()
        start = time.perf_counter()
        np.add(a, b, out)
        seconds[step] = time.perf_counter() - start
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, seconds, MPI.MAX)
    return float(np.median(seconds)) * 1e6


if __name__ == "__main__":
    for size in map(int, sys.argv[1:]):
        figure = median_us(size)
        if MPI.COMM_WORLD.rank == 0:
            print(size, figure)
