"""Finding where a run of launches changed speed, when nothing else tells them apart."""

import math

import numpy as np
from scipy.special import stdtrit

from allreduce_bench.analysis.ratios import MIN_LAUNCHES, PLAIN_FACTOR
from allreduce_bench.cases.dtypes import Array

# The chance of dividing launches that are true repeats, over all places and sizes that are tried.
_ALPHA = 0.001
_LEAST_NOISE = 0.01
_FIRST_WINDOW = 16
_LAUNCHES_THAT_SHOW_OUTLIERS = 20
_MORE_THAN_AN_OUTLIER = 1.8  # times slower


def start_of_last_level(log_times: Array, is_baseline: bool) -> int:
    """Return the first launch after the last change of speed, or 0 if there is none.

    `log_times` is indexed [launch, size]. The newest launches are searched first, so that changes
    of long ago do not pass for noise.
    """
    table = np.column_stack([log_times.mean(axis=1), log_times])
    start, width = 0, _FIRST_WINDOW
    while True:
        first = max(start, len(table) - width)
        if shift := _clearest_shift(table[first:], is_baseline):
            start, width = first + shift, _FIRST_WINDOW
        elif first == start:
            return start
        else:
            width *= 2


def _clearest_shift(table: Array, is_baseline: bool) -> int:
    """Return the place that best divides the launches by Student's t, or 0 if none is sure.

    The first column is each launch's mean over the sizes.
    """
    count = len(table)
    if count <= MIN_LAUNCHES:
        return 0
    centred = table - table.mean(axis=0)
    before = np.arange(1, count)[:, None]
    weight = before * (count - before) / count
    shift = -centred.cumsum(axis=0)[:-1] / weight
    variance = ((centred**2).sum(axis=0) - weight * shift**2) / (count - 2)
    t = np.abs(shift) * np.sqrt(weight / np.maximum(variance, _LEAST_NOISE**2))
    t[: MIN_LAUNCHES - 1] = 0
    is_sure = t > -stdtrit(count - 2, _ALPHA / 2 / t.size)
    # One or two odd launches are common, above all at a single size. They need more evidence.
    few = slice(1 - MIN_LAUNCHES, None)
    is_sure[few, 1:] = False
    is_large = shift[few] >= math.log(_MORE_THAN_AN_OUTLIER)
    is_sure[few] &= (before[few] >= _LAUNCHES_THAT_SHOW_OUTLIERS) | is_large
    is_sure[:, 0] |= (np.abs(shift[:, 0]) >= math.log(PLAIN_FACTOR)) & (t[:, 0] > 0)
    # Nor may they make a comparison easier to pass, as a quick one would, or a slow baseline.
    is_sure[few] &= (shift[few] > 0) & (not is_baseline)
    places, columns = np.nonzero(is_sure)
    for index in np.argsort(-t[places, columns]):
        place, column = int(places[index]) + 1, columns[index]
        # A single outlier moves a mean, but not a median.
        medians = np.median(table[place:, column]) - np.median(table[:place, column])
        if medians / shift[place - 1, column] > 0.5:
            return place
    return 0
