"""The window through which a host's ranks communicate, and learn of each other's failures."""

import fcntl
import mmap
import os
import struct

from allreduce_bench import native
from allreduce_bench.comm.host.shared_memory import SharedMemory
from allreduce_bench.comm.memory import round_up
from allreduce_bench.comm.placement import Allgather, Placement

# Each part starts with room for a failure message. A group's ranks all have the extension, or none.
FAILURE_BYTES = native.extension.FAILURE_BYTES if native.AVAILABLE else 1024
_WORD = struct.Struct("I")
_LOCK = struct.Struct("hhqqi4x")  # struct flock


class Window(SharedMemory):
    """Shared memory with a zeroed row of `parts` for each local rank. Making it is collective.

    Each rank holds a lock on its file, which the kernel drops however the rank ends.
    """

    def __init__(self, allgather: Allgather, placement: Placement, part_bytes: int) -> None:
        self._indices = {member: index for index, member in enumerate(placement.local_ranks)}
        self._part_bytes = round_up(part_bytes, mmap.PAGESIZE)
        self._lock_file: int | None = None
        super().__init__(allgather, placement, [self._part_bytes] * len(self._indices))
        self.parts = self.memory.reshape(len(self._indices), self._part_bytes)

    def _map(self) -> None:
        super()._map()
        # A lock is shared by every holder of the same open file description, so open a new one.
        self._lock_file = os.open(f"/proc/self/fd/{self._file}", os.O_RDWR)
        fcntl.fcntl(self._lock_file, fcntl.F_OFD_SETLK, _flock_struct(self._index))

    def has_left(self, rank: int) -> bool:
        """Return whether a rank of this host has ended or left. For any other, return False."""
        index, lock_file = self._indices.get(rank, self._index), self._lock_file
        if index == self._index or lock_file is None:
            return False
        found = fcntl.fcntl(lock_file, fcntl.F_OFD_GETLK, _flock_struct(index))
        return bool(_LOCK.unpack(found)[0] == fcntl.F_UNLCK)

    def write_failure(self, text: str) -> None:
        """Record the first failure for the other ranks. The first word says whose part has it."""
        if self._lock_file is not None and not self.read_failure():
            note = text.encode()[: FAILURE_BYTES - _WORD.size - 1]
            # Writing through the kernel keeps the two writes in order.
            os.pwrite(self._lock_file, note, self._index * self._part_bytes + _WORD.size)
            os.pwrite(self._lock_file, _WORD.pack(self._index + 1), 0)

    def read_failure(self) -> str | None:
        (writer,) = _WORD.unpack_from(self.memory.data)
        if not writer:
            return None
        note = self.parts[writer - 1, _WORD.size : FAILURE_BYTES].tobytes()
        return str(note.rstrip(b"\0").decode(errors="replace"))

    def leave(self) -> None:
        """Release this rank's lock. The memory stays mapped while any array refers to it."""
        lock_file, self._lock_file = self._lock_file, None
        if lock_file is not None:
            os.close(lock_file)


def _flock_struct(index: int) -> bytes:
    """Return a write lock on the one byte of the file that stands for this local rank."""
    return _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, index, 1, 0)
