"""The pairs of hosts that were measured on one rail.

A "rail" is one network between the hosts, which has a port on each. A survey that cannot tell the
networks apart has a single rail.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.results.console import format_table, number

Pair = tuple[int, int]
_MAX_PRINTED_COLUMNS = 20


class Reading(NamedTuple):
    """One direction of one pair. A figure that was not measured is NaN."""

    source: int
    destination: int
    latency_us: float = np.nan
    gb_s: float = np.nan
    retransmitted: float = np.nan  # the share of the source's TCP segments that it sent again


def _no_pairs() -> Array:
    return np.empty((0, 2))


@dataclass
class LinkTable:
    """A rail's hosts, and a row in each array for each pair of them that was to be measured.

    `ends` has the indices of the two hosts, the lower one first. The other arrays have the figure
    from the first host to the second, and then the figure in the other direction.
    """

    names: list[str]
    rail: str = ""  # the name that most hosts have for its port, if that is known
    is_sampled: bool = False  # The pairs that are not in the table were left out on purpose.
    is_of_gpus: bool = False  # It is one GPU's own path, so it should be as fast as the others'.
    is_imported: bool = False  # Another tool chose the pairs, so they need not connect all hosts.
    ports: Mapping[str, str] = field(default_factory=dict)  # by host, if not the rail's name
    speeds_gb_s: Mapping[str, float] = field(default_factory=dict)  # negotiated, where known
    healthy_us: float | None = None  # by default, the latency that the quickest pairs show
    ends: Array = field(default_factory=lambda: _no_pairs().astype(int))
    latency_us: Array = field(default_factory=_no_pairs)
    gb_s: Array = field(default_factory=_no_pairs)
    retransmitted: Array = field(default_factory=_no_pairs)

    def with_readings(self, readings: Sequence[Reading] | Array, keeps_best: bool) -> "LinkTable":
        """Return a table of these readings. Of a pair's several, it has the best or the worst."""
        columns = np.asarray(readings, float).reshape(-1, len(Reading._fields))
        source, destination, *figures = columns[columns[:, 0] != columns[:, 1]].T
        keys = np.minimum(source, destination) * len(self.names) + np.maximum(source, destination)
        unique, rows = np.unique(keys.astype(int), return_inverse=True)
        highest, lowest = (np.fmax, np.fmin) if keeps_best else (np.fmin, np.fmax)
        merged = np.full((len(figures), len(unique), 2), np.nan)
        for values, new, merge in zip(merged, figures, (lowest, highest, lowest), strict=True):
            merge.at(values, (rows, (source > destination).astype(int)), new)
        ends = np.stack(np.divmod(unique, max(1, len(self.names))), axis=1)
        return replace(
            self, ends=ends, latency_us=merged[0], gb_s=merged[1], retransmitted=merged[2]
        )

    def hosts_in_every_pair(self) -> list[str]:
        counts = np.bincount(self.ends.ravel(), minlength=len(self.names))
        return [self.names[host] for host in np.flatnonzero(counts == len(self.ends))]

    def port_of(self, host: int) -> str:
        return self.ports.get(self.names[host], self.rail)

    def at_most_port_speed(self, gb_s: float, ends: Array | None = None) -> Array:
        """Return, for each pair, this rate or else the lower one that its hosts' ports allow."""
        speeds = np.minimum([self.speeds_gb_s.get(name, np.inf) for name in self.names], gb_s)
        return np.asarray(speeds[self.ends if ends is None else ends].min(axis=1))

    def slower_direction_gb_s(self) -> Array:
        """Return each pair's lower rate, or the rate of the only direction that was measured."""
        return np.asarray(np.fmin(*self.gb_s.T))

    def faster_direction_gb_s(self) -> Array:
        """Return each pair's higher rate, or the rate of the only direction that was measured."""
        return np.asarray(np.fmax(*self.gb_s.T))

    def median_by_host(self, values: Array) -> Array:
        """Return each host's median over its pairs. `values` has a figure for each end."""
        known = ~np.isnan(values)
        hosts, figures = self.ends[known], values[known]
        figures = np.append(figures[np.lexsort((figures, hosts))], np.nan)
        counts = np.bincount(hosts, minlength=len(self.names))
        return np.asarray(figures[np.where(counts, np.cumsum(counts) - (counts + 1) // 2, -1)])

    def port_gb_s(self) -> Array:
        """Return the rate that is usual for each host's port, in its slower direction."""
        return np.asarray(np.fmin(*map(self.median_by_host, (self.gb_s, self.gb_s[:, ::-1]))))

    def as_matrix(self, values: Array) -> Array:
        """Return one of the table's arrays as a matrix that is indexed by [source, destination]."""
        matrix = np.full((len(self.names),) * 2, np.nan)
        matrix[self.ends, self.ends[:, ::-1]] = values
        return matrix


def hosts_of(tables: Iterable[LinkTable]) -> list[str]:
    """Return each host of these rails once, in the order of first appearance."""
    return list(dict.fromkeys(name for table in tables for name in table.names))


def console_lines(tables: Sequence[LinkTable]) -> Iterator[str]:
    """Yield each rail's matrices, or for many hosts a line for each host."""
    names = hosts_of(tables)
    if len(names) > _MAX_PRINTED_COLUMNS and len(tables) > 1:
        yield "# The median bandwidth (GB/s) of each port; the CSV has every pair"
        yield from _as_lines([table.rail for table in tables], names, rates_by_port(tables, names))
        return
    for table in tables:
        on_rail = f" on {table.rail}" if tables[1:] else ""
        for title, values in (("Bandwidth (GB/s)", table.gb_s), ("Latency (us)", table.latency_us)):
            if np.isnan(values).all():
                continue
            if len(names) <= _MAX_PRINTED_COLUMNS:
                yield f"# {title}{on_rail}, from the row's host to the column's"
                yield from _as_lines(table.names, table.names, table.as_matrix(values))
                continue
            least, most = np.full((2, len(names)), np.nan)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)  # A pair may have no result.
                np.fmin.at(least, table.ends, values)
                np.fmax.at(most, table.ends, values)
            cells = np.stack([least, table.median_by_host(values), most], axis=1)
            yield f"# {title} from each host; the CSV has every pair"
            yield from _as_lines(["least", "median", "most"], names, cells)


def rates_by_port(tables: Sequence[LinkTable], names: Sequence[str]) -> Array:
    """Return each port's usual rate, indexed by [host, rail]."""
    by_rail = [dict(zip(table.names, table.port_gb_s(), strict=True)) for table in tables]
    return np.array([[rates.get(name, np.nan) for rates in by_rail] for name in names])


def _as_lines(header: Sequence[str], names: Sequence[str], cells: Array) -> list[str]:
    texts = ([number(None if np.isnan(value) else value) for value in row] for row in cells)
    return format_table(["", *header], [[n, *row] for n, row in zip(names, texts, strict=True)])
