"""The burn-in: one checked all-reduce, repeated for long enough to show stalls and slowdowns."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np

from allreduce_bench.analysis.row_findings import wrong_result_finding
from allreduce_bench.cases.case import Case
from allreduce_bench.job import Run
from allreduce_bench.measure.checking import CheckedOperation
from allreduce_bench.measure.runner import Runner
from allreduce_bench.measure.stepping import StepTimes, take_steps
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import counted, time_left

_ROUND_SECONDS = 1.0
_WANTED_ROUNDS, _MIN_ROUNDS = 10, 4  # A short burn-in has shorter rounds.
_CALL_SECONDS_PER_CHECK_SECOND = 30  # so that checking takes about 3% of the time
_SECONDS_BETWEEN_LINES = 30.0
_MIN_STALL_SECONDS = 2.0
_MIN_SHARE_OF_FIRST_RATE = 0.75


class Round(NamedTuple):
    start: float  # seconds into the burn-in
    seconds: float  # by the wall clock, since a stall may fall between timed steps
    gb_s: float
    busy_seconds: float = 0.0  # inside collectives


def burn_in(
    run: Run, runner: Runner, case: Case, isolated: StepTimes, seconds: float
) -> list[Finding]:
    """Run `case` back to back for `seconds`, and judge it. `isolated` has its single calls."""
    round_seconds = min(_ROUND_SECONDS, seconds / _WANTED_ROUNDS)
    call_seconds = float(np.median(isolated.slowest))
    check_seconds = max(0.0, isolated.wall_seconds - isolated.slowest.sum()) / isolated.slowest.size
    step_seconds = min(_CALL_SECONDS_PER_CHECK_SECOND * check_seconds, round_seconds)
    case = replace(
        case, timing="pipelined", pipelined_calls=max(1, int(step_seconds / call_seconds))
    )
    runner = replace(runner, parameters={"stage": "burn-in"})
    with runner.prepared(case) as (row, checked):
        if checked and runner.world.size > 1:
            findings = _run_rounds(run, runner, row, checked, round_seconds, seconds)
        else:
            reason = "one rank communicates nothing" if checked else row.note
            findings = [Finding("burn-in", "unknown", f"the burn-in has no rate: {reason}")]
    return findings


def _run_rounds(
    run: Run,
    runner: Runner,
    blank_row: CollectiveRow,
    checked: CheckedOperation,
    round_seconds: float,
    seconds: float,
) -> list[Finding]:
    """Record a row for each round until the time is up or a result is wrong. Judge the rounds."""
    world, rounds = run.world, list[Round]()
    step_seconds = take_steps(checked, 1).wall_seconds
    steps_per_round = max(1, int(round_seconds / step_seconds))
    began, elapsed, last_printed = time.monotonic(), 0.0, 0.0
    while (steps_left := round((seconds - elapsed) / step_seconds)) > 0 or not rounds:
        world.progress.enter("the burn-in", remark=time_left(elapsed, elapsed / seconds))
        steps = take_steps(checked, max(1, min(steps_per_round, steps_left)))
        row = runner.completed_row(blank_row, checked, steps)
        run.record(row)
        if row.status == "wrong":
            found = wrong_result_finding(row)
            message = f"after {elapsed:.0f} s of the burn-in, {found.message}"
            return [replace(found, check="burn-in", kind="WRONG", detail=message)]
        start, elapsed = elapsed, world.broadcast(time.monotonic() - began)
        busy_seconds = float(steps.slowest.sum()) * checked.calls_per_step
        rounds.append(Round(start, elapsed - start, row.busbw_gb_s or 0, busy_seconds))
        step_seconds = (elapsed - start) / steps.slowest.size
        if elapsed - last_printed > _SECONDS_BETWEEN_LINES:
            last_printed = elapsed
            run.say(f"#   {elapsed:.0f} of {seconds:g} s: {number(row.busbw_gb_s)} GB/s")
    return list(judge_rounds(rounds))


def judge_rounds(rounds: Sequence[Round]) -> Iterator[Finding]:
    """Report the worst stall and any lasting fall in the rate, or else a pass."""
    usual = median(one.seconds for one in rounds)
    stalls = [one for one in rounds if one.seconds - usual > max(_MIN_STALL_SECONDS, usual)]
    if stalls:
        worst = max(stalls, key=lambda one: one.seconds)
        message = (
            f"the job stalled for {worst.seconds - usual:.1f} s, {worst.start:.0f} s "
            f"into the burn-in. {len(stalls)} of {len(rounds)} rounds stalled"
        )
        yield Finding("burn-in", "fail", message, kind="STALL", subject="stalls")
    if len(rounds) < _MIN_ROUNDS:
        message = f"the burn-in had {counted(len(rounds), 'round')}, too few to show a fall in rate"
        yield Finding("burn-in", "unknown", message, remedy="Give a longer --duration")
        return
    # A moving median, so that one slow round neither sets the first rate nor counts as a fall.
    width = max(3, len(rounds) // 20)
    rates = [
        (median(one.gb_s for one in rounds[at : at + width]), rounds[at].start)
        for at in range(0, len(rounds) - width + 1, max(1, width // 3))
    ]
    first, (lowest, when) = rates[0][0], min(rates)
    seconds = rounds[-1].start + rounds[-1].seconds
    message = (
        f"A burn-in of {seconds:.0f} s was correct and steady, with "
        f"{sum(one.busy_seconds for one in rounds) / seconds:.0%} of the time inside collectives"
    )
    limit = _MIN_SHARE_OF_FIRST_RATE * first
    found = Finding.against_limit(
        "burn-in", message, value=lowest, limit=limit, unit="GB/s", subject="rate"
    )
    if found.fails:
        fall = f"the rate fell from {number(first)} to {number(lowest)} GB/s"
        yield replace(found, kind="SINKING", detail=f"{fall}, {when:.0f} s into the burn-in")
    elif not stalls:
        yield found
