"""What the importers share."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from allreduce_bench.errors import BadInput
from allreduce_bench.results.rates import fill_rates
from allreduce_bench.results.rows import CollectiveRow, Row
from allreduce_bench.text import one_line

# Bounded, so that every match converts to a finite number.
WHOLE = r"[0-9]{1,18}"
NUMBER = rf"{WHOLE}(?:\.[0-9]{{0,20}})?(?:[eE][+-]?[0-9]{{1,2}})?"

NO_ROWS = "the run ended before it printed a row"
NO_BYTES = "rows of 0 bytes were left out, as they move no data"
_QUOTED_CHARACTERS = 200


@dataclass(frozen=True)
class Given:
    """Facts from the command line, for logs that lack them."""

    ranks: int | None = None
    collective: str | None = None


@dataclass(frozen=True)
class ImportedRun:
    """Rows whose run id is still to be set, or why the run failed. Warnings name what it lacks."""

    rows: list[Row]
    failure: str | None = None
    name: str = ""
    warnings: list[str] = field(default_factory=list)
    is_json: bool = False
    # For a run whose one figure is a mean of its steps: what that was after each of them.
    running_means: Sequence[float] = ()


class Unusable(Exception):
    """This run gives no rows, whatever the flags. The others in its file still can."""


def is_whole(cell: str) -> bool:
    return bool(re.fullmatch(WHOLE, cell))


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(NUMBER, cell))


def quoted(line: str) -> str:
    return repr(one_line(line[:_QUOTED_CHARACTERS]).strip(" #="))


def unreadable(line: str, cause: str) -> str:
    return f"cannot read the row {quoted(line)}, so it was left out: {cause}"


def not_ours(test: str) -> ImportedRun:
    return ImportedRun([], warnings=[f"{test} was left out, as it is not one of our collectives"])


def cut_short(test: str, missing: str) -> str:
    return f"the output of {test} ends before {missing}, so the job or the log was cut short"


def with_rows(rows: Iterable[Row], warnings: list[str]) -> ImportedRun:
    found = list(rows)
    failure = "the run has no row to import" if warnings else NO_ROWS
    return ImportedRun(found, None if found else failure, warnings=warnings)


def refuse_if_failed(lines: Iterable[str], failure: re.Pattern[str]) -> None:
    if line := next(filter(failure.search, lines), None):
        raise Unusable(f"the run failed: {quoted(line)}")


def settle(what: str, flag: str, in_log: object, given: object) -> None:
    """Refuse when a needed fact is missing, or when the log and the command line disagree."""
    if in_log is None and given is None:
        raise BadInput(f"the log does not say {what}. Give it with {flag}")
    if in_log is not None and given is not None and in_log != given:
        raise BadInput(
            f"the log gives {what} as {in_log}, but {flag} says {given}. "
            f"Drop {flag}, or import the runs that need it apart"
        )


def settled_ranks(in_log: int | None, given: Given) -> int:
    settle("the number of ranks", "-np", in_log, given.ranks)
    if in_log == 0:
        raise Unusable("it gives the number of ranks as 0")
    return in_log or given.ranks or 0


def set_mean_time(row: CollectiveRow, time_us: float) -> None:
    """Other tools print a mean. A wrong result has no time."""
    row.statistic = "mean"
    if row.status != "wrong":
        row.time_us = row.time_mean_us = time_us
        fill_rates(row)
