"""Which saved runs of links describe the cluster as it is."""

from collections.abc import Iterable, Iterator

from allreduce_bench.analysis.links.matrix import LinkRun, check_run_count, check_size, link_runs
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE, LinkVerdict
from allreduce_bench.results.findings import Finding, Kind
from allreduce_bench.results.host_lists import fold_hosts
from allreduce_bench.results.rows import Row
from allreduce_bench.results.timestamps import SESSION_SECONDS, by_time


class CurrentLinks:
    """The last run of each kind, with those of the same night on other hosts or another label."""

    def __init__(self, rows: Iterable[Row]) -> None:
        every = link_runs(rows)
        self.runs: list[LinkRun] = []
        # By an earlier run, its hosts that no later run of as many hosts has had.
        self._left_out: dict[LinkRun, set[str]] = {}
        self._last_runs: dict[tuple[str, str], LinkRun] = {}  # by kind and host
        kinds: dict[str, list[LinkRun]] = {}
        for run in every:
            kinds.setdefault(run.kind, []).append(run)
        for runs in kinds.values():
            self._choose(runs)
        self.earlier = len(every) - len(self.runs)
        check_size(self.runs)

    def _choose(self, runs: list[LinkRun]) -> None:
        newest = by_time(runs[-1].rows[0])
        widest: dict[str, int] = {}  # by host, the most hosts of any later run that had it
        seen_by_label: dict[str | None, set[str]] = {}
        chosen = []
        for run in reversed(runs):
            same_label = seen_by_label.setdefault(run.rows[0].label, set())
            is_recent = newest and newest - by_time(run.rows[0]) <= SESSION_SECONDS
            if run is runs[-1] or (is_recent and same_label.isdisjoint(run.names)):
                chosen.append(run)
            elif hosts := {host for host in run.names if widest.get(host, 0) < len(run.names)}:
                self._left_out[run] = hosts
            for host in run.names:
                widest[host] = max(widest.get(host, 0), len(run.names))
                self._last_runs.setdefault((run.kind, host), run)
            same_label.update(run.names)
        self.runs += reversed(chosen)

    def left_out(
        self, tolerance: float = DEFAULT_TOLERANCE, link_gb_s: float | None = None
    ) -> Iterator[Finding]:
        """Name the hosts that the current runs leave out, or that only seem to be repaired.

        Being left out clears no host's fault. Nor does a run of fewer hosts, which may all be slow,
        unless the host reaches the rate that it missed.
        """
        check_run_count(self._left_out)
        absent: dict[str, set[str]] = {}
        at_fault: set[tuple[str, str]] = set()
        for run, hosts in self._left_out.items():
            faulty: set[str] = set()
            for found in LinkVerdict(run.matrix(), tolerance, link_gb_s).findings():
                # A fault that names no host is of all of them.
                named = hosts.intersection(found.hosts or run.names) if found.fails else set()
                faulty |= named - self._repaired(run, named, found)
            at_fault |= {(run.kind, host) for host in faulty}
            unseen = {host for host in hosts if self._last_runs[run.kind, host] is run}
            absent.setdefault(run.kind, set()).update(unseen)
            faults: tuple[tuple[Kind, set[str], str], ...] = (
                ("NOT MEASURED", faulty & unseen, "not since run {}, which they did not pass"),
                ("STILL SLOW", faulty - unseen, "no later run reaches the rate missed in run {}"),
            )
            for keyword, group, reason in faults:
                if group:
                    text = f"{fold_hosts(group)} ({reason.format(run.run_id)})"
                    remedy = "Measure again with every host, or start a new file"
                    yield Finding(
                        "links",
                        "unknown",
                        text,
                        remedy=remedy,
                        subject=run.kind,
                        hosts=tuple(sorted(group)),
                        kind=keyword,
                    )
        for kind, hosts in absent.items():
            if hosts := {host for host in hosts if (kind, host) not in at_fault}:
                message = f"The last run of {kind} leaves out {fold_hosts(hosts)}"
                names = tuple(sorted(hosts))
                yield Finding(
                    "links", "unknown", message, subject=kind, hosts=names, tolerated=True
                )

    def _repaired(self, run: LinkRun, hosts: set[str], fault: Finding) -> set[str]:
        """Return the hosts that were measured after this run, and then had no pair so slow."""
        limit = fault.limit if fault.limit and fault.unit == "GB/s" else 0
        later = {self._last_runs[run.kind, host] for host in hosts} - {run}
        repaired = set()
        for recheck in later:
            slow = [(row.src, row.dst) for row in recheck.rows if (row.gb_s or 0) < limit]
            rechecked = {host for host in hosts if self._last_runs[run.kind, host] is recheck}
            repaired |= rechecked.difference(*slow)
        return repaired
