"""Printing to the user's terminal, from a rank or from the launching process."""

import os
import select
import shutil
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait

from allreduce_bench.job.events import EventSender

_CLEAR_LINE = "\r\x1b[K"
_MAX_WAIT_SECONDS = 0.2


class _NonBlockingStream:
    """Hands writes that may block to a thread, so that a pager delays neither ranks nor rows."""

    def __init__(self, descriptor: int) -> None:
        # A duplicate still works while stderr is redirected to silence a library.
        self._descriptor = os.dup(descriptor)
        self._thread = ThreadPoolExecutor(1)
        self._last_write: Future[None] | None = None

    def write(self, content: bytes) -> None:
        if self._last_write and not self._last_write.done():
            self._last_write = self._thread.submit(self._write_all, content)
            return
        self.flush()
        # Write directly if it cannot block: waking the thread is slow when ranks use every core.
        if len(content) <= select.PIPE_BUF and select.select([], [self._descriptor], [], 0)[1]:
            self._write_all(content)
        else:
            self._last_write = self._thread.submit(self._write_all, content)
            # Wait briefly, so that the thread does not run during the next timed step.
            wait([self._last_write], _MAX_WAIT_SECONDS)

    def flush(self) -> None:
        """Wait until everything is written, and raise any write error, such as a closed pipe."""
        last_write, self._last_write = self._last_write, None
        if last_write:
            last_write.result()

    def _write_all(self, content: bytes) -> None:
        while content:
            content = content[os.write(self._descriptor, content) :]


class Console:
    """Prints each line with one write, so that a launcher's tags do not split it.

    With `events`, this is a rank that we launched, and errors go to the launching process.
    """

    def __init__(self, events: EventSender | None = None, terminal: bool = False) -> None:
        self.stdout_is_taken = False  # by an output file named `-`
        self.supervised = events is not None
        self._events = events
        self._terminal = terminal
        self._status_shown = False
        self._stdout, self._stderr = _NonBlockingStream(1), _NonBlockingStream(2)

    def say(self, line: str = "") -> None:
        """Print a line on stdout, or on stderr if an output file is being written to stdout."""
        self.status("")
        stream = self._stderr if self.stdout_is_taken else self._stdout
        stream.write(_encode(line + "\n"))

    def say_on_stderr(self, line: str) -> None:
        self.status("")
        self._stderr.write(_encode(line + "\n"))

    def write_stdout(self, text: str) -> None:
        """Write the content of an output file named `-`."""
        self.status("")
        self._stdout.write(text.encode(errors="replace"))

    def warn(self, message: str) -> None:
        self.say_on_stderr(f"warning: {message}")

    def error(self, message: str, exit_code: int) -> None:
        """Print the error that ends the job, or send it to the launching process."""
        if self._events:
            self._events.send_exit(exit_code, message)
        else:
            self.say_on_stderr(f"error: {message}")

    def refer_to_output(self) -> str:
        """Return a sentence that points the user to what the launcher has just printed."""
        return "Its output is above"

    def status(self, text: str) -> None:
        """On a terminal, show a line of progress that the next output replaces."""
        if self._terminal and (text or self._status_shown):
            shown = text[: shutil.get_terminal_size().columns - 1]
            self._stderr.write(_encode(_CLEAR_LINE + shown))
            self._status_shown = bool(text)

    def send_event(self, kind: str, **details: object) -> None:
        """Send an event to the launching process, if we launched this rank."""
        if self._events:
            self._events.send(kind, **details)

    def flush(self) -> None:
        self._stderr.flush()
        self._stdout.flush()


def _encode(text: str) -> bytes:
    return text.encode(sys.stdout.encoding or "utf-8", "backslashreplace")


class QuietConsole(Console):
    """Shows only a launch's progress line, and keeps its last line of stderr for error messages."""

    def __init__(self, console: Console, heading: str) -> None:
        self._console, self._heading, self._last_line = console, heading, ""

    def say(self, line: str = "") -> None:
        pass

    def say_on_stderr(self, line: str) -> None:
        self._last_line = line if line.strip("-= ") else self._last_line

    def error(self, message: str, exit_code: int) -> None:
        pass

    def refer_to_output(self) -> str:
        return f"It said: {self._last_line}"

    def status(self, text: str) -> None:
        self._console.status(text and f"{self._heading}: {text}")
