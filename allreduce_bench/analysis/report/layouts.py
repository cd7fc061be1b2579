"""The plot of `plan`: a bar for each layout, divided by the time of its dimensions."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import SubFigure

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.report.drawing import add_legend
from allreduce_bench.results.rows import ReplayRow, Row
from allreduce_bench.text import one_line
from allreduce_bench.units import counted, format_time

_MAX_LAYOUTS = 20
_DIMENSIONS = ("dp", "fsdp", "tp", "sp", "pp", "ep")  # Each has the same colour in every plot.
Layouts = list[list[ReplayRow]]  # each layout's rows, of which the last is their total


def timed_layouts(rows: Sequence[Row]) -> dict[str, Layouts]:
    """Return the first timed layouts of the last run of `plan` that has each title."""
    planned, found = (row for row in rows if isinstance(row, ReplayRow) and row.layout), {}
    for run in group_by(planned, lambda row: row.run_id).values():
        by_layout = group_by(run, lambda row: row.layout).values()
        ordered = (sorted(own, key=lambda row: not row.dimension) for own in by_layout)
        if timed := [own for own in ordered if own[-1].time_us and not own[-1].dimension]:
            found[_title_of(timed)] = timed[:_MAX_LAYOUTS]
    return found


def _title_of(layouts: Layouts) -> str:
    total = layouts[0][-1]
    how = f"measured on {total.backend}" if total.status == "ok" else total.note
    return one_line(f"{total.trace} on {counted(total.np, 'rank')}, {how}")


def draw_layouts(layouts: Layouts, figure: SubFigure) -> None:
    """Draw each layout's communication, and beside it the range of its step if that is known."""
    totals, places = [own[-1] for own in layouts], range(len(layouts))
    has_steps = all(total.step_low_us for total in totals)
    axes, *others = figure.subplots(1, 1 + has_steps, sharey=True, squeeze=False)[0]
    ends, entries = np.zeros(len(layouts)), []
    for dimension in dict.fromkeys(row.dimension or "" for own in layouts for row in own[:-1]):
        ms = [sum(r.time_us or 0 for r in own if r.dimension == dimension) / 1e3 for own in layouts]
        colour = f"C{_DIMENSIONS.index(dimension)}" if dimension in _DIMENSIONS else "0.5"
        entries.append((axes.barh(places, ms, left=ends, color=colour), dimension))
        ends = ends + ms
    axes.bar_label(entries[-1][0], [format_time(total.time_us or 0) for total in totals], padding=4)
    axes.set_yticks(places, [one_line(str(total.layout)) for total in totals], fontsize=9)
    axes.set(xlabel="communication in a step (ms)", xlim=(0, 1.2 * ends.max()))
    axes.invert_yaxis()
    for steps in others:
        low, high = np.array([[t.step_low_us, t.step_high_us] for t in totals], float).T / 1e3
        steps.barh(places, high, color="0.8")
        steps.barh(places, low, color="0.4")
        steps.set_xlabel("a whole step (ms): dark with full overlap, light with none")
    add_legend(figure, [*entries])
