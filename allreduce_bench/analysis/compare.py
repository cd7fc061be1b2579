"""Judging new results against old ones. The launch is the unit. docs/analysis.md has the method."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.stats import ttest_ind

from allreduce_bench.analysis.series import (
    Series,
    Settings,
    by_launch,
    describe,
    distinct_names,
    group,
    measured,
)
from allreduce_bench.results.rows import THIS_TOOL, BenchmarkRow, CollectiveRow, Row, TrainingRow
from allreduce_bench.units import format_bytes

MIN_LAUNCHES = 3
_ALPHA = 0.05
_LEAST_MARGIN = 1e-6  # files keep six digits
SLOWER, FASTER, UNCLEAR, TOO_FEW = "slower", "faster", "no clear change", "too few launches to say"
ALL_SIZES = "all sizes"


@dataclass
class Change:
    """`old` and `new` hold a logarithm of time per launch. A ratio above 1 is slower."""

    case: str
    size: str
    old: list[float]
    new: list[float]
    interval: tuple[float, float] | None = None

    @property
    def ratio(self) -> float:
        return math.exp(math.fsum(self.new) / len(self.new) - math.fsum(self.old) / len(self.old))

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return TOO_FEW
        return SLOWER if self.interval[0] > 1 else FASTER if self.interval[1] < 1 else UNCLEAR


@dataclass
class Comparison:
    threshold: float
    changes: list[Change] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)

    def is_regression(self, change: Change) -> bool:
        return change.verdict == SLOWER and change.ratio > 1 + self.threshold

    @property
    def regressions(self) -> list[Change]:
        return list(filter(self.is_regression, self.changes))

    @property
    def failed(self) -> bool:
        return bool(self.regressions or self.missing or self.wrong)


def compare(old: Sequence[Row], new: Sequence[Row], threshold: float = 0.1) -> Comparison:
    comparison = Comparison(threshold)
    for kind, axis in ((CollectiveRow, "size_bytes"), (TrainingRow, "np")):
        before, after = (group(measured(rows, kind), axis, labels=False) for rows in (old, new))
        _compare_series(comparison, before, after, axis)
    comparison.wrong = list(
        dict.fromkeys(
            wrong_result(row)
            for row in new
            if isinstance(row, BenchmarkRow) and row.status == "wrong"
        )
    )
    # Each family shares one 5%, so more sizes or backends do not bring more false alarms.
    for is_mean in (False, True):
        family = [change for change in comparison.changes if (change.size == ALL_SIZES) == is_mean]
        _bound(family)
    return comparison


def _bound(family: list[Change]) -> None:
    """Give each change Welch's interval, which lets the two sides differ in noise."""
    by_launches: dict[tuple[int, int], list[Change]] = {}
    for change in family:
        by_launches.setdefault((len(change.old), len(change.new)), []).append(change)
    for launches, changes in by_launches.items():
        if min(launches) < MIN_LAUNCHES:
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # launches may be identical
            sides = [change.new for change in changes], [change.old for change in changes]
            test = ttest_ind(*sides, axis=1, equal_var=False)
            low, high = test.confidence_interval(1 - _ALPHA / len(family))
        margins = np.nan_to_num((high - low) / 2).clip(_LEAST_MARGIN, 20)
        for change, margin in zip(changes, margins, strict=True):
            change.interval = (change.ratio * math.exp(-margin), change.ratio * math.exp(margin))


def wrong_result(row: BenchmarkRow) -> str:
    what = ""
    if isinstance(row, CollectiveRow):
        what = f"{row.collective} {format_bytes(row.size_bytes or 0)} {row.dtype}"
    elif isinstance(row, TrainingRow):
        what = f"{row.model} {row.strategy}"
    return f"{row.backend} {what} np={row.np}" + (f": {row.note}" if row.note else "")


def _compare_series(
    comparison: Comparison, before: list[Series], after: list[Series], axis: str
) -> None:
    names = distinct_names([series.settings for series in [*before, *after]])
    exact = {tuple(series.settings.values()): series for series in after}
    matched: set[int] = set()
    for old, name in zip(before, names, strict=False):
        new = exact.get(tuple(old.settings.values())) or _loose_match(old, after)
        if new is None:
            comparison.missing.append(f"{describe(old.settings)}{_nearest(old, after)}")
            continue
        matched.add(id(new))
        comparison.changes += _changes(name, old, new, axis)
        for found, ours, theirs in ((comparison.missing, old, new), (comparison.added, new, old)):
            if only := [_point_name(at, axis) for at in ours.points if at not in theirs.points]:
                found.append(f"{name} at {', '.join(only)}")
    comparison.added += [describe(new.settings) for new in after if id(new) not in matched]


def _disagreements(a: Settings, b: Settings) -> list[str]:
    """An imported log leaves some settings unknown, and those match anything."""
    unknown = [side for side in (a, b) if side["source"] != THIS_TOOL]
    return [
        name
        for name in a
        if name != "source"
        and a[name] != b[name]
        and all(side[name] is not None for side in unknown)
    ]


def _loose_match(old: Series, after: list[Series]) -> Series | None:
    matches = [new for new in after if not _disagreements(old.settings, new.settings)]
    return matches[0] if len(matches) == 1 else None


def _nearest(old: Series, after: list[Series]) -> str:
    options = [(_disagreements(old.settings, new.settings), new.settings) for new in after]
    names, settings = min(options, key=lambda option: len(option[0]), default=([], {}))
    if options and not names:
        return " (several new cases could be this one)"
    if not 0 < len(names) <= 2:
        return ""
    return f" (the nearest new case has {', '.join(f'{name}={settings[name]}' for name in names)})"


def _changes(name: str, old: Series, new: Series, axis: str) -> Iterator[Change]:
    is_imported = {old.settings["source"], new.settings["source"]} != {THIS_TOOL}

    def log_time(row: Any) -> float:
        if isinstance(row, TrainingRow):
            return -math.log(row.total_img_sec or math.nan)
        # Other tools print means, and a mean against a median would flatter the median.
        return math.log((is_imported and row.time_mean_us) or row.time_us)

    shared = [at for at in old.points if at in new.points]
    sides = [[by_launch(series.points[at], log_time) for at in shared] for series in (old, new)]
    for at, before, after in zip(shared, *sides, strict=True):
        yield Change(name, _point_name(at, axis), list(before.values()), list(after.values()))
    if axis == "size_bytes" and len(shared) > 1:
        old_means, new_means = map(_means_of_whole_launches, sides)
        if old_means and new_means:
            yield Change(name, ALL_SIZES, old_means, new_means)


def _means_of_whole_launches(points: list[dict[str, float]]) -> list[float]:
    whole = [run_id for run_id in points[0] if all(run_id in point for point in points)]
    return [math.fsum(point[run_id] for point in points) / len(points) for run_id in whole]


def _point_name(at: int, axis: str) -> str:
    return format_bytes(at) if axis == "size_bytes" else f"np={at}"
