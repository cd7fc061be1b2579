"""How many workers an elastic run should have."""

import http.client
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path

from allreduce_bench.errors import first_line
from allreduce_bench.results.findings import Finding
from allreduce_bench.text import decode

_SECONDS_TO_ANSWER = 2
_LONGEST_ANSWER = 1 << 20


class ScheduledSize:
    def __init__(self, phases: Sequence[tuple[int, int]]) -> None:
        self._phases = phases
        self.iterations = sum(iterations for iterations, _ in phases)

    def wanted(self, iteration: int, present: int) -> int:
        for iterations, workers in self._phases:
            iteration -= iterations
            if iteration < 0:
                return workers
        return present


class PolledSize:
    """Asks a file or a URL. A bad answer keeps the present size."""

    def __init__(
        self, source: str, iterations: int, largest: int, warn: Callable[[Finding], None]
    ) -> None:
        self.iterations = iterations
        self._source, self._largest, self._warn = source, largest, warn
        self._last_problem = ""

    def wanted(self, iteration: int, present: int) -> int:
        try:
            size = self._read()
        except (OSError, ValueError, http.client.HTTPException) as error:
            if first_line(error) != self._last_problem:
                self._last_problem = first_line(error)
                problem = f"--resize-from gave no usable size ({self._last_problem})"
                self._warn(Finding("resizing", "warn", f"{problem}, so it stays {present}"))
            return present
        self._last_problem = ""
        return size

    def _read(self) -> int:
        if self._source.startswith(("http://", "https://")):
            with urllib.request.urlopen(self._source, timeout=_SECONDS_TO_ANSWER) as response:
                content = response.read(_LONGEST_ANSWER)
        else:
            with Path(self._source.removeprefix("file://")).open("rb") as file:
                content = file.read(_LONGEST_ANSWER)
        answer = decode(content).strip()[:20]
        if not (answer.isdecimal() and 1 <= int(answer) <= self._largest):
            raise ValueError(f"{answer!r} is not a whole number from 1 to {self._largest}")
        return int(answer)
