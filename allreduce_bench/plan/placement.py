"""Which hosts a group's ranks are on, and how many bytes a call puts on their links."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.replay.fitting import Grouping


class Spread(NamedTuple):
    """How groups of one size lie on the hosts."""

    ranks: int  # in a group
    hosts: int  # that the widest group is on
    ranks_per_host: float  # of all groups together

    @property
    def crosses_hosts(self) -> bool:
        return self.hosts > 1

    def load(self, collective: str) -> float:
        """Return the bytes that leave a host for each byte of a call, or inside one host a rank."""
        factor = COLLECTIVES[collective].bus_factor(self.ranks)
        if not self.crosses_hosts:
            return factor
        if collective.startswith("alltoall"):
            return self.ranks_per_host * (1 - 1 / self.hosts)
        return (
            factor * self.ranks_per_host * self.hosts / self.ranks
        )  # Each group's ring leaves once.

    @property
    def hops(self) -> int:
        return math.ceil(math.log2(self.ranks))

    def distance(self, other: "Spread") -> tuple[float, ...]:
        """Return a sort key for how well the other's times can stand for ours."""
        ratios = (self.ranks / self.hosts) / (other.ranks / other.hosts), self.ranks / other.ranks
        return tuple(abs(math.log(ratio)) for ratio in ratios)


class Placement:
    """The host of each rank."""

    def __init__(self, hosts: Sequence[object] | Array) -> None:
        self._hosts = np.unique(np.asarray(hosts), return_inverse=True)[1]
        self.ranks, self.host_count = len(self._hosts), int(self._hosts.max()) + 1
        self.ranks_per_host = int(np.bincount(self._hosts).max())
        self.hosts_by_group = cache(self._hosts_by_group)

    @classmethod
    def filling(cls, ranks: int, ranks_per_host: int) -> "Placement":
        """Return the usual placement, in which each host has consecutive ranks."""
        return cls(np.arange(ranks) // ranks_per_host)

    def members(self, grouping: Grouping) -> Array:
        """Return a row of ranks for each group."""
        mesh = np.arange(self.ranks).reshape(-1, grouping.size, grouping.stride)
        return mesh.transpose(0, 2, 1).reshape(-1, grouping.size)

    def _hosts_by_group(self, grouping: Grouping) -> Array:
        hosts = np.sort(self._hosts[self.members(grouping)])
        return np.asarray(1 + np.count_nonzero(np.diff(hosts), axis=1))

    def spread(self, grouping: Grouping) -> Spread:
        return Spread(grouping.size, int(self.hosts_by_group(grouping).max()), self.ranks_per_host)

    def groupings(self) -> list[Grouping]:
        """Return every way to divide the ranks into equal groups of evenly spaced ranks."""
        divisors = [size for size in range(1, self.ranks + 1) if self.ranks % size == 0]
        every = (Grouping(size, stride) for size in divisors[1:] for stride in divisors)
        return [one for one in every if self.ranks % (one.size * one.stride) == 0]
