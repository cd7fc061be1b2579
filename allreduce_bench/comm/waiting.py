"""How a rank waits for the others, and how it notices a failure or a timeout meanwhile."""

import ctypes
import math
from collections.abc import Callable, Sequence

from allreduce_bench import native
from allreduce_bench.comm.errors import CommunicatorError, format_ranks
from allreduce_bench.comm.host.window import Window

CHECK_INTERVAL_SECONDS = 0.02  # in the waits that Python runs
AWAKE_SECONDS = 0.001
# A rank may end as soon as it has sent a message, which may then still be on its way.
_DELIVERY_SECONDS = 1.0


class WaitPolicy(ctypes.Structure):
    """The struct of native.h that says how long a wait spins, and when it starts to sleep.

    A long wait periodically calls `check(awaited_rank, seconds_waited)`, which raises to end it.
    """

    _fields_ = (
        ("should_abort", ctypes.c_size_t),
        ("check", ctypes.py_object),
        ("spins", ctypes.c_size_t),
        ("awake_seconds", ctypes.c_double),
    )

    def __init__(self, check: Callable[[int, float], None], spins: int, awake_seconds: float):
        should_abort = native.extension.check_in_python if native.AVAILABLE else 0
        super().__init__(should_abort, check, spins, awake_seconds)


class FailureMonitor:
    """One rank's checks for failures. A failure is permanent, as the ranks are then out of step."""

    def __init__(self, rank: int, timeout: float | None) -> None:
        self.failure: str | None = None
        self.window: Window | None = None
        self.poll_remote_failure: Callable[[], str | None] = lambda: None
        self._rank = rank
        self._first_seen_gone: dict[int, float] = {}
        self.set_timeout(timeout)

    def set_timeout(self, seconds: float | None) -> None:
        self._timeout = seconds or math.inf

    def raise_if_failed(self) -> None:
        if failure := self.failure or (self.window and self.window.read_failure()):
            self._fail(failure)

    def check_shm_wait(self, find_late: Callable[[], Sequence[int]], seconds: float) -> None:
        """Raise if a wait in shared memory should end. `find_late` lists the awaited ranks."""
        gone = [rank for rank in find_late() if self.window and self.window.has_left(rank)]
        self.raise_if_failed()  # only now, because a rank records its failure before it leaves
        if gone := [rank for rank in find_late() if rank in gone]:
            self._fail_on_lost_ranks(gone)
        self._check_remote_failure_and_timeout(find_late(), seconds)

    def check_message_wait(self, peer: int, seconds: float) -> None:
        """Raise if a wait for a message to or from `peer` should end."""
        gone = self.window and self.window.has_left(peer)
        self.raise_if_failed()
        if gone and seconds - self._first_seen_gone.setdefault(peer, seconds) > _DELIVERY_SECONDS:
            self._fail_on_lost_ranks([peer])
        self._check_remote_failure_and_timeout([peer], seconds)

    def _check_remote_failure_and_timeout(self, late: Sequence[int], seconds: float) -> None:
        if failure := self.poll_remote_failure():
            self._fail(failure)
        if late and seconds > self._timeout:
            self._fail(timeout_message(self._rank, self._timeout, format_ranks(late)))

    def _fail_on_lost_ranks(self, ranks: Sequence[int]) -> None:
        self._fail(
            f"{format_ranks(ranks)} ended, or closed the communicator, while rank {self._rank} "
            "was waiting. Look there for the cause"
        )

    def _fail(self, failure: str) -> None:
        self.failure = self.failure or failure
        raise CommunicatorError(self.failure)


def timeout_message(rank: int, timeout: float, awaited: str) -> str:
    return (
        f"rank {rank} timed out after {timeout:g} s of waiting for {awaited}. Look there for a "
        "hang or a missing call, or raise the timeout if it is only slow"
    )
