"""Judging new links against old ones, pair by pair. docs/analysis.md has the method."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from allreduce_bench.analysis.links.rail import healthy_latency
from allreduce_bench.analysis.links.runs import LinkRun, latest_of_each_kind
from allreduce_bench.analysis.links.table import LinkTable
from allreduce_bench.analysis.links.verdict import (
    DEFAULT_TOLERANCE,
    LinkStandard,
    LinkVerdict,
    healthy_rate,
)
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.results.rows import Row
from allreduce_bench.units import counted


def compare_links(
    old: Sequence[Row], new: Sequence[Row], threshold: float, strictness: Strictness
) -> Iterator[Finding]:
    """Compare the last old and new runs of each kind. `threshold` is a fraction of time."""
    before, after = latest_of_each_kind(old), latest_of_each_kind(new)
    for kind in before | after:
        if kind not in after:
            yield Finding("missing", "fail", kind, subject=kind)
        elif kind not in before:
            yield _no_baseline_finding(kind, kind, strictness)
        else:
            tolerance = max(DEFAULT_TOLERANCE, threshold / (1 + threshold))
            yield from _compare_runs(before[kind], after[kind], tolerance, strictness)


def _compare_runs(
    old: LinkRun, new: LinkRun, tolerance: float, strictness: Strictness
) -> Iterator[Finding]:
    """Report the hosts that came or went, and judge the others by their new rate over the old."""
    old_hosts, new_hosts = set(old.names), set(new.names)
    if gone := old_hosts - new_hosts:
        yield Finding(
            "missing", "fail", f"{old.kind}, to and from {fold_hosts(gone)}", subject=old.kind
        )
    if added := new_hosts - old_hosts:
        yield _no_baseline_finding(
            f"{new.kind}, to and from {fold_hosts(added)}", new.kind, strictness
        )
    before, after = (run.tables(hosts=old_hosts & new_hosts) for run in (old, new))
    ratios = []
    for old_table, new_table in _pair_rails(before, after):
        if old_table and new_table:
            table, lost = _divide_by_old(old_table, new_table)
            ratios.append(table)
            if lost:
                message = f"{new.kind}: {counted(lost, 'result')} between hosts that both runs have"
                yield Finding("missing", "fail", message, subject=new.kind)
        elif old_table:
            yield Finding("missing", "fail", f"{old.kind}, on {old_table.rail}", subject=old.kind)
        elif new_table:
            yield _no_baseline_finding(f"{new.kind}, on {new_table.rail}", new.kind, strictness)
    if not ratios:
        return
    rails = [table.rail for table in ratios]
    standard = LinkStandard(tolerance, 1.0, rails, unit="times the old rate")
    for finding in LinkVerdict(ratios, standard).findings(strictness):
        if finding.status != "warn":  # Being faster than before is no fault.
            headline = finding.headline and f"Against the baseline: {finding.headline}"
            if finding.status == "pass":
                finding = replace(finding, detail=f"No link has lost {tolerance:.0%} of its rate")
            yield replace(finding, subject=new.kind, headline=headline)


def _no_baseline_finding(what: str, kind: str, strictness: Strictness) -> Finding:
    tolerated = strictness.tolerates(optional=False)
    return Finding("added", "unknown", what, subject=kind, tolerated=tolerated)


def _pair_rails(
    before: Sequence[LinkTable], after: Sequence[LinkTable]
) -> list[tuple[LinkTable | None, LinkTable | None]]:
    """Pair the rails by name. A rail with no name, as in older files, pairs with the fastest."""
    old, new = ({table.rail: table for table in tables} for tables in (before, after))
    for unnamed, other in ((old, new), (new, old)):
        if [*unnamed] == [""] and other:
            fastest = max(other, key=lambda rail: float(np.nan_to_num(healthy_rate(other[rail]))))
            unnamed[fastest] = unnamed.pop("")
    return [(old.get(rail), new.get(rail)) for rail in old | new]


def _divide_by_old(old: LinkTable, new: LinkTable) -> tuple[LinkTable, int]:
    """Return new rates over old, and how many of the old results the new run should have had."""
    old_gb_s, old_us = (
        _old_figures(old, new, values, limiting)
        for values, limiting in ((old.gb_s, np.minimum), (old.latency_us, np.maximum))
    )
    is_known = ~np.isnan(old_gb_s)
    expected = np.count_nonzero(is_known if new.is_sampled else ~np.isnan(old.gb_s))
    lost = int(expected - np.count_nonzero(is_known & ~np.isnan(new.gb_s)))
    # Scale the latencies as if every pair had had the healthy latency in the old run.
    healthy_us = healthy_latency(old.latency_us)
    ratios = replace(
        new,
        healthy_us=healthy_us,
        gb_s=new.gb_s / old_gb_s,
        latency_us=new.latency_us * healthy_us / np.where(old_us > 0, old_us, np.nan),
        retransmitted=np.full_like(new.gb_s, np.nan),
    )
    return ratios, max(0, lost)


def _old_figures(old: LinkTable, new: LinkTable, values: Array, limiting: np.ufunc) -> Array:
    """Return the old figures of the new table's pairs.

    Two samples share few pairs. So if the old run was one, a pair's old figure is that of the
    worse of its two ports: the sender's median for sending, or the receiver's for receiving.
    """
    index = {name: place for place, name in enumerate(old.names)}
    ends = np.array([index.get(name, -1) for name in new.names])[new.ends]
    if old.is_sampled:
        sent, received = map(old.median_by_host, (values, values[:, ::-1]))
        figures = limiting(sent[ends], received[ends[:, ::-1]])
    else:
        figures = old.as_matrix(values)[ends, ends[:, ::-1]]
    return np.where(ends.min(axis=1, keepdims=True) < 0, np.nan, figures)
