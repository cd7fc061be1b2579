"""Tables of medians over launches."""

from collections.abc import Sequence
from typing import NamedTuple

from allreduce_bench.analysis.gates import name_case
from allreduce_bench.analysis.naming import plain_name
from allreduce_bench.analysis.series import (
    Estimate,
    efficiency,
    estimate,
    fewer_threads,
    group,
    measured,
    scaling,
    shared_description,
    workers_of,
)
from allreduce_bench.results.console import aligned, number
from allreduce_bench.results.rows import BenchmarkRow, CollectiveRow, ReplayRow, Row, TrainingRow
from allreduce_bench.results.uncertainty import MIN_VALUES_FOR_MEDIAN_INTERVAL
from allreduce_bench.units import format_bytes

_INTERVAL = "95% interval"


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()

    def lines(self) -> list[str]:
        body = aligned(self.header, self.rows) if self.rows else []
        return [f"# {self.title}", *body, *(f"# {note}" for note in self.notes)]


def summary_tables(rows: Sequence[Row]) -> list[Table]:
    return [table for table in (_collectives(rows), _training(rows), _replays(rows)) if table]


def summary_lines(rows: Sequence[Row]) -> list[str]:
    tables = summary_tables(rows)
    lines = [line for table in tables for line in table.lines()]
    wrong = (row for row in rows if isinstance(row, BenchmarkRow) and row.status == "wrong")
    for case in dict.fromkeys(map(name_case, wrong)):
        lines.append(f"# {case} gave a wrong result in a launch, which no figure above shows")
    if any(row[table.header.index(_INTERVAL)] == "-" for table in tables for row in table.rows):
        lines.append(
            f"# An interval needs {MIN_VALUES_FOR_MEDIAN_INTERVAL} launches or more (--repeats)"
        )
    return lines


def strategy_table(rows: Sequence[TrainingRow]) -> Table:
    """The strategies of one launch side by side, each by its last row."""
    return Table(
        "Strategies",
        [
            "strategy",
            "workers",
            "total img/sec",
            "+-",
            "by wall clock",
            "step(ms)",
            "staleness",
            "distance",
            "accuracy",
            "status",
        ],
        [
            [
                row.strategy,
                str(row.workers),
                number(row.total_img_sec),
                number(row.img_sec_1p96sd and row.img_sec_1p96sd * (row.workers or 1)),
                number(row.wall_img_sec),
                *map(number, (row.step_ms, row.staleness, row.replica_distance, row.accuracy)),
                row.status,
            ]
            for row in {row.strategy: row for row in rows}.values()
        ],
    )


def _median(found: Estimate | None) -> str:
    return number(found.median if found else None)


def _with_interval(found: Estimate | None) -> list[str]:
    assert found
    interval = "-" if found.low is None else f"{number(found.low)} to {number(found.high)}"
    return [str(found.launches), _median(found), interval]


def _collectives(rows: Sequence[Row]) -> Table | None:
    series = group(measured(rows, CollectiveRow), "size_bytes")
    if not series:
        return None
    return Table(
        f"Medians over launches: {shared_description(series)}",
        ["case", "size", "launches", "time(us)", _INTERVAL, "busbw(GB/s)", "equiv(GiB/s)"],
        [
            [
                one.name,
                format_bytes(size),
                *_with_interval(estimate(point, "time_us")),
                _median(estimate(point, "busbw_gb_s")),
                _median(estimate(point, "equivalent_gib_s")),
            ]
            for one in series
            for size, point in one.points.items()
        ],
    )


def _training(rows: Sequence[Row]) -> Table | None:
    series = scaling(rows)
    if not series:
        return None
    lines, notes = [], []
    for one in series:
        for point in one.points.values():
            if caveat := fewer_threads(one, point):
                notes.append(f"{one.name}: {caveat}")
            fraction = efficiency(one, point)
            lines.append(
                [
                    one.name,
                    str(workers_of(point)),
                    *_with_interval(estimate(point, "total_img_sec")),
                    _median(estimate(point, "img_sec")),
                    "-" if fraction is None else f"{fraction:.0%}",
                ]
            )
    return Table(
        f"Medians over launches: {shared_description(series)}",
        [
            "case",
            "workers",
            "launches",
            "total img/sec",
            _INTERVAL,
            "per worker",
            "scaling efficiency",
        ],
        lines,
        notes,
    )


def _replays(rows: Sequence[Row]) -> Table | None:
    series = group(measured(rows, ReplayRow), "size_bytes", ("calls",))
    if not series:
        return None
    return Table(
        f"Medians over launches: {shared_description(series)}",
        ["case", "size", "launches", "time(us)", _INTERVAL],
        [
            [one.name, format_bytes(size), *_with_interval(estimate(point, "time_us"))]
            for one in series
            for size, point in one.points.items()
        ],
    )


def explained_table(rows: Sequence[Row]) -> Table:
    """What `--explain` measured."""
    columns = ("step_ms", "compute_ms", "exposed_comm_ms")
    return Table(
        "Where a training step's time goes",
        ["case", "step(ms)", "alone(ms)", "communication(ms)", "efficiency"],
        [
            [
                plain_name(row),
                *(number(getattr(row, name)) for name in columns),
                f"{row.efficiency:.0%}",
            ]
            for row in measured(rows, TrainingRow)
            if row.efficiency
        ],
    )
