"""Logs in which one test ran on each host or each pair, and the hosts on which it failed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from allreduce_bench.errors import BadInput
from allreduce_bench.importers.common import ImportedRun
from allreduce_bench.importers.lines import quoted
from allreduce_bench.results.console import without_domain
from allreduce_bench.results.rows import CollectiveRow

_RunsOfHost = tuple[str | None, list[ImportedRun]]  # The host is the one in the prefix, if any.
_HOST = r"([\w.-]{1,253})"
_UNNAMED = "unnamed-host"
_LOST_HOST = re.compile(
    rf"(?:pdsh@\S{{1,253}}|clush): {_HOST}: .{{0,80}}(?:exited with exit code [1-9]|timeout)"
    rf"|srun: error: {_HOST}: tasks? \d|ssh: connect to host {_HOST} port"
    rf"|ssh: Could not resolve hostname {_HOST}:"
    rf"|(?<![\w.-]){_HOST}: Test \w+ failure"
)


def on_hosts(parts: Sequence[_RunsOfHost]) -> list[ImportedRun]:
    """Name each run after the host that printed it, unless the run lists other hosts.

    nccl-tests cuts a name at its first dot, so only a prefix can give a host's domain.
    """
    _refuse_ambiguous_pairs(parts)
    return [run for host, runs in parts for run in _on_host(runs, host)]


def _refuse_ambiguous_pairs(parts: Sequence[_RunsOfHost]) -> None:
    """Raise BadInput if a name in a pair could mean either of two hosts that printed lines."""
    rows = _first_rows(run for _, runs in parts for run in runs)
    listed = {name for row in rows if row.hosts == 2 for name in (row.host_names or "").split(",")}
    full_names: dict[str, str] = {}
    for host in (host for host, _ in parts if host and without_domain(host) in listed):
        if (twin := full_names.setdefault(without_domain(host), host)) != host:
            raise BadInput(
                f"{twin} and {host} differ only in their domain, which nccl-tests leaves out, so "
                "its pairs cannot be told apart. Import each domain's lines into its own CSV"
            )


def _on_host(runs: list[ImportedRun], host: str | None) -> list[ImportedRun]:
    if not host:
        return runs
    for row in (row for run in runs for row in run.rows):
        if isinstance(row, CollectiveRow) and row.host_names in (None, without_domain(host)):
            row.host_names = host
    runs = runs or [ImportedRun([], "it printed no whole table")]
    return [replace(run, hosts=run.hosts or (host,)) if run.failure else run for run in runs]


def is_survey(runs: Iterable[ImportedRun]) -> bool:
    """Return whether the runs are of several hosts or pairs, one at a time."""
    return len({row.host_names for row in _first_rows(runs)}) > 1


def with_failed_hosts(runs: Sequence[ImportedRun], lines: Sequence[str]) -> list[ImportedRun]:
    """Add a row with no figures for each host or pair that failed, so that it cannot be missed."""
    failed = {run.hosts: run.failure for run in runs if run.failure and run.hosts}
    seen = {host for hosts in failed for host in hosts}
    rows = [*_first_rows(runs)]
    lost = {
        (host,): f"the log says {quoted(found.string)}"
        for found in filter(None, map(_LOST_HOST.search, lines))
        if (host := found[found.lastindex or 0]) not in seen
    }
    added = [ImportedRun([], failure, hosts=hosts) for hosts, failure in lost.items() if rows]
    if is_survey(runs):
        unnamed = [run.failure for run in runs if run.failure and not run.hosts]
        if unnamed and not lost:  # A run may fail before it has printed any name.
            failed[_UNNAMED,] = unnamed[0]
        added += [ImportedRun([_skipped(rows[0], *one)]) for one in (failed | lost).items()]
    return [*runs, *added]


def _first_rows(runs: Iterable[ImportedRun]) -> Iterator[CollectiveRow]:
    for row in (run.rows[0] for run in runs if run.rows):
        if isinstance(row, CollectiveRow) and row.surveyed_hosts():
            yield row


def _skipped(like: CollectiveRow, hosts: Sequence[str], failure: str) -> CollectiveRow:
    case = (
        "source",
        "backend",
        "device",
        "np",
        "hosts",
        "fusion",
        "collective",
        "dtype",
        "size_bytes",
    )
    return CollectiveRow(
        **{name: getattr(like, name) for name in case},
        run_id="",
        status="skipped",
        note=failure,
        host_names=",".join(hosts),
    )
