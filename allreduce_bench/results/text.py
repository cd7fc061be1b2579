"""Reading a user's text file, however it was saved."""

import codecs
from pathlib import Path

from allreduce_bench.errors import BadInput
from allreduce_bench.units import GIB, format_bytes

MAX_FILE_BYTES = GIB
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
}


def read_text(path: Path) -> str:
    """The file's text, with every line ending as `\\n`."""
    try:
        size = path.stat().st_size
        if size <= MAX_FILE_BYTES:
            with path.open("rb") as file:
                content = file.read(size if path.is_file() else MAX_FILE_BYTES + 1)
            size = len(content)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}. Check the path") from None
    if size > MAX_FILE_BYTES:
        raise BadInput(f"{path} is {format_bytes(size)}, and the limit is 1 GiB. Split it")
    for magic, problem in _NOT_TEXT.items():
        if content.startswith(magic):
            raise BadInput(f"{path} is {problem}")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", errors="replace")
    else:
        text = _decode(content)
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").replace("\0", "")


def _decode(content: bytes) -> str:
    try:
        # Not final: a kill may have cut the last character in two.
        return codecs.getincrementaldecoder("utf-8")().decode(content)
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")
