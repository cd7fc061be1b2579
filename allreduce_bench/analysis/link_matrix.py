"""Measurements between every pair of hosts."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.results.console import aligned, number
from allreduce_bench.results.rows import LinkRow, Row
from allreduce_bench.results.timestamps import by_time
from allreduce_bench.units import format_bytes

_WIDEST_MATRIX = 20


@dataclass
class LinkMatrix:
    """Indexed [source, destination]. NaN is a pair that was not measured."""

    names: list[str]
    gb_s: Array
    latency_us: Array
    kind: str = "links"  # runs of one kind can be compared
    timestamp: str | None = None

    @staticmethod
    def empty(names: list[str]) -> "LinkMatrix":
        return LinkMatrix(names, *np.full((2, len(names), len(names)), np.nan))

    def both_ways(self) -> Array:
        """Each pair's slower direction, or the one that was measured."""
        return np.asarray(np.fmin(self.gb_s, self.gb_s.T))

    def lines(self) -> Iterator[str]:
        for title, values in (("Bandwidth (GB/s)", self.gb_s), ("Latency (us)", self.latency_us)):
            if np.isnan(values).all():
                continue
            if len(self.names) <= _WIDEST_MATRIX:
                yield f"# {title}, from the row's host to the column's"
                header, cells = ["", *self.names], values
            else:
                yield f"# {title} from each host; the CSV has every pair"
                header = ["", "least", "median", "most"]
                cells = np.stack(
                    [_quietly(f, values) for f in (np.nanmin, np.nanmedian, np.nanmax)], 1
                )
            texts = [[number(None if np.isnan(value) else value) for value in row] for row in cells]
            yield from aligned(
                header, [[name, *row] for name, row in zip(self.names, texts, strict=True)]
            )


def matrices(rows: Iterable[Row]) -> dict[str, LinkMatrix]:
    """One matrix per run id, oldest first. Of a pair that a run lists twice, the worse counts."""
    runs: dict[str, list[LinkRow]] = {}
    for row in rows:
        if isinstance(row, LinkRow):
            runs.setdefault(row.run_id, []).append(row)
    found = {}
    for run_id, links in sorted(runs.items(), key=lambda run: by_time(run[1][0])):
        names = list(dict.fromkeys(name for link in links for name in (link.src, link.dst)))
        matrix = found[run_id] = LinkMatrix.empty(names)
        matrix.kind, matrix.timestamp = _kind(links[0]), links[0].timestamp
        index = {name: place for place, name in enumerate(names)}
        pairs = [index[link.src] for link in links], [index[link.dst] for link in links]
        rates = np.array([link.gb_s for link in links], float)
        rates[rates <= 0] = np.nan  # scripts write 0 for a test that failed
        np.fmin.at(matrix.gb_s, pairs, rates)
        np.fmax.at(matrix.latency_us, pairs, np.array([link.latency_us for link in links], float))
        for values in (matrix.gb_s, matrix.latency_us):
            np.fill_diagonal(values, np.nan)
    return found


def latest_of_each_kind(found: dict[str, LinkMatrix]) -> dict[str, LinkMatrix]:
    """By run id, the last run of each kind, so that last month's fault is not today's."""
    return dict({matrix.kind: (run_id, matrix) for run_id, matrix in found.items()}.values())


def _kind(row: LinkRow) -> str:
    if row.size_bytes is None:  # an import, whose id is its test's name and a digest
        return row.run_id.rpartition("-")[0] or row.run_id
    return f"links over {row.backend or 'mpi'}, {format_bytes(row.size_bytes)} messages"


def _quietly(statistic: Callable[..., Any], values: Array) -> Array:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a row may be all NaN
        result: Array = statistic(values, axis=1)
    return result
