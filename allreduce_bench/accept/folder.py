"""The folder that an acceptance writes into, and its ending."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from allreduce_bench.errors import BadInput
from allreduce_bench.results.files import check_writable, replace_file
from allreduce_bench.results.finding_files import IN_A_FOLDER
from allreduce_bench.results.findings import (
    STATUSES,
    Finding,
    exit_code_of,
    hosts_to_drain,
    verdict_of,
)
from allreduce_bench.results.host_lists import fold_hosts
from allreduce_bench.results.metadata import append_metadata, read_metadata
from allreduce_bench.results.parameters import parse_parameters
from allreduce_bench.results.reading import Results, read_results
from allreduce_bench.results.recording import Outputs, ResultFiles
from allreduce_bench.results.rows import CollectiveRow, LinkRow, Row
from allreduce_bench.results.writing import CsvFile

_STAGES: dict[str, type[Row]] = {
    "hosts": CollectiveRow,
    "links": LinkRow,
    "sweep": CollectiveRow,
    "burn-in": CollectiveRow,
}
_FOUND_FAULTS = "found_faults"  # in the metadata of a run that finished
_MOST_LINES = 30
_REPORT_MARK = b"allreduce-bench"


class Folder(ResultFiles):
    """The CSV files keep every run. The findings and the report are of the last."""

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
        self._report, self._baseline_path = path / "report.html", baseline
        self.verdicts.add_file("json", path / IN_A_FOLDER)
        self._files = {name: CsvFile(path / f"{name}.csv", kind) for name, kind in _STAGES.items()}
        check_writable(self._report)
        if self._report.exists() and _REPORT_MARK not in self._report.read_bytes()[:1000]:
            raise BadInput(f"{self._report} is not ours, and was left as it is. Use another --out")
        self._report.unlink(missing_ok=True)  # the last run's verdict must not stand for this one
        self._environments: dict[str, dict[str, Any]] = {}
        self._described: set[str] = set()
        self._baseline: Results | None = None

    def read_baseline(self) -> None:
        """Once the findings say that the run is unfinished, and before it adds to the files."""
        if self._baseline_path:
            self._baseline = _baseline_run(self._baseline_path)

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
        from allreduce_bench.accept.baseline import changes

        found = [*self._unmade(has_burn_in, host_count)]
        if self._baseline and self.rows:
            found += changes(self._baseline, Results(self.rows, self._environments))
            if any(facts[_FOUND_FAULTS] for facts in self._baseline.environments.values()):
                found.append(Finding("baseline", "warn", "the baseline had faults of its own"))
        return found

    def _unmade(self, has_burn_in: bool, host_count: int) -> Iterator[Finding]:
        made = {finding.check for finding in self.verdicts.findings}
        checks = {}
        if host_count > 1:
            checks["hardware"] = "the comparison of the hosts"
            checks |= {"hosts": "each host alone", "links": "the links", "sweep": "the sweep"}
        elif not self._baseline:
            message = "one host has no links, and no others to be held against"
            yield Finding("hosts", "unknown", message, "Give more hosts, or a --baseline")
        if has_burn_in:
            checks["burn-in"] = "the burn-in"
        for check, what in checks.items():
            if check not in made:
                yield Finding(check, "unknown", f"{what} was not judged, as the run ended before")

    def publish(self, say: Callable[[str], None]) -> None:
        from allreduce_bench.analysis.report import Page

        findings = self.verdicts.findings
        if "sweep" in self._described and all(found.check != "run" for found in findings):
            for run_id, facts in self._environments.items():
                ending = {_FOUND_FAULTS: verdict_of(findings) == "fail"}
                append_metadata(self._files["sweep"].path, run_id, facts | ending)
        saved = [self._files[stage].path for stage in ("links", "sweep")]
        history = read_results(path for path in saved if path.exists()).rows
        page = Page(Results(self.rows, self._environments), findings, history)
        replace_file(self._report, page.html("Cluster acceptance").encode(errors="replace"))
        for line in ("", *closing_lines(findings, self._report)):
            say(line)


def closing_lines(findings: Sequence[Finding], report: Path) -> Iterator[str]:
    shown = (found for found in findings if found.status != "pass" or found.check != "result")
    ordered = sorted(dict.fromkeys(shown), key=lambda found: -STATUSES.index(found.status))
    for found in reversed(ordered[:_MOST_LINES]):  # the worst last, where it is seen
        has_keyword = found.message.partition(":")[0].isupper()
        prefix = {"warn": "warning: ", "unknown": "UNKNOWN: ", "fail": "FAULT: "}.get(found.status)
        yield str(found) if has_keyword or not prefix else f"{prefix}{found}"
    if len(ordered) > _MOST_LINES:
        yield f"And {len(ordered) - _MOST_LINES} more, which findings.json has"
    yield f"The report is {report}"
    if drained := hosts_to_drain(findings):
        yield f"DRAIN: {fold_hosts(drained)}"
    yield "FAIL" if exit_code_of(findings) or not findings else "PASS"


def _baseline_run(folder: Path) -> Results:
    """The last that found no fault, or a retry would clear any regression. Else the last of all."""
    sweep = folder / "sweep.csv"
    runs = read_metadata(sweep, [])
    finished = [run_id for run_id, facts in runs.items() if _FOUND_FAULTS in facts]
    if not finished:
        raise BadInput(
            f"{folder} holds no run that finished. Give --baseline a folder that `accept` wrote"
        )
    run_id = next((run for run in finished[::-1] if not runs[run][_FOUND_FAULTS]), finished[-1])
    paths = (folder / f"{stage}.csv" for stage in ("hosts", "links", "sweep"))
    rows = read_results(path for path in paths if path.exists()).rows
    return Results([row for row in rows if row.run_id == run_id], {run_id: runs[run_id]})
