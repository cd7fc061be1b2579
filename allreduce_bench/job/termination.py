"""Giving rank 0 the time to write a report when a scheduler ends the job with SIGTERM."""

import os
import signal
import threading
import time
from collections.abc import Callable

_GRACE_SECONDS = 20  # Slurm and Kubernetes send SIGKILL after 30.
_EXIT_CODE = 128 + signal.SIGTERM


def finish_on_sigterm(finish: Callable[[], None] | None) -> None:
    """On SIGTERM, call `finish` from a thread and exit. Without one, wait for the rank that has it.

    A Python handler would not run while the main thread is inside a collective. And if the other
    ranks ended at once, their launcher would kill the one that is writing.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    signal.set_wakeup_fd(writer)

    def wait_for_the_signal() -> None:
        while signal.SIGTERM not in os.read(reader, 64):
            pass
        try:
            finish() if finish else time.sleep(_GRACE_SECONDS)
        finally:
            os._exit(_EXIT_CODE)

    threading.Thread(target=wait_for_the_signal, daemon=True).start()
