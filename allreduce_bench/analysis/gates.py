"""What one launch's rows say: whether they were right, and whether they meet a limit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.results.rows import (
    ALL_COLLECTIVES,
    TOO_SMALL,
    BenchmarkRow,
    CollectiveRow,
    ReplayRow,
    Row,
    TrainingRow,
)
from allreduce_bench.units import counted, format_bytes


def name_case(row: BenchmarkRow) -> str:
    what = ""
    if isinstance(row, CollectiveRow):
        size = f"{format_bytes(row.size_bytes)} {row.dtype}" if row.size_bytes else None
        what = " ".join(filter(None, [row.collective, size, _name_group(row)]))
    elif isinstance(row, TrainingRow):
        what = f"{row.model} {row.strategy}"
    elif isinstance(row, ReplayRow):
        what = " ".join(filter(None, [row.trace, row.collective, row.dtype]))
    return f"{row.backend} {what} np={row.np}"


def _name_group(row: CollectiveRow) -> str | None:
    return None if row.group is None else f"group {row.group}"


def wrong_result(row: BenchmarkRow) -> Finding:
    case = name_case(row)
    return Finding("result", "fail", f"{case}: {row.note}" if row.note else case, subject=case)


def wrong_results(latest: Sequence[Row], earlier: Sequence[Row]) -> list[Finding]:
    """Fail each wrong result. Warn of one in a case that has since been measured again."""
    now, before = (
        dict.fromkeys(
            wrong_result(row)
            for row in rows
            if isinstance(row, BenchmarkRow) and row.status == "wrong"
        )
        for rows in (latest, earlier)
    )
    return [
        *now,
        *(
            replace(found, status="warn", detail=f"in an earlier campaign, {found.message}")
            for found in before
        ),
    ]


def result_findings(
    rows: Sequence[CollectiveRow],
    backends_were_named: bool,
    strictness: Strictness = Strictness.NORMAL,
) -> Iterator[Finding]:
    """A default backend that lacks a case is no news, unless all do. One that was named is."""
    tolerated = strictness.tolerates(optional=True)
    for series, members in _by_series(rows).items():
        yield from (wrong_result(row) for row in members if row.status == "wrong")
        right = sum(row.status == "ok" for row in members)
        if right and members[0].np == 1:
            message = f"{series} ran on one rank, which communicates nothing"
            yield Finding(
                "result",
                "unknown",
                message,
                remedy="Use -np 2 or more",
                subject=series,
                tolerated=tolerated,
            )
        elif right and not any(row.status == "wrong" for row in members):
            message = f"{series} is right in {counted(right, 'case')}"
            yield Finding("result", "pass", message, subject=series)
        is_news = backends_were_named or _no_backend_has(members[0], rows)
        yield from _coverage(series, members, is_news, tolerated)


def left_out(rows: Sequence[Row], strictness: Strictness = Strictness.NORMAL) -> Iterator[Finding]:
    """Of saved rows, the cases that were skipped, and the replays that lack some calls."""
    tolerated = strictness.tolerates(optional=True)
    collectives = [row for row in rows if isinstance(row, CollectiveRow)]
    for series, members in _by_series(collectives).items():
        yield from _coverage(series, members, backends_were_named=False, tolerated=tolerated)
    totals = (
        row for row in rows if isinstance(row, ReplayRow) and row.collective == ALL_COLLECTIVES
    )
    for case, note in dict.fromkeys(
        (name_case(row), row.note) for row in totals if row.note and row.status != "unchecked"
    ):
        message = f"{case} is not of the whole trace: {note}"
        yield Finding("coverage", "unknown", message, subject=case, tolerated=tolerated)


def busbw_findings(
    rows: Sequence[CollectiveRow], least: float, backends_were_named: bool
) -> Iterator[Finding]:
    """Each backend, task and group must reach `least` at its best size."""
    sized = [row for row in rows if row.size_bytes]
    if not sized:
        message = f"a barrier has no busbw to hold against {least:g}"
        yield Finding("busbw", "unknown", message, remedy="Add a collective that moves data")
    for series, members in _by_series(sized).items():
        if rates := [row.busbw_gb_s for row in members if row.busbw_gb_s]:
            peak = max(rates)
            message = f"{series} peaks at {number(peak)} GB/s busbw; the minimum is {least:g}"
            yield Finding.against_limit(
                "busbw", message, value=peak, limit=least, unit="GB/s", subject=series
            )
        elif (
            backends_were_named
            or any(row.status != "unsupported" for row in members)
            or _no_backend_has(members[0], sized)
        ):
            why = "one rank communicates nothing" if members[0].np == 1 else members[-1].note
            message = f"{series} has no busbw to hold against {least:g}: {why}"
            yield Finding("busbw", "unknown", message, subject=series, limit=least, unit="GB/s")


def _no_backend_has(case: CollectiveRow, rows: Sequence[CollectiveRow]) -> bool:
    task = (case.collective, case.dtype, case.op)
    alike = (row for row in rows if (row.collective, row.dtype, row.op) == task)
    return all(row.status == "unsupported" for row in alike)


def _coverage(
    series: str, rows: list[CollectiveRow], backends_were_named: bool, tolerated: bool
) -> Iterator[Finding]:
    statuses = ("skipped", "unsupported") if backends_were_named else ("skipped",)
    # A sweep's first sizes may hold no element of a wide dtype. That leaves nothing out.
    has_sizes = any(row.status == "ok" for row in rows)
    notes = [
        row.note
        for row in rows
        if row.status in statuses and not (has_sizes and str(row.note).startswith(TOO_SMALL))
    ]
    if notes:
        message = f"{series} was not measured in {counted(len(notes), 'case')}: {notes[0]}"
        yield Finding("coverage", "unknown", message, subject=series, tolerated=tolerated)


def _by_series(rows: Sequence[CollectiveRow]) -> dict[str, list[CollectiveRow]]:
    found: dict[str, list[CollectiveRow]] = {}
    for row in rows:
        parts = (row.backend, row.algorithm_requested, row.collective, row.dtype, row.op)
        found.setdefault(" ".join(filter(None, [*parts, _name_group(row)])), []).append(row)
    return found
