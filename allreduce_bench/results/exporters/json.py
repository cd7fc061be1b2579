"""findings/1."""

import json
from collections.abc import Sequence

from allreduce_bench.results.findings import Finding, verdict_of

MARK = '"schema": "findings/'
_KEYS = ("check", "status", "subject", "hosts", "value", "limit", "unit", "message", "remedy")


def render(command: str, findings: Sequence[Finding]) -> str:
    report = {
        "schema": "findings/1",
        "command": command,
        "verdict": verdict_of(findings),
        "drain": sorted({host for finding in findings if finding.drains for host in finding.hosts}),
        "findings": [{key: getattr(finding, key) for key in _KEYS} for finding in findings],
    }
    return json.dumps(report, indent=1, allow_nan=False) + "\n"
