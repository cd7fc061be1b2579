"""Grouping rows: launches of one case make a point, and points along a size axis a series."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from allreduce_bench.analysis.naming import Settings, describe, distinct_names
from allreduce_bench.results.parameters import format_parameters, parse_parameters
from allreduce_bench.results.rows import (
    MEASURED_STATUSES,
    BenchmarkRow,
    CollectiveRow,
    ReplayRow,
    Row,
    TrainingRow,
)
from allreduce_bench.results.uncertainty import median_interval
from allreduce_bench.units import counted

R = TypeVar("R", bound=BenchmarkRow)

_SHARED = ("backend", "device", "np", "hosts", "fusion")
# What was asked for. Rows that differ in any of these, or in `parameters`, are never pooled.
CASE_FIELDS: dict[type[Row], tuple[str, ...]] = {
    CollectiveRow: (
        *_SHARED,
        *("algorithm_requested", "buffers", "collective", "workload", "tensors", "dtype", "op"),
        *("in_place", "timing", "groups", "group", "size_bytes"),
    ),
    TrainingRow: (
        *_SHARED,
        *("model", "strategy", "optimizer", "workers", "num_ps", "batch_size", "image_size"),
        *("compression", "execution", "data", "phase", "pass_"),
        *("framework", "sequence_length", "precision"),
    ),
    ReplayRow: (
        *_SHARED,
        *("trace", "collective", "dtype", "group_size", "trace_group_size", "calls", "size_bytes"),
    ),
}
# What a training run chooses for itself from its ranks and hosts. A fusion size that was asked for
# is among the parameters.
_FOLLOW_THE_RANKS = (
    *("workers", "hosts", "fusion", "threads", "cores", "OMP_NUM_THREADS"),
    *("OMPI_MCA_mpi_yield_when_idle", "MPIR_CVAR_ENABLE_HEAVY_YIELD"),
    *("OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_btl_tcp_if_include", "NCCL_SOCKET_IFNAME"),
)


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
    alone: list[Any] | None = None  # in training, the point of one worker


def measured(rows: Iterable[Row], kind: type[R]) -> list[R]:
    return [row for row in rows if isinstance(row, kind) and is_measured(row)]


def is_measured(row: BenchmarkRow) -> bool:
    # An unchecked replay is a dry run, which measures nothing.
    return row.status in (("ok",) if isinstance(row, ReplayRow) else MEASURED_STATUSES)


def log_time(row: Any, prefers_mean: bool = False) -> float:
    """Return the logarithm of a measured row's time. In training that is the time of a sample."""
    if isinstance(row, TrainingRow):
        return -math.log(row.total_img_sec or math.nan)
    return math.log((prefers_mean and getattr(row, "time_mean_us", None)) or row.time_us)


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


def group(rows: Sequence[R], axis: str, along: Sequence[str] = ()) -> list[Series]:
    """Series over `axis`. The columns and parameters in `along` change with it, so part nothing."""
    if not rows:
        return []
    every = ("source", "label", *CASE_FIELDS[type(rows[0])], "parameters")
    names = [name for name in every if name != axis and name not in along]
    key_of = attrgetter(*names)
    found: dict[tuple[Any, ...], Series] = {}
    for row in rows:
        *columns, parameters = key_of(row)
        key = (*columns, _without(parameters, along))
        if key not in found:
            found[key] = Series(dict(zip(names, key, strict=True)), {})
        found[key].points.setdefault(getattr(row, axis) or 0, []).append(row)
    series = list(found.values())
    for one in series:
        one.points = dict(sorted(one.points.items()))
    return _named(series)


@lru_cache(4096)
def _without(parameters: str | None, names: Sequence[str]) -> str | None:
    kept = {name: v for name, v in parse_parameters(parameters).items() if name not in names}
    return format_parameters(kept)


def _named(series: list[Series]) -> list[Series]:
    for one, name in zip(series, distinct_names([one.settings for one in series]), strict=True):
        one.name = name
    return series


