"""What has changed since an earlier acceptance."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from allreduce_bench.accept.hosts import TOLERANCE as HOST_TOLERANCE
from allreduce_bench.analysis.environment import differences
from allreduce_bench.analysis.links.compare import compare_links
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE
from allreduce_bench.analysis.series import measured
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding, Status, Strictness
from allreduce_bench.results.parameters import parse_parameters
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import format_bytes

_MOST_DIFFERENCES = 5
_CHECK = "baseline"


def changes(old: Results, new: Results) -> list[Finding]:
    """Each side is one run. One launch is noisy, so only a plain change fails."""
    links = [
        replace(found, status="warn", detail=f"not in both runs: {found.message}")
        if found.check != "links"
        else replace(
            found, kind=None, detail=f"Against the baseline, {found.message}", drains=False
        )
        for found in compare_links(old.rows, new.rows, 0, Strictness.NORMAL)
    ]
    rates = [*_rate_changes(_host_rates(old), _host_rates(new), HOST_TOLERANCE), *_sweep(old, new)]
    found = [replace(finding, check=_CHECK) for finding in (*links, *rates)]
    if not any(finding.status in ("pass", "fail") for finding in found):
        message = "the baseline has no host, link or sweep in common with this run"
        found.append(Finding(_CHECK, "unknown", message, remedy="Give a run of the same hosts"))
    if changed := differences(old, new):
        more = len(changed) - _MOST_DIFFERENCES
        listed = "; ".join(changed[:_MOST_DIFFERENCES]) + (f"; and {more} more" if more > 0 else "")
        found.append(Finding(_CHECK, "warn", f"changed since the baseline: {listed}"))
    return found


def _host_rates(results: Results) -> dict[str, float]:
    rates = {}
    for environment in results.environments.values():
        ranks = {host["name"]: host["ranks"] for host in environment.get("hosts", ())}
        for host, rate in environment.get("memory_gb_s", {}).items():
            rates[f"the memory rate of {host} at {ranks.get(host)} ranks"] = rate
    for row in measured(results.rows, CollectiveRow):
        if (host := parse_parameters(row.parameters).get("host")) and row.busbw_gb_s:
            what = f"the all-reduce inside {host} over {row.backend} at {row.np} ranks"
            rates[what] = row.busbw_gb_s
    return rates


def _sweep(old: Results, new: Results) -> Iterator[Finding]:
    before, after = (
        {
            (row.size_bytes or 0, row.backend, row.np, row.hosts): row.busbw_gb_s
            for row in measured(results.rows, CollectiveRow)
            if row.busbw_gb_s and "stage" not in parse_parameters(row.parameters)
        }
        for results in (old, new)
    )
    if common := before.keys() & after.keys():
        largest = max(common, key=lambda case: case[0])
        what = f"the all-reduce of {format_bytes(largest[0])} on {largest[2]} ranks"
        tolerance = DEFAULT_TOLERANCE if largest[3] != 1 else HOST_TOLERANCE
        yield from _rate_changes({what: before[largest]}, {what: after[largest]}, tolerance)
    elif before and after:
        (_, old_backend, old_ranks, _), (_, backend, ranks, hosts) = map(max, (before, after))
        message = (
            f"the baseline's sweep was over {old_backend} on {old_ranks} ranks, and this one over "
            f"{backend} on {ranks}, so they were not compared"
        )
        # Hosts come and go, and the sweep of several is also held against their links.
        status: Status = "warn" if hosts != 1 and backend == old_backend else "unknown"
        yield Finding(
            _CHECK, status, message, remedy="Run as the baseline was run, or make a new one"
        )


def _rate_changes(
    old: Mapping[str, float], new: Mapping[str, float], tolerance: float
) -> Iterator[Finding]:
    """Each that fell, or if none did the one that came nearest."""
    common = sorted(old.keys() & new.keys(), key=lambda what: new[what] / old[what])
    fallen = [what for what in common if new[what] < (1 - tolerance) * old[what]]
    for what in fallen or common[:1]:
        change = f"went from {number(old[what])} to {number(new[what])} GB/s"
        message = f"Against the baseline, {what} {change}"
        limit = (1 - tolerance) * old[what]
        yield Finding.against_limit(
            _CHECK, message, value=new[what], limit=limit, unit="GB/s", subject=what
        )
