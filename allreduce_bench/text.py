"""Reading a user's text file, however it was saved."""

from pathlib import Path

from allreduce_bench.errors import BadInput
from allreduce_bench.units import GIB, format_bytes

_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_NOT_ASCII = bytes(range(128, 256))
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
}


def read_text(path: Path, limit: int = GIB) -> str:
    return decode(read_bytes(path, limit))


def read_bytes(path: Path, limit: int = GIB) -> bytes:
    """The content of what should be a text file, of `limit` bytes at most."""
    try:
        size = path.stat().st_size
        if size <= limit:
            with path.open("rb") as file:
                content = file.read(size if path.is_file() else limit + 1)
            size = len(content)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}. Check the path") from None
    if size > limit:
        raise BadInput(
            f"{path} is {format_bytes(size)}, and the limit is {format_bytes(limit)}. Check the "
            "path, or split the file"
        )
    for magic, problem in _NOT_TEXT.items():
        if content.startswith(magic):
            raise BadInput(f"{path} is {problem}")
    return content


def decode(content: bytes) -> str:
    """The text, with every line ending as `\\n`."""
    text = content.decode(encoding_of(content), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").replace("\0", "")


def encoding_of(content: bytes) -> str:
    from charset_normalizer import from_bytes  # not at the top, where every rank would pay for it

    # A kill may have cut the last character in two, so the end is no evidence.
    whole = content[: len(content) // 2 * 2].rstrip(_NOT_ASCII)
    # Tables and logs are not prose, so no sample of them is judged for how well it reads.
    match = from_bytes(whole, cp_isolation=_ENCODINGS, steps=1, chunk_size=1, threshold=1e9).best()
    assert match  # any bytes are Latin-1
    return match.encoding
