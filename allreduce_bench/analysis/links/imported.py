"""Turning imported runs of nccl-tests on pairs of hosts into a table of links."""

from collections.abc import Iterable

from allreduce_bench.analysis import group_by
from allreduce_bench.results.rows import CollectiveRow, LinkRow, Row
from allreduce_bench.units import format_bytes


def links_of_imported_pairs(rows: Iterable[Row]) -> list[LinkRow]:
    """Return a run for each test that was imported for several pairs of hosts.

    A pair's rate is its busbw at the test's largest size. A pair that lacks that size, or whose
    result was wrong at any size, has no rate.
    """
    of_pairs = (r for r in rows if isinstance(r, CollectiveRow) and r.host_names and r.hosts == 2)
    links = []
    tests = group_by(of_pairs, lambda row: (row.collective, row.dtype, row.np, row.label))
    for number, ((collective, dtype, ranks, label), test) in enumerate(tests.items()):
        by_pair = group_by(test, lambda row: row.host_names or "")
        size = max(row.size_bytes or 0 for row in test)
        name = f"{collective}-{dtype}-{format_bytes(size).replace(' ', '')}-np{ranks}-{number}"
        for pair, own in by_pair.items() if len(by_pair) > 1 else ():
            rates = [row.busbw_gb_s for row in own if row.size_bytes == size and row.busbw_gb_s]
            rate = None if any(row.status == "wrong" for row in own) else min(rates, default=None)
            a, _, b = pair.partition(",")
            # A host that could not be reached has no partner, so any other host stands in for it.
            b = b or next(host for names in by_pair for host in names.split(",") if host != a)
            links += [
                LinkRow(run_id=name, src=src, dst=dst, gb_s=rate, backend="nccl", label=label)
                for src, dst in ((a, b), (b, a))
            ]
    return links
