"""The closing lines of `accept`, which scripts search and people paste into a ticket."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path

from allreduce_bench.job.allocation import slurm_job_id
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.draining import drain_reasons
from allreduce_bench.results.findings import STATUSES, Finding, exit_code_of, verdict_of
from allreduce_bench.units import counted

_MAX_SHOWN = 30
_PREFIXES = {"warn": "warning: ", "unknown": "UNKNOWN: ", "fail": "FAULT: "}


def summary_lines(
    findings: Sequence[Finding], hosts: Sequence[str], report: Path | None
) -> Iterator[str]:
    """Yield when and where it ran, the findings with the worst last, and the verdict."""
    yield ""
    yield _heading(hosts)
    shown = (one for one in findings if one.status != "pass" or one.check != "result")
    worst_first = sorted(dict.fromkeys(shown), key=lambda one: -STATUSES.index(one.status))
    for one in reversed(worst_first[:_MAX_SHOWN]):
        yield ("" if one.kind else _PREFIXES.get(one.status, "")) + str(one)
    if len(worst_first) > _MAX_SHOWN:
        yield f"And {len(worst_first) - _MAX_SHOWN} more in findings.json"
    if report:
        yield f"The report is {report}"
    if drained := drain_reasons(findings):
        yield f"DRAIN: {fold_hosts(drained)}"
    if verdict_of(findings) == "fail":
        yield "FAIL"
    elif exit_code_of(findings) or not findings:
        checks = ", ".join(dict.fromkeys(one.check for one in findings if one.fails)) or "any"
        if any(one.check == "run" for one in findings):
            yield "No fault was found, but the run did not finish"
        else:
            yield f"No fault was found, but these checks could not be made: {checks}"
        yield "UNKNOWN"
    else:
        yield "PASS"


def _heading(hosts: Sequence[str]) -> str:
    parts = [f"Acceptance of {datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC"]
    if job_id := slurm_job_id():
        parts.append(f"Slurm job {job_id}")
    if hosts:
        parts.append(f"{counted(len(hosts), 'host')}: {fold_hosts(hosts)}")
    return ", ".join(parts)
