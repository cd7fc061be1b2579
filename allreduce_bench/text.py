"""Reading a user's text file however it was saved, and the kernel's files."""

import codecs
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from allreduce_bench.errors import BadInput
from allreduce_bench.units import GIB, MIB, format_bytes

_ENCODINGS = ["ascii", "utf-8", "utf-16", "cp1252"]
_BINARY_SIGNATURES = {
    b"PK\x03": "a spreadsheet or zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b\x08": "compressed. Unpack it with gunzip",
}


def read_text(path: Path, limit: int = GIB) -> str:
    return "".join(read_lines(path, limit))


def read_lines(path: Path, limit: int = GIB) -> Iterator[str]:
    """Yield a file's lines, each but the last ending in `\\n`. Refuse one over `limit` bytes."""
    try:
        with path.open("rb") as opened:
            # A pipe can be read only once.
            file = opened if path.is_file() else io.BytesIO(opened.read(limit + 1))
            size = file.seek(0, io.SEEK_END)
            if size > limit:
                raise BadInput(
                    f"{path} is {format_bytes(size)}, and the limit is {format_bytes(limit)}. "
                    "Check the path, or split the file"
                )
            file.seek(0)
            if problem := _BINARY_SIGNATURES.get(file.read(3)):
                raise BadInput(f"{path} is {problem}")
            yield from _decode_lines(file)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}. Check the path") from None


def decode(content: bytes) -> str:
    return "".join(_decode_lines(io.BytesIO(content)))


def _decode_lines(file: BinaryIO) -> Iterator[str]:
    """Yield the lines, without byte order marks and without the NULs that a crash can leave."""
    file.seek(0)
    encoding = detect_encoding(file.read())
    file.seek(0)  # Decode it line by line, so that the whole file does not stay in memory.
    with io.TextIOWrapper(file, encoding, errors="replace") as text:
        for line in text:
            yield line.replace("\ufeff", "").replace("\0", "")


def detect_encoding(content: bytes) -> str:
    """Return the codec for `content`. ASCII, and what chardet calls binary, is read as UTF-8."""
    from chardet import detect  # not at the top, where every rank would pay for it

    found = detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)["encoding"]
    return found if found and found != "ascii" else "utf-8"


def is_utf8(file: BinaryIO) -> bool:
    """Return whether the file is valid UTF-8 to its last byte, so that more can be appended."""
    try:
        for _ in codecs.iterdecode(iter(partial(file.read, MIB), b""), "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def read_kernel_file(path: Path) -> str:
    """Return the stripped text of a file in /proc or /sys, or "" if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def one_line(text: str) -> str:
    """Replace line breaks and control characters with spaces, so that no line can be forged."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)
