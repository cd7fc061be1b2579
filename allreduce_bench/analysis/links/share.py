"""A collective's speed as a share of what the links allow."""

from collections.abc import Sequence

from allreduce_bench.cases.collectives import ALLREDUCE
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import format_bytes

LEAST_SHARE = 0.5
# Below the size that a link carries in this long, latency rules.
_LARGE_SECONDS = 1e-3


def allowed_busbw(ranks: int, hosts: int, link_gb_s: float) -> float:
    """At best, each host sends as one rank of a job with a rank on each would."""
    return link_gb_s * ALLREDUCE.bus_factor(ranks) / ALLREDUCE.bus_factor(hosts)


def link_share(rows: Sequence[CollectiveRow], link_gb_s: float, source: str) -> Finding:
    """Of all-reduces on the same ranks and hosts, the best at the largest size."""
    least_bytes = link_gb_s * 1e9 * _LARGE_SECONDS
    large = [row for row in rows if row.busbw_gb_s and (row.size_bytes or 0) >= least_bytes]
    if not large:
        message = f"no all-reduce of {format_bytes(least_bytes)} or more was measured"
        return Finding("sweep", "unknown", f"{message}, to hold against the links")
    best = max(large, key=lambda row: (row.size_bytes or 0, row.busbw_gb_s or 0))
    rate, allowed = best.busbw_gb_s or 0, allowed_busbw(best.np, best.hosts or 0, link_gb_s)
    message = (
        f"An all-reduce of {format_bytes(best.size_bytes or 0)} on {best.hosts} hosts reaches "
        f"{number(rate)} GB/s of bus bandwidth over {best.backend}, "
        f"{rate / allowed:.0%} of what the links allow ({source})"
    )
    return Finding.against_limit(
        "sweep",
        message,
        value=rate,
        limit=LEAST_SHARE * allowed,
        unit="GB/s",
        subject=f"all-reduce on {best.hosts} hosts",
        expected=allowed,
    )
