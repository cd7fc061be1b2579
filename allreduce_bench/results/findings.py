"""A verdict as data. Console lines, exit codes and every exported format follow from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from allreduce_bench.errors import EXIT_FAULT_FOUND, EXIT_OK
from allreduce_bench.text import one_line

Status = Literal["pass", "warn", "unknown", "fail"]
STATUSES: tuple[Status, ...] = ("pass", "warn", "unknown", "fail")  # from best to worst


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    message: str
    remedy: str | None = None
    subject: str | None = None  # what was checked: a backend, a case
    hosts: tuple[str, ...] = ()  # where the fault is
    value: float | None = None
    limit: float | None = None
    unit: str | None = None
    # An `unknown` that nobody asked to have known. It is no pass, but does not fail the command.
    tolerated: bool = False
    drains: bool = False  # its hosts are at fault themselves, and should be taken out of service
    expected: float | None = None  # the value of a healthy one, from which `limit` follows
    headline: str | None = None  # a plain sentence for a report, which like findings may share

    def __post_init__(self) -> None:
        object.__setattr__(self, "hosts", tuple(map(one_line, self.hosts)))
        for name in ("message", "remedy", "subject", "headline"):
            if text := getattr(self, name):
                object.__setattr__(self, name, one_line(text))

    def __str__(self) -> str:
        return f"{self.message}. {self.remedy}" if self.remedy else self.message

    @property
    def fails(self) -> bool:
        return self.status == "fail" or (self.status == "unknown" and not self.tolerated)


def worst(statuses: Iterable[Status]) -> Status:
    """Where nothing was judged, nothing has passed."""
    return max(statuses, key=STATUSES.index, default="unknown")


def verdict_of(findings: Iterable[Finding]) -> Status:
    return worst(finding.status for finding in findings)


def exit_code_of(findings: Iterable[Finding]) -> int:
    return EXIT_FAULT_FOUND if any(finding.fails for finding in findings) else EXIT_OK


def hosts_to_drain(findings: Iterable[Finding]) -> list[str]:
    return sorted({host for finding in findings if finding.drains for host in finding.hosts})
