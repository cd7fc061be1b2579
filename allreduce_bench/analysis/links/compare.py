"""Judging new links against old ones, pair by pair. docs/analysis.md has the method."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from allreduce_bench.analysis.links.matrix import LinkMatrix, LinkRun, latest_of_each_kind
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE, LinkVerdict, healthy_latency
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
    common = [name for name in new.names if name in old_hosts]
    if len(common) < 2:
        return
    ratios, healthy_us, lost = _divide_by_old(old.matrix(common), new.matrix(common))
    if lost:
        message = f"{new.kind}: {counted(lost, 'result')} between hosts that both runs have"
        yield Finding("missing", "fail", message, subject=new.kind)
    verdict = LinkVerdict(ratios, tolerance, 1.0, "times the old rate", healthy_us)
    for finding in verdict.findings(strictness):
        if finding.status != "warn":  # Being faster than before is no fault.
            headline = finding.headline and f"Against the baseline: {finding.headline}"
            if finding.status == "pass":
                finding = replace(finding, detail=f"No link has lost {tolerance:.0%} of its rate")
            yield replace(finding, subject=new.kind, headline=headline)


def _no_baseline_finding(what: str, kind: str, strictness: Strictness) -> Finding:
    tolerated = strictness.tolerates(optional=False)
    return Finding("added", "unknown", what, subject=kind, tolerated=tolerated)


def _divide_by_old(old: LinkMatrix, new: LinkMatrix) -> tuple[LinkMatrix, float, int]:
    """Return new rates over old, the old healthy latency, and how many results the new run lacks.

    The ratios overwrite `new`, since a matrix may take hundreds of megabytes.
    """
    lost = int(np.count_nonzero(np.isnan(new.gb_s) & ~np.isnan(old.gb_s)))
    new.gb_s /= old.gb_s
    # Scale the latencies as if every pair had had the healthy latency in the old run.
    healthy_us = healthy_latency(old.latency_us)
    new.latency_us *= healthy_us
    new.latency_us /= np.where(old.latency_us > 0, old.latency_us, np.nan)
    return new, healthy_us, lost
