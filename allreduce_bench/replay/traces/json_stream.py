"""Reading the events of a JSON trace one at a time, so that a broken one costs only itself."""

import json
import re
from collections.abc import Iterator
from typing import Any

from allreduce_bench.errors import BadInput
from allreduce_bench.replay.traces.streaming import TraceFile
from allreduce_bench.units import MIB, format_bytes

_MAX_EVENT_LENGTH = 4 * MIB
_DECODER = json.JSONDecoder(strict=False)
_SEPARATORS = re.compile(r"[\s,]*")
# This cannot be inside a string, where the quote would have a backslash.
_NEXT_EVENT = re.compile(r'\}\s*,\s*(?=\{\s*")')
_ANY_EVENT = re.compile(r'(?=\{\s*"ph"\s*:)')
_KEY_LENGTH = 200  # with its white space, at most


class JsonStream:
    """One pass over a trace's JSON, of which only a chunk or an event is in memory."""

    def __init__(self, file: TraceFile) -> None:
        self._file, self._chunks = file, file.text_chunks()
        self._text, self._position = "", 0

    def value_of(self, key: str) -> object:
        """Return the first value that has this key, or None if there is none that can be read."""
        return self._next_value() if self._skip_past(rf'"{key}"\s*:\s*(?=\S)') else None

    def events(self, key: str | None) -> Iterator[dict[str, Any]]:
        """Yield the objects in the list that has this key, or else in the first list.

        Broken ones are counted in the file's `broken_events`. An early end sets its `read_error`.
        """
        if self._skip_past(rf'"{key}"\s*:\s*\[' if key else r"\["):
            while character := self._next_character():
                if character != "]":
                    if isinstance(event := self._next_value(), dict):
                        yield event
                elif self._skip_past(_ANY_EVENT):  # The bracket was inside a broken event.
                    self._file.broken_events = self._file.broken_events or 1
                else:
                    return
        self._file.read_error = self._file.read_error or "its list of events does not end"

    def _read_more(self) -> bool:
        """Drop what has been read and add a chunk, or return False at the end of the file."""
        chunk = next(filter(None, self._chunks), "")
        self._text, self._position = self._text[self._position :] + chunk, 0
        return bool(chunk)

    def _skip_past(self, pattern: str | re.Pattern[str]) -> bool:
        while not (found := re.compile(pattern).search(self._text, self._position)):
            self._position = max(self._position, len(self._text) - _KEY_LENGTH)
            if not self._read_more():
                return False
        self._position = found.end()
        return True

    def _next_character(self) -> str:
        """Skip what lies between two values, and return the next character, if there is one."""
        while True:
            separators = _SEPARATORS.match(self._text, self._position)
            assert separators
            self._position = separators.end()
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _next_value(self) -> object:
        """Return the value that starts here. If it is broken, skip it and return None."""
        while True:
            try:
                value, self._position = _DECODER.raw_decode(self._text, self._position)
                return value
            except (ValueError, RecursionError) as error:  # It may only be cut by the chunk's end.
                broken_at = getattr(error, "pos", self._position)
            if following := _NEXT_EVENT.search(self._text, broken_at):
                self._file.broken_events += 1
                self._position = following.end()
                return None
            if len(self._text) - self._position > _MAX_EVENT_LENGTH:
                limit = format_bytes(_MAX_EVENT_LENGTH)
                raise BadInput(
                    f"{self._file.path} has an event of more than {limit}. "
                    "Give the trace as the profiler wrote it"
                )
            if not self._read_more():
                self._position = len(self._text)
                return None
