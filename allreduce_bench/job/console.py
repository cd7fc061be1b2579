"""Lines for the user."""

import os
import shutil
import sys

from allreduce_bench.job.events import EventSender

CLEAR_LINE = "\r\x1b[K"


class Console:
    """Writes whole lines, each in one piece, so that a launcher's tags do not split them.

    With `events`, this is a rank that we launched, and errors go to the launching process.
    """

    def __init__(self, events: EventSender | None = None, terminal: bool = False) -> None:
        self._events = events
        self._terminal = terminal
        self._status_shown = False
        # Our own copy still works while stderr is shut to silence a library.
        self._stderr = os.dup(2)

    @property
    def supervised(self) -> bool:
        return self._events is not None

    def say(self, line: str = "") -> None:
        self.status("")
        sys.stdout.write(line + "\n")
        sys.stdout.flush()

    def aside(self, line: str) -> None:
        self.status("")
        self._write(line + "\n")

    def warn(self, message: str) -> None:
        self.aside(f"warning: {message}")

    def error(self, message: str, exit_code: int) -> None:
        if self._events:
            self._events.send_exit(exit_code, message)
        else:
            self.aside(f"error: {message}")

    def status(self, text: str) -> None:
        """Show a line of progress that the next output replaces. Terminals only."""
        if self._terminal and (text or self._status_shown):
            self._write(CLEAR_LINE + text[: shutil.get_terminal_size().columns - 1])
            self._status_shown = bool(text)

    def event(self, kind: str, **details: object) -> None:
        if self._events:
            self._events.send(kind, **details)

    def _write(self, text: str) -> None:
        os.write(self._stderr, text.encode(errors="replace"))
