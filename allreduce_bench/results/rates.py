"""The formulas that turn a size and a time into rates. docs/method.md derives them."""

from allreduce_bench.cases.collectives import ALLREDUCE, COLLECTIVES
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import GIB


def equivalent_gib_s(size_bytes: int, ranks: int, time_us: float) -> float:
    return 4 * (ranks - 1) * size_bytes / GIB / (time_us * 1e-6)


def fill_rates(row: CollectiveRow) -> None:
    """Set the rates that follow from the row's size and time. One rank has none."""
    if row.np < 2 or not row.time_us or not row.size_bytes:
        return
    row.algbw_gb_s = row.size_bytes / row.time_us / 1e3
    row.busbw_gb_s = row.algbw_gb_s * COLLECTIVES[row.collective].bus_factor(row.np)
    if row.collective == ALLREDUCE.name:
        row.equivalent_gib_s = equivalent_gib_s(row.size_bytes, row.np, row.time_us)
