"""Trials: the launches with which `tune` times or checks one set of environment variables."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from allreduce_bench.job.console import Console, QuietConsole
from allreduce_bench.job.launch import LaunchSettings, launch
from allreduce_bench.job.launch_command import LaunchCommand
from allreduce_bench.results.recording import Outputs, ResultFiles
from allreduce_bench.results.rows import CollectiveRow, ReplayRow, Row, new_run_id
from allreduce_bench.tune.goals import Goal, Times
from allreduce_bench.units import format_clock

_SHUTDOWN_SECONDS = 6  # Ending a launch may take this long.


@dataclass(frozen=True)
class TrialResult:
    times: Times
    seconds: float  # of the whole launch
    exit_code: int = 0
    problem: str | None = None
    rows: Sequence[Row] = ()


class OutOfTime(Exception):
    """The budget ran out before a choice could be proved."""


class TrialFailed(Exception):
    """A trial gave no usable times. `was_tuned` is false if it ran with the present settings."""

    def __init__(self, result: TrialResult, was_tuned: bool = False) -> None:
        super().__init__(result.problem or "no case could be measured")
        self.result, self.was_tuned = result, was_tuned


@dataclass
class TrialRunner:
    """Launches trials one at a time, and ends any that would outlast the budget."""

    launch_command: LaunchCommand
    ranks: int
    timeout: float | None  # for a trial that makes no progress
    deadline: float  # when the budget ends, by time.monotonic()
    console: Console
    folder: Path  # for the rows of labelled trials
    arguments: list[str]  # added to every trial's command line
    campaign: str = field(default_factory=new_run_id)

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic() - _SHUTDOWN_SECONDS

    def say(self, line: str = "") -> None:
        self.console.say(line)

    def log_progress(self, text: str) -> None:
        self.say(f"[at most {format_clock(max(0, self.seconds_left()))} left] {text}")

    def run(
        self,
        goal: Goal,
        settings: Mapping[str, str],
        time_limit: float | None = None,
        to_beat: Times | None = None,
        label: str | None = None,
    ) -> TrialResult:
        """Launch one trial. It stops early if far behind `to_beat`. A `label` saves its rows."""
        is_replay = "replay" in goal.arguments[:1]
        csv = self.folder / ("proof-replay.csv" if is_replay else "proof.csv")
        outputs = Outputs(csv=csv, label=label) if label else Outputs()
        files = ResultFiles("tune", outputs, ReplayRow if is_replay else CollectiveRow, print)
        files.campaign = self.campaign
        job = ["allreduce_bench", *goal.arguments, *self.arguments]
        if to_beat and not goal.is_workload:
            job += ["--to-beat", json.dumps(list(to_beat.items()))]
        console, began = QuietConsole(self.console, goal.name), time.monotonic()
        time_limit = max(0, min(time_limit or self.seconds_left(), self.seconds_left()))
        how = LaunchSettings(self.launch_command, self.ranks, self.timeout, settings, time_limit)
        exit_code, error = launch(job, how, console, files)
        failures = (found.message for found in files.verdicts.findings if found.fails)
        problem = error or next(failures, f"it ended with status {exit_code}")
        times, seconds = goal.times_in(files.rows), time.monotonic() - began
        return TrialResult(times, seconds, exit_code, problem if exit_code else None, files.rows)
