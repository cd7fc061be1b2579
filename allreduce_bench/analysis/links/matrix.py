"""Bandwidth and latency between every pair of hosts, as matrices and as saved runs."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from allreduce_bench.analysis import group_by
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from allreduce_bench.results.console import format_table, number
from allreduce_bench.results.rows import LinkRow, Row, unix_time
from allreduce_bench.units import format_bytes

MAX_HOSTS = 5_000
_MAX_RUNS = 5_000
_MAX_CELLS = 4 * MAX_HOSTS**2
_MAX_PRINTED_COLUMNS = 20


@dataclass
class LinkMatrix:
    """Measurements indexed by [source, destination], with NaN for a pair that has none."""

    names: list[str]
    gb_s: Array
    latency_us: Array
    # By name, for the hosts where they are known: the port that sent, and its nominal GB/s.
    ports: Mapping[str, str] = field(default_factory=dict)
    speeds_gb_s: Mapping[str, float] = field(default_factory=dict)

    @staticmethod
    def empty(names: list[str]) -> "LinkMatrix":
        return LinkMatrix(names, *np.full((2, len(names), len(names)), np.nan))

    def at_most_port_speed(self, gb_s: float) -> Array:
        """Return, for each pair, this rate or else the lower one that its hosts' ports allow."""
        speeds = np.minimum([self.speeds_gb_s.get(name, np.inf) for name in self.names], gb_s)
        if not (speeds < gb_s).any():
            return np.broadcast_to(gb_s, self.gb_s.shape)  # This takes no memory.
        return np.asarray(np.minimum.outer(speeds, speeds))

    def slower_direction_gb_s(self) -> Array:
        """Return each pair's lower rate, or the rate of the only direction that was measured."""
        return np.asarray(np.fmin(self.gb_s, self.gb_s.T))

    def lines(self) -> Iterator[str]:
        """Yield both matrices as console lines, or a summary for each host if there are many."""
        for title, values in (("Bandwidth (GB/s)", self.gb_s), ("Latency (us)", self.latency_us)):
            if np.isnan(values).all():
                continue
            if len(self.names) <= _MAX_PRINTED_COLUMNS:
                yield f"# {title}, from the row's host to the column's"
                header, cells = ["", *self.names], values
            else:
                yield f"# {title} from each host; the CSV has every pair"
                header = ["", "least", "median", "most"]
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", RuntimeWarning)  # A row may be all NaN.
                    cells = np.nanquantile(values, (0, 0.5, 1), axis=1).T
            texts = ([number(None if np.isnan(value) else value) for value in row] for row in cells)
            named = [[name, *row] for name, row in zip(self.names, texts, strict=True)]
            yield from format_table(header, named)


@dataclass(eq=False)
class LinkRun:
    """The saved rows of one run. Its matrix is made on demand, as it grows with hosts squared."""

    rows: list[LinkRow]

    @property
    def run_id(self) -> str:
        return self.rows[0].run_id

    @cached_property
    def names(self) -> list[str]:
        """The hosts, in order of first appearance."""
        return list(dict.fromkeys(name for link in self.rows for name in (link.src, link.dst)))

    @cached_property
    def kind(self) -> str:
        """The backend and message size, or an imported test. Only runs of one kind compare."""
        row = self.rows[0]
        if row.size_bytes is None:  # an import, whose id is its test's name and a digest
            return row.run_id.rpartition("-")[0] or row.run_id
        return f"links over {row.backend or 'mpi'}, {format_bytes(row.size_bytes)} messages"

    def slowest_gb_s(self) -> float | None:
        rates = (link.gb_s for link in self.rows if link.src != link.dst)
        return min((rate for rate in rates if rate and rate > 0), default=None)

    def matrix(self, names: list[str] | None = None) -> LinkMatrix:
        """Return the matrix of all hosts or of `names`, with the worse of a pair listed twice."""
        check_limits([self])
        matrix = LinkMatrix.empty(names or self.names)
        index = {name: place for place, name in enumerate(matrix.names)}
        links = [link for link in self.rows if link.src in index and link.dst in index]
        ends = np.array([(index[link.src], index[link.dst]) for link in links], int).reshape(-1, 2)
        pairs = ends[:, 0], ends[:, 1]
        rates = np.array([link.gb_s for link in links], float)
        rates[rates <= 0] = np.nan  # Scripts write 0 for a test that failed.
        np.fmin.at(matrix.gb_s, pairs, rates)
        np.fmax.at(matrix.latency_us, pairs, np.array([link.latency_us for link in links], float))
        for values in (matrix.gb_s, matrix.latency_us):
            np.fill_diagonal(values, np.nan)
        return matrix


def link_runs(rows: Iterable[Row]) -> list[LinkRun]:
    """Return the runs among these rows, oldest first."""
    runs = group_by((row for row in rows if isinstance(row, LinkRow)), lambda row: row.run_id)
    return sorted(map(LinkRun, runs.values()), key=lambda run: unix_time(run.rows[0]))


def latest_of_each_kind(rows: Iterable[Row]) -> dict[str, LinkRun]:
    """Return the last run of each kind, so that a fault that was repaired does not count."""
    latest = {run.kind: run for run in link_runs(rows)}
    check_limits(latest.values())
    return latest


def check_limits(runs: Collection[LinkRun], counts_hosts: bool = True) -> None:
    """Raise BadInput if the runs would take too much memory or time to judge."""
    if counts_hosts and (hosts := len({name for run in runs for name in run.names})) > MAX_HOSTS:
        raise BadInput(
            f"the links to be judged name {hosts:,} hosts, and the limit is {MAX_HOSTS:,}. "
            "Check the src and dst columns, or split the file by groups of hosts"
        )
    if len(runs) > _MAX_RUNS:
        raise BadInput(
            f"{len(runs):,} runs of links must be judged, as no later run replaces them, and the "
            f"limit is {_MAX_RUNS:,}. Give the pairs of one survey the same run_id"
        )
    if sum(len(run.names) ** 2 for run in runs) > _MAX_CELLS:
        raise BadInput(
            f"the {len(runs)} runs of links to be judged have more than {_MAX_CELLS:,} pairs of "
            "hosts in all. Split the file by runs"
        )
