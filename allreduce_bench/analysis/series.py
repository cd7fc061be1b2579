"""Grouping rows. The launches of one case make a point, and the points along an axis a series."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Generic, Literal, NamedTuple, TypeVar

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.naming import (
    PATTERN_FIELDS,
    CaseSettings,
    distinct_names,
    format_settings,
)
from allreduce_bench.cases.yielding import YIELD_SETTINGS
from allreduce_bench.results.formulas import MIN_VALUES_FOR_MEDIAN_INTERVAL, median_interval
from allreduce_bench.results.rows import (
    MEASURED_STATUSES,
    BenchmarkRow,
    CollectiveRow,
    ReplayRow,
    Row,
    TrainingRow,
    format_parameters,
    parse_parameters,
)

R = TypeVar("R", bound=BenchmarkRow)

_COMMON_FIELDS = ("backend", "device", "np", "hosts", "fusion")
# The columns that define a case. Rows that differ in these or in `parameters` are never pooled.
CASE_FIELDS: dict[type[Row], tuple[str, ...]] = {
    CollectiveRow: (
        *_COMMON_FIELDS,
        *("algorithm_requested", "buffers", "collective", "workload", "tensors", "dtype", "op"),
        *("in_place", "timing", "groups", "group", *PATTERN_FIELDS, "size_bytes"),
    ),
    TrainingRow: (
        *_COMMON_FIELDS,
        *("model", "strategy", "optimizer", "workers", "num_ps", "batch_size", "image_size"),
        *("compression", "execution", "data", "phase", "pass_"),
        *("framework", "sequence_length", "precision"),
    ),
    ReplayRow: (
        *_COMMON_FIELDS,
        *("trace", "collective", "dtype", "group_size", "trace_group_size", "calls", "size_bytes"),
        *("layout", "dimension", "group_stride"),
    ),
}
# The columns and parameters that a run derives from its ranks and hosts.
_DERIVED_FROM_RANKS = (
    *("workers", "hosts", "threads", "cores", "OMP_NUM_THREADS"),
    *(name for settings in YIELD_SETTINGS.values() for name in settings),
    *("OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_btl_tcp_if_include", "NCCL_SOCKET_IFNAME"),
)


class Estimate(NamedTuple):
    """A median over launches, and its 95% confidence interval if there are enough launches."""

    median: float
    low: float | None
    high: float | None
    launches: int


@dataclass
class Series(Generic[R]):
    """Rows that differ only in their launch and along one axis, which is size or rank count."""

    settings: CaseSettings
    points: dict[int, list[R]]  # in rising order along the axis
    name: str = ""
    single_worker: list[R] | None = None  # in training, the point that scaling is measured from

    @property
    def first(self) -> R:
        """The first row, from which the shared settings can be read with their types."""
        return next(iter(self.points.values()))[0]

    def rows(self) -> list[R]:
        return [row for point in self.points.values() for row in point]

    def by_hosts(self) -> "dict[str, Series[R]]":
        """Return a series for each host or pair that the rows name, as imported rows may."""
        return self._split(lambda row: isinstance(row, CollectiveRow) and row.surveyed_hosts())

    def by_launch(self) -> "dict[str, Series[R]]":
        """Return a series for each run id, in the order of the file."""
        return self._split(lambda row: row.run_id)

    def _split(self, name_of: Callable[[R], str | Literal[False] | None]) -> "dict[str, Series[R]]":
        found: dict[str, Series[R]] = {}
        for at, point in self.points.items():
            for row in point:
                if name := name_of(row):
                    series = found.setdefault(name, Series(self.settings, {}))
                    series.points.setdefault(at, []).append(row)
        return found

    def has_too_few_launches(self) -> bool:
        """Return whether any point has too few launches for a confidence interval."""
        fewest = min(len({row.run_id for row in point}) for point in self.points.values())
        return fewest < MIN_VALUES_FOR_MEDIAN_INTERVAL


def is_measured(row: BenchmarkRow) -> bool:
    # An unchecked replay is a dry run, which measures nothing.
    return row.status in (("ok",) if isinstance(row, ReplayRow) else MEASURED_STATUSES)


def measured_rows(rows: Iterable[Row], row_type: type[R]) -> list[R]:
    return [row for row in rows if isinstance(row, row_type) and is_measured(row)]


def wrong_rows(rows: Iterable[Row], row_type: type[R]) -> list[R]:
    return [row for row in rows if isinstance(row, row_type) and row.status == "wrong"]


def parameters_of(row: Row) -> Mapping[str, str]:
    return parse_parameters(getattr(row, "parameters", None))


def log_time(row: BenchmarkRow, prefers_mean: bool = False) -> float:
    """Return the logarithm of a measured row's time. In training that is the time per sample."""
    if isinstance(row, TrainingRow):
        return -math.log(row.total_img_sec or math.nan)
    mean_us = getattr(row, "time_mean_us", None) if prefers_mean else None
    return math.log(mean_us or getattr(row, "time_us", math.nan))


def value_by_launch(rows: Iterable[R], value_of: Callable[[R], float | None]) -> dict[str, float]:
    """Return one value for each run id: the median, if a launch has several rows."""
    values: dict[str, list[float]] = {}
    for row in rows:
        if (value := value_of(row)) is not None:
            values.setdefault(row.run_id, []).append(value)
    return {run_id: statistics.median(repeats) for run_id, repeats in values.items()}


