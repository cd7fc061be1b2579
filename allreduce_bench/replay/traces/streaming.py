"""Reading a large file chunk by chunk, in bounded memory, whether or not it is gzipped."""

import codecs
import copy
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.text import detect_encoding
from allreduce_bench.units import GIB, format_bytes

MAX_TRACE_BYTES = 4 * GIB
_CHUNK_BYTES = 1 << 18
_GZIP_READ_BYTES = 1 << 16  # Reading in blocks of this size is faster than gzip's `seek`.
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_COMPRESSION_RATIO = 1032  # the most that deflate can reach
_GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)


class TraceFile:
    """A trace's file, which can be read any number of times as text or as lines."""

    def __init__(self, path: Path, on_progress: Callable[[float], None]) -> None:
        self.path, self._on_progress = path, on_progress
        self.read_error: str | None = None  # why the last reading ended early
        self.broken_events = 0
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

    def silent_copy(self) -> "TraceFile":
        """Return a copy whose reading reports no progress, and records no damage in this one."""
        other = copy.copy(self)
        other._on_progress = lambda fraction: None
        return other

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
