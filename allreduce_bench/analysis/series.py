"""Grouping rows: launches of one case make a point, and points along a size axis a series."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from allreduce_bench.results.rows import (
    MEASURED_STATUSES,
    THIS_TOOL,
    BenchmarkRow,
    CollectiveRow,
    Row,
    TrainingRow,
)
from allreduce_bench.results.uncertainty import median_interval

R = TypeVar("R", bound=BenchmarkRow)
Settings = Mapping[str, Any]

_SHARED = ("backend", "device", "np", "hosts", "fusion")
# What was asked for. Rows that differ in any of these are never pooled.
CASE_FIELDS: dict[type[Row], tuple[str, ...]] = {
    CollectiveRow: (
        *_SHARED,
        *("algorithm_requested", "buffers", "collective", "workload", "tensors", "dtype", "op"),
        *("in_place", "timing", "size_bytes"),
    ),
    TrainingRow: (
        *_SHARED,
        *("model", "strategy", "optimizer", "workers", "num_ps", "batch_size", "image_size"),
        *("compression", "execution", "data", "phase", "pass_"),
    ),
}
_NAMED_WITH_KEY = {
    "np": "np",
    "hosts": "hosts",
    "fusion": "fusion",
    "tensors": "tensors",
    "workers": "workers",
    "num_ps": "servers",
    "batch_size": "batch",
    "image_size": "image",
    "compression": "compression",
    "phase": "phase",
    "pass_": "pass",
    "size_bytes": "bytes",
}


class Estimate(NamedTuple):
    median: float
    low: float | None
    high: float | None
    launches: int


@dataclass
class Series:
    """Rows that differ only along the axis, and in their launch."""

    settings: Settings
    points: dict[Any, list[Any]]
    name: str = ""


def measured(rows: Iterable[Row], kind: type[R]) -> list[R]:
    return [row for row in rows if isinstance(row, kind) and row.status in MEASURED_STATUSES]


def by_launch(rows: Iterable[R], figure: Callable[[R], float | None]) -> dict[str, float]:
    """One figure per launch, however often a launch's row is repeated."""
    figures: dict[str, list[float]] = {}
    for row in rows:
        if (value := figure(row)) is not None:
            figures.setdefault(row.run_id, []).append(value)
    return {run_id: statistics.median(values) for run_id, values in figures.items()}


def estimate(rows: Iterable[Any], column: str) -> Estimate | None:
    """The median over launches, with the order statistics that hold it with 95% confidence."""
    values = list(by_launch(rows, attrgetter(column)).values())
    if not values:
        return None
    low, high = median_interval(values) or (None, None)
    return Estimate(statistics.median(values), low, high, len(values))


def median_of(rows: Iterable[Any], column: str) -> float:
    """For a column that every measured row has."""
    return statistics.median(by_launch(rows, attrgetter(column)).values())


def group(
    rows: Sequence[R], axis: str, along: Sequence[str] = (), labels: bool = True
) -> list[Series]:
    """Series over `axis`. The fields in `along` change with the axis, so do not part them."""
    if not rows:
        return []
    origin = ("source", "label") if labels else ("source",)
    every = (*origin, *CASE_FIELDS[type(rows[0])])
    names = [name for name in every if name != axis and name not in along]
    key_of, found = attrgetter(*names), {}
    for row in rows:
        key = key_of(row)
        if key not in found:
            found[key] = Series(dict(zip(names, key, strict=True)), {})
        found[key].points.setdefault(getattr(row, axis) or 0, []).append(row)
    series = list(found.values())
    for one, name in zip(series, distinct_names([one.settings for one in series]), strict=True):
        one.name, one.points = name, dict(sorted(one.points.items()))
    return series


def distinct_names(cases: Sequence[Settings]) -> list[str]:
    """For each case its backend, and whichever settings tell it from the others."""
    values: dict[str, set[Any]] = {}
    for case in cases:
        for name, value in case.items():
            values.setdefault(name, set()).add(value)
    varying = {name for name, seen in values.items() if len(seen - {None}) > 1}
    always = {"backend", "buffers", "strategy", "label", "source"}
    return [describe(case, varying | always) for case in cases]


def describe(settings: Settings, names: Iterable[str] | None = None) -> str:
    wanted = set(settings if names is None else names)
    words = []
    for name, value in settings.items():
        if name not in wanted or value is None or value == THIS_TOOL:
            continue
        if name == "in_place":
            words.append("in-place" if value else "out-of-place")
        elif name in ("source", "label"):
            words.append(f"[{value}]")
        else:
            words.append(
                f"{_NAMED_WITH_KEY[name]}={value}" if name in _NAMED_WITH_KEY else str(value)
            )
    return " ".join(words)


def shared_description(series: Sequence[Series]) -> str:
    """The main settings that all of the series have in common."""
    names = ("collective", "model", "np", "hosts", "dtype", "op", "batch_size", "timing")
    first = series[0].settings
    shared = [
        name for name in names if all(s.settings.get(name) == first.get(name) for s in series)
    ]
    return describe({name: first.get(name) for name in shared})


def sweeps(rows: Iterable[Row]) -> list[Series]:
    return group(
        [row for row in measured(rows, CollectiveRow) if row.workload == "sweep"], "size_bytes"
    )


def model_runs(rows: Iterable[Row]) -> list[Series]:
    return group(
        [row for row in measured(rows, CollectiveRow) if row.workload != "sweep"], "size_bytes"
    )


def scaling(rows: Iterable[Row]) -> list[Series]:
    """Training series whose points are rank counts, in rising order of workers."""
    training = measured(rows, TrainingRow)
    series = group(training, "np", along=("workers", "hosts"))
    # One number of ranks spread over hosts in two ways is two cases.
    if any(
        len({(r.hosts, r.workers) for r in point}) > 1
        for s in series
        for point in s.points.values()
    ):
        return group(training, "np")
    return series


def workers_of(point: Sequence[TrainingRow]) -> int:
    return point[0].workers or point[0].np


def efficiency(series: Series, point: Sequence[TrainingRow]) -> float | None:
    """The total rate as a fraction of one worker's times the workers."""
    alone = next((rows for rows in series.points.values() if workers_of(rows) == 1), None)
    if alone is None:
        return None
    return median_of(point, "total_img_sec") / workers_of(point) / median_of(alone, "total_img_sec")
