"""Change-point detection, for launches that no campaign id or pause divides into campaigns."""

import math

import numpy as np
from scipy.special import stdtrit

from allreduce_bench.analysis.ratios import MIN_LAUNCHES, OBVIOUS_FACTOR
from allreduce_bench.cases.dtypes import Array

# The chance of splitting launches that are true repeats, over all positions and sizes tried.
_ALPHA = 0.001
_MIN_NOISE = 0.01
_FIRST_WINDOW = 16
# One or two slow launches at the end are a change only after this many others, or if this slow.
_MIN_EARLIER_LAUNCHES, _MIN_SLOWDOWN = 20, 1.8


def last_speed_change(log_times: Array, is_baseline: bool) -> int:
    """Return the index of the first launch after the last change of speed, or 0 if there is none.

    `log_times` is indexed [launch, size]. The newest launches are searched first, so that changes
    of long ago are not mistaken for noise.
    """
    table = np.column_stack([log_times.mean(axis=1), log_times])
    start, width = 0, _FIRST_WINDOW
    while True:
        first = max(start, len(table) - width)
        if shift := _best_split(table[first:], is_baseline):
            start, width = first + shift, _FIRST_WINDOW
        elif first == start:
            return start
        else:
            width *= 2


def _best_split(table: Array, is_baseline: bool) -> int:
    """Return the index that best splits the launches by Student's t, or 0 if none is significant.

    `table` has a row for each launch. Its first column is the mean over the sizes.
    """
    count = len(table)
    if count <= MIN_LAUNCHES:
        return 0
    centred = table - table.mean(axis=0)
    before = np.arange(1, count)[:, None]
    weight = before * (count - before) / count
    shift = -centred.cumsum(axis=0)[:-1] / weight
    variance = ((centred**2).sum(axis=0) - weight * shift**2) / (count - 2)
    t = np.abs(shift) * np.sqrt(weight / np.maximum(variance, _MIN_NOISE**2))
    t[: MIN_LAUNCHES - 1] = 0
    is_change = t > -stdtrit(count - 2, _ALPHA / 2 / t.size)
    # One or two outliers are common, above all at one size, so at the end they need more evidence.
    last_few = slice(1 - MIN_LAUNCHES, None)
    is_change[last_few, 1:] = False
    is_large = shift[last_few] >= math.log(_MIN_SLOWDOWN)
    is_change[last_few] &= (before[last_few] >= _MIN_EARLIER_LAUNCHES) | is_large
    is_change[:, 0] |= (np.abs(shift[:, 0]) >= math.log(OBVIOUS_FACTOR)) & (t[:, 0] > 0)
    # They must not make a comparison easier to pass, as fast ones or a slow baseline would.
    is_change[last_few] &= (shift[last_few] > 0) & (not is_baseline)
    places, columns = np.nonzero(is_change)
    for index in np.argsort(-t[places, columns]):
        place, column = int(places[index]) + 1, columns[index]
        # A single outlier moves a mean, but not a median.
        medians = np.median(table[place:, column]) - np.median(table[:place, column])
        if medians / shift[place - 1, column] > 0.5:
            return place
    return 0
