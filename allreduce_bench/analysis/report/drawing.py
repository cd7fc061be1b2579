"""Each kind of picture, drawn into its place."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import SubFigure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from allreduce_bench.analysis.history import Trend
from allreduce_bench.analysis.links.matrix import LinkMatrix
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE
from allreduce_bench.analysis.series import Series, estimate, median_of, workers_of
from allreduce_bench.results.console import number
from allreduce_bench.units import format_bytes, format_time

_MARKERS = "os^Dv"
_CHARACTERS_PER_INCH = 11
_MOST_CELLS_ACROSS = 250


class Metric(NamedTuple):
    column: str
    title: str


METRICS = {
    "time": Metric("time_us", "time per step"),
    "busbw": Metric("busbw_gb_s", "bus bandwidth (GB/s)"),
    "algbw": Metric("algbw_gb_s", "algorithm bandwidth (GB/s)"),
    "equivalent": Metric("equivalent_gib_s", "equivalent data rate (GiB/s)"),
}


def characters_across(place: SubFigure) -> int:
    return max(20, int(place.bbox.width / place.dpi * _CHARACTERS_PER_INCH))


def _style(index: int) -> dict[str, Any]:
    marker = _MARKERS[(index + index // 10) % len(_MARKERS)]
    return {"color": f"C{index % 10}", "marker": marker, "markersize": 4}


def _legend(place: SubFigure, handles: list[Any], names: list[str]) -> None:
    width = characters_across(place)
    columns = max(1, min(4, width // (max(map(len, names)) + 8)))
    wrapped = [textwrap.fill(name, width) for name in names]
    place.legend(
        handles, wrapped, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )


def draw_lines(
    every: list[Series], place: SubFigure, metrics: Sequence[str], x: str, link_gb_s: float | None
) -> None:
    """A line for each series, along sizes or ranks, and axes for each metric."""
    places = sorted({at for series in every for at in series.points})
    ticks = places[:: -(-len(places) // 5)]
    names, handles, link = [series.name for series in every], [], None
    row = place.subplots(1, len(metrics), sharex=True, squeeze=False)[0]
    for axes, metric in zip(row, metrics, strict=True):
        column, title = METRICS[metric]
        handles = [_draw_line(axes, series, column, index) for index, series in enumerate(every)]
        has_figures = any(len(line.get_xydata()) for line in axes.lines)
        crosses_links = any(row.hosts != 1 for s in every for p in s.points.values() for row in p)
        if metric == "busbw" and link_gb_s and crosses_links:
            link = axes.axhline(link_gb_s, color="black", linestyle="--", linewidth=1)
        axes.set(xlabel=x, ylabel=title)
        axes.set_xlim(places[0] / 1.5, places[-1] * 1.5)  # one rank has no rates to scale by
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [format_bytes(at) if x == "size" else str(at) for at in ticks])
        axes.xaxis.set_minor_formatter(NullFormatter())
        if metric == "time" and has_figures:
            _label_times(axes)
        else:
            axes.set_ylim(0, None)
    if link:
        handles, names = [*handles, link], [*names, f"the link's rate, {number(link_gb_s)} GB/s"]
    _legend(place, handles, names)


def _label_times(axes: Axes) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    formatter = FuncFormatter(lambda value, _: format_time(value))
    axes.yaxis.set_major_formatter(formatter)
    axes.yaxis.set_minor_formatter(formatter if high < 10 * low else NullFormatter())


def _draw_line(axes: Axes, series: Series, column: str, index: int) -> Any:
    """The medians, in a band of their intervals where there are launches enough."""
    found = {size: e for size, point in series.points.items() if (e := estimate(point, column))}
    (line,) = axes.plot(list(found), [e.median for e in found.values()], **_style(index))
    bounds = np.array([[e.low, e.high] for e in found.values()], float).reshape(-1, 2)
    axes.fill_between(list(found), *bounds.T, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def draw_models(every: list[Series], place: SubFigure, metric: str) -> None:
    axes, (column, title) = place.subplots(), METRICS[metric]
    scale = 1e3 if metric == "time" else 1
    names: list[str] = []
    for series in every:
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
            workload = series.settings["workload"]
            shown = series.name if workload in series.name else f"{workload} {series.name}"
            names.append(f"{shown} ({format_bytes(size)})" if size else series.name)
    wrapped = [textwrap.fill(name, characters_across(place) // 2) for name in names]
    axes.set_yticks(range(len(names)), wrapped, fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=3 / (place.bbox.width / place.dpi))
    axes.set_xlabel("ms per step, and bus bandwidth" if metric == "time" else title)


def draw_scaling(every: list[Series], place: SubFigure) -> None:
    axes = place.subplots()
    handles: list[Any] = []
    ideal = None
    for index, series in enumerate(every):
        points = list(series.points.values())
        workers = np.array([workers_of(point) for point in points])
        totals = np.array([median_of(point, "total_img_sec") for point in points])
        errors = np.array([_total_error(point) for point in points]).T
        handles.append(axes.errorbar(workers, totals, errors, capsize=3, **_style(index)))
        if len(points) > 1:
            (ideal,) = axes.plot(
                workers, workers * totals[0] / workers[0], ":", color=f"C{index % 10}"
            )
    axes.set(xlabel="workers", ylabel="total img/sec", ylim=(0, None))
    axes.set_title("bars: 95% interval from six launches on, else ±1.96σ", fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    names = [series.name for series in every]
    if ideal:
        handles.append(ideal)
        names.append("ideal scaling")
    _legend(place, handles, names)


def _total_error(point: list[Any]) -> tuple[float, float]:
    total, spread = estimate(point, "total_img_sec"), estimate(point, "img_sec_1p96sd")
    if total and total.low and total.high:
        return total.median - total.low, total.high - total.median
    width = spread.median * workers_of(point) if spread else np.nan
    return width, width


def draw_links(matrix: LinkMatrix, place: SubFigure) -> None:
    axes = place.subplots()
    # Where hosts outnumber pixels, a cell shows the slowest of its pairs.
    hosts = len(matrix.names)
    step = -(-hosts // _MOST_CELLS_ACROSS)
    starts = np.arange(0, hosts, step)
    cells = np.fmin.reduceat(np.fmin.reduceat(matrix.gb_s, starts, 0), starts, 1)
    end = len(starts) * step - 0.5
    image = axes.imshow(cells, vmin=0, interpolation="nearest", extent=(-0.5, end, end, -0.5))
    # Beside the square, which a bar with a place of its own would pull off the middle.
    place.colorbar(image, axes.inset_axes((1.04, 0, 0.05, 1)), label="GB/s; white is not measured")
    ticks = range(0, len(matrix.names), -(-len(matrix.names) // 20))
    axes.tick_params(labelsize=8)
    names = [matrix.names[tick] for tick in ticks]
    axes.set_xticks(ticks, names, rotation=90)
    axes.set_yticks(ticks, names)
    axes.set(xlabel="to", ylabel="from")
    axes.grid(False)


def draw_history(trends: Sequence[Trend], place: SubFigure) -> None:
    axes, handles = place.subplots(), []
    for index, trend in enumerate(trends):
        times, rates = (np.array(column) for column in zip(*trend.points, strict=True))
        shares = 100 * rates / trend.usual
        handles += axes.plot(times, shares, **_style(index))
        is_bad = shares < 100 * (1 - DEFAULT_TOLERANCE)
        axes.plot(times[is_bad], shares[is_bad], "o", color="red", markersize=11, fillstyle="none")
    axes.set(ylabel="% of the usual rate", ylim=(0, None))
    locator = AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
    formatter = ConciseDateFormatter(locator)  # type: ignore[no-untyped-call]
    axes.xaxis.set(major_locator=locator, major_formatter=formatter)
    names = [f"{trend.name}, usually {number(trend.usual)} {trend.unit}" for trend in trends]
    _legend(place, handles, names)
