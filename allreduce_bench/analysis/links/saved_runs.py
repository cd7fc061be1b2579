"""Judging saved links runs: which describe the cluster as it is now, and what they leave out."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.links.matrix import LinkMatrix, LinkRun, check_limits, link_runs
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE, LinkVerdict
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
        tolerance: float = DEFAULT_TOLERANCE,
        link_gb_s: float | None = None,
        environments: Mapping[str, Mapping[str, Any]] = {},
    ) -> None:
        self._environments = environments
        self._tolerance, self._link_gb_s = tolerance, link_gb_s
        self.current: list[LinkRun] = []
        # For an earlier run, its hosts that were in no later run of at least as many hosts.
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
        widest: dict[str, int] = {}  # by host, the most hosts of any later run that had it
        seen_by_label: dict[str | None, set[str]] = {}
        chosen = []
        for run in reversed(runs):
            same_label = seen_by_label.setdefault(run.rows[0].label, set())
            is_recent = newest and newest - unix_time(run.rows[0]) <= SESSION_SECONDS
            if run is runs[-1] or (is_recent and same_label.isdisjoint(run.names)):
                chosen.append(run)
            elif hosts := {host for host in run.names if widest.get(host, 0) < len(run.names)}:
                self._not_covered[run] = hosts
            for host in run.names:
                widest[host] = max(widest.get(host, 0), len(run.names))
                self._last_runs.setdefault((run.kind, host), run)
            same_label.update(run.names)
        self.current += reversed(chosen)

    def _matrix_of(self, run: LinkRun) -> LinkMatrix:
        """Return a run's matrix, with the speeds of its hosts' ports unless a rate was given."""
        matrix, saved = run.matrix(), self._environments.get(run.run_id, {}).get("link_speeds_gb_s")
        if isinstance(saved, dict) and not self._link_gb_s:
            matrix.speeds_gb_s = {k: v for k, v in saved.items() if isinstance(v, float) and v > 0}
        return matrix

    def judge_current(self) -> Iterator[tuple[LinkRun, LinkMatrix, list[Finding]]]:
        """Yield each current run with its matrix and its findings."""
        for run in self.current:
            matrix = self._matrix_of(run)
            findings = LinkVerdict(matrix, self._tolerance, self._link_gb_s).findings()
            yield run, matrix, [replace(finding, subject=run.run_id) for finding in findings]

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
            for found in LinkVerdict(
                self._matrix_of(run), self._tolerance, self._link_gb_s
            ).findings():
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
            if last is not run:
                slow = [(row.src, row.dst) for row in last.rows if (row.gb_s or 0) < min_gb_s]
                repaired |= set(own).difference(*slow)
        return repaired


def _uncleared_fault(keyword: Kind, run: LinkRun, hosts: set[str], reason: str) -> Finding:
    """Return an `unknown` for hosts that failed `run` and have not passed since."""
    text, names = f"{fold_hosts(hosts)} ({reason})", tuple(sorted(hosts))
    remedy = "Measure again with every host, or start a new file"
    return Finding(
        "links", "unknown", text, kind=keyword, remedy=remedy, subject=run.kind, hosts=names
    )
