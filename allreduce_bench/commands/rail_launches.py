"""A launch for each rail, where the first launch could not take them in turn.

MPI chooses its ports when it starts. So without PyTorch's Gloo, or between RDMA ports, a rail can
be tested by itself only in a launch of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from allreduce_bench.analysis.links.disturbances import discount
from allreduce_bench.analysis.links.runs import LinkRun, rail_facts
from allreduce_bench.analysis.links.switches import saved_topology
from allreduce_bench.analysis.links.table import console_lines
from allreduce_bench.analysis.links.verdict import LinkVerdict
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.commands.link_stage import LinkStage, with_clock_time
from allreduce_bench.errors import EXIT_FAULT_FOUND
from allreduce_bench.job.console import Console, QuietConsole
from allreduce_bench.job.launch import LaunchSettings, launch
from allreduce_bench.measure.links.fabric_survey import worst_slowdown_only
from allreduce_bench.results.findings import Finding, exit_code_of
from allreduce_bench.results.recording import Recorder
from allreduce_bench.results.rows import LinkRow, Row

_OF_THE_PAIRS = ("links", "pairs")  # the checks that are made again on all rails together
_OF_THE_LOAD = ("bisection", "uplinks", "topology")


def untested_rails(findings: Sequence[Finding]) -> list[str]:
    return [found.subject for found in findings if found.check == "rails" and found.subject]


class _HeldSurvey:
    """A recorder that holds back a survey which left rails untested, and passes the rest on.

    With nobody to pass it on to, it holds everything.
    """

    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder
        self.facts: Mapping[str, object] = {}
        self.rows: list[LinkRow] = []
        self.findings: list[Finding] = []
        self.passed_on: list[Finding] = []

    def add_environment(self, run_id: str, facts: Mapping[str, object]) -> None:
        self.facts = facts
        if self._recorder:
            self._recorder.add_environment(run_id, facts)

    def add_findings(self, findings: Sequence[Finding]) -> None:
        if not self._recorder or untested_rails(findings):
            self.findings += findings
            return
        # A slow port that is found later would explain a slow sweep.
        held = [found for found in findings if self.findings and found.check == "sweep"]
        self.findings += held
        self.passed_on += (others := [found for found in findings if found not in held])
        self._recorder.add_findings(others)

    def add_rows(self, rows: Sequence[Row]) -> None:
        links = [row for row in rows if isinstance(row, LinkRow)]
        if self._recorder and not (links and self.findings):
            self._recorder.add_rows(rows)
        else:
            self.rows += links

    def add_samples(self, run_id: str, case: str, rank: int, seconds: Array) -> None:
        if self._recorder:
            self._recorder.add_samples(run_id, case, rank, seconds)


def launch_on_every_rail(
    job: Sequence[str],
    settings: LaunchSettings,
    console: Console,
    files: Recorder,
    stage: LinkStage,
) -> tuple[int, list[str]]:
    """Launch a job that surveys links, and then each rail that it left untested.

    Return the exit code, and the console lines of a survey that was held back.
    """
    first = _HeldSurvey(files)
    try:
        exit_code = launch(job, settings, console, first).exit_code
        rails = untested_rails(first.findings)
        if rails and exit_code <= EXIT_FAULT_FOUND and len(stage.options.standard.rails) != 1:
            surveys = [_launch_rail(rail, settings, console, stage) for rail in rails]
            if all(one.rows and not untested_rails(one.findings) for one in surveys):
                _replace_survey(first, surveys, rails, stage)
                files.add_environment(settings.run_id, first.facts)
                exit_code = exit_code_of([*first.passed_on, *first.findings])
    finally:
        files.add_findings(first.findings)
        files.add_rows(first.rows)
    tables = LinkRun(first.rows).tables() if first.rows else []
    return exit_code, [*console_lines(tables), *map(str, first.findings)]


def _launch_rail(
    rail: str, settings: LaunchSettings, console: Console, stage: LinkStage
) -> _HeldSurvey:
    console.say(f"# Starting the ranks again, to test {rail} by itself")
    options, survey = stage.options, _HeldSurvey(None)
    flags = {
        "--rails": rail,
        "--tolerance": round(100 * options.standard.tolerance),
        "--backend": options.backend or "mpi",
        "--size": options.size_bytes,
        "--pairs": options.pairs,
    }
    words = [f"{flag}={value}" for flag, value in flags.items() if value]
    outcome = launch(
        ["allreduce_bench", "links", *words], settings, QuietConsole(console, rail), survey
    )
    if outcome.error:
        console.warn(f"the launch on {rail} failed: {outcome.error}")
    return survey


def _replace_survey(
    first: _HeldSurvey, surveys: Sequence[_HeldSurvey], rails: Sequence[str], stage: LinkStage
) -> None:
    """Put the rails' own results in place of those that the first launch got on a mix of them."""
    if first.rows and "+" not in (used := first.rows[0].rail or "+") and used not in rails:
        surveys = [first, *surveys]  # It happened to use a single rail, and so has tested that.
    tables = [table for one in surveys for table in LinkRun(one.rows).tables(one.facts)]
    standard = replace(stage.options.standard, topology=saved_topology(first.facts))
    verdict = LinkVerdict(tables, standard)
    found = list(map(with_clock_time, verdict.findings(stage.strictness)))
    for survey, rail in zip(surveys, verdict.rails, strict=True):
        if rail in verdict.main_rails:
            found += [one for one in survey.findings if one.check in _OF_THE_LOAD]
    judged = (*_OF_THE_PAIRS, *_OF_THE_LOAD, "rails", "setup")
    others = [one for own in (first, *surveys) for one in own.findings if one.check not in judged]
    found = discount(worst_slowdown_only(found), [*first.passed_on, *others])
    if any(one.status == "fail" for one in found):
        others = [
            replace(one, status="warn") if (one.check, one.status) == ("sweep", "fail") else one
            for one in others
        ]
    first.findings = list(dict.fromkeys([*found, *others]))
    first.rows = [row for one in surveys for row in one.rows]
    first.facts = {**first.facts, **rail_facts(tables)}
