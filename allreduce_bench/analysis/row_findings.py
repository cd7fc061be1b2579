"""Findings that follow from rows alone: wrong results, skipped cases and the --min-busbw gate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.naming import name_case
from allreduce_bench.analysis.series import wrong_rows
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.results.rows import (
    ALL_COLLECTIVES,
    TOO_SMALL,
    BenchmarkRow,
    CollectiveRow,
    ReplayRow,
    Row,
)
from allreduce_bench.units import counted


def wrong_result_finding(row: BenchmarkRow) -> Finding:
    case = name_case(row)
    return Finding("result", "fail", f"{case}: {row.note}" if row.note else case, subject=case)


def saved_wrong_results(latest: Sequence[Row], earlier: Sequence[Row]) -> Iterator[Finding]:
    """Yield a failure for each wrong result in `latest`, and a warning for each in `earlier`."""
    yield from dict.fromkeys(map(wrong_result_finding, wrong_rows(latest, BenchmarkRow)))
    for found in dict.fromkeys(map(wrong_result_finding, wrong_rows(earlier, BenchmarkRow))):
        yield replace(found, status="warn", detail=f"in an earlier campaign, {found.message}")


def result_findings(
    rows: Sequence[CollectiveRow],
    backends_were_named: bool,
    strictness: Strictness = Strictness.NORMAL,
) -> Iterator[Finding]:
    """Report whether each backend's results were right, and which cases it left out.

    An unsupported case is reported only if the user named the backend, or no backend supports it.
    """
    tolerated = strictness.tolerates(optional=True)
    for name, members in group_by(rows, _series_name).items():
        wrong = wrong_rows(members, CollectiveRow)
        yield from map(wrong_result_finding, wrong)
        right = sum(row.status == "ok" for row in members)
        if right and members[0].np == 1:
            message, fix = (
                f"{name} ran on one rank, which communicates nothing",
                "Use -np 2 or more",
            )
            yield Finding(
                "result", "unknown", message, remedy=fix, subject=name, tolerated=tolerated
            )
        elif right and not wrong:
            message = f"{name} is right in {counted(right, 'case')}"
            yield Finding("result", "pass", message, subject=name)
        counts_unsupported = backends_were_named or _no_backend_supports(members[0], rows)
        yield from _unmeasured_cases(name, members, counts_unsupported, tolerated)


def saved_coverage_findings(
    rows: Sequence[Row], strictness: Strictness = Strictness.NORMAL
) -> Iterator[Finding]:
    """Report the cases that were skipped, and the replays that lack some of their trace's calls."""
    tolerated = strictness.tolerates(optional=True)
    collectives = [row for row in rows if isinstance(row, CollectiveRow)]
    for name, members in group_by(collectives, _series_name).items():
        yield from _unmeasured_cases(name, members, counts_unsupported=False, tolerated=tolerated)
    replays = (row for row in rows if isinstance(row, ReplayRow) and row.status != "unchecked")
    incomplete = (row for row in replays if row.collective == ALL_COLLECTIVES and row.note)
    for case, message in dict.fromkeys(map(_describe_gap, incomplete)):
        yield Finding("coverage", "unknown", message, subject=case, tolerated=tolerated)


def _describe_gap(total: ReplayRow) -> tuple[str, str]:
    """Return the subject and the message for a replay or a plan with untimed calls."""
    if total.layout:
        return total.trace, f"some layouts of {total.trace} have no time: {total.note}"
    return name_case(total), f"{name_case(total)} does not cover the whole trace: {total.note}"


def busbw_findings(
    rows: Sequence[CollectiveRow], min_gb_s: float, backends_were_named: bool
) -> Iterator[Finding]:
    """Check that each backend, collective and group reaches `min_gb_s` at its best size."""
    sized = [row for row in rows if row.size_bytes]
    if not sized:
        message = f"a barrier has no busbw to compare with --min-busbw {min_gb_s:g}"
        yield Finding("busbw", "unknown", message, remedy="Add a collective that moves data")
    for name, members in group_by(sized, _series_name).items():
        if peak := max(row.busbw_gb_s or 0 for row in members):
            message = f"{name} peaks at {number(peak)} GB/s busbw; the minimum is {min_gb_s:g}"
            yield Finding.against_limit(
                "busbw", message, value=peak, limit=min_gb_s, unit="GB/s", subject=name
            )
        elif (
            backends_were_named
            or any(row.status != "unsupported" for row in members)
            or _no_backend_supports(members[0], sized)
        ):
            why = "one rank communicates nothing" if members[0].np == 1 else members[-1].note
            message = f"{name} has no busbw to compare with --min-busbw {min_gb_s:g}: {why}"
            yield Finding("busbw", "unknown", message, subject=name, limit=min_gb_s, unit="GB/s")


def _no_backend_supports(case: CollectiveRow, rows: Sequence[CollectiveRow]) -> bool:
    """Return whether every row with this collective, dtype and op is unsupported."""
    task = (case.collective, case.dtype, case.op)
    alike = (row for row in rows if (row.collective, row.dtype, row.op) == task)
    return all(row.status == "unsupported" for row in alike)


def _unmeasured_cases(
    name: str, rows: list[CollectiveRow], counts_unsupported: bool, tolerated: bool
) -> Iterator[Finding]:
    """Yield one finding that counts the cases of a series that were left out, if any were."""
    statuses = ("skipped", "unsupported") if counts_unsupported else ("skipped",)
    notes = [str(row.note) for row in rows if row.status in statuses]
    if any(row.status == "ok" for row in rows):
        # A sweep's first sizes may hold no element of a wide dtype, which is no gap in coverage.
        notes = [note for note in notes if not note.startswith(TOO_SMALL)]
    if notes:
        message = f"{name} was not measured in {counted(len(notes), 'case')}: {notes[0]}"
        yield Finding("coverage", "unknown", message, subject=name, tolerated=tolerated)


def _series_name(row: CollectiveRow) -> str:
    """Return a name for a row's case that leaves out its size and rank count."""
    group = None if row.group is None else f"group {row.group}"
    parts = (row.backend, row.algorithm_requested, row.collective, row.dtype, row.op, group)
    return " ".join(filter(None, parts))
