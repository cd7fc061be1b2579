"""Following a measurement over several days, and finding the slow ones."""

import statistics
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import numpy as np

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.links.rail import healthy_level
from allreduce_bench.analysis.links.runs import link_runs
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE
from allreduce_bench.analysis.naming import case_in_words
from allreduce_bench.analysis.series import measured_rows, parameters_of, series_along
from allreduce_bench.results.findings import Finding, Status
from allreduce_bench.results.rows import CollectiveRow, Row, TrainingRow, parse_timestamp

_MIN_DAYS_TO_JUDGE = 3
_MIN_DAYS_TO_DROP_OUTLIERS = 6


@dataclass
class Trend:
    """One measurement's rate over time."""

    name: str
    unit: str
    points: list[tuple[datetime, float]]  # a rate for each launch, in order of time

    @cached_property
    def days(self) -> dict[str, float]:
        """The median rate on each date."""
        by_day = group_by(self.points, lambda point: f"{point[0]:%Y-%m-%d}")
        return {day: statistics.median(rate for _, rate in own) for day, own in by_day.items()}

    @cached_property
    def usual_rate(self) -> float:
        """The rate of the fastest days, even if most days are slower.

        Among many days, a rate counts only if two days in a row reached it, or over a quarter of
        all days did. So a few lucky days do not make the ordinary ones look slow.
        """
        rates = np.array([*self.days.values()])
        if len(rates) >= _MIN_DAYS_TO_DROP_OUTLIERS:
            best_in_a_row = np.minimum(rates[:-1], rates[1:]).max()
            upper_quartile = np.sort(rates)[-1 - len(rates) // 4]
            rates = rates[rates <= max(best_in_a_row, upper_quartile)]
        return healthy_level(rates, DEFAULT_TOLERANCE)

    @property
    def min_rate(self) -> float:
        """The rate below which a day or a launch is slow."""
        return (1 - DEFAULT_TOLERANCE) * self.usual_rate


def find_trends(rows: Sequence[Row], earlier: Sequence[Row] = ()) -> list[Trend]:
    """Return the trends that span two days or more, starting with those that end last.

    `earlier` has the rows of campaigns that were repeated. They do not count on a trend's last day.
    """
    trends = [*_link_trends(rows), *_benchmark_trends(rows, set(map(id, earlier)))]
    trends = [trend for trend in trends if len(trend.days) > 1]
    return sorted(trends, key=lambda trend: max(trend.days), reverse=True)


def slow_day_findings(trends: Sequence[Trend]) -> Iterator[Finding]:
    """Warn about a slow day in the past or a slow last launch; fail if the latest day is slow."""
    for trend in trends:
        if len(trend.days) < _MIN_DAYS_TO_JUDGE:
            continue
        last_day, (_, last_rate) = max(trend.days), trend.points[-1]
        for day, rate in reversed(trend.days.items()):
            if rate < trend.min_rate:
                yield _slow_finding(trend, "fail" if day == last_day else "warn", f"On {day}", rate)
        if last_rate < trend.min_rate <= trend.days[last_day]:
            yield _slow_finding(trend, "warn", "In its last launch", last_rate)


def _slow_finding(trend: Trend, status: Status, occasion: str, rate: float) -> Finding:
    return Finding.against_limit(
        "history",
        f"{occasion}, {trend.name} ran at {rate / trend.usual_rate:.0%} of its usual rate",
        value=rate,
        limit=trend.min_rate,
        unit=trend.unit,
        on_miss=status,
        subject=trend.name,
        expected=trend.usual_rate,
    )


def _benchmark_trends(rows: Sequence[Row], earlier_ids: Set[int]) -> Iterator[Trend]:
    """Yield each series' trend, at the largest of the sizes or rank counts with the most rows."""
    collectives = [r for r in measured_rows(rows, CollectiveRow) if "stage" not in parameters_of(r)]
    for of_one_type, axis, column, unit in (
        (collectives, "size_bytes", "busbw_gb_s", "GB/s"),
        (measured_rows(rows, TrainingRow), "np", "total_img_sec", "img/sec"),
    ):
        # Labels are ignored, as a nightly job may give each run a label of its own.
        for series in series_along(of_one_type, axis, ("label",)):
            point = max(reversed(series.points.values()), key=len)
            dated = [
                (time, r)
                for r in point
                if (time := parse_timestamp(r.timestamp)) and getattr(r, column)
            ]
            last_day = max((time.date() for time, _ in dated), default=None)
            rates = sorted(
                (time, getattr(row, column))
                for time, row in dated
                if time.date() != last_day or id(row) not in earlier_ids
            )
            yield Trend(case_in_words(point[0]), unit, rates)


def _link_trends(rows: Sequence[Row]) -> Iterator[Trend]:
    """Yield the trend of the slowest link, for each kind of links run and each of its rails."""
    trends: dict[str, list[tuple[datetime, float]]] = {}
    for run in link_runs(rows):
        for rail in run.by_rail:
            name = f"the slowest of the {run.kind}" + f", on {rail}" * (len(run.by_rail) > 1)
            if (time := parse_timestamp(run.rows[0].timestamp)) and (
                rate := run.slowest_gb_s(rail)
            ):
                trends.setdefault(name, []).append((time, rate))
    return (Trend(name, "GB/s", sorted(points)) for name, points in trends.items())
