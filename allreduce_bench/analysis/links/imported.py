"""Turning imported runs of nccl-tests on pairs of hosts into a table of links."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from math import comb

from allreduce_bench.analysis import group_by
from allreduce_bench.results.rows import CollectiveRow, LinkRow, Row
from allreduce_bench.units import format_bytes


def links_of_imported_pairs(rows: Iterable[Row]) -> list[LinkRow]:
    """Return a run for each test that was imported for several pairs of hosts.

    A pair's rate is its lowest busbw at the test's largest size. A pair has no rate if its last
    run lacks that size, or if any of its results was wrong.
    """
    of_pairs = (r for r in rows if isinstance(r, CollectiveRow) and r.host_names and r.hosts == 2)
    links = []
    tests = group_by(of_pairs, lambda row: (row.collective, row.dtype, row.np, row.label))
    for number, ((collective, dtype, ranks, label), test) in enumerate(tests.items()):
        by_pair = group_by(test, lambda row: tuple((row.host_names or "").split(",")))
        if len(by_pair) < 2:
            continue
        size = max(row.size_bytes or 0 for row in test)
        name = f"{collective}-{dtype}-{format_bytes(size).replace(' ', '')}-np{ranks}-{number}"
        pairs = [pair for pair in by_pair if len(pair) == 2]
        hosts = [*dict.fromkeys(chain(*pairs))]
        like = LinkRow(run_id=name, src="", dst="", backend="nccl", label=label)
        like.pairs = "sampled" if _is_a_sample(pairs) else "all"
        for (host, *partners), own in by_pair.items():
            rates = [row.busbw_gb_s for row in own if row.size_bytes == size and row.busbw_gb_s]
            last = [row for row in own if row.run_id == own[-1].run_id]
            has_ended = any(row.size_bytes == size and row.busbw_gb_s for row in last)
            is_right = not any(row.status == "wrong" for row in own)
            rate = min(rates) if has_ended and is_right else None
            # A host that failed by itself has no partner. It gets two pairs with no rate, because
            # one would not show which end is at fault.
            for partner in partners or [other for other in hosts if other != host][:2]:
                links.append(replace(like, src=host, dst=partner, gb_s=rate))
                links.append(replace(like, src=partner, dst=host, gb_s=rate))
    return links


def _is_a_sample(pairs: Sequence[Sequence[str]]) -> bool:
    """Return whether the pairs that did not run must have been left out on purpose.

    Disjoint pairs and a ring have no more pairs than hosts. A few rounds have under half of all.
    But a log that pairs one host with every other, and has further pairs, is an unfinished loop.
    """
    partners = Counter(chain(*pairs))
    hosts, all_pairs = len(partners), comb(len(partners), 2)
    if hosts - 1 in partners.values() and len(pairs) >= hosts:
        return False
    return len(pairs) < all_pairs and len(pairs) <= max(hosts, all_pairs / 2)
