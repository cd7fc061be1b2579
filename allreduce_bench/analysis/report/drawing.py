"""Drawing each kind of plot into a matplotlib subfigure."""

import textwrap
from collections.abc import Sequence
from datetime import timedelta

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.container import Container
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, DateFormatter
from matplotlib.figure import SubFigure
from matplotlib.ticker import Formatter, FuncFormatter, MaxNLocator, NullFormatter

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.history import Trend
from allreduce_bench.analysis.series import Series, estimate, median_of, worker_count
from allreduce_bench.results.console import number
from allreduce_bench.results.rows import CollectiveRow, TrainingRow, parse_timestamp
from allreduce_bench.units import format_bytes, format_time

_MARKERS = "os^Dv"
_CHARACTERS_PER_INCH = 11
# For each value of --metric, its column and its axis label.
METRICS = {
    "time": ("time_us", "time per step"),
    "busbw": ("busbw_gb_s", "bus bandwidth (GB/s)"),
    "algbw": ("algbw_gb_s", "algorithm bandwidth (GB/s)"),
    "equivalent": ("equivalent_gib_s", "equivalent data rate (GiB/s)"),
    "overlap": ("overlap", "share hidden behind compute"),
    "slowdown": ("compute_slowdown", "compute's time beside it ÷ alone"),
}
_LegendEntries = list[tuple[Artist | Container, str]]


def width_in_characters(figure: SubFigure) -> int:
    return max(20, int(figure.bbox.width / figure.dpi * _CHARACTERS_PER_INCH))


def _line_format(index: int) -> str:
    """Return matplotlib's format string for the colour and marker of the index-th line."""
    return f"{_MARKERS[(index + index // 10) % len(_MARKERS)]}-C{index % 10}"


