"""Deciding, in a long wait, whether to go on."""

import ctypes
import math
from collections.abc import Callable, Sequence

from allreduce_bench import native
from allreduce_bench.comm.errors import CommunicatorError, ranks_in_words
from allreduce_bench.comm.host.window import Window

# Given the awaited rank and the seconds waited. It raises to end the wait.
Ask = Callable[[int, float], None]
ASKING_SECONDS = 0.02  # as in native/waiting.c
AWAKE_SECONDS = 0.001
CLOSED = "the communicator is closed. Make a new one, on every rank"
# A rank may end as soon as it has sent a message, which may then still be on its way.
_DELIVERY_SECONDS = 1.0


class Patience(ctypes.Structure):
    """native.h's."""

    _fields_ = (
        ("should_give_up", ctypes.c_size_t),
        ("ask", ctypes.py_object),
        ("spins", ctypes.c_size_t),
        ("awake_seconds", ctypes.c_double),
    )

    def __init__(self, ask: Ask, spins: int, awake_seconds: float) -> None:
        caller = native.extension.ask_python if native.AVAILABLE else 0
        super().__init__(caller, ask, spins, awake_seconds)


class Watch:
    """One rank's. After a failure the ranks are out of step, so it is remembered for good."""

    def __init__(self, rank: int, timeout: float | None) -> None:
        self.failure: str | None = None
        self.window: Window | None = None
        self.listen: Callable[[], str | None] = lambda: None  # for a failure on another host
        self._rank = rank
        self._first_missed: dict[int, float] = {}
        self.set_timeout(timeout)

    def set_timeout(self, seconds: float | None) -> None:
        self._timeout = seconds or math.inf

    def check(self) -> None:
        if failure := self.failure or (self.window and self.window.failure()):
            self.fail(failure)

    def fail(self, failure: str) -> None:
        self.failure = self.failure or failure
        raise CommunicatorError(self.failure)

    def await_posts(self, find_late: Callable[[], Sequence[int]], seconds: float) -> None:
        """For a wait in the window, where it is known whose part is missing."""
        gone = self._gone(find_late())
        self.check()  # after the look, as a rank that fails leaves its note before it goes
        if gone := [rank for rank in find_late() if rank in gone]:
            self.lose(gone)
        self._keep_waiting(find_late(), seconds)

    def await_message(self, peer: int, seconds: float) -> None:
        is_gone = self._gone([peer])
        self.check()
        if is_gone and seconds - self._first_missed.setdefault(peer, seconds) > _DELIVERY_SECONDS:
            self.lose([peer])
        self._keep_waiting([peer], seconds)

    def lose(self, ranks: Sequence[int]) -> None:
        self.fail(
            f"{ranks_in_words(ranks)} ended, or closed the communicator, while rank {self._rank} "
            "was waiting. Look there for the cause"
        )

    def _gone(self, ranks: Sequence[int]) -> list[int]:
        return [rank for rank in ranks if self.window and self.window.has_left(rank)]

    def _keep_waiting(self, late: Sequence[int], seconds: float) -> None:
        if failure := self.listen():
            self.fail(failure)
        if late and seconds > self._timeout:
            self.fail(timed_out(self._rank, self._timeout, ranks_in_words(late)))


def timed_out(rank: int, timeout: float, awaited: str) -> str:
    return (
        f"rank {rank} timed out after {timeout:g} s of waiting for {awaited}. Look there for a "
        "hang or a missing call, or raise the timeout if it is only slow"
    )
