"""The same measurement over several days."""

import statistics
from collections.abc import Iterator, Sequence, Set
from datetime import datetime
from typing import NamedTuple

import numpy as np

from allreduce_bench.analysis.links.matrix import link_runs
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE, healthy_level
from allreduce_bench.analysis.naming import plain_name
from allreduce_bench.analysis.series import Series, group, measured
from allreduce_bench.results.findings import Finding, Status
from allreduce_bench.results.parameters import parse_parameters
from allreduce_bench.results.rows import CollectiveRow, Row, TrainingRow
from allreduce_bench.results.timestamps import when

_LEAST_DAYS_TO_JUDGE = 3
_FEW_DAYS = 5


class Trend(NamedTuple):
    name: str
    unit: str
    points: list[tuple[datetime, float]]  # a rate for each launch, in order of time

    @property
    def days(self) -> dict[str, float]:
        rates: dict[str, list[float]] = {}
        for time, rate in self.points:
            rates.setdefault(f"{time:%Y-%m-%d}", []).append(rate)
        return {day: statistics.median(of_day) for day, of_day in rates.items()}

    @property
    def usual(self) -> float:
        """Return the rate of the fastest days, even if most days are slower.

        Among many days, a rate counts only if two days in a row reached it, or over a quarter of
        all days did. So a few lucky days do not make the ordinary ones look slow.
        """
        rates = np.array([*self.days.values()])
        if len(rates) <= _FEW_DAYS:
            return healthy_level(rates, DEFAULT_TOLERANCE)
        in_a_row = np.minimum(rates[:-1], rates[1:]).max()
        often = np.sort(rates)[-1 - len(rates) // 4]
        return healthy_level(rates[rates <= max(in_a_row, often)], DEFAULT_TOLERANCE)


def trends(rows: Sequence[Row], earlier: Sequence[Row] = ()) -> list[Trend]:
    """Return the trends that span two days or more, with those that end last at the front.

    The rows in `earlier` are of campaigns that have been repeated. They do not count on a last day.
    """
    found = [*_of_links(rows), *_of_benchmarks(rows, set(map(id, earlier)))]
    lasting = [trend for trend in found if len(trend.days) > 1]
    return sorted(lasting, key=lambda trend: max(trend.days), reverse=True)


def bad_days(found: Sequence[Trend]) -> Iterator[Finding]:
    """One that is over is a warning. If it is the last, the cluster is still slow."""
    for trend in found:
        days, limit = trend.days, (1 - DEFAULT_TOLERANCE) * trend.usual
        if len(days) < _LEAST_DAYS_TO_JUDGE:
            continue
        last, (_, last_rate) = max(days), trend.points[-1]
        for day, rate in reversed(days.items()):
            if rate < limit:
                yield _slow(trend, "fail" if day == last else "warn", f"On {day}", rate, limit)
        if last_rate < limit <= days[last]:
            yield _slow(trend, "warn", "In its last launch", last_rate, limit)


def _slow(trend: Trend, status: Status, time: str, rate: float, limit: float) -> Finding:
    message = f"{time}, {trend.name} ran at {rate / trend.usual:.0%} of its usual rate"
    return Finding.against_limit(
        "history",
        message,
        value=rate,
        limit=limit,
        unit=trend.unit,
        on_miss=status,
        subject=trend.name,
        expected=trend.usual,
    )


def _of_benchmarks(rows: Sequence[Row], earlier: Set[int]) -> Iterator[Trend]:
    collectives = [
        row
        for row in measured(rows, CollectiveRow)
        if "stage" not in parse_parameters(row.parameters)
    ]
    # A nightly job may give each run a label of its own.
    for series in group(collectives, "size_bytes", ("label",)):
        yield _trend(series, "busbw_gb_s", "GB/s", earlier)
    for series in group(measured(rows, TrainingRow), "np", ("label",)):
        yield _trend(series, "total_img_sec", "img/sec", earlier)


def _trend(series: Series, column: str, unit: str, earlier: Set[int]) -> Trend:
    """At the largest size, or on the most ranks, of those that the most launches have."""
    point = max(reversed(series.points.values()), key=len)
    dated = [(time, row) for row in point if (time := when(row.timestamp)) and getattr(row, column)]
    last_day = max((time.date() for time, _ in dated), default=None)
    points = sorted(
        (time, getattr(row, column))
        for time, row in dated
        if time.date() != last_day or id(row) not in earlier
    )
    return Trend(plain_name(point[0]), unit, points)


def _of_links(rows: Sequence[Row]) -> Iterator[Trend]:
    kinds: dict[str, list[tuple[datetime, float]]] = {}
    for run in link_runs(rows):
        if (time := when(run.rows[0].timestamp)) and (slowest := run.slowest_gb_s()):
            kinds.setdefault(run.kind, []).append((time, slowest))
    for kind, points in kinds.items():
        yield Trend(f"the slowest of the {kind}", "GB/s", sorted(points))
