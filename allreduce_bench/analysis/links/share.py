"""Judging an all-reduce's bus bandwidth as a share of what the links between hosts allow."""

import math
from collections.abc import Sequence

from allreduce_bench.cases.collectives import ALLREDUCE
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import format_bytes

_MIN_SHARE = 0.5
# A size that a link carries in less time than this is latency-bound, and is not judged.
_MIN_TRANSFER_SECONDS = 1e-3


def allowed_busbw(ranks: int, hosts: int, link_gb_s: float) -> float:
    """Return the highest bus bandwidth that this rate per host allows an all-reduce.

    With n ranks on k hosts, each host must send 2(k−1)/k × size, and bus bandwidth counts
    2(n−1)/n × size, so the limit is link rate × ((n−1)/n) / ((k−1)/k). For 16 ranks on 2 hosts
    at 12.5 GB/s, that is 12.5 × (15/16) / (1/2) = 23.4 GB/s.
    """
    return link_gb_s * ALLREDUCE.bus_factor(ranks) / ALLREDUCE.bus_factor(hosts)


def link_share_finding(
    rows: Sequence[CollectiveRow], link_gb_s: float, source: str, max_busbw: float = math.inf
) -> Finding:
    """Check that the best all-reduce of the largest size reaches half of `allowed_busbw`.

    The rows must have the same ranks and hosts. `link_gb_s` is that of all a host's rails
    together, and `source` says where it came from. `max_busbw` is what a host reaches alone.
    """
    min_bytes = link_gb_s * 1e9 * _MIN_TRANSFER_SECONDS
    large = [row for row in rows if row.busbw_gb_s and (row.size_bytes or 0) >= min_bytes]
    if not large:
        message = f"no all-reduce of {format_bytes(min_bytes)} or more was measured"
        return Finding("sweep", "unknown", f"{message}, so none can be compared with the links")
    best = max(large, key=lambda row: (row.size_bytes or 0, row.busbw_gb_s or 0))
    rate, allowed = best.busbw_gb_s or 0, allowed_busbw(best.np, best.hosts or 0, link_gb_s)
    standard = f"the {number(allowed)} that the links allow ({source})"
    if max_busbw < allowed:
        allowed, standard = (
            max_busbw,
            f"the {number(max_busbw)} that one host reaches alone ({source})",
        )
    message = (
        f"An all-reduce of {format_bytes(best.size_bytes or 0)} on {best.hosts} hosts reaches "
        f"{number(rate)} GB/s of bus bandwidth over {best.backend}, "
        f"{rate / allowed:.0%} of {standard}"
    )
    subject, limit = f"all-reduce on {best.hosts} hosts", _MIN_SHARE * allowed
    return Finding.against_limit(
        "sweep", message, value=rate, limit=limit, unit="GB/s", subject=subject, expected=allowed
    )
