"""Finding the ranks of this host, and mapping the window of memory that they share."""

import ctypes
import errno
import fcntl
import mmap
import os
import secrets
import socket
import struct
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from allreduce_bench import native
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import address, round_up
from allreduce_bench.host.limits import cpu_quota, machine_id
from allreduce_bench.host.names import own_host_name
from allreduce_bench.rendezvous.hosts import shared_memory_host_id
from allreduce_bench.units import format_bytes

# Each part starts with room for a failure message. A group's ranks all have the extension, or none.
FAILURE_BYTES = native.extension.FAILURE_BYTES if native.AVAILABLE else 1024
_WORD = struct.Struct("I")
_LOCK = struct.Struct("hhqqi4x")  # struct flock
_CREDENTIALS = struct.Struct("iII")  # struct ucred
_MFD_CLOEXEC, _MADV_POPULATE_WRITE = 1, 23
_HANDOVER_SECONDS = 60
_libc = ctypes.CDLL(None, use_errno=True)


class Placement:
    """Which ranks are on which host, given an id of each rank's host."""

    def __init__(self, rank: int, host_ids: Sequence[Hashable], is_oversubscribed: bool) -> None:
        by_host: dict[Hashable, list[int]] = {}
        for member, host_id in enumerate(host_ids):
            by_host.setdefault(host_id, []).append(member)
        self.rank, self.size, self.is_oversubscribed = rank, len(host_ids), is_oversubscribed
        self.local_ranks = by_host[host_ids[rank]]
        self.local_rank = self.local_ranks.index(rank)
        self.leaders = [ranks[0] for ranks in by_host.values()]  # each host's first rank
        self.host_count = len(self.leaders)


def find_placement(rank: int, allgather: Callable[[object], list[Any]]) -> Placement:
    """Group the ranks that can share a window: those of one user in one network namespace."""
    host_id, machine = shared_memory_host_id(), machine_id()
    everyone = allgather([host_id, machine, sorted(os.sched_getaffinity(0))])
    neighbours = [cores for _, other, cores in everyone if other == machine]
    cores = min(len(set().union(*neighbours)), cpu_quota())
    return Placement(rank, [host for host, _, _ in everyone], len(neighbours) > cores)


class NoWindow(Exception):
    """Some host could not make its window. Every rank of the job raises this."""


class Window:
    """Shared memory, with a zeroed row of `parts` for each local rank. Making it is collective.

    The file has no name, so it ends with its last user. Each rank holds a lock on it, which the
    kernel drops however the rank ends.
    """

    def __init__(
        self, allgather: Callable[[object], list[Any]], placement: Placement, part_bytes: int
    ) -> None:
        members = placement.local_ranks
        self._indices = {member: index for index, member in enumerate(members)}
        self._index, self._part_bytes = placement.local_rank, round_up(part_bytes, mmap.PAGESIZE)
        self._total_bytes = self._part_bytes * len(members)
        self._lock_file: int | None = None

        def run_or_fail_all(step: Callable[[], object]) -> list[Any]:
            """Return every rank's result of a step, or raise NoWindow on all if any failed."""
            try:
                outcome = [step(), None]
            except OSError as error:
                where = f"{format_bytes(self._total_bytes)} on {own_host_name()}"
                outcome = [None, f"cannot share {where}: {error.strerror or error}"]
            outcomes = allgather(outcome)
            if problem := next((problem for _, problem in outcomes if problem), None):
                self.leave()
                raise NoWindow(problem)
            return [value for value, _ in outcomes]

        with ExitStack() as self._cleanup:
            name = run_or_fail_all(self._create)[members[0]]
            run_or_fail_all(lambda: self._socket.connect("\0" + name) if self._index else None)
            run_or_fail_all(self._map)

    def _create(self) -> str | None:
        """On the first rank, make the file, and return the abstract socket that will offer it."""
        self._socket = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self._socket.settimeout(_HANDOVER_SECONDS)
        if self._index:
            return None
        self._file = _libc.memfd_create(b"allreduce-bench", _MFD_CLOEXEC)
        if self._file < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._cleanup.callback(os.close, self._file)
        os.fchmod(self._file, 0o600)
        os.ftruncate(self._file, self._total_bytes)
        name = f"allreduce-bench-{secrets.token_hex(16)}"
        self._socket.bind("\0" + name)
        self._socket.listen(len(self._indices))
        return name

    def _map(self) -> None:
        """Send or receive the file, map it, and take this rank's lock."""
        if self._index:
            _, files, _, _ = socket.recv_fds(self._socket, 1, 1)
            if not files:
                raise OSError("its file was not handed over")
            self._file = files[0]
            self._cleanup.callback(os.close, self._file)
        else:
            self._send_file()
        self.memory: Array = np.frombuffer(mmap.mmap(self._file, self._total_bytes), np.uint8)
        self.parts = self.memory.reshape(len(self._indices), self._part_bytes)
        _populate(self.parts[self._index])
        # A lock is shared by every holder of the same open file description, so open a new one.
        self._lock_file = os.open(f"/proc/self/fd/{self._file}", os.O_RDWR)
        fcntl.fcntl(self._lock_file, fcntl.F_OFD_SETLK, _flock_struct(self._index))

    def _send_file(self) -> None:
        """Send the file to the other local ranks, ignoring any client of another user."""
        waiting = len(self._indices) - 1
        while waiting:
            with self._socket.accept()[0] as client:
                found = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(found)[1] == os.geteuid():
                    socket.send_fds(client, [b"."], [self._file])
                    waiting -= 1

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


def _populate(pages: Array) -> None:
    """Allocate the pages on this rank's NUMA node. Unlike a first touch, this fails cleanly."""
    span = ctypes.c_void_p(address(pages)), ctypes.c_size_t(pages.size)
    unsupported = errno.EINVAL  # before Linux 5.14
    if _libc.madvise(*span, _MADV_POPULATE_WRITE) and ctypes.get_errno() != unsupported:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages[:] = 0
