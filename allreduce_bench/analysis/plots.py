"""Pictures of results."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from allreduce_bench.analysis.series import (
    Series,
    barriers,
    estimate,
    median_of,
    model_runs,
    scaling,
    shared_description,
    sweeps,
    workers_of,
)
from allreduce_bench.analysis.slow_links import LinkMatrix, matrices
from allreduce_bench.errors import BadInput
from allreduce_bench.results.files import replace_file
from allreduce_bench.results.rows import Row
from allreduce_bench.units import format_bytes, format_time

_WIDTH_INCHES = 11
_MOST_SERIES = 30
_MOST_HEAT_MAPS = 6
_MARKERS = "os^Dv"
# Labels and host names are text: a dollar sign in one must not start a formula.
_STYLE: Any = {
    "text.parse_math": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "axes.axisbelow": True,
}


class Panel(NamedTuple):
    title: str
    inches: float
    draw: Callable[[SubFigure], None]


def panels(rows: Sequence[Row]) -> Iterator[Panel]:
    by_collective: dict[str, list[Series]] = {}
    for series in sweeps(rows):
        by_collective.setdefault(series.settings["collective"], []).append(series)
    kinds: list[tuple[list[Series], Callable[[list[Series], SubFigure], None]]] = [
        *((series, _draw_sweep) for series in by_collective.values()),
        (model_runs(rows), _draw_models),
        (barriers(rows), _draw_models),
        (scaling(rows), _draw_scaling),
    ]
    for every, draw in kinds:
        if shown := every[:_MOST_SERIES]:
            title = shared_description(shown)
            if len(every) > len(shown):
                title += f" (the first {len(shown)} of {len(every)} cases)"
            inches = 1.6 + 0.35 * len(shown) if draw is _draw_models else 4.4 + 0.1 * len(shown)
            yield Panel(title, inches, partial(draw, shown))
    for run_id, matrix in list(matrices(rows).items())[-_MOST_HEAT_MAPS:]:
        yield Panel(f"Bandwidth between hosts, run {run_id}", 7, partial(_draw_links, matrix))


def save_plot(rows: Sequence[Row], path: Path) -> None:
    found = list(panels(rows))
    if not found:
        raise BadInput("there are no measured rows to draw. Give a file written by --csv")
    picture = io.BytesIO()
    render(found, picture, path.suffix[1:].lower())
    replace_file(path, picture.getvalue())


def render(found: Sequence[Panel], target: IO[bytes], kind: str) -> None:
    heights = [panel.inches for panel in found]
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # glyphs that the font lacks
        figure = Figure((_WIDTH_INCHES, sum(heights)), layout="constrained")
        places = figure.subfigures(len(found), height_ratios=heights, squeeze=False)
        for panel, place in zip(found, places[:, 0], strict=True):
            place.suptitle(panel.title)
            panel.draw(place)
        figure.savefig(target, format=kind, dpi=130)


def _style(index: int) -> dict[str, Any]:
    marker = _MARKERS[(index + index // 10) % len(_MARKERS)]
    return {"color": f"C{index % 10}", "marker": marker, "markersize": 4}


def _legend(place: SubFigure, handles: list[Any], names: list[str]) -> None:
    columns = max(1, min(4, 110 // (max(map(len, names)) + 8)))
    place.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)


def _draw_sweep(every: list[Series], place: SubFigure) -> None:
    latency, rate = place.subplots(1, 2, sharex=True)
    is_allreduce = every[0].settings["collective"] == "allreduce"
    column = "equivalent_gib_s" if is_allreduce else "busbw_gb_s"
    handles = []
    for index, series in enumerate(every):
        handles.append(_draw_line(latency, series, "time_us", index))
        _draw_line(rate, series, column, index)
    latency.set_ylabel("time per step")
    rate.set_ylabel("equivalent data rate (GiB/s)" if is_allreduce else "bus bandwidth (GB/s)")
    sizes = sorted({size for series in every for size in series.points})
    for axes, text in ((latency, format_time), (rate, "{:g}".format)):
        axes.set_xlabel("size")
        axes.set_xscale("log", base=2)
        ticks = sizes[:: -(-len(sizes) // 7)]
        axes.set_xticks(ticks, [format_bytes(size) for size in ticks])
        axes.xaxis.set_minor_formatter(NullFormatter())
        if any(len(line.get_xydata()) for line in axes.lines):
            axes.set_yscale("log")
            low, high = axes.get_ylim()
            formatter = FuncFormatter(lambda value, _, text=text: text(value))
            axes.yaxis.set_major_formatter(formatter)
            axes.yaxis.set_minor_formatter(formatter if high < 10 * low else NullFormatter())
    _legend(place, handles, [series.name for series in every])


def _draw_line(axes: Axes, series: Series, column: str, index: int) -> Any:
    """The medians, in a band of their intervals where there are launches enough."""
    found = {size: e for size, point in series.points.items() if (e := estimate(point, column))}
    (line,) = axes.plot(list(found), [e.median for e in found.values()], **_style(index))
    bounds = np.array([[e.low, e.high] for e in found.values()], float).reshape(-1, 2)
    axes.fill_between(list(found), *bounds.T, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def _draw_models(every: list[Series], place: SubFigure) -> None:
    axes = place.subplots()
    names: list[str] = []
    for series in every:
        for size, point in series.points.items():
            found = estimate(point, "time_us")
            assert found
            ms = (
                np.array([found.low or found.median, found.median, found.high or found.median])
                / 1e3
            )
            errors = np.diff(ms)[:, None] if found.low else None
            bars = axes.barh(len(names), ms[1], xerr=errors, color="C0")
            rate = estimate(point, "equivalent_gib_s")
            label = format_time(found.median) + (f", {rate.median:.3g} GiB/s" if rate else "")
            axes.bar_label(bars, [label], padding=4)
            workload = series.settings["workload"]
            shown = series.name if workload in series.name else f"{workload} {series.name}"
            names.append(f"{shown} ({format_bytes(size)})" if size else series.name)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.set_xlabel("time per step (ms), with the equivalent data rate")


def _draw_scaling(every: list[Series], place: SubFigure) -> None:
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
    axes.set_title(
        "bars: 95% interval over six launches or more, else ±1.96σ of iterations", fontsize=9
    )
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


def _draw_links(matrix: LinkMatrix, place: SubFigure) -> None:
    axes = place.subplots()
    image = axes.imshow(matrix.gb_s, vmin=0, interpolation="nearest")
    place.colorbar(image, label="GB/s")
    ticks = range(0, len(matrix.names), -(-len(matrix.names) // 32))
    names = [matrix.names[tick] for tick in ticks]
    axes.set_xticks(ticks, names, rotation=90)
    axes.set_yticks(ticks, names)
    axes.set(xlabel="to", ylabel="from")
    axes.grid(False)
