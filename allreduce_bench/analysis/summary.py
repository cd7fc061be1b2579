"""Summary tables of measured rows, most of them of medians over launches."""

from collections.abc import Sequence
from typing import NamedTuple

from allreduce_bench.analysis.naming import case_in_words, name_case
from allreduce_bench.analysis.series import (
    R,
    Series,
    estimate,
    format_shared_settings,
    measured_rows,
    median_of,
    parameters_of,
    series_along,
    training_series,
    worker_count,
    wrong_rows,
)
from allreduce_bench.results.console import format_table, number
from allreduce_bench.results.formulas import MIN_VALUES_FOR_MEDIAN_INTERVAL
from allreduce_bench.results.rows import BenchmarkRow, CollectiveRow, ReplayRow, Row, TrainingRow
from allreduce_bench.units import counted, format_bytes


class TitledTable(NamedTuple):
    """A table of text with a title and footnotes, for the console or the HTML report."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()
    lacks_intervals: bool = False  # whether a median has too few launches for an interval

    def lines(self) -> list[str]:
        body = format_table(self.header, self.rows) if self.rows else []
        return [f"# {self.title}", *body, *(f"# {note}" for note in self.notes)]


def summary_tables(rows: Sequence[Row]) -> list[TitledTable]:
    """Return a table of medians for each kind of row there is: collective, training and replay."""
    collectives = series_along(measured_rows(rows, CollectiveRow), "size_bytes")
    replays = series_along(measured_rows(rows, ReplayRow), "size_bytes", ("calls",))
    rates = {"busbw(GB/s)": "busbw_gb_s", "equiv(GiB/s)": "equivalent_gib_s"}
    if any(one.first.compute for one in collectives):
        rates |= {"overlap": "overlap", "slowdown": "compute_slowdown"}
    tables = (_time_table(collectives, rates), _training_table(rows), _time_table(replays, {}))
    return [table for table in tables if table.rows]


def summary_lines(rows: Sequence[Row]) -> list[str]:
    """Return the summary tables as console lines, followed by notes on what they cannot show."""
    tables = summary_tables(rows)
    lines = [line for table in tables for line in table.lines()]
    for case in dict.fromkeys(map(name_case, wrong_rows(rows, BenchmarkRow))):
        lines.append(f"# {case} gave a wrong result in a launch, which no figure above shows")
    if any(table.lacks_intervals for table in tables):
        needed = MIN_VALUES_FOR_MEDIAN_INTERVAL
        lines.append(f"# An interval for the median needs {needed} launches or more (--repeats)")
    return lines


def strategy_table(rows: Sequence[TrainingRow]) -> TitledTable:
    """Return the strategies of one launch side by side, from the last row of each."""
    header = ["strategy", "workers", "total img/sec", "+-", "by wall clock", "step(ms)"]
    header += ["staleness", "distance", "accuracy", "status"]
    lines = []
    for row in {row.strategy: row for row in rows}.values():
        spread = row.img_sec_1p96sd and row.img_sec_1p96sd * (row.workers or 1)
        figures = [row.total_img_sec, spread, row.wall_img_sec, row.step_ms]
        figures += [row.staleness, row.replica_distance, row.accuracy]
        lines.append([row.strategy, str(row.workers), *map(number, figures), row.status])
    return TitledTable("Strategies", header, lines)


def step_breakdown_table(rows: Sequence[Row]) -> TitledTable:
    """Return how --explain divided each training step into compute and communication."""
    header = ["case", "step(ms)", "alone(ms)", "communication(ms)", "efficiency"]
    lines = []
    for row in measured_rows(rows, TrainingRow):
        if row.efficiency:
            times = map(number, (row.step_ms, row.compute_ms, row.exposed_comm_ms))
            lines.append([case_in_words(row), *times, f"{row.efficiency:.0%}"])
    return TitledTable("Where a training step's time goes", header, lines)


def scaling_efficiency(series: Series[TrainingRow], point: Sequence[TrainingRow]) -> float | None:
    """Return total rate / (workers × a single worker's rate), if a single worker was measured."""
    if series.single_worker is None:
        return None
    ideal = worker_count(point) * median_of(series.single_worker, "total_img_sec")
    return median_of(point, "total_img_sec") / ideal


def fewer_threads_note(series: Series[TrainingRow], point: Sequence[TrainingRow]) -> str | None:
    """Return a caveat if the workers divided a host's cores, which lowers their efficiency."""
    if series.single_worker is None:
        return None
    each, single = (parameters_of(p[0]).get("threads", "") for p in (point, series.single_worker))
    if not (each.isdecimal() and single.isdecimal() and int(each) < int(single)):
        return None
    return (
        f"each of {worker_count(point)} workers had {counted(int(each), 'thread')}, and the single "
        f"worker had {single}. That alone can cut the efficiency to {int(each) / int(single):.0%}; "
        "--explain measures what communication costs"
    )


def _time_table(series: Sequence[Series[R]], rate_columns: dict[str, str]) -> TitledTable:
    """Return the median time at each size. `rate_columns` maps further headings to columns."""
    header = ["case", "size", "launches", "time(us)", "95% interval", *rate_columns]
    lines = [
        [one.name, format_bytes(size), *_median_cells(point, "time_us", *rate_columns.values())]
        for one in series
        for size, point in one.points.items()
    ]
    return _table_of_medians(series, header, lines)


def _training_table(rows: Sequence[Row]) -> TitledTable:
    header = ["case", "workers", "launches", "total img/sec", "95% interval", "per worker"]
    series, lines, notes = training_series(rows), [], []
    for one in series:
        for point in one.points.values():
            if caveat := fewer_threads_note(one, point):
                notes.append(f"{one.name}: {caveat}")
            efficiency = scaling_efficiency(one, point)
            cells = _median_cells(point, "total_img_sec", "img_sec")
            cells.append("-" if efficiency is None else f"{efficiency:.0%}")
            lines.append([one.name, str(worker_count(point)), *cells])
    return _table_of_medians(series, [*header, "scaling efficiency"], lines)._replace(notes=notes)


def _table_of_medians(
    series: Sequence[Series[R]], header: list[str], lines: list[list[str]]
) -> TitledTable:
    title = f"Medians over launches: {format_shared_settings(series)}"
    return TitledTable(title, header, lines, (), any(one.has_too_few_launches() for one in series))


def _median_cells(point: Sequence[BenchmarkRow], *columns: str) -> list[str]:
    """Format the first column's launch count, median and interval, then the others' medians."""
    main, *others = (estimate(point, column) for column in columns)
    assert main
    interval = "-" if main.low is None else f"{number(main.low)} to {number(main.high)}"
    medians = (number(other.median if other else None) for other in others)
    return [str(main.launches), number(main.median), interval, *medians]
