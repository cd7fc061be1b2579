"""Limits that measured rows must meet."""

from collections.abc import Iterable

from allreduce_bench.results.rows import CollectiveRow


def peak_busbw(rows: Iterable[CollectiveRow]) -> dict[str, float]:
    """The best size's bus bandwidth, for each backend and task that was supported."""
    peaks: dict[str, float] = {}
    for row in rows:
        if row.status != "unsupported":
            parts = (row.backend, row.algorithm_requested, row.collective, row.dtype, row.op)
            series = " ".join(filter(None, parts))
            peaks[series] = max(peaks.get(series, 0), row.busbw_gb_s or 0)
    return peaks
