"""Judging new links against old ones, pair by pair. docs/analysis.md has the method."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from allreduce_bench.analysis.link_matrix import LinkMatrix, latest_of_each_kind, matrices
from allreduce_bench.analysis.slow_links import DEFAULT_TOLERANCE, Verdict, healthy_latency
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.host_lists import fold_hosts
from allreduce_bench.results.rows import Row


def compare_links(old: Sequence[Row], new: Sequence[Row], threshold: float) -> Iterator[Finding]:
    before, after = (
        {matrix.kind: matrix for matrix in latest_of_each_kind(matrices(rows)).values()}
        for rows in (old, new)
    )
    for kind in before | after:
        if kind not in after:
            yield Finding("missing", "fail", kind, subject=kind)
        elif kind not in before:
            yield Finding("added", "unknown", kind, subject=kind)
        else:
            tolerance = max(DEFAULT_TOLERANCE, threshold / (1 + threshold))
            yield from _changes(before[kind], after[kind], tolerance)


def _changes(old: LinkMatrix, new: LinkMatrix, tolerance: float) -> Iterator[Finding]:
    had, has = set(old.names), set(new.names)
    if gone := had - has:
        yield Finding("missing", "fail", f"{old.kind} of {fold_hosts(gone)}", subject=old.kind)
    if added := has - had:
        yield Finding("added", "unknown", f"{new.kind} of {fold_hosts(added)}", subject=new.kind)
    ratios = LinkMatrix.empty([name for name in new.names if name in had])
    if len(ratios.names) < 2:
        return
    was, now = (_among(matrix, ratios.names, matrix.gb_s) for matrix in (old, new))
    ratios.gb_s = now / was
    was_us, now_us = (_among(matrix, ratios.names, matrix.latency_us) for matrix in (old, new))
    # As if every pair had had the healthy latency before.
    healthy_us = healthy_latency(was_us)
    ratios.latency_us = healthy_us * now_us / np.where(was_us > 0, was_us, np.nan)
    if lost := np.count_nonzero(np.isnan(now) & ~np.isnan(was)):
        message = f"{new.kind}: {lost} results between hosts that both runs have"
        yield Finding("missing", "fail", message, subject=new.kind)
    for finding in Verdict(ratios, tolerance, 1.0, "times the old rate", healthy_us).findings():
        if finding.status != "warn":  # being faster than before is no fault
            headline = finding.headline and f"Against the baseline: {finding.headline}"
            if finding.status == "pass":
                finding = replace(finding, message=f"No link has lost {tolerance:.0%} of its rate")
            yield replace(finding, subject=new.kind, headline=headline)


def _among(matrix: LinkMatrix, names: Sequence[str], values: Array) -> Array:
    index = {name: place for place, name in enumerate(matrix.names)}
    places = [index[name] for name in names]
    return values[np.ix_(places, places)]
