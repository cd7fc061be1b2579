"""Reading a user's text file, however it was saved."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from allreduce_bench.errors import BadInput
from allreduce_bench.units import GIB, MIB, format_bytes

_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_NOT_ASCII = bytes(range(128, 256))
_NOT_TEXT = {
    b"PK\x03": "a spreadsheet or zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b\x08": "compressed. Unpack it with gunzip",
}


def read_text(path: Path, limit: int = GIB) -> str:
    return "".join(read_lines(path, limit))


def read_lines(path: Path, limit: int = GIB) -> Iterator[str]:
    """The lines of a file of `limit` bytes at most, each but the last ending in `\\n`."""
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
            if problem := _NOT_TEXT.get(file.read(3)):
                raise BadInput(f"{path} is {problem}")
            yield from _lines(file)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}. Check the path") from None


def decode(content: bytes) -> str:
    return "".join(_lines(io.BytesIO(content)))


def _lines(file: BinaryIO) -> Iterator[str]:
    with io.TextIOWrapper(file, encoding_of(file), errors="replace") as text:
        for line in text:
            yield line.replace("\ufeff", "").replace("\0", "")


def encoding_of(file: BinaryIO) -> str:
    from charset_normalizer import from_bytes  # not at the top, where every rank would pay for it

    file.seek(0)
    blocks = iter(partial(file.read, MIB), b"")
    evidence = next((block for block in blocks if not block.isascii()), b"")
    file.seek(0)
    # The block's end, or a kill, may have cut the last character in two.
    whole = evidence[: len(evidence) // 2 * 2].rstrip(_NOT_ASCII)
    # Tables and logs are not prose, so no sample of them is judged for how well it reads.
    match = from_bytes(whole, cp_isolation=_ENCODINGS, steps=1, chunk_size=1, threshold=1e9).best()
    assert match  # any bytes are Latin-1
    return match.encoding


def one_line(text: str) -> str:
    """With a space for each line break or control character, so that it cannot forge a line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)
