"""Findings as JSON, in the schema `findings/1`."""

import json
from collections.abc import Sequence

from allreduce_bench.results.findings import Finding, hosts_to_drain, verdict_of

SIGNATURE = '"schema": "findings/'
_KEYS = ("check", "status", "subject", "hosts", "value", "limit", "unit", "message", "remedy")


def render(command: str, findings: Sequence[Finding]) -> str:
    report = {
        "schema": "findings/1",
        "command": command,
        "verdict": verdict_of(findings),
        "drain": hosts_to_drain(findings),
        "findings": [{key: getattr(finding, key) for key in _KEYS} for finding in findings],
    }
    return json.dumps(report, indent=1, allow_nan=False) + "\n"
