"""The changes in time between an old and a new series, with launches as samples."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from allreduce_bench.analysis.naming import format_settings
from allreduce_bench.analysis.pairing import BenchmarkSeries, Pairing
from allreduce_bench.analysis.ratios import Ratio
from allreduce_bench.analysis.series import log_time, value_by_launch
from allreduce_bench.results.rows import THIS_TOOL, BenchmarkRow
from allreduce_bench.units import format_bytes

_MIN_STARTUP_CHANGE_MS = 200
_TimeOf = Callable[[BenchmarkRow], float | None]


@dataclass(kw_only=True)
class Change(Ratio):
    """New time over old time for one case: at one size or rank count, or over a whole sweep."""

    case: str
    at: str
    is_sweep_mean: bool = False
    is_in_sweep_mean: bool = False
    is_noisy: bool = False  # It varies between launches as much as one size of a sweep does.


def changes_between(
    old: BenchmarkSeries, new: BenchmarkSeries, name: str, axis: str
) -> Iterator[Change]:
    """Yield a change for each point that both series have, and for a sweep one over all sizes."""
    # Other tools print means, and comparing a mean with a median would favour the median.
    value_of = partial(log_time, prefers_mean={old.first.source, new.first.source} != {THIS_TOOL})
    common = [at for at in old.points if at in new.points]
    sides = [[value_by_launch(side.points[at], value_of) for at in common] for side in (old, new)]
    is_sweep = axis == "size_bytes" and len(common) > 1
    old_means, new_means = (_mean_per_launch(side) if is_sweep else [] for side in sides)
    has_mean = bool(old_means and new_means)
    for point, before, after in zip(common, *sides, strict=True):
        at = format_points([point], axis)
        yield Change(
            [*before.values()], [*after.values()], case=name, at=at, is_in_sweep_mean=has_mean
        )
    if has_mean:
        yield Change(old_means, new_means, case=name, at="all sizes", is_sweep_mean=True)


def _change_in(
    old: Sequence[BenchmarkRow], new: Sequence[BenchmarkRow], time_of: _TimeOf, case: str, at: str
) -> Iterator[Change]:
    """Yield the change in a figure that grows with time, if both sides have it."""
    before, after = (
        [*map(math.log, value_by_launch(rows, time_of).values())] for rows in (old, new)
    )
    if before and after:
        yield Change(before, after, case=case, at=at, is_noisy=True)


def overlap_changes(old: BenchmarkSeries, new: BenchmarkSeries, name: str) -> Iterator[Change]:
    """Yield the changes in compute's slowdown, and in the time of a call and its compute together.

    In units of the call alone, that time is 2 − overlap.
    """

    def together(row: BenchmarkRow) -> float | None:
        overlap: float | None = getattr(row, "overlap", None)
        return None if overlap is None else 2 - min(1, overlap)

    figures = {"with compute": together, "its compute": _positive("compute_slowdown")}
    for size in (size for size in old.points if size in new.points):
        for what, time_of in figures.items():
            at = f"{format_bytes(size)}, {what}"
            yield from _change_in(old.points[size], new.points[size], time_of, name, at)


def startup_changes(pairing: Pairing) -> Iterator[Change]:
    """Yield each change in the time to join a job or to start a backend that users would notice."""
    for column, at, shared in (
        ("join_ms", "joining", ()),
        ("startup_ms", "start-up", ("backend",)),
    ):
        by_job: dict[str, tuple[list[BenchmarkRow], list[BenchmarkRow]]] = {}
        for old, new in pairing.pairs:
            name = format_settings(new.settings, ("label", *shared, "np", "hosts"))
            for rows, series in zip(by_job.setdefault(name, ([], [])), (old, new), strict=True):
                rows += series.rows()
        for name, sides in by_job.items():
            for change in _change_in(*sides, _positive(column), name, at):
                old_ms = math.exp(statistics.fmean(change.old))
                if abs(change.ratio - 1) * old_ms >= _MIN_STARTUP_CHANGE_MS:
                    yield change


def _positive(column: str) -> _TimeOf:
    return lambda row: value if (value := getattr(row, column, None) or 0) > 0 else None


def _mean_per_launch(points: list[dict[str, float]]) -> list[float]:
    """Return the mean over the points for each launch that has all of them."""
    complete = [run_id for run_id in points[0] if all(run_id in point for point in points)]
    return [math.fsum(point[run_id] for point in points) / len(points) for run_id in complete]


def format_points(points: Sequence[int], axis: str) -> str:
    return ", ".join(format_bytes(at) if axis == "size_bytes" else f"np={at}" for at in points)
