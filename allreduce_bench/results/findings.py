"""A verdict as data, from which console lines, exit codes and the exported formats follow."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any, Literal

from allreduce_bench.errors import EXIT_FAULT_FOUND, EXIT_OK
from allreduce_bench.text import one_line

Status = Literal["pass", "warn", "unknown", "fail"]
STATUSES: tuple[Status, ...] = ("pass", "warn", "unknown", "fail")  # from best to worst

# The keywords that start a line for scripts to search for.
Kind = Literal[
    "SLOW NODE", "SLOW PORT", "SLOW LINK", "SLOW BETWEEN", "SLOW EVERYWHERE", "STILL SLOW",
    "SLOW RANK", "OVERSUBSCRIBED", "MISCABLED", "NOT MEASURED", "WRONG", "STALL", "SINKING",
    "FLAPPING", "LOSSY", "BUSY",
]  # fmt: skip


class Strictness(Enum):
    """Which `unknown` findings make a command exit with 1."""

    LENIENT = "none"
    NORMAL = "those that are not optional"
    STRICT = "all"

    def tolerates(self, *, optional: bool) -> bool:
        """Return whether an `unknown` exits with 0. It is optional if no verdict was asked for."""
        return self is Strictness.LENIENT or (optional and self is Strictness.NORMAL)


@dataclass(frozen=True)
class Finding:
    """The outcome of one check. docs/findings.md lists the checks."""

    check: str
    status: Status
    detail: str
    _: KW_ONLY
    kind: Kind | None = None
    remedy: str | None = None
    subject: str | None = None  # what was checked, such as a backend or a case
    hosts: tuple[str, ...] = ()  # where the fault is
    drains: bool = False  # Its hosts are at fault themselves, and should be taken out of service.
    is_relative: bool = False  # It was judged by the other hosts, for want of a known rate.
    tolerated: bool = False  # If its status is `unknown`, the command can still exit with 0.
    headline: str | None = None  # a sentence for the report, which similar findings may share
    value: float | None = None
    limit: float | None = None
    limit_is_maximum: bool = False
    unit: str | None = None
    expected: float | None = None  # the healthy value, from which `limit` follows

    @classmethod
    def against_limit(
        cls,
        check: str,
        detail: str,
        *,
        value: float,
        limit: float,
        unit: str,
        limit_is_maximum: bool = False,
        on_miss: Status = "fail",
        **fields: Any,
    ) -> "Finding":
        """Return a pass if `value` is within `limit`, and otherwise a finding of `on_miss`."""
        is_within = value <= limit if limit_is_maximum else value >= limit
        fields |= {"value": value, "limit": limit, "limit_is_maximum": limit_is_maximum}
        return cls(check, "pass" if is_within else on_miss, detail, unit=unit, **fields)

    def __post_init__(self) -> None:
        object.__setattr__(self, "hosts", tuple(map(one_line, self.hosts)))
        for name in ("detail", "remedy", "subject", "headline"):
            if text := getattr(self, name):
                object.__setattr__(self, name, one_line(text))

    @property
    def message(self) -> str:
        """The keyword, if there is one, and the detail."""
        return f"{self.kind}: {self.detail}" if self.kind else self.detail

    def __str__(self) -> str:
        return f"{self.message}. {self.remedy}" if self.remedy else self.message

    @property
    def fails(self) -> bool:
        """Whether this finding makes the command exit with 1."""
        return self.status == "fail" or (self.status == "unknown" and not self.tolerated)


def verdict_of(findings: Iterable[Finding]) -> Status:
    """Return the worst status, or `unknown` if there are no findings."""
    return max((finding.status for finding in findings), key=STATUSES.index, default="unknown")


def exit_code_of(findings: Iterable[Finding]) -> int:
    return EXIT_FAULT_FOUND if any(finding.fails for finding in findings) else EXIT_OK


def hosts_to_drain(findings: Iterable[Finding]) -> list[str]:
    return sorted({host for finding in findings if finding.drains for host in finding.hosts})
