"""Comparing an acceptance run with an earlier one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from allreduce_bench.accept.hosts import HOST_TOLERANCE
from allreduce_bench.analysis.environment import environment_differences
from allreduce_bench.analysis.links.compare import compare_links
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE
from allreduce_bench.analysis.series import measured_rows
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding, Status, Strictness
from allreduce_bench.results.reading import Results
from allreduce_bench.results.renaming import rename_hosts
from allreduce_bench.results.rows import CollectiveRow, parse_parameters
from allreduce_bench.units import counted, format_bytes

_MAX_CHANGES_SHOWN = 5
_CHECK = "baseline"


def compare_with_baseline(old: Results, new: Results) -> list[Finding]:
    """Compare the links, hosts and sweeps of two runs. Runs are noisy: only a large drop fails."""
    rename_hosts(old, like=new)
    found = [
        *map(_as_baseline_finding, compare_links(old.rows, new.rows, 0, Strictness.NORMAL)),
        *_compare_rates(_host_rates(old), _host_rates(new), HOST_TOLERANCE),
        *_compare_sweeps(old, new),
    ]
    if not any(finding.status in ("pass", "fail") for finding in found):
        message = "the baseline has no host, link or sweep in common with this run"
        found.append(Finding(_CHECK, "unknown", message, remedy="Give a run of the same hosts"))
    if changed := environment_differences(old, new):
        more = len(changed) - _MAX_CHANGES_SHOWN
        listed = "; ".join(changed[:_MAX_CHANGES_SHOWN] + [f"and {more} more"] * (more > 0))
        found.append(Finding(_CHECK, "warn", f"changed since the baseline: {listed}"))
    return found


def _as_baseline_finding(found: Finding) -> Finding:
    """Reword a finding of `compare_links`. It drains no host, and a missing link only warns."""
    if found.check != "links":
        detail = f"not in both runs: {found.message}"
        return replace(found, check=_CHECK, status="warn", detail=detail)
    detail = f"Against the baseline, {found.message}"
    return replace(found, check=_CHECK, kind=None, detail=detail, drains=False)


def _host_rates(results: Results) -> dict[str, float]:
    """Return the GB/s measured inside each host, by a description of the measurement."""
    rates = {}
    for environment in results.environments.values():
        ranks = {host["name"]: host["ranks"] for host in environment.get("hosts", ())}
        for host, rate in environment.get("memory_gb_s", {}).items():
            rates[f"the memory rate of {host} at {ranks.get(host)} ranks"] = rate
    for row in measured_rows(results.rows, CollectiveRow):
        if (host := parse_parameters(row.parameters).get("host")) and row.busbw_gb_s:
            what = f"the all-reduce inside {host} over {row.backend} at {row.np} ranks"
            rates[what] = row.busbw_gb_s
    return rates


def _compare_sweeps(old: Results, new: Results) -> Iterator[Finding]:
    """Compare the largest all-reduce that both runs made on the same backend, ranks and hosts."""
    before, after = (
        {
            (row.size_bytes or 0, row.backend, row.np, row.hosts): row.busbw_gb_s
            for row in measured_rows(results.rows, CollectiveRow)
            if row.busbw_gb_s and "stage" not in parse_parameters(row.parameters)
        }
        for results in (old, new)
    )
    if common := before.keys() & after.keys():
        size, _, ranks, hosts = largest = max(common, key=lambda case: case[0])
        what = f"the all-reduce of {format_bytes(size)} on {ranks} ranks"
        tolerance = DEFAULT_TOLERANCE if hosts != 1 else HOST_TOLERANCE
        yield from _compare_rates({what: before[largest]}, {what: after[largest]}, tolerance)
    elif before and after:
        (_, old_backend, old_ranks, _), (_, backend, ranks, hosts) = map(max, (before, after))
        message = (
            f"the baseline's sweep ran over {old_backend} on {counted(old_ranks, 'rank')}, and "
            f"this one over {backend} on {ranks}, so they were not compared"
        )
        # Hosts join and leave a cluster, and a sweep on several is also judged by their links.
        status: Status = "warn" if hosts != 1 and backend == old_backend else "unknown"
        remedy = "Run as the baseline was run, or make a new one"
        yield Finding(_CHECK, status, message, remedy=remedy)


def _compare_rates(
    old: Mapping[str, float], new: Mapping[str, float], tolerance: float
) -> Iterator[Finding]:
    """Report each regression, or else the worst rate."""
    limits = {what: (1 - tolerance) * old[what] for what in old.keys() & new.keys()}
    worst_first = sorted(limits, key=lambda what: new[what] / old[what])
    for what in [what for what in worst_first if new[what] < limits[what]] or worst_first[:1]:
        change = f"went from {number(old[what])} to {number(new[what])} GB/s"
        message = f"Against the baseline, {what} {change}"
        yield Finding.against_limit(
            _CHECK, message, value=new[what], limit=limits[what], unit="GB/s", subject=what
        )
