"""How far a rank is in its work, and the messages that name ranks which fell behind."""

import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from allreduce_bench.units import counted

STARTING = "start-up"
# The least timeout of a slow phase: loading TensorFlow or compiling a model is one long step.
SLOW_PHASE_SECONDS = 180.0


class Clock(NamedTuple):
    now: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep


REAL_CLOCK = Clock()


class Position(NamedTuple):
    """A snapshot of one rank's Progress, which the watchdogs send to each other."""

    arrivals: int
    idle_seconds: float
    where: str
    line: str  # the main thread's file and line


class Progress:
    """A rank's phase and last sign of life, for the watchdog. Never set in a timed region."""

    def __init__(
        self,
        on_change: Callable[["Progress"], None] = lambda progress: None,
        clock: Clock = REAL_CLOCK,
    ) -> None:
        self.clock = clock
        self.phase, self.case, self.remark = STARTING, "", ""
        self.is_slow_phase = False
        self.longest_gap = 0.0  # seconds between heartbeats, outside slow phases
        self._arrivals = 0
        self._last_heartbeat = clock.now()
        self._on_change = on_change

    def heartbeat(self) -> None:
        now = self.clock.now()
        if not self.is_slow_phase:
            self.longest_gap = max(self.longest_gap, now - self._last_heartbeat)
        self._last_heartbeat = now

    def count_arrival(self) -> None:
        """Count a point that every rank of the job passes, in the same order."""
        self._arrivals += 1
        self.heartbeat()

    def enter(
        self, phase: str, case: str | None = None, *, slow: bool = False, remark: str = ""
    ) -> None:
        """Begin a phase, of the same case unless one is given. A `slow` one may be long silent."""
        self.heartbeat()
        self.phase, self.is_slow_phase, self.remark = phase, slow, remark
        if case is not None:
            self.case = case
        self._on_change(self)

    @property
    def where(self) -> str:
        return f"{self.phase} of {self.case}" if self.case else self.phase

    @property
    def idle_seconds(self) -> float:
        return self.clock.now() - self._last_heartbeat

    def position(self) -> Position:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""
        return Position(self._arrivals, self.idle_seconds, self.where, line)


def name_ranks(ranks: Iterable[int], hosts: Sequence[str | None]) -> str:
    """Return text such as `ranks 0-3 on node1, rank 4 on node2`."""
    from ClusterShell.RangeSet import RangeSet  # `make gpu-check` runs without it

    by_host: dict[str | None, list[int]] = {}
    for rank in ranks:
        by_host.setdefault(hosts[rank], []).append(rank)
    names = [
        f"{'ranks' if len(group) > 1 else 'rank'} {RangeSet.fromlist(map(str, group))}"
        + (f" on {host}" if host else "")
        for host, group in by_host.items()
    ]
    if len(names) > 8:
        return f"{', '.join(names[:8])} and ranks on {counted(len(names) - 8, 'more host')}"
    return ", ".join(names)


def describe_hang(
    positions: Mapping[int, Position], hosts: Sequence[str | None], outage: str | None = None
) -> str:
    """Return a message that says which ranks hold up the job, given those that answered."""
    furthest = max(positions.values())
    silent = [rank for rank in range(len(hosts)) if rank not in positions]
    late = sorted(rank for rank in positions if positions[rank].arrivals < furthest.arrivals)
    usual_line = statistics.mode(positions[rank].line for rank in sorted(positions))
    elsewhere = sorted(rank for rank in positions if positions[rank].line != usual_line)
    if outage:
        cause = outage
    elif silent:
        cause = (
            f"{name_ranks(silent, hosts)} did not arrive, and did not answer. Look there for a "
            "stopped process, a hung host or a cut link"
        )
    elif late:
        cause = (
            f"{name_ranks(late, hosts)} did not arrive, and {'are' if late[1:] else 'is'} still "
            f"in {positions[late[0]].where}. If that phase is only slow, raise --timeout"
        )
    elif elsewhere:
        cause = (
            f"every rank began the step, but {name_ranks(elsewhere, hosts)} "
            f"{'are' if elsewhere[1:] else 'is'} at {positions[elsewhere[0]].line} and the rest "
            f"are at {usual_line}. If the step is only slow, raise --timeout"
        )
    else:
        cause = (
            "every rank arrived, but the call did not return. Check the network with the "
            "`doctor` and `links` commands; if a step is this slow, raise --timeout"
        )
    return f"no progress for {furthest.idle_seconds:.0f} s during {furthest.where}: {cause}"
