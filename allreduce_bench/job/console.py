"""How a rank speaks: plainly to the user, or in marked lines to the process that launched it."""

import json
import os
import shutil
import sys
from typing import Any

_MARK = "@allreduce-bench@"
CLEAR_LINE = "\r\x1b[K"


def parse_event(line: str) -> dict[str, Any] | None:
    _, mark, payload = line.partition(_MARK)
    if not mark:
        return None
    try:
        event: dict[str, Any] = json.JSONDecoder().raw_decode(payload)[0]
    except ValueError:
        return None
    return event


class Console:
    """Writes whole lines, each in one piece, so that a launcher's tags do not split them."""

    def __init__(self, supervised: bool = False, terminal: bool = False) -> None:
        self.supervised = supervised
        self.terminal = terminal
        self._status_shown = False
        # Our own copy still works while stderr is shut to silence a library.
        self._stderr = os.dup(2)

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
        if self.supervised:
            self.event("exit", code=exit_code, message=message)
        else:
            self.aside(f"error: {message}")

    def status(self, text: str) -> None:
        """Show a line of progress that the next output replaces. Terminals only."""
        if self.terminal and (text or self._status_shown):
            self._write(CLEAR_LINE + text[: shutil.get_terminal_size().columns - 1])
            self._status_shown = bool(text)

    def event(self, kind: str, **details: object) -> None:
        if self.supervised:
            self._write(f"{_MARK}{json.dumps({'kind': kind, **details})}\n")

    def _write(self, text: str) -> None:
        os.write(self._stderr, text.encode(errors="replace"))
