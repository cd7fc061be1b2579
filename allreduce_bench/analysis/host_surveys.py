"""Comparing imported runs on each host or each pair one by one, so that none is pooled away."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low

from allreduce_bench.analysis.changes import Change, changes_between, format_points
from allreduce_bench.analysis.pairing import BenchmarkSeries
from allreduce_bench.results.console import fold_hosts, without_domain
from allreduce_bench.results.rows import CollectiveRow, Row

_ByHosts = Mapping[str, BenchmarkSeries]


def compare_hosts(
    old: BenchmarkSeries, new: BenchmarkSeries, name: str, axis: str
) -> tuple[list[Change], list[str]]:
    """Return each host's changes, and a message for each host or size that is missing.

    Hosts are compared with their own old launches, or with all old launches if they have none.
    """
    before, after = old.by_hosts(), new.by_hosts()
    if len(after) < 2 and len(before) < 2:
        return [], []
    cases = {
        f"{name} on {_folded(hosts)}": (before.get(hosts, old), own) for hosts, own in after.items()
    }
    if not after:  # The new log names no hosts, so each of its runs may be another one.
        cases = {f"{name} in run {run_id}": (old, own) for run_id, own in new.by_launch().items()}
    changes: list[Change] = []
    missing = [f"{name} on {hosts}" for hosts in _missing_hosts(before, after)]
    for case, (baseline, own) in cases.items():
        *earlier, last = own.by_launch().values()
        changes += changes_between(baseline, own, case, axis)
        if earlier:  # They may be from other nights, and must not hide a new fault.
            changes += changes_between(baseline, last, f"{case}, last run", axis)
        if lost := [at for at in baseline.points if at in new.points and at not in last.points]:
            missing.append(f"{case} at {format_points(lost, axis)}")
    return changes, missing


def _missing_hosts(before: _ByHosts, after: _ByHosts) -> Iterator[str]:
    """Yield the old hosts that have no new run, and those that have fewer than most hosts."""
    runs = {hosts: len(own.by_launch()) for hosts, own in after.items() if hosts in before}
    if len(runs) <= len(after) / 2:
        yield from _missing_from_regrouped_hosts(before, after)
        return
    if len(after) < len(before):
        yield "; ".join(map(_folded, sorted(before.keys() - after.keys())))
    usual = median_low(runs.values())
    for hosts in (hosts for hosts, count in runs.items() if count < usual):
        yield f"{_folded(hosts)}, which has {runs[hosts]} of the usual {usual} runs"


def _missing_from_regrouped_hosts(before: _ByHosts, after: _ByHosts) -> Iterator[str]:
    """Yield the hosts that are gone from a survey whose other hosts have new pairs or domains.

    If most of the new hosts are unknown, the runs are taken for other launches of one job.
    """
    old, new = ({host for key in side for host in key.split(",")} for side in (before, after))
    known = set(map(without_domain, old))
    familiar = sum(without_domain(host) in known for host in new)
    if familiar > len(new) / 2 and len(new) < len(old):
        yield fold_hosts(old - new)


def failed_hosts(rows: Sequence[Row]) -> dict[str, str | None]:
    """Return why the last imported run failed, for each host or pair on which it did."""
    last = {r.host_names: r for r in rows if isinstance(r, CollectiveRow) and r.host_names}
    return {_folded(hosts): row.note for hosts, row in last.items() if row.status == "skipped"}


def _folded(host_names: str) -> str:
    return fold_hosts(host_names.split(","))
