"""The folder that an acceptance writes into, its report, and its summary on the console."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from allreduce_bench.accept import archive
from allreduce_bench.accept.gpus import RATE_CHECK
from allreduce_bench.accept.summary import summary_lines
from allreduce_bench.analysis.links.disturbances import discount
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.results.draining import drain_reasons, limit_drains, spare_a_majority
from allreduce_bench.results.files import check_writable, make_output_folder, replace_file
from allreduce_bench.results.finding_files import FINDINGS_FILE_NAME, unfinished_finding
from allreduce_bench.results.findings import (
    Finding,
    verdict_of,
)
from allreduce_bench.results.metadata import append_metadata
from allreduce_bench.results.reading import Results
from allreduce_bench.results.recording import Outputs, ResultFiles
from allreduce_bench.results.rows import LinkRow, Row, parse_parameters
from allreduce_bench.text import one_line

_MAX_WARNINGS_SHOWN = 5
_TITLE = "Cluster acceptance"
_OUR_MARK = b"allreduce-bench"  # near the start of every report and list that we write


class AcceptanceFolder(ResultFiles):
    """The --out folder. Its CSV files keep every run; its findings and report are of the last."""

    def __init__(
        self,
        path: Path,
        baseline: Path | None,
        outputs: Outputs,
        write_stdout: Callable[[str], object],
        max_drain: int | None = None,
    ) -> None:
        super().__init__("accept", outputs, Row, write_stdout)
        make_output_folder(path)
        self._path, self._report, self._baseline_path = path, path / "report.html", baseline
        self.verdicts.add_file("json", path / FINDINGS_FILE_NAME)
        self._drain_list, self._max_drain = path / "drain.txt", max_drain
        for verdict in (self._report, self._drain_list):
            _remove_last_verdict(verdict)
        self.hosts: list[str] = []  # all that were to be checked
        self._found: list[Finding] = []  # as the checks reported them, before any host is spared
        self._lock = threading.RLock()  # The report may be written while the checks still run.
        self._has_report = False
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
        self.hosts = self.hosts or [host["name"] for host in cast(Any, facts.get("hosts", ()))]

    def add_findings(self, findings: Sequence[Finding]) -> None:
        """Add findings and save them at once, in case the run is killed."""
        with self._lock:
            self._found += findings
            spared = spare_a_majority(self._found, len(self.hosts)) if self.hosts else self._found
            self.verdicts.findings[:] = limit_drains(spared, self._max_drain)
            self.verdicts.begin()

    def add_rows(self, rows: Sequence[Row]) -> None:
        """Append rows to the file of their stage, with the run's metadata before the first."""
        with self._lock:
            super().add_rows(rows)
            if rows:
                self._append_to_stage(rows)

    def _append_to_stage(self, rows: Sequence[Row]) -> None:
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
        changes = self._baseline_findings() if self._baseline_path and self.rows else []
        return missing + discount(changes, self._found)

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
            yield Finding(
                "hosts",
                "unknown",
                message,
                remedy="Give more hosts, or a --baseline from a run without --quick",
            )
        made = {finding.check for finding in self.verdicts.findings}
        if any(finding.kind == "WRONG" for finding in self.verdicts.findings):
            return  # That stands for each check that it kept from giving a rate.
        expected = ["hardware", "hosts", "links", "sweep"] if host_count > 1 else []
        for check in [*expected, "burn-in"] if has_burn_in else expected:
            if check not in made:
                yield Finding(check, "unknown", f"the run ended before the `{check}` check")

    def end_early(self, reason: str, say: Callable[[str], None]) -> None:
        with self._lock:
            if not self._has_report:
                self.add_findings([unfinished_finding(reason)])
                self.write_report(say)
                self.verdicts.end()

    def write_report(self, say: Callable[[str], None], has_page: bool = True) -> None:
        """Record whether a finished run found faults, write the files, and print the summary."""
        with self._lock:
            self._write_report(say, has_page)
            self._has_report = True

    def _write_report(self, say: Callable[[str], None], has_page: bool) -> None:
        findings = self.verdicts.findings
        try:
            reasons = drain_reasons(findings).items()
            replace_file(self._drain_list, "".join(f"{h} {why}\n" for h, why in reasons).encode())
            if "sweep" in self._saved_stages and all(found.check != "run" for found in findings):
                is_busy = any(found.kind == "BUSY" for found in findings)  # so it is no baseline
                for run_id, facts in self._environments.items():
                    ending = {archive.FOUND_FAULTS: is_busy or verdict_of(findings) == "fail"}
                    append_metadata(self._files["sweep"].path, run_id, facts | ending)
            if has_page:
                replace_file(self._report, self._report_html().encode(errors="replace"))
        except Exception as error:
            # The hosts to drain are known, even if nothing more can be written.
            unfinished = [*findings, unfinished_finding(first_line(error))]
            for line in summary_lines(unfinished, self.hosts, None):
                say(line)
            raise
        warnings = list(dict.fromkeys(self._warnings))
        for warning in warnings[:_MAX_WARNINGS_SHOWN]:
            say(f"warning: {one_line(warning)}")
        if len(warnings) > _MAX_WARNINGS_SHOWN:
            say(f"warning: and {len(warnings) - _MAX_WARNINGS_SHOWN} more like these")
        for line in summary_lines(findings, self.hosts, self._report if has_page else None):
            say(line)

    def _report_html(self) -> str:
        from allreduce_bench.analysis.report.page import ReportPage

        results = Results(self.rows, self._environments, self._warnings)
        try:
            history = archive.time_axis_rows(self._path, self._warnings)
            return ReportPage(results, self.verdicts.findings, history).html(_TITLE)
        except Exception as error:  # Damage in earlier runs must not prevent this run's report.
            self._warnings.append(f"the report has no time axis: {first_line(error)}")
            return ReportPage(results, self.verdicts.findings, []).html(_TITLE)


def _remove_last_verdict(path: Path) -> None:
    """Remove a file of the last run, which must not stand for this one. Refuse anyone else's."""
    check_writable(path)
    if path.exists() and (start := path.read_bytes()[:1000]) and _OUR_MARK not in start:
        raise BadInput(f"{path} is not ours, and was left as it is. Use another --out")
    path.unlink(missing_ok=True)
