"""Formatting results for the console: numbers, host lists, tables and RESULT lines."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from allreduce_bench.results.rows import CollectiveRow, parse_parameters
from allreduce_bench.units import format_bytes

_FOLDABLE = re.compile(r"[A-Za-z][\w.-]*|[\d.]+", re.ASCII)


def without_domain(host: str) -> str:
    """Return a host's name up to its first dot. An address stays whole."""
    return host if host[:1].isdigit() else host.partition(".")[0]


def fold_hosts(names: Iterable[str]) -> str:
    """Fold names into Slurm's `node[1-3,7]`. One that would be read as an expression is kept."""
    unique = dict.fromkeys(names)
    if len(unique) < 2:
        return "".join(unique)
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    plain = [name for name in unique if _FOLDABLE.fullmatch(name)]
    # Only the last number is folded, since older Slurm releases take no more.
    folded = NodeSet.fromlist(plain, resolver=RESOLVER_NOGROUP)
    folded.fold_axis = [-1]
    others = [name for name in unique if not _FOLDABLE.fullmatch(name)]
    return ",".join(filter(None, [str(folded), *others]))


def number(value: float | None) -> str:
    """Format a number with four significant digits and no exponent, or None as `-`."""
    if value is None:
        return "-"
    magnitude = int(f"{value:.3e}".partition("e")[2] or 0)
    return f"{value:.{min(max(0, 3 - magnitude), 6)}f}"


def link_rate(gb_s: float) -> str:
    """Format a link's rate in our unit and in its vendor's, as in `12.50 GB/s = 100.0 Gbit/s`."""
    return f"{number(gb_s)} GB/s = {number(8 * gb_s)} Gbit/s"


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a table's lines. Columns that start with a digit in every row are aligned right."""
    from tabulate import tabulate  # not at the top, where every rank would pay for it

    sides = [
        "right" if all(row[column][:1] in "0123456789-" for row in rows) else "left"
        for column in range(len(header))
    ]
    table = tabulate([header, *rows], tablefmt="plain", colalign=sides, disable_numparse=True)
    return table.split("\n")


def result_line(
    value: float, spread: float | None, attributes: Mapping[str, object], unit: str = ""
) -> str:
    """Format a `RESULT:` line as KungFu does. An unknown spread is left out."""
    parts = [f"{value:f}", "" if spread is None else f"+-{spread:f}", unit]
    return " ".join(
        ["RESULT:", *filter(None, parts), json.dumps(attributes, separators=(",", ":"))]
    )


def collective_result_line(row: CollectiveRow) -> str | None:
    """Return the row's `RESULT:` line, or None if it has no equivalent data rate."""
    if row.equivalent_mean_gib_s is None:
        return None
    attributes: dict[str, object] = {
        "method": row.backend if ":" in row.backend else row.backend.upper(),
        "np": row.np,
        "model": row.workload,
        "fuse": row.fusion != "none",
    }
    defaults = {
        "buffers": (None, "private"),
        "algorithm_requested": (None, "auto"),
        "fusion": ("none", "all"),
        "dtype": ("float32",),
        "op": ("sum",),
        "in_place": (False,),
        "timing": ("isolated",),
        "group": (None,),
        "groups": (None,),
    }
    attributes |= {k: getattr(row, k) for k in defaults if getattr(row, k) not in defaults[k]}
    if "rotate" in parse_parameters(row.parameters):
        attributes["rotate"] = True
    return result_line(
        row.equivalent_mean_gib_s, row.equivalent_1p96sd_gib_s, attributes, "(GiB/s)"
    )


def _hundredths(value: float | None) -> str | None:
    return None if value is None else f"{value:.2f}"


class _Column(NamedTuple):
    title: str
    width: int  # A negative width aligns the column left.
    text: Callable[[CollectiveRow], str | None]


class CollectiveTable:
    """The benchmark's console table. It is printed row by row, so its widths are fixed."""

    def __init__(
        self, backends: Sequence[str], varying: Sequence[str], algorithms: Sequence[str]
    ) -> None:
        settings = {
            "group": _Column("group", 5, lambda row: str(row.group)),
            "collective": _Column("collective", -14, lambda row: row.collective),
            "dtype": _Column("dtype", -8, lambda row: row.dtype),
            "op": _Column("op", -4, lambda row: row.op),
            "place": _Column("place", -5, lambda row: "in" if row.in_place else "out"),
            "compute": _Column("compute", -7, lambda row: row.compute),
        }
        algorithm_width = max(map(len, [*algorithms, "recursive-doubling"]))
        algorithm_columns = [
            _Column("algorithm", -algorithm_width, lambda row: row.algorithm),
            _Column("buffers", -8, lambda row: row.buffers),
        ]
        last_figures = [_Column("equiv(GiB/s)", 12, lambda row: number(row.equivalent_gib_s))]
        if "compute" in varying:
            last_figures = [
                _Column("overlap", 7, lambda row: _hundredths(row.overlap)),
                _Column("slowdown", 8, lambda row: _hundredths(row.compute_slowdown)),
            ]
        self._columns = [
            _Column("backend", -max(map(len, ["backend", *backends])), lambda row: row.backend),
            *(algorithm_columns if algorithms else []),
            *(settings[name] for name in varying),
            _Column("size", 9, lambda row: format_bytes(row.size_bytes or 0)),
            _Column("time(us)", 9, lambda row: number(row.time_us)),
            _Column("p99(us)", 9, lambda row: number(row.time_p99_us)),
            _Column("algbw(GB/s)", 11, lambda row: number(row.algbw_gb_s)),
            _Column("busbw(GB/s)", 11, lambda row: number(row.busbw_gb_s)),
            *last_figures,
            _Column("status", -1, lambda row: row.status + (f": {row.note}" if row.note else "")),
        ]

    def header(self) -> str:
        return self._align([column.title for column in self._columns])

    def line(self, row: CollectiveRow) -> str:
        return self._align([column.text(row) or "-" for column in self._columns])

    def _align(self, cells: Sequence[str]) -> str:
        return "  ".join(
            cell.rjust(column.width) if column.width > 0 else cell.ljust(-column.width)
            for cell, column in zip(cells, self._columns, strict=True)
        )
