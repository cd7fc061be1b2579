"""The types, checks and messages that all importers share."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from allreduce_bench.errors import BadInput
from allreduce_bench.importers.lines import quoted
from allreduce_bench.results.rows import Row

NO_ROWS = "the run ended before it printed a row"
NO_BYTES = "rows of 0 bytes were left out, as they move no data"
_T = TypeVar("_T")


@dataclass(frozen=True)
class GivenFacts:
    """The values of `import`'s -np and --collective, for logs that do not state them."""

    ranks: int | None = None
    collective: str | None = None

    def resolve_collective(self, in_log: str | None) -> str:
        """Return the log's collective, or else --collective. Refuse if they disagree."""
        return _log_or_flag("the collective", "--collective", in_log, self.collective)

    def resolve_ranks(self, in_log: int | None) -> int:
        """Return the log's number of ranks, or else -np. Refuse if they disagree."""
        ranks = _log_or_flag("the number of ranks", "-np", in_log, self.ranks)
        if in_log == 0:
            raise UnusableRun("it gives the number of ranks as 0")
        return ranks


def _log_or_flag(what: str, flag: str, in_log: _T | None, given: _T | None) -> _T:
    """Return a fact from the log or from a flag. Refuse if neither has it, or if they disagree."""
    value = given if in_log is None else in_log
    if value is None:
        raise BadInput(f"the log does not say {what}. Give it with {flag}")
    if given not in (None, value):
        raise BadInput(
            f"the log gives {what} as {in_log}, but {flag} says {given}. "
            f"Drop {flag}, or import the runs that need it separately"
        )
    return value


@dataclass(frozen=True)
class ImportedRun:
    """One run in a log: its rows, or why it failed. `read_log` sets the rows' run id."""

    rows: list[Row]
    failure: str | None = None
    name: str = ""
    warnings: list[str] = field(default_factory=list)
    is_json: bool = False
    hosts: tuple[str, ...] = ()  # of a run that failed, if they are known
    # If the run's only figure is the mean of its steps, this is that mean after each step.
    running_means: Sequence[float] = ()

    @classmethod
    def from_rows(cls, rows: Iterable[Row], warnings: list[str]) -> "ImportedRun":
        """Return a run with these rows, or a failed run if there are none."""
        found = list(rows)
        failure = "the run has no row to import" if warnings else NO_ROWS
        return cls(found, None if found else failure, warnings=warnings)

    @classmethod
    def attempt(cls, read: Callable[..., "ImportedRun"], *args: object) -> "ImportedRun":
        """Return `read(*args)`, or a failed run if it raises UnusableRun."""
        try:
            return read(*args)
        except UnusableRun as error:
            return cls([], str(error))

    @classmethod
    def unsupported(cls, test: str) -> "ImportedRun":
        """Return a run with no rows, and a warning that we have no such test."""
        return cls([], warnings=[f"{test} was left out, as it is not a test that `import` reads"])


class UnusableRun(Exception):
    """A run that gives no rows, whatever the flags. Other runs in its log are still imported."""

    @classmethod
    def raise_on_match(
        cls, lines: list[str], error: re.Pattern[str], what: str = "the run"
    ) -> None:
        if line := next(filter(error.search, lines), None):
            raise cls(f"{what} failed: {quoted(line)}")


def bad_row_warning(line: str, cause: str) -> str:
    return f"cannot read the row {quoted(line)}, so it was left out: {cause}"


def cut_short_warning(test: str, missing: str) -> str:
    return f"the output of {test} ends before {missing}, so the job or the log was cut short"
