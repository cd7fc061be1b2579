"""Testing whether one set of launches is slower than another. docs/analysis.md has the method."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import ttest_ind

from allreduce_bench.analysis import group_by

MIN_LAUNCHES = 3
# Launches of one program differ by up to 2 times, so a change this large needs no statistics.
OBVIOUS_FACTOR = 3
SLOWER, FASTER, UNCLEAR = "slower", "faster", "no clear change"
TOO_FEW, TOO_NOISY = "too few launches to say", "too noisy to say"
_ALPHA = 0.05
_MIN_MARGIN = 1e-6  # Files keep six digits.
_MAX_MARGIN = 20


@dataclass
class Ratio:
    """New time over old time. `old` and `new` hold the logarithm of each launch's time."""

    old: list[float]
    new: list[float]
    interval: tuple[float, float] | None = None

    @property
    def ratio(self) -> float:
        """The ratio of the geometric means. Above 1, the new launches are slower."""
        return math.exp(math.fsum(self.new) / len(self.new) - math.fsum(self.old) / len(self.old))

    @property
    def verdict(self) -> str:
        """SLOWER, FASTER, UNCLEAR, TOO_FEW or TOO_NOISY, by the interval or an obvious ratio."""
        ratio, has_few = self.ratio * (1 + _MIN_MARGIN), self.interval is None
        low, high = self.interval or (0, math.inf)
        if low > 1 or (ratio >= OBVIOUS_FACTOR and (has_few or min(self.new) > max(self.old))):
            return SLOWER
        if high < 1 or (1 / ratio >= OBVIOUS_FACTOR and (has_few or max(self.new) < min(self.old))):
            return FASTER
        if has_few:
            return TOO_FEW
        return TOO_NOISY if high >= OBVIOUS_FACTOR else UNCLEAR


def add_confidence_intervals(ratios: Sequence[Ratio]) -> None:
    """Set each ratio's interval. Together they have a 5% chance of a false alarm (Bonferroni)."""
    for launches, members in group_by(ratios, lambda r: (len(r.old), len(r.new))).items():
        if max(launches) < MIN_LAUNCHES:
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # Launches may be identical.
            sides = [member.new for member in members], [member.old for member in members]
            # Welch's test lets the variances differ. A side with few launches uses the other's.
            test = ttest_ind(*sides, axis=1, equal_var=min(launches) < MIN_LAUNCHES)
            low, high = test.confidence_interval(1 - _ALPHA / len(ratios))
        margins = np.nan_to_num((high - low) / 2).clip(_MIN_MARGIN, _MAX_MARGIN)
        for member, margin in zip(members, margins, strict=True):
            member.interval = (member.ratio * math.exp(-margin), member.ratio * math.exp(margin))
