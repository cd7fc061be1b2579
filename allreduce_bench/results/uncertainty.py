"""The three kinds of ±. docs/method.md says what each is for."""

import math
from collections.abc import Sequence

import numpy as np

from allreduce_bench.cases.dtypes import Array

MIN_VALUES_FOR_MEDIAN_INTERVAL = 6
_EACH_TAIL = 0.025


def spread(rates: Sequence[float] | Array) -> float | None:
    """The ± of Horovod and KungFu: 1.96 population standard deviations. Unknown for one rate."""
    return 1.96 * float(np.std(rates)) if len(rates) > 1 else None


def mean_interval(rates: Sequence[float]) -> float | None:
    """Half the width of the mean's 95% interval, by Student's t."""
    if len(rates) < 2:
        return None
    from scipy.special import stdtrit

    error = float(np.std(rates, ddof=1)) / math.sqrt(len(rates))
    return float(stdtrit(len(rates) - 1, 1 - _EACH_TAIL)) * error


def median_interval(values: Sequence[float] | Array) -> tuple[float, float] | None:
    """The order statistics that hold the median with 95% confidence, if there are values enough."""
    count = len(values)
    if count < MIN_VALUES_FOR_MEDIAN_INTERVAL:
        return None
    # The binomial's lower tail. Ranks call this between steps, and scipy takes too long to import.
    below = np.arange(count // 2)
    log_chances = np.cumsum(np.log(np.r_[1, (count - below) / (below + 1)])) - count * math.log(2)
    outside = int(np.searchsorted(np.exp(log_chances).cumsum(), _EACH_TAIL, "right"))
    ordered = np.sort(values)
    return float(ordered[outside - 1]), float(ordered[-outside])
