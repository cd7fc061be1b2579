"""Drawing the links as maps: of hosts by hosts, and of hosts by ports."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from allreduce_bench.analysis.links.table import LinkTable, hosts_of, rates_by_port
from allreduce_bench.analysis.links.verdict import healthy_rate
from allreduce_bench.cases.dtypes import Array

_MAX_CELLS_ACROSS = 250
_MAX_NAMES_SHOWN = 20
_SHARE_LABEL = "% of the rail's healthy rate; white is not measured"


def draw_pairs(tables: Sequence[LinkTable], figure: SubFigure) -> None:
    """Draw each pair's bandwidth, on its worst rail. A cell of several pairs shows the slowest."""
    names = hosts_of(tables)
    index, step = {name: at for at, name in enumerate(names)}, -(-len(names) // _MAX_CELLS_ACROSS)
    cells = np.full((-(-len(names) // step),) * 2, np.nan)
    for table in tables:
        ends = np.array([index[name] // step for name in table.names])[table.ends]
        scale = 100 / healthy_rate(table) if tables[1:] else 1
        np.fmin.at(cells, (ends, ends[:, ::-1]), scale * table.gb_s)
    end = len(cells) * step - 0.5
    label = _SHARE_LABEL if tables[1:] else "GB/s; white is not measured"
    axes = _draw_cells(figure, cells, (-0.5, end, end, -0.5), label)
    ticks = range(0, len(names), -(-len(names) // _MAX_NAMES_SHOWN))
    axes.set_xticks(ticks, [names[tick] for tick in ticks], rotation=90)
    axes.set_yticks(ticks, [names[tick] for tick in ticks])
    axes.set(xlabel="to", ylabel="from")


def draw_ports(tables: Sequence[LinkTable], figure: SubFigure) -> None:
    """Draw each port's rate. Among many hosts, only those with the slowest ports have a row."""
    names = hosts_of(tables)
    rates = rates_by_port(tables, names)
    shares = 100 * rates / [healthy_rate(table) for table in tables]
    shown = np.sort(np.argsort(np.nan_to_num(shares).min(axis=1))[:_MAX_NAMES_SHOWN])
    axes = _draw_cells(figure, shares[shown], None, _SHARE_LABEL.partition(";")[0])
    for (row, column), rate in np.ndenumerate(rates[shown]):
        color = "white" if shares[shown[row], column] < 60 else "black"
        text = "no result" if np.isnan(rate) else f"{8 * rate:.3g}"
        axes.text(column, row, text, ha="center", va="center", color=color, fontsize=8)
    axes.set_xticks(
        range(len(tables)), [table.rail for table in tables], rotation=45 * (len(tables) > 4)
    )
    axes.set_yticks(range(len(shown)), [names[host] for host in shown])
    which = f", for the {len(shown)} slowest of {len(names):,} hosts" * (len(shown) < len(names))
    axes.set_xlabel(f"Gbit/s in the slower direction{which}", fontsize=9)


def _draw_cells(
    figure: SubFigure, cells: Array, extent: tuple[float, float, float, float] | None, label: str
) -> Axes:
    # The cells fill the axes: with a fixed aspect, the layout would cut off the hosts' names.
    axes = figure.subplots()
    image = axes.imshow(cells, vmin=0, interpolation="nearest", extent=extent, aspect="auto")
    figure.colorbar(image, ax=axes).set_label(label, fontsize=9)
    axes.tick_params(labelsize=8)
    axes.grid(False)
    return axes
