"""Ends a job that has stopped making progress, and says who held it up."""

import math
import os
import socket
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

from allreduce_bench.errors import EXIT_JOB_FAILED
from allreduce_bench.job.console import Console
from allreduce_bench.job.outer_mpirun import make_sure_mpirun_ends
from allreduce_bench.job.roll_call import ANSWER_SECONDS, RollCall
from allreduce_bench.world import World
from allreduce_bench.world.progress import (
    SLOW_PHASE_SECONDS,
    STARTING,
    Progress,
    describe_hang,
)

DEFAULT_TIMEOUT = 300.0
HEARTBEAT_SECONDS = 5.0
_POLL_SECONDS = 0.5
_GAPS_BEFORE_TIMEOUT = 10


class Watchdog(threading.Thread):
    """A thread on every rank, asleep but for two looks a second. It keeps `progress`'s clock."""

    def __init__(
        self, rank: int, timeout: float | None, progress: Progress, console: Console
    ) -> None:
        super().__init__(daemon=True)
        self._rank = rank
        self._timeout = timeout
        self._progress = progress
        self._clock = progress.clock
        self._console = console
        self._roll_call: RollCall | None = None
        self._hosts: Sequence[str] = ()
        self._stopping = threading.Event()
        self._quiet_until = 0.0
        self._roll_call_lock = threading.Lock()

    def connect(self, roll_call: RollCall | None, hosts: Sequence[str] = ()) -> None:
        """Start, or with None stop, talking to the other watchdogs."""
        with self._roll_call_lock:
            self._roll_call, self._hosts = roll_call, hosts

    def stop(self) -> None:
        self._stopping.set()
        self.join()

    def run(self) -> None:
        last_heartbeat = self._clock.now()
        while not self._stopping.wait(_POLL_SECONDS):
            if self._rank < 2 and self._clock.now() - last_heartbeat > HEARTBEAT_SECONDS:
                self._console.event("alive")
                last_heartbeat = self._clock.now()
            with self._roll_call_lock:
                self.look()

    def _limit(self) -> float:
        limit = self._timeout or max(
            DEFAULT_TIMEOUT, _GAPS_BEFORE_TIMEOUT * self._progress.longest_gap
        )
        return max(limit, SLOW_PHASE_SECONDS) if self._progress.is_slow_phase else limit

    def look(self) -> None:
        idle, limit = self._progress.idle_seconds, self._limit()
        if not self._roll_call:
            if idle > limit / 2:
                self._report_waiting(expired=False)
            if idle > limit:
                self._give_up_alone()
            return
        if self._roll_call.answer():
            self._hold_off()
        # Low ranks call first, so that a large job does not call from every rank at once.
        if idle < limit + math.log2(self._rank + 1) or self._clock.now() < self._quiet_until:
            return
        positions = self._roll_call.call()
        if positions is None or self._progress.idle_seconds < limit:
            self._hold_off()
        elif min(position.idle_seconds for position in positions.values()) < limit:
            # Others are still working: this rank is a spare, or has finished early.
            self._quiet_until = self._clock.now() + min(limit, ANSWER_SECONDS * 10) / 2
        else:
            message = describe_hang(positions, self._hosts, self._roll_call.outage)
            self._console.error(message, EXIT_JOB_FAILED)
            self._roll_call.close()
            self.end_job()

    def _hold_off(self) -> None:
        self._quiet_until = self._clock.now() + 3 * ANSWER_SECONDS + len(self._hosts) / 200

    def _report_waiting(self, expired: bool) -> None:
        position = self._progress.position()
        self._console.event("waiting", rank=self._rank, position=position, expired=expired)

    def _give_up_alone(self) -> NoReturn:
        """With no way to ask the others, every waiting rank says where it is."""
        position = self._progress.position()
        if self._console.supervised:
            self._report_waiting(expired=True)
        else:
            clue = "never started" if position.where.startswith(STARTING) else "did not arrive"
            self._console.error(
                f"no progress for {position.idle_seconds:.0f} s during {position.where}: rank "
                f"{self._rank} on {socket.gethostname()} is waiting at call {position.arrivals}. "
                f"A rank with no such line, or an earlier call, {clue}",
                EXIT_JOB_FAILED,
            )
        self._clock.sleep(ANSWER_SECONDS)  # the first rank to leave takes the others with it
        self.end_job()

    def end_job(self) -> NoReturn:
        if not self._console.supervised:
            make_sure_mpirun_ends()
        exit_now(EXIT_JOB_FAILED)


def exit_now(exit_code: int, world: World | None = None) -> NoReturn:
    """End this rank at once, without waiting for the others; with `world`, end them too."""
    time.sleep(0.2)  # some launchers drop what they have not yet passed on
    if world:
        backstop = threading.Timer(5, os._exit, [exit_code])
        backstop.daemon = True
        backstop.start()
        world.abort(exit_code)
    os._exit(exit_code)
