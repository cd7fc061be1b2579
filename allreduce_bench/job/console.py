"""Lines for the user."""

import os
import select
import shutil
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait

from allreduce_bench.job.events import EventSender

CLEAR_LINE = "\r\x1b[K"
_PATIENCE_SECONDS = 0.2


class _Stream:
    """Leaves waiting to a thread, so that a pager holds up neither ranks nor rows."""

    def __init__(self, descriptor: int) -> None:
        # Our own copy still works while stderr is shut to silence a library.
        self._descriptor = os.dup(descriptor)
        self._thread = ThreadPoolExecutor(1)
        self._last: Future[None] | None = None

    def write(self, content: bytes) -> None:
        if self._last and not self._last.done():
            self._last = self._thread.submit(self._write_all, content)
            return
        self.flush()
        # Waking the thread for each line is slow where ranks spin on every core.
        if len(content) <= select.PIPE_BUF and self._has_room():
            self._write_all(content)
        else:
            self._last = self._thread.submit(self._write_all, content)
            # Nothing is left to run beside the next timed step.
            wait([self._last], _PATIENCE_SECONDS)

    def _has_room(self) -> bool:
        return bool(select.select([], [self._descriptor], [], 0)[1])

    def flush(self) -> None:
        """Wait for the reader, and raise what writing met, such as a closed pipe."""
        last, self._last = self._last, None
        if last:
            last.result()

    def _write_all(self, content: bytes) -> None:
        while content:
            content = content[os.write(self._descriptor, content) :]


class Console:
    """Writes whole lines, each in one piece, so that a launcher's tags do not split them.

    With `events`, this is a rank that we launched, and errors go to the launching process.
    """

    def __init__(self, events: EventSender | None = None, terminal: bool = False) -> None:
        self.stdout_is_taken = False  # by a file named `-`
        self._events = events
        self._terminal = terminal
        self._status_shown = False
        self._stdout, self._stderr = _Stream(1), _Stream(2)

    @property
    def supervised(self) -> bool:
        return self._events is not None

    def say(self, line: str = "") -> None:
        self.status("")
        stream = self._stderr if self.stdout_is_taken else self._stdout
        stream.write(_encoded(line + "\n"))

    def write_stdout(self, text: str) -> None:
        """The content of a file named `-`."""
        self.status("")
        self._stdout.write(text.encode(errors="replace"))

    def aside(self, line: str) -> None:
        self.status("")
        self._stderr.write(_encoded(line + "\n"))

    def warn(self, message: str) -> None:
        self.aside(f"warning: {message}")

    def error(self, message: str, exit_code: int) -> None:
        if self._events:
            self._events.send_exit(exit_code, message)
        else:
            self.aside(f"error: {message}")

    def refer_to_output(self) -> str:
        """Return a sentence that leads the user to what the launcher has just printed."""
        return "Its output is above"

    def status(self, text: str) -> None:
        """Show a line of progress that the next output replaces. Terminals only."""
        if self._terminal and (text or self._status_shown):
            shown = text[: shutil.get_terminal_size().columns - 1]
            self._stderr.write(_encoded(CLEAR_LINE + shown))
            self._status_shown = bool(text)

    def event(self, kind: str, **details: object) -> None:
        if self._events:
            self._events.send(kind, **details)

    def flush(self) -> None:
        self._stderr.flush()
        self._stdout.flush()


def _encoded(text: str) -> bytes:
    return text.encode(sys.stdout.encoding or "utf-8", "backslashreplace")
