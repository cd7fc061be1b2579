"""The same measurement over several days."""

import statistics
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np

from allreduce_bench.analysis.link_matrix import matrices
from allreduce_bench.analysis.naming import plain_name
from allreduce_bench.analysis.series import Series, group, measured
from allreduce_bench.analysis.slow_links import DEFAULT_TOLERANCE, healthy_level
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
        """Of the good days, however few. Among many, one lucky day does not set it."""
        rates = np.sort([*self.days.values()])
        return healthy_level(rates[:-1] if len(rates) > _FEW_DAYS else rates, DEFAULT_TOLERANCE)


def trends(rows: Sequence[Row]) -> list[Trend]:
    """Those that span two days or more."""
    found = [*_of_benchmarks(rows), *_of_links(rows)]
    return [trend for trend in found if len(trend.days) > 1]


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
    figures = (rate, limit, trend.unit)
    return Finding("history", status, message, None, trend.name, (), *figures, expected=trend.usual)


def _of_benchmarks(rows: Sequence[Row]) -> Iterator[Trend]:
    collectives = [
        row
        for row in measured(rows, CollectiveRow)
        if "stage" not in parse_parameters(row.parameters)
    ]
    # A nightly job may give each run a label of its own.
    for series in group(collectives, "size_bytes", ("label",)):
        yield _trend(series, "busbw_gb_s", "GB/s")
    for series in group(measured(rows, TrainingRow), "np", ("label",)):
        yield _trend(series, "total_img_sec", "img/sec")


def _trend(series: Series, column: str, unit: str) -> Trend:
    """At the largest size, or on the most ranks, of those that the most launches have."""
    point = max(reversed(series.points.values()), key=len)
    dated = ((when(row.timestamp), getattr(row, column)) for row in point)
    points = sorted((time, rate) for time, rate in dated if time and rate)
    return Trend(plain_name(point[0]), unit, points)


def _of_links(rows: Sequence[Row]) -> Iterator[Trend]:
    kinds: dict[str, list[tuple[datetime, float]]] = {}
    for matrix in matrices(rows).values():
        if (time := when(matrix.timestamp)) and not np.isnan(matrix.gb_s).all():
            kinds.setdefault(matrix.kind, []).append((time, float(np.nanmin(matrix.gb_s))))
    for kind, points in kinds.items():
        yield Trend(f"the slowest of the {kind}", "GB/s", sorted(points))
