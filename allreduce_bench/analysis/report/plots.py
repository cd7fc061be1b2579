"""Which pictures a set of results gets, and their files."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure, SubFigure

from allreduce_bench.analysis.history import trends
from allreduce_bench.analysis.links.current import CurrentLinks
from allreduce_bench.analysis.links.matrix import LinkRun
from allreduce_bench.analysis.report import drawing
from allreduce_bench.analysis.series import (
    Series,
    barriers,
    by_ranks,
    model_runs,
    scaling,
    shared_description,
    sweeps,
)
from allreduce_bench.errors import BadInput
from allreduce_bench.results.files import replace_file
from allreduce_bench.results.rows import ReplayRow, Row

_MOST_SERIES = 30
_MOST_TRENDS = 10
_MOST_HEAT_MAPS = 8
_STYLE: Any = {
    # Labels and host names are text: a dollar sign in one must not start a formula.
    "text.parse_math": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "axes.grid": True,
    "grid.alpha": 0.3,
    "axes.axisbelow": True,
}


@dataclass(frozen=True)
class View:
    metrics: Sequence[str] = ()  # by default the time, and each rate that is usual for the rows
    x: str = "size"
    title: str | None = None
    width_inches: float = 12
    height_inches: float | None = None
    link_gb_s: float | None = None
    is_one_metric_each: bool = False  # for narrow pictures


class Panel(NamedTuple):
    title: str
    inches: float
    draw: Callable[[SubFigure], None]


def panels(rows: Sequence[Row], view: View) -> Iterator[Panel]:
    by_collective: dict[str, list[Series]] = {}
    for series in sweeps(rows) if view.x == "size" else by_ranks(rows):
        by_collective.setdefault(series.settings["collective"], []).append(series)
    for collective, every in by_collective.items():
        yield from _line_panels(collective, every, view)
    for every in (model_runs(rows), barriers(rows)) if view.x == "size" else ():
        for metric in view.metrics or ["time"] if every else ():
            shown = every[:_MOST_SERIES]
            draw = partial(drawing.draw_models, shown, metric=metric)
            yield Panel(_title(every), 1.6 + 0.4 * len(shown), draw)
    if every := scaling(rows):
        shown = every[:_MOST_SERIES]
        yield Panel(_title(every), 4 + 0.2 * len(shown), partial(drawing.draw_scaling, shown))
    for run in CurrentLinks(rows).runs[-_MOST_HEAT_MAPS:]:
        yield Panel(f"Pair by pair: {run.kind}", 5, partial(_draw_run, run))


def _draw_run(run: LinkRun, place: SubFigure) -> None:
    drawing.draw_links(run.matrix(), place)


def _line_panels(collective: str, every: list[Series], view: View) -> Iterator[Panel]:
    usual = {"allreduce": ["time", "busbw", "equivalent"], "barrier": ["time"]}
    metrics, shown = usual.get(collective, ["time", "busbw"]), every[:_MOST_SERIES]
    if view.metrics:
        possible = metrics if collective == "barrier" else [*metrics, "algbw"]
        metrics = [metric for metric in view.metrics if metric in possible]
    for some in [[one] for one in metrics] if view.is_one_metric_each else filter(None, [metrics]):
        draw = partial(drawing.draw_lines, shown, metrics=some, x=view.x, link_gb_s=view.link_gb_s)
        yield Panel(_title(every), 3.9 + 0.2 * len(shown), draw)


def history_panels(rows: Sequence[Row]) -> Iterator[Panel]:
    if found := trends(rows)[:_MOST_TRENDS]:
        yield Panel("Day by day", 3.6 + 0.35 * len(found), partial(drawing.draw_history, found))


def _title(every: Sequence[Series]) -> str:
    title = shared_description(every[:_MOST_SERIES])
    if len(every) > _MOST_SERIES:
        title += f" (the first {_MOST_SERIES} of {len(every)} cases)"
    return title


def save_plot(
    rows: Sequence[Row], path: Path, view: View | None = None, history: Sequence[Row] = ()
) -> None:
    """Draw `rows`. The time axis is of `history`, if that is given."""
    view = view or View()
    found = list(panels(rows, view))
    if not found:
        if any(isinstance(row, ReplayRow) for row in rows):
            raise BadInput("a replay has no curve to draw. For its tables, use report or compare")
        remedy = "Choose another --metric" if view.metrics else "Give a file written by --csv"
        raise BadInput(f"there are no measured rows to draw. {remedy}")
    picture = io.BytesIO()
    render([*found, *history_panels(history or rows)], picture, path.suffix[1:].lower(), view)
    replace_file(path, picture.getvalue())


def render(found: Sequence[Panel], target: IO[bytes], kind: str, view: View) -> None:
    heights = [panel.inches for panel in found]
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # glyphs that the font lacks
        figure = Figure(
            (view.width_inches, view.height_inches or sum(heights)), layout="constrained"
        )
        places = figure.subfigures(len(found), height_ratios=heights, squeeze=False)
        for panel, place in zip(found, places[:, 0], strict=True):
            title = view.title if view.title and len(found) == 1 else panel.title
            place.suptitle(textwrap.fill(title, drawing.characters_across(place)), fontsize=11)
            panel.draw(place)
        if view.title and len(found) > 1:
            figure.suptitle(view.title, fontsize=14)
        figure.savefig(target, format=kind, dpi=130)