def add_legend(figure: SubFigure, entries: _LegendEntries) -> None:
    (handles, names), width = zip(*entries, strict=True), width_in_characters(figure)
    columns = max(1, min(4, width // (max(map(len, names)) + 8)))
    wrapped = [textwrap.fill(name, width) for name in names]
    figure.legend(handles, wrapped, loc="outside lower center", ncols=columns)


def draw_lines(
    all_series: list[Series[CollectiveRow]],
    figure: SubFigure,
    metrics: Sequence[str],
    x: str,
    link_gb_s: float | None,
) -> None:
    """Draw a line for each series against size or rank count, with one axes for each metric."""
    xs = sorted({at for series in all_series for at in series.points})
    ticks, link_entry = xs[:: -(-len(xs) // 5)], _LegendEntries()
    crosses_links = any(row.hosts != 1 for series in all_series for row in series.rows())
    all_axes = figure.subplots(1, len(metrics), sharex=True, squeeze=False)[0]
    for axes, metric in zip(all_axes, metrics, strict=True):
        column, title = METRICS[metric]
        entries = [(_draw_medians(axes, s, column, i), s.name) for i, s in enumerate(all_series)]
        has_values = any(len(line.get_xydata()) for line in axes.lines)
        if metric == "busbw" and link_gb_s and crosses_links:
            line = axes.axhline(link_gb_s, color="black", linestyle="--", linewidth=1)
            link_entry = [(line, f"the link's rate, {number(link_gb_s)} GB/s")]
        axes.set(xlabel=x, ylabel=title)
        axes.set_xlim(xs[0] / 1.5, xs[-1] * 1.5)  # One rank has no rate to autoscale by.
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [format_bytes(at) if x == "size" else str(at) for at in ticks])
        axes.xaxis.set_minor_formatter(NullFormatter())
        if metric == "time" and has_values:
            _set_log_time_axis(axes)
        else:
            axes.set_ylim(0, 1.05 if metric == "overlap" else None)
    add_legend(figure, [*entries, *link_entry])


def _set_log_time_axis(axes: Axes) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    formatter = FuncFormatter(lambda value, _: format_time(value))
    axes.yaxis.set_major_formatter(formatter)
    axes.yaxis.set_minor_formatter(formatter if high < 10 * low else NullFormatter())


def _draw_medians(axes: Axes, series: Series[CollectiveRow], column: str, index: int) -> Artist:
    """Draw a line of medians, in a band of their intervals where there are enough launches."""
    found = {size: e for size, point in series.points.items() if (e := estimate(point, column))}
    (line,) = axes.plot(list(found), [e.median for e in found.values()], _line_format(index))
    bounds = np.array([[e.low, e.high] for e in found.values()], float).reshape(-1, 2)
    axes.fill_between(list(found), *bounds.T, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def draw_bars(all_series: list[Series[CollectiveRow]], figure: SubFigure, metric: str) -> None:
    """Draw a horizontal bar for each case of a model's tensors or of a barrier."""
    axes, (column, title) = figure.subplots(), METRICS[metric]
    scale = 1e3 if metric == "time" else 1
    names: list[str] = []
    # The series' names include the workload only where it varies.
    prefix = (
        ""
        if len({s.first.workload for s in all_series}) > 1
        else f"{all_series[0].first.workload} "
    )
    for series in all_series:
        for size, point in series.points.items():
            if not (found := estimate(point, column)):
                continue
            span = np.array([found.low or found.median, found.median, found.high or found.median])
            errors = np.diff(span / scale)[:, None] if found.low else None
            bars = axes.barh(len(names), found.median / scale, xerr=errors, color="C0")
            label = format_time(found.median) if metric == "time" else number(found.median)
            if metric == "time" and (rate := estimate(point, "busbw_gb_s")):
                label += f", {rate.median:.3g} GB/s"
            axes.bar_label(bars, [label], padding=4)
            names.append(f"{prefix}{series.name} ({format_bytes(size)})" if size else series.name)
    wrapped = [textwrap.fill(name, width_in_characters(figure) // 2) for name in names]
    axes.set_yticks(range(len(names)), wrapped, fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=3 / (figure.bbox.width / figure.dpi))
    axes.set_xlabel("ms per step, and bus bandwidth" if metric == "time" else title)


def draw_scaling(all_series: list[Series[TrainingRow]], figure: SubFigure) -> None:
    """Draw total training rate against workers, with a dotted line for ideal scaling."""
    axes, entries, ideal_entry = figure.subplots(), _LegendEntries(), _LegendEntries()
    for index, series in enumerate(all_series):
        points = list(series.points.values())
        workers = np.array([worker_count(point) for point in points])
        totals = np.array([median_of(point, "total_img_sec") for point in points])
        errors = np.array([_error_bar(point) for point in points]).T
        bars = axes.errorbar(workers, totals, errors, fmt=_line_format(index), capsize=3)
        entries.append((bars, series.name))
        if len(points) > 1:
            (ideal,) = axes.plot(workers, workers * totals[0] / workers[0], f":C{index % 10}")
            ideal_entry = [(ideal, "ideal scaling")]
    axes.set(xlabel="workers", ylabel="total img/sec", ylim=(0, None))
    axes.set_title("bars: 95% interval from six launches on, else ±1.96σ", fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    add_legend(figure, entries + ideal_entry)


def _error_bar(point: list[TrainingRow]) -> tuple[float, float]:
    """Return how far the total rate's error bar reaches below and above the median."""
    total, spread = estimate(point, "total_img_sec"), estimate(point, "img_sec_1p96sd")
    if total and total.low and total.high:
        return total.median - total.low, total.high - total.median
    width = spread.median * worker_count(point) if spread else np.nan
    return width, width


def draw_burn_in(rows: Sequence[CollectiveRow], figure: SubFigure) -> None:
    """Draw each round's rate against the clock, with a cross where a result was wrong."""
    axes = figure.subplots()
    dated = [(time, row) for row in rows if (time := parse_timestamp(row.timestamp))]
    # A timestamp has whole seconds, so the rounds that share one are spread over it.
    by_second = group_by(dated, lambda entry: entry[0])
    times = np.array(
        [
            t + timedelta(seconds=n / len(own))
            for t, own in by_second.items()
            for n in range(len(own))
        ]
    )
    rates = np.array([row.busbw_gb_s for _, row in dated], float)
    axes.plot(times, rates, ".-C0", linewidth=1)
    axes.plot(
        times[np.isnan(rates)], np.zeros(np.isnan(rates).sum()), "x", color="red", clip_on=False
    )
    axes.set(ylabel=METRICS["busbw"][1], xlabel="UTC")
    axes.set_ylim(0, 1.15 * np.nan_to_num(rates).max() or 1)
    _set_clock_axis(axes, DateFormatter("%H:%M:%S"))  # type: ignore[no-untyped-call]


def _set_clock_axis(axes: Axes, formatter: Formatter | None = None) -> None:
    locator = AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
    formatter = formatter or ConciseDateFormatter(locator)  # type: ignore[no-untyped-call]
    axes.xaxis.set(major_locator=locator, major_formatter=formatter)


def draw_history(trends: Sequence[Trend], figure: SubFigure) -> None:
    """Draw each trend as a percentage of its usual rate, and circle the slow launches."""
    axes, entries = figure.subplots(), _LegendEntries()
    for index, trend in enumerate(trends):
        times, rates = (np.array(column) for column in zip(*trend.points, strict=True))
        shares, is_bad = 100 * rates / trend.usual_rate, rates < trend.min_rate
        (line,) = axes.plot(times, shares, _line_format(index))
        entries.append((line, f"{trend.name}, usually {number(trend.usual_rate)} {trend.unit}"))
        axes.plot(times[is_bad], shares[is_bad], "o", color="red", markersize=11, fillstyle="none")
    axes.set(ylabel="% of the usual rate", ylim=(0, None))
    _set_clock_axis(axes)
    add_legend(figure, entries)
