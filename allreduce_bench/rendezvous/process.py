"""How a rank's process waits for the other ranks, and how it leaves them at exit."""

import atexit
import os
import sys
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
OnWait = Callable[[float], None]  # is given the seconds waited so far, and raises to give up


def poll_until(
    attempt: Callable[[], T | None], on_wait: OnWait | None = None, max_pause: float = 0.05
) -> T:
    """Call `attempt` at growing intervals, and return its first true result."""
    start = time.monotonic()
    while not (result := attempt()):
        waited = time.monotonic() - start
        if on_wait:
            on_wait(waited)
        time.sleep(min(max_pause, 0.0002 + waited / 8))
    return result


def at_rank_exit(
    on_success: Callable[[], None], on_exception: Callable[[], None] = lambda: None
) -> Callable[[], None]:
    """Register an exit handler, and return it for `atexit.unregister`.

    A forked child inherits the handler, but is no rank and would wait for the others for ever, so
    there it does nothing. `on_exception` is called if an uncaught exception is ending the rank.
    """
    rank_pid = os.getpid()

    def handler() -> None:
        if os.getpid() == rank_pid:
            (on_exception if hasattr(sys, "last_value") else on_success)()

    return atexit.register(handler)
