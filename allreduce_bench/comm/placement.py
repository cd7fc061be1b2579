"""Which ranks can share memory."""

import os
import socket
from collections.abc import Hashable, Sequence
from pathlib import Path

from allreduce_bench.comm.peers import Peers
from allreduce_bench.host.limits import cpu_quota, machine_id


class Placement:
    def __init__(self, rank: int, host_ids: Sequence[Hashable], is_oversubscribed: bool) -> None:
        by_host: dict[Hashable, list[int]] = {}
        for member, host_id in enumerate(host_ids):
            by_host.setdefault(host_id, []).append(member)
        self.rank, self.size = rank, len(host_ids)
        self.local_ranks = by_host[host_ids[rank]]
        self.leaders = [ranks[0] for ranks in by_host.values()]  # each host's first rank
        self.host_count = len(self.leaders)
        self.is_oversubscribed = is_oversubscribed


def find_placement(peers: Peers) -> Placement:
    """A window is handed over through a socket of the network namespace, and only to its user."""
    machine, network = machine_id(), Path("/proc/self/ns/net").stat().st_ino
    host_id = f"{socket.gethostname()} {machine} {network} {os.geteuid()}"
    everyone = peers.allgather([host_id, machine, sorted(os.sched_getaffinity(0))])
    neighbours = [cores for _, other, cores in everyone if other == machine]
    cores = min(len(set().union(*neighbours)), cpu_quota())
    return Placement(peers.rank, [host for host, _, _ in everyone], len(neighbours) > cores)
