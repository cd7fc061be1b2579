"""Prometheus's text format, for the node exporter's textfile collector."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from allreduce_bench.results.findings import STATUSES, Finding, verdict_of

SIGNATURE = "# HELP allreduce_bench_"
_CODES = ", ".join(f"{code} {status}" for code, status in enumerate(STATUSES))
_LABELS = ("command", "check", "subject", "hosts")


def render(command: str, findings: Sequence[Finding]) -> str:
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"allreduce_bench_{name}", meaning, labels, registry=registry)

    verdict = gauge("verdict", f"The worst status: {_CODES}", "command")
    verdict.labels(command).set(STATUSES.index(verdict_of(findings)))
    written = gauge("timestamp_seconds", "When these findings were written", "command")
    written.labels(command).set_to_current_time()
    status = gauge("status", f"A finding's status: {_CODES}", *_LABELS)
    figures = {
        name: gauge(name, f"A finding's {name}", *_LABELS, "unit") for name in ("value", "limit")
    }
    drain = gauge("drain", "1 for a host to take out of service", "command", "host")
    # The worst comes last, so that it overwrites the others where launches repeat a check.
    for finding in sorted(findings, key=lambda finding: STATUSES.index(finding.status)):
        labels = (command, finding.check, finding.subject or "", ",".join(finding.hosts))
        status.labels(*labels).set(STATUSES.index(finding.status))
        for name, figure in figures.items():
            if getattr(finding, name) is not None:
                figure.labels(*labels, finding.unit or "").set(getattr(finding, name))
        for host in finding.hosts if finding.drains else ():
            drain.labels(command, host).set(1)
    return generate_latest(registry).decode()
