"""Reading a large file piece by piece, in bounded memory, whether or not it is gzipped."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.text import encoding_of
from allreduce_bench.units import GIB, MIB, format_bytes

LARGEST_TRACE = 4 * GIB
LARGEST_EVENT = 4 * MIB
DEEPEST_NESTING = 64
LONGEST_NUMBER = 4000  # digits; ijson crashes on one that `int` refuses
_PIECE = 1 << 18
_FASTEST_READ = 1 << 16  # of gzip, and faster than its `seek`
_GZIP_MARK = b"\x1f\x8b"
_MOST_SHRINKING = 1032  # that deflate can reach
_BROKEN_GZIP = (EOFError, zlib.error, gzip.BadGzipFile)
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


class TraceFile:
    def __init__(self, path: Path, on_progress: Callable[[float], None]) -> None:
        self.path, self._on_progress = path, on_progress
        self.damage: str | None = None  # why the last reading ended early
        self.unended = ""  # what `lines` found after the last line break
        if path.exists() and not path.is_file():
            inside = min([*path.glob("*.json*"), *path.glob("*/*.json*")], default=None)
            example = f", such as {inside}" if inside else ""
            raise BadInput(f"{path} is not a regular file. Give one rank's trace{example}")
        with self._opened() as (raw, file):
            self._size = size = path.stat().st_size
            if file is not raw and size * _MOST_SHRINKING > LARGEST_TRACE >= size:
                with suppress(*_BROKEN_GZIP):
                    size = 0
                    while size <= LARGEST_TRACE and (block := file.read(_FASTEST_READ)):
                        size += len(block)
        if size > LARGEST_TRACE:
            raise BadInput(
                f"{path} holds more than the limit of {format_bytes(LARGEST_TRACE)}. Record fewer "
                "steps"
            )

    @contextmanager
    def _opened(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        """The file, and what it holds."""
        try:
            with self.path.open("rb") as raw:
                is_packed = raw.peek(2).startswith(_GZIP_MARK)
                yield raw, cast(BinaryIO, gzip.GzipFile(fileobj=raw)) if is_packed else raw
        except OSError as error:
            raise BadInput(f"cannot read {self.path}: {error.strerror}. Check the path") from None

    def pieces(self) -> Iterator[str]:
        with self._opened() as (raw, file):
            try:
                decoder = None
                while block := cast(io.BufferedIOBase, file).read1(_PIECE):
                    if not decoder:
                        encoding = encoding_of(io.BytesIO(block))
                        decoder = codecs.getincrementaldecoder(encoding)("replace")
                    yield decoder.decode(block).replace("\ufeff", "")
                    self._on_progress(raw.tell() / self._size)
            except _BROKEN_GZIP as error:
                self.damage = first_line(error)

    def lines(self) -> Iterator[str]:
        unended = ""
        for piece in self.pieces():
            plain = piece.replace("\r", "\n").replace("\xa0", " ")  # as pasted from a web page
            *lines, unended = (unended + plain).split("\n")
            yield from lines
            unended = unended[-_PIECE:]  # a progress bar may never end its line
        self.unended = unended
        if unended:
            yield unended

    def json_items(self, prefix: str) -> Iterator[Any]:
        """Those under ijson's `prefix`, up to the end or the first damage."""
        import ijson

        found, shape = ijson.sendable_list(), _Shape(self.path)
        # Fractions come as Decimal: `use_float` would stop at the first id or address past 2**63.
        parser = ijson.items_coro(found, prefix)
        try:
            for piece in filter(None, self.pieces()):
                content = piece.encode()
                shape.check(content)
                parser.send(content)
                yield from found
                found.clear()
            parser.close()
        except (ijson.JSONError, UnicodeDecodeError, ArithmeticError) as error:
            self.damage = self.damage or first_line(error)
        except GeneratorExit:
            with suppress(ijson.JSONError):
                parser.close()
            raise
        yield from found


class _Shape:
    """Refuses JSON that the parser could not bear, before it sees it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._depth = self._quotes = self._event_bytes = 0
        self._backslash = self._tail = b""

    def check(self, content: bytes) -> None:
        digits = self._tail + content.translate(_DIGITS_AS_ZEROS)
        self._tail = digits[-LONGEST_NUMBER:]
        if b"0" * (LONGEST_NUMBER + 1) in digits:
            raise BadInput(
                f"{self._path} has a number of more than {LONGEST_NUMBER:,} digits. Give the trace "
                "as the profiler wrote it"
            )
        plain = (self._backslash + content).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if plain.endswith(b"\\") else b""
        marks = np.frombuffer(plain.translate(None, _NOT_STRUCTURE).replace(b'""', b""), np.uint8)
        is_quote = marks == ord('"')
        brackets = marks[~is_quote & ((self._quotes + is_quote.cumsum()) % 2 == 0)]
        opens = (brackets == ord("[")) | (brackets == ord("{"))
        depths = self._depth + np.where(opens, 1, -1).cumsum()
        self._quotes += int(is_quote.sum())
        self._depth = int(depths[-1]) if depths.size else self._depth
        has_ended_one = (depths[brackets == ord("}")] <= 2).any()
        self._event_bytes = 0 if has_ended_one else self._event_bytes + len(content)
        if depths.max(initial=0) > DEEPEST_NESTING or self._event_bytes > LARGEST_EVENT:
            raise BadInput(
                f"{self._path} nests more than {DEEPEST_NESTING} deep, or has an event of more "
                f"than {format_bytes(LARGEST_EVENT)}. Give the trace as the profiler wrote it"
            )
