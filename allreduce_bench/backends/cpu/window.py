"""Memory shared by the ranks of one host, allocated without risking SIGBUS."""

import ctypes
import errno
import mmap

import numpy as np
from mpi4py import MPI

from allreduce_bench.backends.base import NoRoom
from allreduce_bench.backends.buffers import address, round_up
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.host.limits import free_shared_memory
from allreduce_bench.units import MIB, format_bytes
from allreduce_bench.world import World

_MADV_POPULATE_WRITE = 23
_LEFT_FOR_MPI_PER_RANK = 2 * MIB


class Window:
    """`parts` has a zeroed row of bytes per rank of `node`. Raises NoRoom on all of `world`."""

    def __init__(self, world: World, node: MPI.Intracomm, bytes_per_rank: int) -> None:
        stride = round_up(bytes_per_rank, mmap.PAGESIZE)
        total = stride * node.size
        world.barrier()  # every rank has freed its last window
        free = free_shared_memory()
        shortfall = (
            f"/dev/shm on {world.hosts[world.rank]} has {format_bytes(free)} free, too little "
            f"for {format_bytes(total)} beside MPI's own"
        )
        fits = node.size == 1 or total + node.size * _LEFT_FOR_MPI_PER_RANK <= free
        if problems := [text for text in world.allgather(None if fits else shortfall) if text]:
            raise NoRoom(problems[0])

        own_bytes = total + mmap.PAGESIZE if node.rank == 0 else 0
        self._window = MPI.Win.Allocate_shared(own_bytes, 1, comm=node)
        self._window.Lock_all(MPI.MODE_NOCHECK)
        self._node = node
        memory = np.asarray(self._window.Shared_query(0)[0], np.uint8)
        self.memory = memory[-address(memory) % mmap.PAGESIZE :][:total]
        self.parts = self.memory.reshape(node.size, stride)
        claimed = _claim(self.parts[node.rank])
        if problems := [text for text in world.allgather(None if claimed else shortfall) if text]:
            self.free()
            raise NoRoom(problems[0])

    def barrier(self) -> None:
        """Wait for the host's other ranks, and see what they wrote."""
        self._window.Sync()
        self._node.Barrier()
        self._window.Sync()

    def free(self) -> None:
        self._window.Unlock_all()
        self._window.Free()


def _claim(pages: Array) -> bool:
    """Back the pages now, on this rank's NUMA node. Unlike a first touch, this fails cleanly."""
    madvise = ctypes.CDLL(None, use_errno=True).madvise
    span = ctypes.c_void_p(address(pages)), ctypes.c_size_t(pages.size)
    too_old_to_ask = errno.EINVAL  # before Linux 5.14
    if madvise(*span, _MADV_POPULATE_WRITE) and ctypes.get_errno() != too_old_to_ask:
        return False
    pages[:] = 0
    return True
