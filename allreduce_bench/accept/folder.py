"""The folder that an acceptance writes into, and its ending."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from allreduce_bench.accept.archive import FOUND_FAULTS, baseline_run, open_stages, time_axis_rows
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.results.files import check_writable, replace_file
from allreduce_bench.results.finding_files import IN_A_FOLDER, unfinished
from allreduce_bench.results.findings import (
    STATUSES,
    Finding,
    exit_code_of,
    hosts_to_drain,
    verdict_of,
)
from allreduce_bench.results.host_lists import fold_hosts
from allreduce_bench.results.metadata import append_metadata
from allreduce_bench.results.parameters import parse_parameters
from allreduce_bench.results.reading import Results
from allreduce_bench.results.recording import Outputs, ResultFiles
from allreduce_bench.results.rows import LinkRow, Row
from allreduce_bench.text import one_line

_MOST_LINES = 30
_MOST_WARNINGS = 5
_TITLE = "Cluster acceptance"
_REPORT_MARK = b"allreduce-bench"


class AcceptanceFolder(ResultFiles):
    """The CSV files and the archive keep every run. Findings and the report are of the last."""

    def __init__(
        self,
        path: Path,
        baseline: Path | None,
        outputs: Outputs,
        write_stdout: Callable[[str], object],
    ) -> None:
        super().__init__("accept", outputs, Row, write_stdout)
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"cannot make {path}: {error.strerror}. Choose another --out") from None
        self._path, self._report, self._baseline_path = path, path / "report.html", baseline
        self.verdicts.add_file("json", path / IN_A_FOLDER)
        check_writable(self._report)
        if self._report.exists() and _REPORT_MARK not in self._report.read_bytes()[:1000]:
            raise BadInput(f"{self._report} is not ours, and was left as it is. Use another --out")
        self._report.unlink(missing_ok=True)  # the last run's verdict must not stand for this one
        self._warnings: list[str] = []  # of earlier runs, which have no bearing on the verdict
        self._files = open_stages(path, self._warnings)
        self._environments: dict[str, dict[str, Any]] = {}
        self._described: set[str] = set()
        self._baseline: Results | None = None

    def read_baseline(self) -> None:
        """Once the findings say that the run is unfinished, and before it adds to the files."""
        if self._baseline_path:
            self._baseline = baseline_run(self._baseline_path, self._warnings)

    def add_environment(self, run_id: str, facts: Mapping[str, Any]) -> None:
        self._environments[run_id] = dict(facts)

    def add_findings(self, findings: Sequence[Finding]) -> None:
        super().add_findings(findings)
        self.verdicts.begin()

    def add_rows(self, rows: Sequence[Row]) -> None:
        super().add_rows(rows)
        if not rows:
            return
        parameters = parse_parameters(getattr(rows[0], "parameters", None))
        stage = "links" if isinstance(rows[0], LinkRow) else parameters.get("stage", "sweep")
        if stage not in self._described:
            self._described.add(stage)
            run_id = rows[0].run_id
            append_metadata(self._files[stage].path, run_id, self._environments.get(run_id, {}))
        self._files[stage].append(rows)

    def conclusions(self, has_burn_in: bool, host_count: int) -> list[Finding]:
        """The changes since the baseline, and each check that has not been made."""
        found = [*self._unmade(has_burn_in, host_count)]
        if self._baseline_path and self.rows:
            found += self._changes()
        return found

    def _changes(self) -> list[Finding]:
        from allreduce_bench.accept.baseline import changes

        message = f"the baseline in {self._baseline_path} cannot be read"
        unread = Finding("baseline", "unknown", message, remedy="Restore it, or make a new one")
        if not self._baseline:
            return [unread]
        try:
            found = changes(self._baseline, Results(self.rows, self._environments))
        except Exception as error:  # Saved facts may be damaged in any way.
            return [replace(unread, detail=f"{message}: {first_line(error)}")]
        if any(facts[FOUND_FAULTS] for facts in self._baseline.environments.values()):
            found.append(Finding("baseline", "warn", "the baseline had faults of its own"))
        return found

    def _unmade(self, has_burn_in: bool, host_count: int) -> Iterator[Finding]:
        made = {finding.check for finding in self.verdicts.findings}
        checks = {}
        if host_count > 1:
            checks["hardware"] = "the comparison of the hosts"
            checks |= {"hosts": "each host alone", "links": "the links", "sweep": "the sweep"}
        elif not self._baseline_path:
            message = "one host has no links, and no others to be held against"
            yield Finding("hosts", "unknown", message, remedy="Give more hosts, or a --baseline")
        if has_burn_in:
            checks["burn-in"] = "the burn-in"
        for check, what in checks.items():
            if check not in made:
                yield Finding(check, "unknown", f"{what} was not judged, as the run ended before")

    def publish(self, say: Callable[[str], None]) -> None:
        findings = self.verdicts.findings
        try:
            if "sweep" in self._described and all(found.check != "run" for found in findings):
                for run_id, facts in self._environments.items():
                    ending = {FOUND_FAULTS: verdict_of(findings) == "fail"}
                    append_metadata(self._files["sweep"].path, run_id, facts | ending)
            replace_file(self._report, self._html().encode(errors="replace"))
        except Exception as error:
            # The hosts to drain are known, even if nothing more can be written.
            for line in ("", *closing_lines([*findings, unfinished(first_line(error))], None)):
                say(line)
            raise
        warnings = list(dict.fromkeys(self._warnings))
        for warning in warnings[:_MOST_WARNINGS]:
            say(f"warning: {one_line(warning)}")
        if len(warnings) > _MOST_WARNINGS:
            say(f"warning: and {len(warnings) - _MOST_WARNINGS} more like these")
        for line in ("", *closing_lines(findings, self._report)):
            say(line)

    def _html(self) -> str:
        from allreduce_bench.analysis.report.page import ReportPage

        results = Results(self.rows, self._environments, self._warnings)
        try:
            history = time_axis_rows(self._path, self._warnings)
            return ReportPage(results, self.verdicts.findings, history).html(_TITLE)
        except Exception as error:  # Nothing in earlier runs may cost this one its report.
            self._warnings.append(f"the report has no time axis: {first_line(error)}")
            return ReportPage(results, self.verdicts.findings, []).html(_TITLE)


def closing_lines(findings: Sequence[Finding], report: Path | None) -> Iterator[str]:
    shown = (found for found in findings if found.status != "pass" or found.check != "result")
    ordered = sorted(dict.fromkeys(shown), key=lambda found: -STATUSES.index(found.status))
    for found in reversed(ordered[:_MOST_LINES]):  # the worst last, where it is seen
        prefix = {"warn": "warning: ", "unknown": "UNKNOWN: ", "fail": "FAULT: "}.get(found.status)
        yield str(found) if found.kind or not prefix else f"{prefix}{found}"
    if len(ordered) > _MOST_LINES:
        yield f"And {len(ordered) - _MOST_LINES} more, which findings.json has"
    if report:
        yield f"The report is {report}"
    if drained := hosts_to_drain(findings):
        yield f"DRAIN: {fold_hosts(drained)}"
    yield "FAIL" if exit_code_of(findings) or not findings else "PASS"
