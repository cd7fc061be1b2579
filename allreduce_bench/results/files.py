"""Writing files so that no kill and no full disk loses what they hold."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from allreduce_bench.errors import BadInput

STANDARD_OUTPUT = Path("-")
LONGEST_LINE = 1 << 16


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


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadInput(f"cannot tell what kind of picture {path} is. End it in .png, .svg or .pdf")
    check_writable(path)


def append_text(path: Path, text: str) -> None:
    """Add whole lines in one write, on a new line even if the file's last was cut short."""
    with _naming(path), path.open("a+b") as file:
        if file.tell():
            file.seek(max(0, file.tell() - LONGEST_LINE))
            if unended := file.read().rpartition(b"\n")[2]:
                # A quote left open would swallow the lines after it.
                text = '"' * (unended.count(b'"') % 2) + "\n" + text
        file.write(text.encode(errors="replace"))
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, content: bytes) -> None:
    """Write a file atomically: a reader sees the old one or the new one."""
    target = path.resolve()
    remove_drafts(target)
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with _naming(path):
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Remove what a process that was killed inside `replace_file` left beside `path`."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*"):
        pid = draft.name.removeprefix(f".{path.name}.")
        if pid.isdecimal() and len(pid) < 8 and not psutil.pid_exists(int(pid)):
            draft.unlink(missing_ok=True)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(
            f"cannot write {path}: {error.strerror}. No saved row is lost. Make room, or choose "
            "another file"
        ) from None
