"""Memory that all ranks of a host map, and of which each rank has its own part."""

import ctypes
import errno
import mmap
import os
import secrets
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import numpy as np

from allreduce_bench import native
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import address, round_up
from allreduce_bench.comm.placement import Allgather, Placement
from allreduce_bench.comm.plan import bind
from allreduce_bench.host.limits import available_memory
from allreduce_bench.host.names import own_host_name
from allreduce_bench.units import format_bytes

_CREDENTIALS = struct.Struct("iII")  # struct ucred
_MFD_CLOEXEC, _MADV_POPULATE_WRITE = 1, 23
_HANDOVER_SECONDS = 60
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t


class CannotShare(MemoryError):
    """Some host could not make its shared memory. Every rank raises this."""


class _Mapping:
    """A file that stays mapped while any array refers to it. Python's mmap would keep it open."""

    def __init__(self, file: int, size: int) -> None:
        self._on_release: list[Callable[[], object]] = []
        length, access = ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE
        start = _libc.mmap(None, length, access, mmap.MAP_SHARED, file, ctypes.c_long(0))
        if start == -1:
            raise _last_error()
        self._start, self._size, unmap = start, size, _libc.munmap
        self._on_release.append(lambda: unmap(ctypes.c_void_p(start), length))
        self.__array_interface__ = {"data": (start, False), "shape": (size,), "typestr": "u1"}

    def register(self, memory_id: int) -> None:
        """Tell the C extension of this mapping, until it is released."""
        self._on_release.append(bind(native.extension.remove_shared_memory, self._start))
        bind(native.extension.add_shared_memory, memory_id, self._start, self._size)()

    def __del__(self) -> None:
        for release in reversed(self._on_release):
            release()


class SharedMemory:
    """Zeroed memory with a part of the given size for each local rank. Making it is collective.

    Its file has no name, so it ends with its last user.
    """

    def __init__(
        self, allgather: Allgather, placement: Placement, part_sizes: Sequence[int]
    ) -> None:
        self._index, self._ranks = placement.local_rank, len(part_sizes)
        self._starts = [0, *accumulate(round_up(size, mmap.PAGESIZE) for size in part_sizes)]

        def run_or_fail_all(step: Callable[[], object]) -> list[Any]:
            """Return every rank's result of a step, or raise CannotShare on all if any failed."""
            try:
                outcome = [step(), None]
            except OSError as error:
                where = f"{format_bytes(self._starts[-1])} on {own_host_name()}"
                outcome = [None, f"cannot share {where}: {error.strerror or error}"]
            outcomes = allgather(outcome)
            if problem := next((problem for _, problem in outcomes if problem), None):
                self.leave()
                raise CannotShare(problem)
            return [value for value, _ in outcomes]

        with ExitStack() as self._cleanup:
            self._token = run_or_fail_all(self._create)[placement.local_ranks[0]]
            run_or_fail_all(self._connect)
            run_or_fail_all(self._map)

    def register(self) -> None:
        """Let the collectives recognize arrays in this memory, by an id that its ranks share."""
        self._mapping.register(int(self._token[:16], 16) | 1)  # An id of 0 means an ordinary array.

    def leave(self) -> None:
        """Release whatever this rank holds besides the mapping."""

    def _create(self) -> str | None:
        """On the first rank, make the file, and return the token of the socket that offers it."""
        self._socket = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self._socket.settimeout(_HANDOVER_SECONDS)
        if self._index:
            return None
        if self._starts[-1] > (room := available_memory()):  # the kernel would kill a process
            raise OSError(f"only {format_bytes(room)} of memory is free")
        self._file = _libc.memfd_create(b"allreduce-bench", _MFD_CLOEXEC)
        if self._file < 0:
            raise _last_error()
        self._cleanup.callback(os.close, self._file)
        os.fchmod(self._file, 0o600)
        os.ftruncate(self._file, self._starts[-1])
        token = secrets.token_hex(16)
        self._socket.bind(_socket_name(token))
        self._socket.listen(self._ranks)
        return token

    def _connect(self) -> None:
        if self._index:
            self._socket.connect(_socket_name(self._token))

    def _map(self) -> None:
        """Send or receive the file, and map it."""
        if self._index:
            _, files, _, _ = socket.recv_fds(self._socket, 1, 1)
            if not files:
                raise OSError("its file was not handed over")
            self._file = files[0]
            self._cleanup.callback(os.close, self._file)
        else:
            with self._socket:  # If this fails, closing it ends the other ranks' waits.
                self._send_file()
        self._mapping = _Mapping(self._file, self._starts[-1])
        self.memory: Array = np.asarray(self._mapping)
        self.own_part = self.memory[self._starts[self._index] : self._starts[self._index + 1]]
        _populate(self.own_part)

    def _send_file(self) -> None:
        """Send the file to the other local ranks, ignoring any client of another user."""
        waiting = self._ranks - 1
        while waiting:
            with self._socket.accept()[0] as client:
                found = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(found)[1] == os.geteuid():
                    socket.send_fds(client, [b"."], [self._file])
                    waiting -= 1


def allocate_shared(allgather: Allgather, placement: Placement, size_bytes: int) -> Array:
    """Return bytes that this host's ranks can reach in a collective. This is collective too."""
    sizes = allgather(size_bytes)
    shared = SharedMemory(
        allgather, placement, [sizes[rank] or 1 for rank in placement.local_ranks]
    )
    if native.AVAILABLE:
        shared.register()
    return shared.own_part[:size_bytes]


def _socket_name(token: str) -> str:
    return f"\0allreduce-bench-{token}"


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _populate(pages: Array) -> None:
    """Allocate the pages on this rank's NUMA node. Unlike a first touch, this fails cleanly."""
    span = ctypes.c_void_p(address(pages)), ctypes.c_size_t(pages.size)
    if _libc.madvise(*span, _MADV_POPULATE_WRITE):
        if ctypes.get_errno() != errno.EINVAL:  # which is what Linux before 5.14 answers
            raise _last_error()
        pages[:] = 0
