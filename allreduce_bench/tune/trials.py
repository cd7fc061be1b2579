"""Quiet launches under given settings, within a budget."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from allreduce_bench.job.console import Console
from allreduce_bench.job.launch import LaunchSettings, launch
from allreduce_bench.job.launch_command import LaunchCommand
from allreduce_bench.results.recording import Outputs, ResultFiles
from allreduce_bench.results.rows import CollectiveRow, ReplayRow, Row, new_run_id
from allreduce_bench.tune.goals import Goal, Times
from allreduce_bench.units import format_clock

_SECONDS_TO_END = 6  # that ending a launch may take


@dataclass(frozen=True)
class Outcome:
    times: Times
    seconds: float
    exit_code: int = 0
    problem: str | None = None
    rows: Sequence[Row] = ()


class _KeptConsole(Console):
    """Shows a launch's progress after our own, and keeps the rest."""

    def __init__(self, shown: Console, heading: str) -> None:
        self._shown, self._heading = shown, heading
        self._last_line = ""

    def say(self, line: str = "") -> None:
        pass

    def aside(self, line: str) -> None:
        self._last_line = line if line.strip("-= ") else self._last_line

    def error(self, message: str, exit_code: int) -> None:
        pass

    def refer_to_output(self) -> str:
        return f"It said: {self._last_line}"

    def status(self, text: str) -> None:
        self._shown.status(text and f"{self._heading}: {text}")


class Launches:
    def __init__(
        self,
        launch_command: LaunchCommand,
        ranks: int,
        timeout: float | None,
        budget: float,
        console: Console,
    ) -> None:
        self.arguments: list[str] = []  # that every launch gets
        self._launch_command, self._ranks, self._timeout, self._console = (
            launch_command,
            ranks,
            timeout,
            console,
        )
        self._end = time.monotonic() + budget
        self._campaign = new_run_id()

    def seconds_left(self) -> float:
        return self._end - time.monotonic() - _SECONDS_TO_END

    def say(self, line: str = "") -> None:
        self._console.say(line)

    def show(self, text: str) -> None:
        self.say(f"[at most {format_clock(max(0, self.seconds_left()))} left] {text}")

    def run(
        self,
        goal: Goal,
        settings: Mapping[str, str],
        seconds: float | None = None,
        to_beat: Times | None = None,
        saved_as: tuple[Path, str] | None = None,
    ) -> Outcome:
        """`saved_as` is a folder for the rows, and their label."""
        is_replay, outputs = "replay" in goal.arguments[:1], Outputs()
        if saved_as:
            csv = saved_as[0] / ("proof-replay.csv" if is_replay else "proof.csv")
            outputs = Outputs(csv=csv, label=saved_as[1])
        files = ResultFiles("tune", outputs, ReplayRow if is_replay else CollectiveRow, print)
        files.campaign = self._campaign
        job = ["allreduce_bench", *goal.arguments, *self.arguments]
        if to_beat and not goal.is_whole:
            job += ["--to-beat", json.dumps(list(to_beat.items()))]
        console, began = _KeptConsole(self._console, goal.name), time.monotonic()
        time_limit = max(0, min(seconds or self.seconds_left(), self.seconds_left()))
        how = LaunchSettings(self._launch_command, self._ranks, self._timeout, settings, time_limit)
        exit_code, error = launch(job, how, console, files)
        problem = None
        if exit_code:
            failed = (found.message for found in files.verdicts.findings if found.fails)
            problem = error or next(failed, f"it ended with status {exit_code}")
        times = goal.times_in(files.rows)
        return Outcome(times, time.monotonic() - began, exit_code, problem, files.rows)

    def nonconformance(
        self, collective: str, settings: Mapping[str, str], builtin_ops_only: bool, seconds: float
    ) -> str | None:
        """Make the calls of `conformance.py` under these settings, and say what went wrong."""
        arguments = ["tune-check", "--collective", collective]
        arguments += ["--builtin-ops-only"] if builtin_ops_only else []
        return self.run(Goal(collective, arguments), settings, seconds).problem

    def forwarding_commands(self, names: Iterable[str]) -> list[str]:
        return self._launch_command.forwarding_commands(names)
