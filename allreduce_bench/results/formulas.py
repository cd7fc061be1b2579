"""The formulas for rates and for the three kinds of ±. docs/method.md explains them."""

import math
from collections.abc import Sequence

import numpy as np

from allreduce_bench.cases.collectives import ALLREDUCE, COLLECTIVES
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import GIB

MIN_VALUES_FOR_MEDIAN_INTERVAL = 6
_TAIL_PROBABILITY = 0.025


def equivalent_gib_s(size_bytes: int, ranks: int, time_us: float) -> float:
    """Return KungFu's equivalent data rate of an all-reduce."""
    return 4 * (ranks - 1) * size_bytes / GIB / (time_us * 1e-6)


def fill_rates(row: CollectiveRow) -> None:
    """Set the rates that follow from the row's size and time. A run on one rank has none."""
    if row.np < 2 or not row.time_us or not row.size_bytes:
        return
    row.algbw_gb_s = row.size_bytes / row.time_us / 1e3
    row.busbw_gb_s = row.algbw_gb_s * COLLECTIVES[row.collective].bus_factor(row.np)
    if row.collective == ALLREDUCE.name:
        row.equivalent_gib_s = equivalent_gib_s(row.size_bytes, row.np, row.time_us)


def set_mean_time(row: CollectiveRow, time_us: float) -> None:
    """Set an imported row's time, which is a mean, and its rates. A wrong result gets neither."""
    row.statistic = "mean"
    if row.status != "wrong":
        row.time_us = row.time_mean_us = time_us
        fill_rates(row)


def spread(rates: Sequence[float] | Array) -> float | None:
    """Return Horovod's and KungFu's ±, 1.96 population standard deviations. One rate has none."""
    return 1.96 * float(np.std(rates)) if len(rates) > 1 else None


def mean_interval(rates: Sequence[float]) -> float | None:
    """Return half the width of the mean's 95% confidence interval, by Student's t."""
    if len(rates) < 2:
        return None
    from scipy.special import stdtrit

    error = float(np.std(rates, ddof=1)) / math.sqrt(len(rates))
    return float(stdtrit(len(rates) - 1, 1 - _TAIL_PROBABILITY)) * error


def median_interval(values: Sequence[float] | Array) -> tuple[float, float] | None:
    """Return the median's 95% interval from order statistics, or None for too few values."""
    count = len(values)
    if count < MIN_VALUES_FOR_MEDIAN_INTERVAL:
        return None
    # The binomial's lower tail, without scipy: ranks call this between steps, and it loads slowly.
    below = np.arange(count // 2)
    log_pmf = np.cumsum(np.log(np.r_[1, (count - below) / (below + 1)])) - count * math.log(2)
    outside = int(np.searchsorted(np.exp(log_pmf).cumsum(), _TAIL_PROBABILITY, "right"))
    ordered = np.sort(values)
    return float(ordered[outside - 1]), float(ordered[-outside])