def estimate(rows: Iterable[BenchmarkRow], column: str) -> Estimate | None:
    """Return a column's median over launches with its interval, or None if no row has a value."""
    values = list(value_by_launch(rows, attrgetter(column)).values())
    if not values:
        return None
    low, high = median_interval(values) or (None, None)
    return Estimate(statistics.median(values), low, high, len(values))


def median_of(rows: Iterable[BenchmarkRow], column: str) -> float:
    """Return the median over launches of a column that every measured row has."""
    return statistics.median(value_by_launch(rows, attrgetter(column)).values())


def series_along(rows: Sequence[R], axis: str, ignored: Sequence[str] = ()) -> list[Series[R]]:
    """Group rows into series. The columns and parameters in `ignored` may vary within one."""
    if not rows:
        return []
    fields = ("source", "label", *CASE_FIELDS[type(rows[0])], "parameters")
    names = [name for name in fields if name != axis and name not in ignored]
    values_of = attrgetter(*names)

    def settings_of(row: R) -> tuple[object, ...]:
        *columns, parameters = values_of(row)
        return (*columns, _drop_parameters(parameters, ignored))

    found = []
    for values, members in group_by(rows, settings_of).items():
        points = group_by(members, lambda row: getattr(row, axis) or 0)
        found.append(Series(dict(zip(names, values, strict=True)), dict(sorted(points.items()))))
    return _assign_names(found)


@lru_cache(4096)
def _drop_parameters(parameters: str | None, names: Sequence[str]) -> str | None:
    kept = {name: v for name, v in parse_parameters(parameters).items() if name not in names}
    return format_parameters(kept)


def _assign_names(series: list[Series[R]]) -> list[Series[R]]:
    for one, name in zip(series, distinct_names([one.settings for one in series]), strict=True):
        one.name = name
    return series


def format_shared_settings(series: Sequence[Series[R]]) -> str:
    """Return the main settings that all of the series have in common, for a title."""
    names = (
        *("collective", "model", "trace", "np", "hosts", "size_bytes", "dtype", "op"),
        *(*PATTERN_FIELDS, "batch_size", "sequence_length", "timing"),
    )
    values = {name: {one.settings.get(name) for one in series} for name in names}
    return format_settings({name: seen.pop() for name, seen in values.items() if len(seen) == 1})


def sweep_series(rows: Iterable[Row]) -> list[Series[CollectiveRow]]:
    """Return the series of collectives that were measured over a range of sizes."""
    sized = (row for row in measured_rows(rows, CollectiveRow) if row.size_bytes)
    return series_along([row for row in sized if row.workload == "sweep"], "size_bytes")


def barrier_series(rows: Iterable[Row]) -> list[Series[CollectiveRow]]:
    barriers = [row for row in measured_rows(rows, CollectiveRow) if not row.size_bytes]
    return series_along(barriers, "size_bytes")


def model_series(rows: Iterable[Row]) -> list[Series[CollectiveRow]]:
    """Return the series of collectives on a model's tensors."""
    of_models = [row for row in measured_rows(rows, CollectiveRow) if row.workload != "sweep"]
    return series_along(of_models, "size_bytes")


def rank_count_series(rows: Iterable[Row]) -> list[Series[CollectiveRow]]:
    """Return collectives along rank counts, each at the largest size that the most counts have."""
    every = series_along(measured_rows(rows, CollectiveRow), "np", _DERIVED_FROM_RANKS)
    every.sort(key=lambda series: (len(series.points), series.first.size_bytes or 0))
    chosen = {tuple({**series.settings, "size_bytes": None}.values()): series for series in every}
    return _assign_names([part for series in chosen.values() for part in _split_if_mixed(series)])


def training_series(rows: Iterable[Row]) -> list[Series[TrainingRow]]:
    """Return training runs along rank counts, each series with its single-worker point if any."""
    found = []
    # Training derives its fusion too. A fusion size that was asked for is among the parameters.
    ignored = (*_DERIVED_FROM_RANKS, "fusion")
    for series in series_along(measured_rows(rows, TrainingRow), "np", ignored):
        shared = _single_worker_point(series)
        fallback = shared if shared and not _mixes_cases(shared) else None
        for part in _split_if_mixed(series):
            part.single_worker = _single_worker_point(part) or fallback
            found.append(part)
    return _assign_names(found)


def _split_if_mixed(series: Series[R]) -> list[Series[R]]:
    """Split a series in which one rank count was run in several ways, such as on 1 and 2 hosts."""
    is_mixed = any(map(_mixes_cases, series.points.values()))
    return series_along(series.rows(), "np") if is_mixed else [series]


def _mixes_cases(point: Sequence[BenchmarkRow]) -> bool:
    """Return whether a point's rows differ in a setting that their series ignored."""
    return len(set(map(attrgetter("parameters", *CASE_FIELDS[type(point[0])]), point))) > 1


def _single_worker_point(series: Series[TrainingRow]) -> list[TrainingRow] | None:
    return next((point for point in series.points.values() if worker_count(point) == 1), None)


def worker_count(point: Sequence[TrainingRow]) -> int:
    return point[0].workers or point[0].np
