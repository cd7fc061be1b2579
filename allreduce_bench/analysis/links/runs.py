"""Runs of links as rows of a results file, and as a table for each rail."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.links.table import LinkTable
from allreduce_bench.errors import BadInput
from allreduce_bench.results.rows import LinkRow, Row, now, unix_time
from allreduce_bench.units import format_bytes

MAX_HOSTS = 5_000
_MAX_RUNS = 5_000
_MAX_CELLS = 4 * MAX_HOSTS**2


@dataclass(eq=False)
class LinkRun:
    """The saved rows of one run."""

    rows: list[LinkRow]

    @property
    def run_id(self) -> str:
        return self.rows[0].run_id

    @cached_property
    def names(self) -> list[str]:
        """The hosts, in the order in which they first send."""
        return _names_in(self.rows)

    @cached_property
    def by_rail(self) -> dict[str, list[LinkRow]]:
        return dict(sorted(group_by(self.rows, lambda link: link.rail or "").items()))

    @cached_property
    def kind(self) -> str:
        """The backend and message size, or an imported test. Only runs of one kind compare."""
        row = self.rows[0]
        if row.size_bytes is None:  # an import, whose id is its test's name and a digest
            return row.run_id.rpartition("-")[0] or row.run_id
        return f"links over {row.backend or 'mpi'}, {format_bytes(row.size_bytes)} messages"

    def slowest_gb_s(self, rail: str) -> float | None:
        rates = (link.gb_s for link in self.by_rail[rail] if link.src != link.dst)
        return min((rate for rate in rates if rate and rate > 0), default=None)

    def tables(
        self, facts: Mapping[str, Any] = {}, hosts: Collection[str] | None = None
    ) -> list[LinkTable]:
        """Return each rail's table, of all hosts or of these. `facts` is the run's metadata."""
        check_limits([self])
        tables = []
        for rail, links in self.by_rail.items():
            if hosts is not None:
                links = [link for link in links if link.src in hosts and link.dst in hosts]
            if links:
                saved = _saved_mapping(facts, "rails", dict).get(rail, {})
                table = _table_of(links)
                table.ports = _saved_mapping(saved, "ports", str)
                # Older runs saved only the speed of each host's fastest port.
                speeds = _saved_mapping(saved, "speeds_gb_s", float)
                speeds = speeds if saved else _saved_mapping(facts, "link_speeds_gb_s", float)
                table.speeds_gb_s = {host: speed for host, speed in speeds.items() if speed > 0}
                tables.append(table)
        return tables


def _names_in(links: Sequence[LinkRow]) -> list[str]:
    return list(dict.fromkeys([*(link.src for link in links), *(link.dst for link in links)]))


def _is_sampled(links: Iterable[LinkRow]) -> bool:
    return all(link.pairs == "sampled" for link in links)


def _table_of(links: Sequence[LinkRow]) -> LinkTable:
    """Return the table of one rail's rows, with the worse figures of a pair listed twice."""
    names, first = _names_in(links), links[0]
    index = {name: place for place, name in enumerate(names)}
    readings = np.array(
        [(index[r.src], index[r.dst], r.latency_us, r.gb_s, r.retransmitted) for r in links], float
    )
    readings[readings[:, 3] <= 0, 3] = np.nan  # Scripts write 0 for a test that failed.
    is_of_gpus = (first.backend or "").endswith("nccl")
    empty = LinkTable(names, first.rail or "", _is_sampled(links), is_of_gpus)
    empty.is_imported = first.size_bytes is None
    return empty.with_readings(readings, keeps_best=False)


def _saved_mapping(facts: Mapping[str, Any], key: str, value_type: type) -> dict[str, Any]:
    """Return those entries of a saved JSON object that have the right type."""
    saved = facts.get(key)
    entries = saved.items() if isinstance(saved, dict) else ()
    return {name: value for name, value in entries if isinstance(value, value_type)}


def rail_facts(tables: Iterable[LinkTable]) -> dict[str, object]:
    """Return the metadata from which `LinkRun.tables` gets what the rows do not hold."""
    return {"rails": {t.rail: {"ports": t.ports, "speeds_gb_s": t.speeds_gb_s} for t in tables}}


def link_rows(
    tables: Iterable[LinkTable], run_id: str, size_bytes: int, backend: str
) -> list[LinkRow]:
    """Return a row for each direction of each pair.

    They go by their source across all rails. So a file that is cut short has pairs with only one
    direction, and cannot be taken for a whole one with fewer rails or pairs.
    """
    rows, timestamp, order = [], now(), dict[str, int]()
    for table in tables:
        order |= {name: len(order) + at for at, name in enumerate(table.names) if name not in order}
        figures = np.stack([table.latency_us, table.gb_s, table.retransmitted], axis=2)
        cells = np.where(np.isnan(figures), None, figures).reshape(-1, 3).tolist()  # type: ignore[call-overload]
        ends = zip(table.ends.ravel().tolist(), table.ends[:, ::-1].ravel().tolist(), strict=True)
        rows += [
            LinkRow(
                run_id=run_id,
                src=table.names[source],
                dst=table.names[destination],
                size_bytes=size_bytes,
                latency_us=latency_us,
                gb_s=gb_s,
                timestamp=timestamp,
                backend=backend,
                rail=table.rail or None,
                pairs="sampled" if table.is_sampled else "all",
                retransmitted=resent,
            )
            for (source, destination), (latency_us, gb_s, resent) in zip(ends, cells, strict=True)
        ]
    return sorted(rows, key=lambda row: (order[row.src], order[row.dst]))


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
    of_all_pairs = (rows for run in runs for rows in run.by_rail.values() if not _is_sampled(rows))
    if sum(len(_names_in(rows)) ** 2 for rows in of_all_pairs) > _MAX_CELLS:
        raise BadInput(
            f"the {len(runs)} runs of links to be judged have more than {_MAX_CELLS:,} pairs of "
            "hosts in all. Split the file by runs"
        )
