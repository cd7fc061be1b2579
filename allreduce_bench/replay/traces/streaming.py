"""Reading a large file chunk by chunk, in bounded memory, whether or not it is gzipped."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.text import detect_encoding
from allreduce_bench.units import GIB, MIB, format_bytes

MAX_TRACE_BYTES = 4 * GIB
_MAX_EVENT_BYTES = 4 * MIB
_MAX_NESTING = 64
# Python's `int` refuses a number of over 4,300 digits, and ijson's C parser then crashes.
_MAX_DIGITS = 4000
_EVENT_LIST_DEPTH = 2  # A profile's events are in a list inside the outermost object.
_CHUNK_BYTES = 1 << 18
_GZIP_READ_BYTES = 1 << 16  # Reading in blocks of this size is faster than gzip's `seek`.
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_COMPRESSION_RATIO = 1032  # the most that deflate can reach
_GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


class TraceFile:
    """A trace's file, which can be read any number of times as text, lines or JSON."""

    def __init__(self, path: Path, on_progress: Callable[[float], None]) -> None:
        self.path, self._on_progress = path, on_progress
        self.read_error: str | None = None  # why the last reading ended early
        self.unfinished_line = ""  # what `lines` found after the last line break
        if path.exists() and not path.is_file():
            raise BadInput(f"{path} is not a regular file. Give one rank's trace")
        with self._opened() as (raw, file):
            self._size = size = path.stat().st_size
            if file is not raw and size * _MAX_COMPRESSION_RATIO > MAX_TRACE_BYTES >= size:
                with suppress(*_GZIP_ERRORS):  # Only unpacking it shows whether it is too large.
                    size = 0
                    while size <= MAX_TRACE_BYTES and (block := file.read(_GZIP_READ_BYTES)):
                        size += len(block)
        if size > MAX_TRACE_BYTES:
            raise BadInput(
                f"{path} holds more than the limit of {format_bytes(MAX_TRACE_BYTES)}. Record "
                "fewer steps"
            )

    @contextmanager
    def _opened(self) -> Iterator[tuple[io.BufferedIOBase, io.BufferedIOBase]]:
        """Yield the file on disk and a stream of its content: the same object, unless gzipped."""
        try:
            with self.path.open("rb") as raw:
                is_packed = raw.peek(2).startswith(_GZIP_MAGIC)
                yield raw, gzip.GzipFile(fileobj=raw) if is_packed else raw
        except OSError as error:
            raise BadInput(f"cannot read {self.path}: {error.strerror}. Check the path") from None

    def text_chunks(self) -> Iterator[str]:
        """Yield the decoded text. If the gzip stream is damaged, stop and set `read_error`."""
        with self._opened() as (raw, file):
            try:
                decoder = None
                while block := file.read1(_CHUNK_BYTES):
                    if not decoder:
                        encoding = detect_encoding(block)
                        decoder = codecs.getincrementaldecoder(encoding)("replace")
                    yield decoder.decode(block).replace("\ufeff", "")
                    self._on_progress(raw.tell() / self._size)
            except _GZIP_ERRORS as error:
                self.read_error = first_line(error)

    def lines(self) -> Iterator[str]:
        """Yield each line without its line break. A carriage return ends a line too."""
        rest = ""
        for chunk in self.text_chunks():
            # A log that was pasted from a web page may have non-breaking spaces.
            plain = chunk.replace("\r", "\n").replace("\xa0", " ")
            *lines, rest = (rest + plain).split("\n")
            yield from lines
            rest = rest[-_CHUNK_BYTES:]  # a progress bar may never end its line
        self.unfinished_line = rest
        if rest:
            yield rest

    def json_items(self, prefix: str) -> Iterator[Any]:
        """Yield the JSON values under ijson's `prefix`, up to the end or the first damage."""
        import ijson

        found, limits = ijson.sendable_list(), _JsonLimits(self.path)
        # Fractions come as Decimal: `use_float` would stop at the first id or address past 2**63.
        parser = ijson.items_coro(found, prefix)
        try:
            for chunk in filter(None, self.text_chunks()):
                content = chunk.encode()
                limits.check(content)
                parser.send(content)
                yield from found
                found.clear()
            parser.close()
        except (ijson.JSONError, UnicodeDecodeError, ArithmeticError) as error:
            self.read_error = self.read_error or first_line(error)
        except GeneratorExit:
            with suppress(ijson.JSONError):
                parser.close()
            raise
        yield from found


class _JsonLimits:
    """Refuses JSON that would crash the parser or exhaust memory, before the parser sees it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._depth = self._quotes = self._event_bytes = 0
        self._backslash = self._tail = b""  # carried over from the last chunk

    def check(self, content: bytes) -> None:
        """Check the next chunk for the length of numbers, the nesting and the size of events."""
        digits = self._tail + content.translate(_DIGITS_AS_ZEROS)
        self._tail = digits[-_MAX_DIGITS:]
        if b"0" * (_MAX_DIGITS + 1) in digits:
            raise BadInput(
                f"{self._path} has a number of more than {_MAX_DIGITS:,} digits. Give the trace "
                "as the profiler wrote it"
            )
        # Remove escapes, so that each remaining quote starts or ends a string.
        plain = (self._backslash + content).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if plain.endswith(b"\\") else b""
        marks = np.frombuffer(plain.translate(None, _NOT_STRUCTURE).replace(b'""', b""), np.uint8)
        is_quote = marks == ord('"')
        brackets = marks[~is_quote & ((self._quotes + is_quote.cumsum()) % 2 == 0)]
        opens = (brackets == ord("[")) | (brackets == ord("{"))
        depths = self._depth + np.where(opens, 1, -1).cumsum()
        self._quotes += int(is_quote.sum())
        self._depth = int(depths[-1]) if depths.size else self._depth
        ends_an_event = (depths[brackets == ord("}")] <= _EVENT_LIST_DEPTH).any()
        self._event_bytes = 0 if ends_an_event else self._event_bytes + len(content)
        if depths.max(initial=0) > _MAX_NESTING or self._event_bytes > _MAX_EVENT_BYTES:
            raise BadInput(
                f"{self._path} nests more than {_MAX_NESTING} deep, or has an event of more "
                f"than {format_bytes(_MAX_EVENT_BYTES)}. Give the trace as the profiler wrote it"
            )
