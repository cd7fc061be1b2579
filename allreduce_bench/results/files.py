"""Writing files so that no kill, full disk or second command loses what they hold."""

import errno
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from allreduce_bench.errors import BadInput

STANDARD_OUTPUT = Path("-")
MAX_LINE_BYTES = 1 << 16
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # such as Lustre mounted without flock


def make_output_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot make {path}: {error.strerror}. Choose another --out") from None


def check_writable(path: Path) -> None:
    """Refuse an output that could not be written, without creating or changing it."""
    try:
        if not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
        elif path.is_file():
            path.open("a").close()
        else:
            raise BadInput(f"cannot write {path}: it is not a regular file. Give a file's name")
    except OSError as error:
        raise BadInput(
            f"cannot write {path}: {error.strerror}. Choose a file in a folder that exists and "
            "that you may write to"
        ) from None


def check_image_path(path: Path) -> None:
    """Refuse a path that is not writable, or whose suffix is not that of an image format."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadInput(f"cannot tell what kind of picture {path} is. End it in .png, .svg or .pdf")
    check_writable(path)


def append_text(path: Path, text: str) -> None:
    """Add whole lines in one write, on a new line even if the file's last was cut short."""
    with _explain_write_error(path), path.open("a+b") as file:
        if file.tell():
            file.seek(max(0, file.tell() - MAX_LINE_BYTES))
            if partial_line := file.read().rpartition(b"\n")[2]:
                # A quote left open would swallow the lines after it.
                text = '"' * (partial_line.count(b'"') % 2) + "\n" + text
        file.write(text.encode(errors="replace"))
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, content: bytes) -> None:
    """Write a file atomically: a reader sees the old one or the new one."""
    target = path.resolve()
    remove_stale_temp_files(target)
    temp = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with _explain_write_error(path):
            with temp.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temp)
            temp.replace(target)
    finally:
        temp.unlink(missing_ok=True)


def remove_stale_temp_files(path: Path) -> None:
    """Remove what a process that was killed inside `replace_file` left beside `path`."""
    for temp in path.parent.glob(f".{glob.escape(path.name)}.*"):
        pid = temp.name.removeprefix(f".{path.name}.")
        if pid.isdecimal() and len(pid) < 8 and not psutil.pid_exists(int(pid)):
            temp.unlink(missing_ok=True)


@contextmanager
def _explain_write_error(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into a BadInput that names `path`."""
    try:
        yield
    except OSError as error:
        raise BadInput(
            f"cannot write {path}: {error.strerror}. No saved row is lost. Make room, or choose "
            "another file"
        ) from None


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
        """Release the lock, if it is held, and remove its file."""
        if self._file:
            self._path.unlink(missing_ok=True)
            self._file.close()
            self._file = None
