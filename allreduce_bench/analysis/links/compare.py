"""Judging new links against old ones, pair by pair. docs/analysis.md has the method."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from allreduce_bench.analysis.links.matrix import LinkMatrix, LinkRun, latest_of_each_kind
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE, LinkVerdict, healthy_latency
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.results.host_lists import fold_hosts
from allreduce_bench.results.rows import Row


def compare_links(
    old: Sequence[Row], new: Sequence[Row], threshold: float, strictness: Strictness
) -> Iterator[Finding]:
    before, after = latest_of_each_kind(old), latest_of_each_kind(new)
    for kind in before | after:
        if kind not in after:
            yield Finding("missing", "fail", kind, subject=kind)
        elif kind not in before:
            yield _added(kind, kind, strictness)
        else:
            tolerance = max(DEFAULT_TOLERANCE, threshold / (1 + threshold))
            yield from _changes(before[kind], after[kind], tolerance, strictness)


def _changes(
    old: LinkRun, new: LinkRun, tolerance: float, strictness: Strictness
) -> Iterator[Finding]:
    had, has = set(old.names), set(new.names)
    if gone := had - has:
        yield Finding("missing", "fail", f"{old.kind} of {fold_hosts(gone)}", subject=old.kind)
    if added := has - had:
        yield _added(f"{new.kind} of {fold_hosts(added)}", new.kind, strictness)
    common = [name for name in new.names if name in had]
    if len(common) < 2:
        return
    ratios, healthy_us, lost = _ratios(old.matrix(common), new.matrix(common))
    if lost:
        message = f"{new.kind}: {lost} results between hosts that both runs have"
        yield Finding("missing", "fail", message, subject=new.kind)
    verdict = LinkVerdict(ratios, tolerance, 1.0, "times the old rate", healthy_us)
    for finding in verdict.findings(strictness):
        if finding.status != "warn":  # being faster than before is no fault
            headline = finding.headline and f"Against the baseline: {finding.headline}"
            if finding.status == "pass":
                finding = replace(finding, detail=f"No link has lost {tolerance:.0%} of its rate")
            yield replace(finding, subject=new.kind, headline=headline)


def _added(what: str, kind: str, strictness: Strictness) -> Finding:
    tolerated = strictness.tolerates(optional=False)
    return Finding("added", "unknown", what, subject=kind, tolerated=tolerated)


def _ratios(old: LinkMatrix, new: LinkMatrix) -> tuple[LinkMatrix, float, int]:
    """Return new over old, the old healthy latency, and how many results the new run lacks.

    The ratios overwrite `new`, since a matrix may take hundreds of megabytes.
    """
    lost = int(np.count_nonzero(np.isnan(new.gb_s) & ~np.isnan(old.gb_s)))
    new.gb_s /= old.gb_s
    # As if every pair had had the healthy latency before.
    healthy_us = healthy_latency(old.latency_us)
    new.latency_us *= healthy_us
    new.latency_us /= np.where(old.latency_us > 0, old.latency_us, np.nan)
    return new, healthy_us, lost
