"""A rate that ends a file with no line end, and so may have lost digits."""

import statistics
from collections.abc import Sequence

from allreduce_bench.results.rows import LinkRow, Row

_NEAR = 0.9


def forget_if_low(rate: float | None, others: Sequence[Row]) -> float | None:
    """Lost digits only lower it, so one near the others stands. A lower one must accuse nobody."""
    rates = [row.gb_s for row in others if isinstance(row, LinkRow) and row.gb_s]
    return rate if rate and rates and rate >= _NEAR * statistics.median(rates) else None
