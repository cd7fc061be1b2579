"""Keeping two commands from working on one file at once."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # such as Lustre mounted without flock


class Lock:
    """A lock on a hidden file beside `path`. The kernel releases it if its holder is killed."""

    def __init__(self, path: Path) -> None:
        self._path = path.with_name(f".{path.name}.lock")
        self._file: BinaryIO | None = None

    def acquire(self) -> bool:
        """Take the lock without waiting, and return False if another process has it."""
        while not self._file:
            file = self._path.open("ab")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    file.close()
                    return False
            # The last holder may have removed the file since we opened it.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), self._path.stat()):
                    self._file = file
            if not self._file:
                file.close()
        return True

    def release(self) -> None:
        if self._file:
            self._path.unlink(missing_ok=True)
            self._file.close()
            self._file = None
