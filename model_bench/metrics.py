"""The rates, loss and slow ranks that follow from every rank's timings."""

from collections.abc import Sequence
from statistics import fmean, median_low

import numpy as np

from allreduce_bench.results.findings import Finding
from allreduce_bench.results.formulas import mean_interval, spread
from allreduce_bench.results.rows import TrainingRow
from model_bench.timing import Interval

_SLOW_FACTOR = 1.25
_SLOW_MARGIN_SECONDS = 0.002
_MIN_STEPS = 3


def fill_metrics(row: TrainingRow, intervals: Sequence[Interval], is_pass: bool = False) -> None:
    """Set the row's rates and step times. An iteration's total is the sum of the ranks' rates."""
    working = [interval for interval in intervals if interval.workers]
    workers = sum(interval.workers for interval in working)
    totals = sum(np.divide(interval.samples, interval.seconds) for interval in working)
    rates = [float(total) / workers for total in np.asarray(totals)]
    row.iters, row.img_sec = len(rates), fmean(rates)
    if is_pass:
        # A pass has one total rate. Its last iteration may be short, and would widen the spread.
        row.img_sec = sum(sum(s.samples) / sum(s.seconds) for s in working) / workers
        rates = rates[:-1]
    row.total_img_sec = row.img_sec * workers
    # Unlike the sum of rates, this does not assume that fast workers go on while slow ones finish.
    row.wall_img_sec = sum(sum(s.samples) for s in working) / max(sum(s.seconds) for s in working)
    row.img_sec_1p96sd, row.img_sec_ci95 = spread(rates), mean_interval(rates)
    if length := row.sequence_length:
        row.tokens_sec = length * row.img_sec
        row.tokens_sec_1p96sd = None if row.img_sec_1p96sd is None else length * row.img_sec_1p96sd
    row.step_ms = 1e3 * fmean(s.mean_step_seconds for s in working)
    if row.data != "synthetic":
        row.input_wait_ms = 1e3 * fmean(fmean(s.input_seconds) for s in working)


def mean_loss(intervals: Sequence[Interval], sums_gradients: bool) -> float:
    """Return the loss per sample. With `sums_gradients`, a rank's loss is its part of the mean."""
    losses, samples = (
        np.array([getattr(interval, name) for interval in intervals if interval.workers])
        for name in ("losses", "step_samples")
    )
    weights = samples.sum(axis=0) if sums_gradients else samples
    return float((losses * weights).sum() / samples.sum())


def find_slow_ranks(intervals: Sequence[Interval], hosts: Sequence[str]) -> list[Finding]:
    """Return a warning for each rank that computes its gradients slower than the others.

    Step times cannot show this, as synchronous ranks all run at the slowest one's rate.
    """
    quartiles = {
        rank: np.percentile(interval.compute_seconds, [25, 50])
        for rank, interval in enumerate(intervals)
        if len(interval.compute_seconds) >= _MIN_STEPS
    }
    if not quartiles:
        return []
    usual = median_low(median for _, median in quartiles.values())
    limit = _SLOW_FACTOR * usual + _SLOW_MARGIN_SECONDS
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
            limit=1e3 * float(limit),
            unit="ms",
        )
        for rank, (lower_quartile, median) in quartiles.items()
        if lower_quartile > limit
    ]
