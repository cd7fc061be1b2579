"""From every rank's interval to the figures of one row."""

import statistics
from collections.abc import Sequence

import numpy as np

from allreduce_bench.results.findings import Finding
from allreduce_bench.results.rows import TrainingRow
from allreduce_bench.results.uncertainty import mean_interval, spread
from model_bench.timing import Interval

_SLOW_FACTOR = 1.25
_SLOW_MARGIN_SECONDS = 0.002
_STEPS_TO_JUDGE = 3


def fill_figures(row: TrainingRow, intervals: Sequence[Interval], is_pass: bool = False) -> None:
    """An iteration's total is the sum of the ranks' own rates."""
    working = [interval for interval in intervals if interval.workers]
    workers = sum(interval.workers for interval in working)
    totals = sum(np.divide(interval.samples, interval.seconds) for interval in working)
    rates = [float(total) / workers for total in np.asarray(totals)]
    row.iters, row.img_sec = len(rates), statistics.fmean(rates)
    if is_pass:
        # A pass is judged whole. Its last iteration may be short, and would widen the spread.
        row.img_sec = sum(sum(s.samples) / sum(s.seconds) for s in working) / workers
        rates = rates[:-1]
    row.total_img_sec = row.img_sec * workers
    # The sum of rates supposes that quick workers go on while the slow ones finish. This does not.
    row.wall_img_sec = sum(sum(s.samples) for s in working) / max(sum(s.seconds) for s in working)
    row.img_sec_1p96sd, row.img_sec_ci95 = spread(rates), mean_interval(rates)
    if length := row.sequence_length:
        row.tokens_sec = length * row.img_sec
        row.tokens_sec_1p96sd = None if row.img_sec_1p96sd is None else length * row.img_sec_1p96sd
    row.step_ms = 1e3 * statistics.fmean(s.mean_step_seconds for s in working)
    if row.data != "synthetic":
        row.input_wait_ms = 1e3 * statistics.fmean(
            statistics.fmean(s.input_seconds) for s in working
        )


def mean_loss(intervals: Sequence[Interval], summed: bool) -> float:
    """Per sample. Where gradients are summed, each rank's loss is its part of the step's mean."""
    losses, samples = (
        np.array([getattr(interval, name) for interval in intervals if interval.workers])
        for name in ("losses", "step_samples")
    )
    weights = samples.sum(axis=0) if summed else samples
    return float((losses * weights).sum() / samples.sum())


def slow_ranks(intervals: Sequence[Interval], hosts: Sequence[str]) -> list[Finding]:
    """Judged by the time to compute gradients: in step, every rank has the slowest one's rate."""
    quartiles = {
        rank: np.percentile(interval.compute_seconds, [25, 50])
        for rank, interval in enumerate(intervals)
        if len(interval.compute_seconds) >= _STEPS_TO_JUDGE
    }
    if not quartiles:
        return []
    usual = statistics.median_low(median for _, median in quartiles.values())
    return [
        Finding.against_limit(
            "ranks",
            f"{rank} on {hosts[rank]} computes a step in {median * 1e3:.1f} ms, against "
            f"the usual {usual * 1e3:.1f} ms",
            kind="SLOW RANK",
            on_miss="warn",
            limit_is_maximum=True,
            subject=f"rank {rank}",
            hosts=(hosts[rank],),
            value=1e3 * float(median),
            limit=1e3 * float(_SLOW_FACTOR * usual + _SLOW_MARGIN_SECONDS),
            unit="ms",
        )
        for rank, (quick, median) in quartiles.items()
        if quick > _SLOW_FACTOR * usual + _SLOW_MARGIN_SECONDS
    ]