def shared_description(series: Sequence[Series]) -> str:
    """The main settings that all of the series have in common."""
    names = (
        "collective",
        "model",
        "trace",
        "np",
        "hosts",
        "size_bytes",
        "dtype",
        "op",
        "batch_size",
        "sequence_length",
        "timing",
    )
    first = series[0].settings
    shared = [
        name for name in names if all(s.settings.get(name) == first.get(name) for s in series)
    ]
    return describe({name: first.get(name) for name in shared})


def sweeps(rows: Iterable[Row]) -> list[Series]:
    sized = (row for row in measured(rows, CollectiveRow) if row.size_bytes)
    return group([row for row in sized if row.workload == "sweep"], "size_bytes")


def barriers(rows: Iterable[Row]) -> list[Series]:
    return group([row for row in measured(rows, CollectiveRow) if not row.size_bytes], "size_bytes")


def by_ranks(rows: Iterable[Row]) -> list[Series]:
    """Series along rank counts. Of a sweep, the largest size that the most counts have."""
    along = tuple(name for name in _FOLLOW_THE_RANKS if name != "fusion")
    chosen: dict[tuple[object, ...], Series] = {}
    every = group(measured(rows, CollectiveRow), "np", along)
    for series in sorted(every, key=lambda s: (len(s.points), s.settings["size_bytes"] or 0)):
        chosen[tuple(value for name, value in series.settings.items() if name != "size_bytes")] = (
            series
        )
    found = []
    for series in chosen.values():
        members = [row for point in series.points.values() for row in point]
        is_plain = all(
            len({(r.hosts, r.parameters) for r in p}) == 1 for p in series.points.values()
        )
        found += [series] if is_plain else group(members, "np")
    return _named(found)


def model_runs(rows: Iterable[Row]) -> list[Series]:
    return group(
        [row for row in measured(rows, CollectiveRow) if row.workload != "sweep"], "size_bytes"
    )


def scaling(rows: Iterable[Row]) -> list[Series]:
    """Training series whose points are rank counts, in rising order of workers."""
    found = []
    for series in group(measured(rows, TrainingRow), "np", _FOLLOW_THE_RANKS):
        points = list(series.points.values())
        alone = next((point for point in points if workers_of(point) == 1), None)
        parts = [series]
        if not all(map(_is_one_experiment, points)):
            # Such as one number of ranks spread over hosts in two ways.
            parts = group([row for point in points for row in point], "np")
        for part in parts:
            own = (point for point in part.points.values() if workers_of(point) == 1)
            part.alone = next(own, alone if alone and _is_one_experiment(alone) else None)
        found += parts
    return _named(found)


def _is_one_experiment(point: Sequence[TrainingRow]) -> bool:
    return len({(row.hosts, row.workers, row.fusion, row.parameters) for row in point}) == 1


def workers_of(point: Sequence[TrainingRow]) -> int:
    return point[0].workers or point[0].np


def efficiency(series: Series, point: Sequence[TrainingRow]) -> float | None:
    """The total rate as a fraction of one worker's times the workers."""
    if series.alone is None:
        return None
    ideal = workers_of(point) * median_of(series.alone, "total_img_sec")
    return median_of(point, "total_img_sec") / ideal


def fewer_threads(series: Series, point: Sequence[TrainingRow]) -> str | None:
    """Ranks of one host divide its cores, and `efficiency` counts that as a loss."""
    if series.alone is None:
        return None
    here, alone = (
        parse_parameters(p[0].parameters).get("threads", "") for p in (point, series.alone)
    )
    if not (here.isdecimal() and alone.isdecimal() and int(here) < int(alone)):
        return None
    return (
        f"each of {workers_of(point)} workers had {counted(int(here), 'thread')}, and the single "
        f"worker had {alone}. That alone can cut the efficiency to {int(here) / int(alone):.0%}; "
        "--explain measures what communication costs"
    )
