"""Choosing the plots for a set of results, and rendering them to a file."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure, SubFigure

from allreduce_bench.analysis import group_by, series
from allreduce_bench.analysis.history import find_trends
from allreduce_bench.analysis.links.saved_runs import SavedLinkRuns
from allreduce_bench.analysis.report import drawing, layouts, maps
from allreduce_bench.analysis.series import R, Series
from allreduce_bench.errors import BadInput
from allreduce_bench.results.files import replace_file
from allreduce_bench.results.rows import CollectiveRow, ReplayRow, Row, unix_time

_MAX_SERIES = 30
_MAX_TRENDS = 10
_MAX_HEAT_MAPS = 8
_STYLE: dict[Any, object] = {  # The type of the keys depends on the release of matplotlib.
    # Labels and host names are text: a dollar sign in one must not start a formula.
    "text.parse_math": False,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "axes.grid": True,
    "grid.alpha": 0.3,
    "axes.axisbelow": True,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


@dataclass(frozen=True)
class PlotOptions:
    metrics: Sequence[str] = ()  # by default the time, and each rate that is usual for the rows
    x: str = "size"  # or "ranks"
    title: str | None = None
    width_inches: float = 12
    height_inches: float | None = None
    link_gb_s: float | None = None
    one_metric_per_panel: bool = False  # for narrow plots


class Panel(NamedTuple):
    """One titled plot, which is drawn when a subfigure is passed to `draw`."""

    title: str
    height_inches: float
    draw: Callable[[SubFigure], None]


def result_panels(rows: Sequence[Row], options: PlotOptions) -> Iterator[Panel]:
    """Yield the panels for the sweeps, models, barriers, training runs and links among the rows."""
    is_by_size = options.x == "size"
    curves = series.sweep_series(rows) if is_by_size else series.rank_count_series(rows)
    for collective, found in group_by(curves, lambda one: one.first.collective).items():
        yield from _line_panels(collective, found, options)
    for found in (series.model_series(rows), series.barrier_series(rows)) if is_by_size else ():
        if shown := found[:_MAX_SERIES]:
            for metric in _with_values(options.metrics or ["time", "overlap", "slowdown"], shown):
                draw = partial(drawing.draw_bars, shown, metric=metric)
                yield Panel(_panel_title(found), 1.6 + 0.4 * len(shown), draw)
    for title, planned in layouts.timed_layouts(rows).items():
        height, draw = 1.8 + 0.35 * len(planned), partial(layouts.draw_layouts, planned)
        yield Panel(title, height, draw)
    if training := series.training_series(rows):
        first = training[:_MAX_SERIES]
        height = 4 + 0.2 * len(first)
        yield Panel(_panel_title(training), height, partial(drawing.draw_scaling, first))
    for run in SavedLinkRuns(rows).current[-_MAX_HEAT_MAPS:]:
        tables = run.tables()
        if tables[1:]:
            height = min(6, 2 + 0.25 * len(run.names))
            yield Panel(f"Port by port: {run.kind}", height, partial(maps.draw_ports, tables))
        yield Panel(f"Pair by pair: {run.kind}", 5, partial(maps.draw_pairs, tables))


def _line_panels(
    collective: str, curves: list[Series[CollectiveRow]], options: PlotOptions
) -> Iterator[Panel]:
    """Yield one collective's panels, with those of the requested metrics that apply to it."""
    defaults = {"allreduce": ["time", "busbw", "equivalent"], "barrier": ["time"]}
    metrics, shown = defaults.get(collective, ["time", "busbw"]), curves[:_MAX_SERIES]
    of_overlap = _with_values(["overlap", "slowdown"], shown)
    possible = [*metrics, *of_overlap] + ["algbw"] * (collective != "barrier")
    if of_overlap:
        metrics = ["time", *of_overlap]
    if options.metrics:
        metrics = _with_values([metric for metric in options.metrics if metric in possible], shown)
    draw = partial(drawing.draw_lines, shown, x=options.x, link_gb_s=options.link_gb_s)
    by_panel = [[metric] for metric in metrics] if options.one_metric_per_panel else [metrics]
    for own in filter(None, by_panel):
        yield Panel(_panel_title(curves), 3.9 + 0.2 * len(shown), partial(draw, metrics=own))


def _with_values(metrics: Sequence[str], found: Sequence[Series[CollectiveRow]]) -> list[str]:
    """Return the metrics for which some row has a value."""
    rows = [row for one in found for row in one.rows()]
    return [
        name
        for name in metrics
        if any(getattr(row, drawing.METRICS[name][0]) is not None for row in rows)
    ]


def history_panels(rows: Sequence[Row]) -> Iterator[Panel]:
    """Yield the panel of rates over time, if the rows span several days."""
    if trends := find_trends(rows)[:_MAX_TRENDS]:
        yield Panel("Day by day", 3.6 + 0.35 * len(trends), partial(drawing.draw_history, trends))


def burn_in_panels(rows: Sequence[Row]) -> Iterator[Panel]:
    """Yield the panel of the last burn-in's rounds, if there are any."""
    rounds = [
        row
        for row in rows
        if isinstance(row, CollectiveRow) and series.parameters_of(row).get("stage") == "burn-in"
    ]
    if rounds := [row for row in rounds if row.run_id == rounds[-1].run_id and unix_time(row)]:
        yield Panel("The burn-in, round by round", 3.6, partial(drawing.draw_burn_in, rounds))


def _panel_title(found: Sequence[Series[R]]) -> str:
    title = series.format_shared_settings(found[:_MAX_SERIES])
    if len(found) > _MAX_SERIES:
        title += f" (the first {_MAX_SERIES} of {len(found)} cases)"
    return title


def save_plot(
    rows: Sequence[Row], path: Path, options: PlotOptions | None = None, history: Sequence[Row] = ()
) -> None:
    """Plot `rows` into a file. The panel of rates over time uses `history`, if that is given."""
    options = options or PlotOptions()
    panels = list(result_panels(rows, options))
    if not panels:
        if any(isinstance(row, ReplayRow) and row.layout for row in rows):
            raise BadInput(
                "no layout has a time to draw. Measure them, or project them with --from"
            )
        if any(isinstance(row, ReplayRow) for row in rows):
            raise BadInput("a replay has no curve to draw. For its tables, use report or compare")
        if {row.np for row in series.measured_rows(rows, CollectiveRow)} == {1}:
            raise BadInput("one rank has no rates to draw. Use --metric time, or more ranks")
        if options.metrics and series.measured_rows(rows, CollectiveRow):
            raise BadInput("no measured row has that figure. Choose another --metric")
        raise BadInput("there are no measured rows to draw. Give a file written by --csv")
    panels += history_panels(history or rows)
    replace_file(path, render(panels, path.suffix[1:].lower(), options))


def render(panels: Sequence[Panel], file_format: str, options: PlotOptions) -> bytes:
    """Return an image of the panels, one above the other."""
    heights, image = [panel.height_inches for panel in panels], io.BytesIO()
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # The font may lack some glyphs.
        size = (options.width_inches, options.height_inches or sum(heights))
        figure = Figure(size, layout="constrained")
        parts = figure.subfigures(len(panels), height_ratios=heights, squeeze=False)
        for panel, part in zip(panels, parts[:, 0], strict=True):
            title = options.title if options.title and len(panels) == 1 else panel.title
            part.suptitle(textwrap.fill(title, drawing.width_in_characters(part)), fontsize=11)
            panel.draw(part)
        if options.title and len(panels) > 1:
            figure.suptitle(options.title, fontsize=14)
        figure.savefig(image, format=file_format, dpi=130)
    return image.getvalue()
