"""The formulas that turn a size and a time into rates. docs/method.md derives them."""

import math
import statistics
from collections.abc import Sequence

from allreduce_bench.cases.collectives import ALLREDUCE, COLLECTIVES
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import GIB


def equivalent_gib_s(size_bytes: int, ranks: int, time_us: float) -> float:
    return 4 * (ranks - 1) * size_bytes / GIB / (time_us * 1e-6)


def spread(rates: Sequence[float]) -> float | None:
    """The ± of Horovod and KungFu: 1.96 population standard deviations. Unknown for one rate."""
    return 1.96 * statistics.pstdev(rates) if len(rates) > 1 else None


def mean_interval(rates: Sequence[float]) -> float | None:
    """Half the width of the mean's 95% interval, by Student's t."""
    if len(rates) < 2:
        return None
    from scipy.special import stdtrit

    return float(stdtrit(len(rates) - 1, 0.975)) * statistics.stdev(rates) / math.sqrt(len(rates))


def fill_rates(row: CollectiveRow) -> None:
    """Set the rates that follow from the row's size and time. One rank has none."""
    if row.np < 2 or not row.time_us or not row.size_bytes:
        return
    row.algbw_gb_s = row.size_bytes / row.time_us / 1e3
    row.busbw_gb_s = row.algbw_gb_s * COLLECTIVES[row.collective].bus_factor(row.np)
    if row.collective == ALLREDUCE.name:
        row.equivalent_gib_s = equivalent_gib_s(row.size_bytes, row.np, row.time_us)
