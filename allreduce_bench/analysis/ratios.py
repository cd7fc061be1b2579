"""Whether one set of launches is slower than another. docs/analysis.md has the method."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import ttest_ind

MIN_LAUNCHES = 3
# Launches of one program differ by up to 2 times, so this much needs no statistics.
PLAIN_FACTOR = 3
SLOWER, FASTER, UNCLEAR = "slower", "faster", "no clear change"
TOO_FEW, TOO_NOISY = "too few launches to say", "too noisy to say"
_ALPHA = 0.05
_LEAST_MARGIN = 1e-6  # files keep six digits
_LARGEST_MARGIN = 20


@dataclass
class Ratio:
    """`old` and `new` hold a logarithm of time per launch. A ratio above 1 is slower."""

    old: list[float]
    new: list[float]
    interval: tuple[float, float] | None = None

    @property
    def ratio(self) -> float:
        return math.exp(math.fsum(self.new) / len(self.new) - math.fsum(self.old) / len(self.old))

    @property
    def verdict(self) -> str:
        ratio, has_few = self.ratio * (1 + _LEAST_MARGIN), self.interval is None
        low, high = self.interval or (0, math.inf)
        if low > 1 or (ratio >= PLAIN_FACTOR and (has_few or min(self.new) > max(self.old))):
            return SLOWER
        if high < 1 or (1 / ratio >= PLAIN_FACTOR and (has_few or max(self.new) < min(self.old))):
            return FASTER
        if has_few:
            return TOO_FEW
        return TOO_NOISY if high >= PLAIN_FACTOR else UNCLEAR


def add_confidence_intervals(family: Sequence[Ratio]) -> None:
    """Give each its interval. They share one 5%, so more of them bring no more false alarms."""
    by_launches: dict[tuple[int, int], list[Ratio]] = {}
    for member in family:
        by_launches.setdefault((len(member.old), len(member.new)), []).append(member)
    for launches, members in by_launches.items():
        if max(launches) < MIN_LAUNCHES:
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # launches may be identical
            sides = [member.new for member in members], [member.old for member in members]
            # Welch's test lets the sides differ in noise. A side with few borrows the other's.
            test = ttest_ind(*sides, axis=1, equal_var=min(launches) < MIN_LAUNCHES)
            low, high = test.confidence_interval(1 - _ALPHA / len(family))
        margins = np.nan_to_num((high - low) / 2).clip(_LEAST_MARGIN, _LARGEST_MARGIN)
        for member, margin in zip(members, margins, strict=True):
            member.interval = (member.ratio * math.exp(-margin), member.ratio * math.exp(margin))
