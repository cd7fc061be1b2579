"""Judging saved links runs: which describe the cluster as it is now, and what they leave out."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.links.runs import LinkRun, check_limits, link_runs
from allreduce_bench.analysis.links.table import LinkTable
from allreduce_bench.analysis.links.verdict import LinkStandard, LinkVerdict
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.findings import Finding, Kind
from allreduce_bench.results.rows import SESSION_SECONDS, Row, unix_time


class SavedLinkRuns:
    """The links runs among some rows.

    `current` has the last of each kind, and those of its session with other hosts or labels.
    """

    def __init__(
        self,
        rows: Iterable[Row],
        standard: LinkStandard | None = None,
        environments: Mapping[str, Mapping[str, Any]] = {},
    ) -> None:
        self._standard, self._environments = standard or LinkStandard(), environments
        self.current: list[LinkRun] = []
        # For an earlier run, its hosts that no later run of at least as many has on all rails.
        self._not_covered: dict[LinkRun, set[str]] = {}
        self._last_runs: dict[tuple[str, str], LinkRun] = {}  # by kind and host
        runs = link_runs(rows)
        for of_one_kind in group_by(runs, lambda run: run.kind).values():
            self._select_current(of_one_kind)
        self.replaced_count = len(runs) - len(self.current)
        check_limits(self.current)

    def _select_current(self, runs: list[LinkRun]) -> None:
        """Add the current runs of one kind, and note the hosts that the others alone cover."""
        newest = unix_time(runs[-1].rows[0])
        # By host and rail, the most hosts of any later run that had them. "" is any rail.
        widest: dict[tuple[str, str], int] = {}
        seen_by_label: dict[str | None, set[str]] = {}
        chosen = []
        for run in reversed(runs):
            same_label = seen_by_label.setdefault(run.rows[0].label, set())
            is_recent = newest and newest - unix_time(run.rows[0]) <= SESSION_SECONDS
            if run is runs[-1] or (is_recent and same_label.isdisjoint(run.names)):
                chosen.append(run)
            elif hosts := {
                host
                for host, rail in product(run.names, run.by_rail)
                if widest.get((host, rail), 0) < len(run.names)
            }:
                self._not_covered[run] = hosts
            for port in product(run.names, {"", *run.by_rail}):
                widest[port] = max(widest.get(port, 0), len(run.names))
            for host in run.names:
                self._last_runs.setdefault((run.kind, host), run)
            same_label.update(run.names)
        self.current += reversed(chosen)

    def _judge(self, run: LinkRun) -> tuple[list[LinkTable], list[Finding]]:
        """Return a run's tables and findings. What was not given anew is as it was for the run."""
        facts = self._environments.get(run.run_id, {})
        tables = run.tables(facts)
        return tables, LinkVerdict(tables, self._standard.with_saved(facts)).findings()

    def judge_current(self) -> Iterator[tuple[LinkRun, list[LinkTable], list[Finding]]]:
        """Yield each current run with its tables and its findings."""
        for run in self.current:
            tables, findings = self._judge(run)
            yield run, tables, [replace(finding, subject=run.run_id) for finding in findings]

    def judge_earlier(self) -> Iterator[Finding]:
        """Report the hosts that the current runs leave out, or that only seem to be repaired.

        Being left out does not clear a host's fault. Nor does a run of fewer hosts, which may all
        be slow, unless the host reaches the rate that it missed.
        """
        check_limits(self._not_covered, counts_hosts=False)
        absent: dict[str, set[str]] = {}
        at_fault: set[tuple[str, str]] = set()
        for run, hosts in self._not_covered.items():
            faulty: set[str] = set()
            for found in self._judge(run)[1]:
                # A fault that names no host applies to all of them.
                named = hosts.intersection(found.hosts or run.names) if found.fails else set()
                faulty |= named - self._repaired_hosts(run, named, found)
            at_fault |= {(run.kind, host) for host in faulty}
            unseen = {host for host in hosts if self._last_runs[run.kind, host] is run}
            absent.setdefault(run.kind, set()).update(unseen)
            if gone := faulty & unseen:
                reason = f"not since run {run.run_id}, which they did not pass"
                yield _uncleared_fault("NOT MEASURED", run, gone, reason)
            if rechecked := faulty - unseen:
                reason = f"no later run reaches the rate missed in run {run.run_id}"
                yield _uncleared_fault("STILL SLOW", run, rechecked, reason)
        for kind, hosts in absent.items():
            if names := tuple(sorted(host for host in hosts if (kind, host) not in at_fault)):
                text = f"The last run of {kind} leaves out {fold_hosts(names)}"
                yield Finding("links", "unknown", text, subject=kind, hosts=names, tolerated=True)

    def _repaired_hosts(self, run: LinkRun, hosts: set[str], fault: Finding) -> set[str]:
        """Return the hosts that a later run measured, with no pair below the fault's rate limit."""
        min_gb_s = 0 if fault.limit_is_maximum else fault.limit or 0
        repaired = set()
        for last, own in group_by(hosts, lambda host: self._last_runs[run.kind, host]).items():
            # A fault's subject is its rail. If the later run lacks that rail, it shows no repair.
            rows = last.by_rail.get(fault.subject or "") if fault.subject else last.rows
            if rows and last is not run:
                slow = [(row.src, row.dst) for row in rows if (row.gb_s or 0) < min_gb_s]
                repaired |= set(own).difference(*slow)
        return repaired


def _uncleared_fault(keyword: Kind, run: LinkRun, hosts: set[str], reason: str) -> Finding:
    """Return an `unknown` for hosts that failed `run` and have not passed since."""
    text, names = f"{fold_hosts(hosts)} ({reason})", tuple(sorted(hosts))
    remedy = "Measure again with every host, or start a new file"
    return Finding(
        "links", "unknown", text, kind=keyword, remedy=remedy, subject=run.kind, hosts=names
    )
