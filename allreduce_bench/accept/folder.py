"""The folder that an acceptance writes into, its report, and its summary on the console."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from allreduce_bench.accept import archive
from allreduce_bench.accept.gpus import RATE_CHECK
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.files import check_writable, make_output_folder, replace_file
from allreduce_bench.results.finding_files import FINDINGS_FILE_NAME, unfinished_finding
from allreduce_bench.results.findings import (
    STATUSES,
    Finding,
    exit_code_of,
    hosts_to_drain,
    verdict_of,
)
from allreduce_bench.results.metadata import append_metadata
from allreduce_bench.results.reading import Results
from allreduce_bench.results.recording import Outputs, ResultFiles
from allreduce_bench.results.rows import LinkRow, Row, parse_parameters
from allreduce_bench.text import one_line

_MAX_FINDINGS_SHOWN, _MAX_WARNINGS_SHOWN = 30, 5
_TITLE = "Cluster acceptance"
_REPORT_MARK = b"allreduce-bench"  # near the start of every report that we write


class AcceptanceFolder(ResultFiles):
    """The --out folder. Its CSV files keep every run; its findings and report are of the last."""

    def __init__(
        self,
        path: Path,
        baseline: Path | None,
        outputs: Outputs,
        write_stdout: Callable[[str], object],
    ) -> None:
        super().__init__("accept", outputs, Row, write_stdout)
        make_output_folder(path)
        self._path, self._report, self._baseline_path = path, path / "report.html", baseline
        self.verdicts.add_file("json", path / FINDINGS_FILE_NAME)
        check_writable(self._report)
        if self._report.exists() and _REPORT_MARK not in self._report.read_bytes()[:1000]:
            raise BadInput(f"{self._report} is not ours, and was left as it is. Use another --out")
        self._report.unlink(missing_ok=True)  # the last run's verdict must not stand for this one
        self._warnings: list[str] = []  # about earlier runs; they do not affect the verdict
        self._files = archive.open_stage_files(path, self._warnings)
        self._environments: dict[str, dict[str, object]] = {}
        self._saved_stages: set[str] = set()
        self._baseline: Results | None = None

    def read_baseline(self) -> None:
        """Read the baseline. Call this once findings.json says `unknown`, before adding rows."""
        if self._baseline_path:
            self._baseline = archive.read_baseline_run(self._baseline_path, self._warnings)

    def add_environment(self, run_id: str, facts: Mapping[str, object]) -> None:
        self._environments[run_id] = dict(facts)

    def add_findings(self, findings: Sequence[Finding]) -> None:
        """Add findings and save them at once, in case the run is killed."""
        super().add_findings(findings)
        self.verdicts.begin()

    def add_rows(self, rows: Sequence[Row]) -> None:
        """Append rows to the file of their stage, with the run's metadata before the first."""
        super().add_rows(rows)
        if not rows:
            return
        parameters = parse_parameters(getattr(rows[0], "parameters", None))
        stage = "links" if isinstance(rows[0], LinkRow) else parameters.get("stage", "sweep")
        if stage not in self._saved_stages:
            self._saved_stages.add(stage)
            run_id = rows[0].run_id
            append_metadata(self._files[stage].path, run_id, self._environments.get(run_id, {}))
        self._files[stage].append(rows)

    def final_findings(self, has_burn_in: bool, host_count: int) -> list[Finding]:
        """Report each check that was not made, and the changes since the baseline."""
        missing = list(self._missing_checks(has_burn_in, host_count))
        return missing + (self._baseline_findings() if self._baseline_path and self.rows else [])

    def _baseline_findings(self) -> list[Finding]:
        """Compare this run with the baseline. One that cannot be read gives an `unknown`."""
        from allreduce_bench.accept.baseline import compare_with_baseline

        message = f"the baseline in {self._baseline_path} cannot be read"
        unreadable = Finding("baseline", "unknown", message, remedy="Restore it, or make a new one")
        if not self._baseline:
            return [unreadable]
        try:
            found = compare_with_baseline(self._baseline, Results(self.rows, self._environments))
        except Exception as error:  # Saved facts may be damaged in any way.
            return [replace(unreadable, detail=f"{message}: {first_line(error)}")]
        if any(facts[archive.FOUND_FAULTS] for facts in self._baseline.environments.values()):
            found.append(Finding("baseline", "warn", "the baseline had faults of its own"))
        return found

    def _missing_checks(self, has_burn_in: bool, host_count: int) -> Iterator[Finding]:
        """Yield an `unknown` for each check that should have given a finding, and gave none."""
        rated = (found for found in self.verdicts.findings if found.check == RATE_CHECK)
        has_rating = any(found.status in ("pass", "fail") for found in rated)
        if host_count == 1 and not (self._baseline_path or has_rating):
            message = "one host needs a baseline to compare with"
            yield Finding("hosts", "unknown", message, remedy="Give more hosts, or a --baseline")
        made = {finding.check for finding in self.verdicts.findings}
        expected = ["hardware", "hosts", "links", "sweep"] if host_count > 1 else []
        for check in [*expected, "burn-in"] if has_burn_in else expected:
            if check not in made:
                yield Finding(check, "unknown", f"the run ended before the `{check}` check")

    def write_report(self, say: Callable[[str], None]) -> None:
        """Record whether a finished run found faults, write report.html, and print the summary."""
        findings = self.verdicts.findings
        try:
            if "sweep" in self._saved_stages and all(found.check != "run" for found in findings):
                for run_id, facts in self._environments.items():
                    ending = {archive.FOUND_FAULTS: verdict_of(findings) == "fail"}
                    append_metadata(self._files["sweep"].path, run_id, facts | ending)
            replace_file(self._report, self._report_html().encode(errors="replace"))
        except Exception as error:
            # The hosts to drain are known, even if nothing more can be written.
            _say_summary([*findings, unfinished_finding(first_line(error))], None, say)
            raise
        warnings = list(dict.fromkeys(self._warnings))
        for warning in warnings[:_MAX_WARNINGS_SHOWN]:
            say(f"warning: {one_line(warning)}")
        if len(warnings) > _MAX_WARNINGS_SHOWN:
            say(f"warning: and {len(warnings) - _MAX_WARNINGS_SHOWN} more like these")
        _say_summary(findings, self._report, say)

    def _report_html(self) -> str:
        from allreduce_bench.analysis.report.page import ReportPage

        results = Results(self.rows, self._environments, self._warnings)
        try:
            history = archive.time_axis_rows(self._path, self._warnings)
            return ReportPage(results, self.verdicts.findings, history).html(_TITLE)
        except Exception as error:  # Damage in earlier runs must not prevent this run's report.
            self._warnings.append(f"the report has no time axis: {first_line(error)}")
            return ReportPage(results, self.verdicts.findings, []).html(_TITLE)


def _say_summary(found: Sequence[Finding], report: Path | None, say: Callable[[str], None]) -> None:
    """Print the findings with the worst last, then the hosts to drain, and PASS or FAIL."""
    shown = (one for one in found if one.status != "pass" or one.check != "result")
    worst_first = sorted(dict.fromkeys(shown), key=lambda one: -STATUSES.index(one.status))
    say("")
    for one in reversed(worst_first[:_MAX_FINDINGS_SHOWN]):
        prefix = {"warn": "warning: ", "unknown": "UNKNOWN: ", "fail": "FAULT: "}.get(one.status)
        say(str(one) if one.kind or not prefix else f"{prefix}{one}")
    if len(worst_first) > _MAX_FINDINGS_SHOWN:
        say(f"And {len(worst_first) - _MAX_FINDINGS_SHOWN} more in findings.json")
    if report:
        say(f"The report is {report}")
    if drained := hosts_to_drain(found):
        say(f"DRAIN: {fold_hosts(drained)}")
    say("FAIL" if exit_code_of(found) or not found else "PASS")
