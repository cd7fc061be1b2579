"""Where a rank is in its work, and the naming of ranks that fell behind."""

import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

STARTING = "start-up"
# Loading TensorFlow or compiling a model is one long silent step, whatever the timeout.
SLOW_PHASE_SECONDS = 180.0


class Clock(NamedTuple):
    now: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep


REAL_CLOCK = Clock()


class Position(NamedTuple):
    arrivals: int
    idle_seconds: float
    where: str
    line: str  # of Python that the main thread is in


class Progress:
    """Written by the rank's main thread, outside timed regions, and read by the watchdog."""

    def __init__(
        self,
        on_change: Callable[["Progress"], None] = lambda progress: None,
        clock: Clock = REAL_CLOCK,
    ) -> None:
        self.clock = clock
        self.phase = STARTING
        self.case = ""
        self.remark = ""
        self.is_slow_phase = False
        self.longest_gap = 0.0
        self._arrivals = 0
        self._last_beat = clock.now()
        self._on_change = on_change

    def beat(self) -> None:
        now = self.clock.now()
        if not self.is_slow_phase:
            self.longest_gap = max(self.longest_gap, now - self._last_beat)
        self._last_beat = now

    def arrive(self) -> None:
        """Count a point that every rank of the job passes, in the same order."""
        self._arrivals += 1
        self.beat()

    def enter(
        self, phase: str, case: str | None = None, *, slow: bool = False, remark: str = ""
    ) -> None:
        self.beat()
        self.phase, self.is_slow_phase, self.remark = phase, slow, remark
        if case is not None:
            self.case = case
        self._on_change(self)

    @property
    def where(self) -> str:
        return f"{self.phase} of {self.case}" if self.case else self.phase

    @property
    def idle_seconds(self) -> float:
        return self.clock.now() - self._last_beat

    def position(self) -> Position:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""
        return Position(self._arrivals, self.idle_seconds, self.where, line)


def name_ranks(ranks: Iterable[int], hosts: Sequence[str | None]) -> str:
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
        return f"{', '.join(names[:8])} and ranks on {len(names) - 8} more hosts"
    return ", ".join(names)


def describe_hang(
    positions: Mapping[int, Position], hosts: Sequence[str | None], outage: str | None = None
) -> str:
    """Say who holds up the job, from the positions of the ranks that could be heard."""
    front = max(positions.values())
    silent = [rank for rank in range(len(hosts)) if rank not in positions]
    late = [rank for rank, position in positions.items() if position.arrivals < front.arrivals]
    usual_line = statistics.mode(positions[rank].line for rank in sorted(positions))
    astray = sorted(rank for rank, position in positions.items() if position.line != usual_line)
    if outage:
        cause = outage
    elif silent:
        cause = (
            f"{name_ranks(silent, hosts)} did not arrive, and did not answer. Look there for a "
            "stopped process, a hung host or a cut link"
        )
    elif late:
        cause = (
            f"{name_ranks(sorted(late), hosts)} did not arrive, and is still in "
            f"{positions[late[0]].where}. If it is only slow, raise --timeout"
        )
    elif astray:
        cause = (
            f"every rank began the step, but {name_ranks(astray, hosts)} is at "
            f"{positions[astray[0]].line} and the rest are at {usual_line}. If the step is only "
            "slow, raise --timeout"
        )
    else:
        cause = (
            "every rank arrived, but the call did not return. Check the network with the "
            "`doctor` and `links` commands; if a step is this slow, raise --timeout"
        )
    return f"no progress for {front.idle_seconds:.0f} s during {front.where}: {cause}"
