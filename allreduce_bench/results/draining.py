"""Which hosts may be drained, and the reason to give for each."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.findings import Finding, hosts_to_drain
from allreduce_bench.units import counted

_MAX_REASON_CHARACTERS = 200  # Slurm's accounting keeps 255.


def spare_a_majority(findings: Sequence[Finding], host_count: int) -> list[Finding]:
    """Drain nobody for being slower than the others, if that would be most of the hosts."""
    slower = hosts_to_drain(found for found in findings if found.is_relative)
    if len(slower) <= host_count / 2:
        return list(findings)
    message = (
        f"{fold_hosts(slower)} are most of the hosts, and are slow only in comparison with the "
        "rest, so they are not drained"
    )
    remedy = "To settle it, give --link-rate, or measure each kind of host on its own"
    spared = [replace(found, drains=False) if found.is_relative else found for found in findings]
    return [*spared, Finding("drain", "warn", message, remedy=remedy, hosts=tuple(slower))]


def limit_drains(findings: Sequence[Finding], max_hosts: int | None) -> list[Finding]:
    """Drain nobody if more than `max_hosts` hosts are at fault."""
    at_fault = hosts_to_drain(findings)
    if max_hosts is None or len(at_fault) <= max_hosts:
        return list(findings)
    message = (
        f"nobody is drained, since {counted(len(at_fault), 'host')} would be "
        f"({fold_hosts(at_fault)}), and --max-drain is {max_hosts}"
    )
    warning = Finding("drain", "warn", message, hosts=tuple(at_fault))
    return [*(replace(found, drains=False) for found in findings), warning]


def drain_reasons(findings: Iterable[Finding]) -> dict[str, str]:
    """Return each host to drain, with its first fault as one line for `scontrol reason=`."""
    reasons: dict[str, str] = {}
    for found in findings:
        text = re.sub(r"[^ -~]|[\"'`$\\|]", "", found.message.replace("×", "x"))
        for host in found.hosts if found.drains else ():
            reasons.setdefault(host, f"allreduce-bench: {text}"[:_MAX_REASON_CHARACTERS])
    return dict(sorted(reasons.items()))
