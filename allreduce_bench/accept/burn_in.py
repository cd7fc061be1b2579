"""The burn-in: one checked all-reduce, repeated for long enough to show stalls and slowdowns."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from allreduce_bench.analysis.row_findings import wrong_result_finding
from allreduce_bench.cases.case import Case
from allreduce_bench.job import Run
from allreduce_bench.measure.runner import Runner
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding
from allreduce_bench.units import time_left

_MIN_ROUNDS, _MIN_STEPS_PER_ROUND = 9, 3
_ROUND_SECONDS = 1.0
_SECONDS_BETWEEN_LINES = 30.0
_MIN_STALL_SECONDS = 2.0
_MIN_SHARE_OF_FIRST_RATE = 0.75


class Round(NamedTuple):
    start: float  # seconds into the burn-in
    seconds: float  # by the wall clock, since a stall may fall between timed steps
    gb_s: float


def burn_in(run: Run, runner: Runner, case: Case, step_seconds: float, seconds: float) -> None:
    """Measure `case` in rounds of about a second until `seconds` have passed, and report on it."""
    steps, rounds = max(_MIN_STEPS_PER_ROUND, int(_ROUND_SECONDS / step_seconds)), list[Round]()
    runner = replace(runner, steps=steps, warmup_steps=1, parameters={"stage": "burn-in"})
    began, elapsed, last_printed = time.monotonic(), 0.0, 0.0
    while elapsed < seconds or len(rounds) < _MIN_ROUNDS:
        row = runner.measure(case, remark=time_left(elapsed, min(1, elapsed / seconds))).row
        run.record(row)
        if row.status == "wrong":
            found = wrong_result_finding(row)
            message = f"after {elapsed:.0f} s of the burn-in, {found.message}"
            run.report(replace(found, check="burn-in", kind="WRONG", detail=message))
            return
        if not row.busbw_gb_s:
            run.report(Finding("burn-in", "unknown", f"the burn-in has no rate: {row.note}"))
            return
        start, elapsed = elapsed, run.world.broadcast(time.monotonic() - began)
        rounds.append(Round(start, elapsed - start, row.busbw_gb_s))
        if elapsed - last_printed > _SECONDS_BETWEEN_LINES:
            last_printed = elapsed
            run.say(f"#   {elapsed:.0f} of {seconds:g} s: {number(row.busbw_gb_s)} GB/s")
    run.report(*judge_rounds(rounds))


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
    # A moving median, so that one slow round neither sets the first rate nor counts as a fall.
    width = max(3, len(rounds) // 20)
    rates = [
        (median(one.gb_s for one in rounds[at : at + width]), rounds[at].start)
        for at in range(0, len(rounds) - width + 1, max(1, width // 3))
    ]
    first, (lowest, when) = rates[0][0], min(rates)
    message = f"A burn-in of {rounds[-1].start + rounds[-1].seconds:.0f} s was correct and steady"
    limit = _MIN_SHARE_OF_FIRST_RATE * first
    found = Finding.against_limit(
        "burn-in", message, value=lowest, limit=limit, unit="GB/s", subject="rate"
    )
    if found.fails:
        fall = f"the rate fell from {number(first)} to {number(lowest)} GB/s"
        yield replace(found, kind="SINKING", detail=f"{fall}, {when:.0f} s into the burn-in")
    elif not stalls:
        yield found
