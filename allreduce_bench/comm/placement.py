"""Which ranks share a host, and so can share memory."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from allreduce_bench.host.limits import cpu_quota, machine_id
from allreduce_bench.rendezvous.hosts import shared_memory_host_id

Allgather = Callable[[object], list[Any]]  # returns every rank's value, which JSON can hold


class Placement:
    """Which ranks are on which host, given an id of each rank's host."""

    def __init__(self, rank: int, host_ids: Sequence[Hashable], is_oversubscribed: bool) -> None:
        by_host: dict[Hashable, list[int]] = {}
        for member, host_id in enumerate(host_ids):
            by_host.setdefault(host_id, []).append(member)
        self.rank, self.size, self.is_oversubscribed = rank, len(host_ids), is_oversubscribed
        self.ranks_by_host = list(by_host.values())
        self.host_count = len(by_host)
        self.local_ranks = by_host[host_ids[rank]]
        self.local_rank_of = {r: i for ranks in by_host.values() for i, r in enumerate(ranks)}
        self.local_rank = self.local_rank_of[rank]


def find_placement(rank: int, allgather: Allgather) -> Placement:
    """Group the ranks that can share a window: those of one user in one network namespace."""
    host_id, machine = shared_memory_host_id(), machine_id()
    everyone = allgather([host_id, machine, sorted(os.sched_getaffinity(0))])
    neighbours = [cores for _, other, cores in everyone if other == machine]
    cores = min(len(set().union(*neighbours)), cpu_quota())
    return Placement(rank, [host for host, _, _ in everyone], len(neighbours) > cores)
