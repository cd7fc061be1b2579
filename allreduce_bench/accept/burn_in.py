"""The same checked all-reduce for a long time, to catch what a short one does not show."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from allreduce_bench.analysis.gates import wrong_result
from allreduce_bench.cases.case import Case
from allreduce_bench.job import Run
from allreduce_bench.measure.runner import Runner
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding
from allreduce_bench.units import time_left

_LEAST_ROUNDS = 9
_LEAST_STEPS = 3
_ROUND_SECONDS = 1.0
_SECONDS_BETWEEN_LINES = 30.0
_LEAST_STALL_SECONDS = 2.0
_SINKS_TO = 0.75


class Round(NamedTuple):
    began: float  # seconds into the burn-in
    seconds: float  # by the wall clock, since a stall may fall between timed steps
    gb_s: float


def burn_in(run: Run, runner: Runner, case: Case, step_seconds: float, seconds: float) -> None:
    world, rounds = run.world, list[Round]()
    steps = max(_LEAST_STEPS, int(_ROUND_SECONDS / step_seconds))
    runner = replace(runner, steps=steps, warmup_steps=1, parameters={"stage": "burn-in"})
    start, elapsed, printed = time.monotonic(), 0.0, 0.0
    while elapsed < seconds or len(rounds) < _LEAST_ROUNDS:
        row = runner.measure(case, remark=time_left(elapsed, min(1, elapsed / seconds))).row
        run.record(row)
        if row.status == "wrong":
            found = wrong_result(row)
            message = f"after {elapsed:.0f} s of the burn-in, {found.message}"
            run.report(replace(found, check="burn-in", kind="WRONG", detail=message))
            return
        if not row.busbw_gb_s:
            run.report(Finding("burn-in", "unknown", f"the burn-in has no rate: {row.note}"))
            return
        began, elapsed = elapsed, world.broadcast(time.monotonic() - start)
        rounds.append(Round(began, elapsed - began, row.busbw_gb_s))
        if elapsed - printed > _SECONDS_BETWEEN_LINES:
            printed = elapsed
            run.say(f"#   {elapsed:.0f} of {seconds:g} s: {number(row.busbw_gb_s)} GB/s")
    run.report(*judge(rounds))


def judge(rounds: Sequence[Round]) -> Iterator[Finding]:
    usual = statistics.median(one.seconds for one in rounds)
    stalls = [one for one in rounds if one.seconds - usual > max(_LEAST_STALL_SECONDS, usual)]
    if stalls:
        worst = max(stalls, key=lambda one: one.seconds)
        message = (
            f"the job stood still for {worst.seconds - usual:.1f} s, {worst.began:.0f} s "
            f"into the burn-in. {len(stalls)} of {len(rounds)} rounds stalled"
        )
        yield Finding("burn-in", "fail", message, kind="STALL", subject="stalls")
    # Medians over a few rounds, so that one slow round is neither the start nor a sinking.
    width = max(3, len(rounds) // 20)
    levels = [
        (statistics.median(one.gb_s for one in rounds[at : at + width]), rounds[at].began)
        for at in range(0, len(rounds) - width + 1, max(1, width // 3))
    ]
    first, (lowest, when) = levels[0][0], min(levels)
    message = f"A burn-in of {rounds[-1].began + rounds[-1].seconds:.0f} s was right and steady"
    found = Finding.against_limit(
        "burn-in", message, value=lowest, limit=_SINKS_TO * first, unit="GB/s", subject="rate"
    )
    if found.fails:
        fall = f"the rate fell from {number(first)} to {number(lowest)} GB/s"
        yield replace(found, kind="SINKING", detail=f"{fall}, {when:.0f} s into the burn-in")
    elif not stalls:
        yield found
