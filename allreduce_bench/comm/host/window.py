"""Memory shared by the ranks of one host. It has no name, so it ends with the last of them."""

import ctypes
import errno
import fcntl
import mmap
import os
import secrets
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import address, round_up
from allreduce_bench.units import format_bytes

NOTE_BYTES = 1024  # as in native/team.h
_WORD = struct.Struct("I")
_LOCK = struct.Struct("hhqqi4x")  # struct flock
_CREDENTIALS = struct.Struct("iII")  # struct ucred
_MFD_CLOEXEC, _MADV_POPULATE_WRITE = 1, 23
_HANDOVER_SECONDS = 60
_libc = ctypes.CDLL(None, use_errno=True)


class NoWindow(Exception):
    """Raised on every rank of the job, whichever host lacks one."""


class Window:
    """`parts` has a zeroed row of bytes for each of `members`. Making one is collective.

    Each member holds a lock on the file, which the kernel drops however the member ends.
    """

    def __init__(
        self,
        allgather: Callable[[Any], list[Any]],
        rank: int,
        members: Sequence[int],
        part_bytes: int,
    ) -> None:
        self._places = {member: place for place, member in enumerate(members)}
        self._place, self._part_bytes = self._places[rank], round_up(part_bytes, mmap.PAGESIZE)
        self._total_bytes = self._part_bytes * len(members)
        self._lock_file: int | None = None

        def together(step: Callable[[], object]) -> list[Any]:
            try:
                outcome = [step(), None]
            except OSError as error:
                where = f"{format_bytes(self._total_bytes)} on {socket.gethostname()}"
                outcome = [None, f"cannot share {where}: {error.strerror or error}"]
            outcomes = allgather(outcome)
            if problem := next((problem for _, problem in outcomes if problem), None):
                self.leave()
                raise NoWindow(problem)
            return [value for value, _ in outcomes]

        with ExitStack() as self._setting_up:
            name = together(self._open)[members[0]]
            together(lambda: self._socket.connect("\0" + name) if self._place else None)
            together(self._map)

    def _open(self) -> str | None:
        """The first member makes the file, and listens for the rest on an abstract socket."""
        self._socket = self._setting_up.enter_context(socket.socket(socket.AF_UNIX))
        self._socket.settimeout(_HANDOVER_SECONDS)
        if self._place:
            return None
        self._file = _libc.memfd_create(b"allreduce-bench", _MFD_CLOEXEC)
        if self._file < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._setting_up.callback(os.close, self._file)
        os.fchmod(self._file, 0o600)
        os.ftruncate(self._file, self._total_bytes)
        name = f"allreduce-bench-{secrets.token_hex(16)}"
        self._socket.bind("\0" + name)
        self._socket.listen(len(self._places))
        return name

    def _map(self) -> None:
        if self._place:
            _, files, _, _ = socket.recv_fds(self._socket, 1, 1)
            if not files:
                raise OSError("its file was not handed over")
            self._file = files[0]
            self._setting_up.callback(os.close, self._file)
        else:
            self._hand_out()
        self.memory: Array = np.frombuffer(mmap.mmap(self._file, self._total_bytes), np.uint8)
        self.parts = self.memory.reshape(len(self._places), self._part_bytes)
        _claim(self.parts[self._place])
        # Opened anew, as a lock belongs to everyone who shares the opening that took it.
        self._lock_file = os.open(f"/proc/self/fd/{self._file}", os.O_RDWR)
        fcntl.fcntl(self._lock_file, fcntl.F_OFD_SETLK, _lock_on(self._place))

    def _hand_out(self) -> None:
        waiting = len(self._places) - 1
        while waiting:
            with self._socket.accept()[0] as caller:
                found = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(found)[1] == os.geteuid():
                    socket.send_fds(caller, [b"."], [self._file])
                    waiting -= 1

    def has_left(self, rank: int) -> bool:
        """False for a rank of another host."""
        place, lock_file = self._places.get(rank, self._place), self._lock_file
        if place == self._place or lock_file is None:
            return False
        found = fcntl.fcntl(lock_file, fcntl.F_OFD_GETLK, _lock_on(place))
        return bool(_LOCK.unpack(found)[0] == fcntl.F_UNLCK)

    def note_failure(self, text: str) -> None:
        """For the others, unless there is one already. The first word says whose part has it."""
        if self._lock_file is not None and not self.failure():
            note = text.encode()[: NOTE_BYTES - _WORD.size - 1]
            # Through the kernel, which also keeps the two in order.
            os.pwrite(self._lock_file, note, self._place * self._part_bytes + _WORD.size)
            os.pwrite(self._lock_file, _WORD.pack(self._place + 1), 0)

    def failure(self) -> str | None:
        (writer,) = _WORD.unpack_from(self.memory.data)
        if not writer:
            return None
        note = self.parts[writer - 1, _WORD.size : NOTE_BYTES].tobytes()
        return str(note.rstrip(b"\0").decode(errors="replace"))

    def leave(self) -> None:
        """The memory stays for as long as anything here refers to it."""
        lock_file, self._lock_file = self._lock_file, None
        if lock_file is not None:
            os.close(lock_file)


def _lock_on(place: int) -> bytes:
    return _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, place, 1, 0)


def _claim(pages: Array) -> None:
    """Back the pages now, on this rank's NUMA node. Unlike a first touch, this fails cleanly."""
    span = ctypes.c_void_p(address(pages)), ctypes.c_size_t(pages.size)
    too_old_to_ask = errno.EINVAL  # before Linux 5.14
    if _libc.madvise(*span, _MADV_POPULATE_WRITE) and ctypes.get_errno() != too_old_to_ask:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages[:] = 0
