"""Ending a job that has stopped making progress, and naming the rank that is to blame."""

import math
import os
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

from allreduce_bench.errors import EXIT_JOB_FAILED
from allreduce_bench.host.names import own_host_name
from allreduce_bench.job.console import Console
from allreduce_bench.job.outer_mpirun import kill_mpirun_if_it_hangs
from allreduce_bench.job.roll_call import ANSWER_SECONDS, RollCall
from allreduce_bench.world import World
from allreduce_bench.world.progress import SLOW_PHASE_SECONDS, STARTING, Progress, describe_hang

DEFAULT_TIMEOUT = 300.0
HEARTBEAT_SECONDS = 5.0
_POLL_SECONDS = 0.5
_TIMEOUT_IN_STEPS = 10  # The default timeout is at least this many times the longest step.


class Watchdog(threading.Thread):
    """A thread on every rank that checks `progress` twice a second, on `progress`'s own clock."""

    def __init__(
        self, rank: int, timeout: float | None, progress: Progress, console: Console
    ) -> None:
        super().__init__(daemon=True)
        self._rank, self._timeout, self._console = rank, timeout, console
        self._progress, self._clock = progress, progress.clock
        self._roll_call: RollCall | None = None
        self._hosts: Sequence[str] = ()
        self._stopping = threading.Event()
        self._next_call_at = 0.0
        self._roll_call_lock = threading.Lock()

    def use_roll_call(self, roll_call: RollCall | None, hosts: Sequence[str] = ()) -> None:
        """Start communicating with the other ranks' watchdogs, or stop if given None."""
        with self._roll_call_lock:
            self._roll_call, self._hosts = roll_call, hosts

    def stop(self) -> None:
        self._stopping.set()
        self.join()

    def run(self) -> None:
        """Check progress until stopped. Ranks 0 and 1 also send heartbeats to the supervisor."""
        last_heartbeat = self._clock.now()
        while not self._stopping.wait(_POLL_SECONDS):
            if self._rank < 2 and self._clock.now() - last_heartbeat > HEARTBEAT_SECONDS:
                self._console.send_event("alive")
                last_heartbeat = self._clock.now()
            with self._roll_call_lock:
                self.check_progress()

    def _current_timeout(self) -> float:
        default = max(DEFAULT_TIMEOUT, _TIMEOUT_IN_STEPS * self._progress.longest_gap)
        limit = self._timeout or default
        return max(limit, SLOW_PHASE_SECONDS) if self._progress.is_slow_phase else limit

    def check_progress(self) -> None:
        """Answer other watchdogs, and end the job if no rank has made progress in time."""
        idle, limit = self._progress.idle_seconds, self._current_timeout()
        if not self._roll_call:
            if idle > limit / 2:
                self._send_waiting_event(expired=False)
            if idle > limit:
                self._time_out_without_roll_call()
            return
        if self._roll_call.answer_calls():
            self._postpone_roll_call()
        # Low ranks time out first, so that not every rank of a large job starts a roll call.
        if idle < limit + math.log2(self._rank + 1) or self._clock.now() < self._next_call_at:
            return
        positions = self._roll_call.collect_positions()
        if positions is None or self._progress.idle_seconds < limit:
            self._postpone_roll_call()
        elif min(position.idle_seconds for position in positions.values()) < limit:
            # Others are still working: this rank is a spare, or has finished early.
            self._next_call_at = self._clock.now() + min(limit, ANSWER_SECONDS * 10) / 2
        else:
            message = describe_hang(positions, self._hosts, self._roll_call.outage)
            self._console.error(message, EXIT_JOB_FAILED)
            self._roll_call.close()
            self.end_job()

    def _postpone_roll_call(self) -> None:
        self._next_call_at = self._clock.now() + 3 * ANSWER_SECONDS + len(self._hosts) / 200

    def _send_waiting_event(self, expired: bool) -> None:
        position = self._progress.position()
        self._console.send_event("waiting", rank=self._rank, position=position, expired=expired)

    def _time_out_without_roll_call(self) -> NoReturn:
        """Report where this rank is waiting, as every waiting rank will, and end the job."""
        position = self._progress.position()
        if self._console.supervised:
            self._send_waiting_event(expired=True)
        else:
            clue = "never started" if position.where.startswith(STARTING) else "did not arrive"
            self._console.error(
                f"no progress for {position.idle_seconds:.0f} s during {position.where}: rank "
                f"{self._rank} on {own_host_name()} is waiting at call {position.arrivals}. "
                f"Any rank that prints no such line, or an earlier call, {clue}",
                EXIT_JOB_FAILED,
            )
        self._clock.sleep(ANSWER_SECONDS)  # Let the others report: the first exit kills them.
        self.end_job()

    def end_job(self) -> NoReturn:
        """Exit with a failure, which makes the launcher end the other ranks."""
        if not self._console.supervised:
            kill_mpirun_if_it_hangs()
        exit_now(EXIT_JOB_FAILED)


def exit_now(exit_code: int, world: World | None = None) -> NoReturn:
    """End this rank at once, without waiting for the others; with `world`, abort them too."""
    time.sleep(0.2)  # Some launchers drop output that they have not yet forwarded.
    if world:
        backstop = threading.Timer(5, os._exit, [exit_code])
        backstop.daemon = True
        backstop.start()
        world.abort(exit_code)
    os._exit(exit_code)
