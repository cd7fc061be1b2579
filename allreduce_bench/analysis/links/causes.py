"""The fewest causes that account for the bad pairs of a cluster: nodes, cuts, and single links."""

from dataclasses import dataclass, field

import numpy as np

from allreduce_bench.cases.dtypes import Array

_REFINEMENTS = 3
_NEARLY_ALL = 0.8
_LEAST_LINKS_OF_ONE_HOST = 8  # that are told as one cut


@dataclass
class Explanation:
    nodes: list[int] = field(default_factory=list)
    cuts: list[list[Array]] = field(default_factory=list)  # each is groups, bad between each other
    links: list[tuple[int, int]] = field(default_factory=list)

    def sides(self) -> list[list[Array]]:
        """The cuts, and each link as a cut between two hosts."""
        return [*self.cuts, *([*np.reshape(link, (2, 1))] for link in self.links)]


def explain(bad: Array, good: Array) -> Explanation:
    """Both are symmetric boolean matrices. A pair that is neither is unknown."""
    found, left = Explanation(), bad.copy()
    groups = _groups(bad, good)
    is_grouped = np.zeros(len(bad), bool)
    for group in groups:
        is_grouped[group] = True
    # Without any good pair to go by, one bad pair cannot say which end is at fault.
    found.nodes = np.flatnonzero(~is_grouped & (bad.sum(axis=1) >= 2)).tolist()
    left[found.nodes, :] = left[:, found.nodes] = False
    inside = np.zeros_like(bad)
    for group in groups:
        inside[np.ix_(group, group)] = True
    across = left & ~inside & np.outer(is_grouped, is_grouped)
    if across.any():
        found.cuts.append(sorted((group for group in groups if across[group].any()), key=min))
        left &= ~across
    found.cuts += _take_partial_cuts(left)
    found.links = [(a, b) for a, b in np.argwhere(np.triu(left)).tolist()]
    return found


def _groups(bad: Array, good: Array) -> list[Array]:
    """Sets of hosts, in each of which a member is good with half of the others or more."""
    groups, free, friends = [], np.ones(len(bad), bool), good.sum(axis=1)
    while (friends * free).any():
        pivot = int((friends * free).argmax())
        members = good[pivot] & free
        members[pivot] = True
        for _ in range(_REFINEMENTS):
            goods, bads = good[members].sum(axis=0), bad[members].sum(axis=0)
            members = free & (goods > 0) & (goods >= bads)
        if members.sum() >= 2:
            groups.append(np.flatnonzero(members))
        else:
            members = np.arange(len(bad)) == pivot
        free &= ~members
        friends = friends - good[members].sum(axis=0)
    return groups


def _take_partial_cuts(left: Array) -> list[list[Array]]:
    """Two sets that are bad with each other, though both are good with the rest."""
    cuts = []
    for host in np.argsort(-left.sum(axis=1), kind="stable"):
        far = np.flatnonzero(left[host])
        if far.size < 2:
            continue
        near = np.flatnonzero(left[far].sum(axis=0) >= _NEARLY_ALL * far.size)
        near = np.setdiff1d(near, far)
        if near.size >= 2 or far.size >= _LEAST_LINKS_OF_ONE_HOST:
            cuts.append(sorted([near, far], key=min))
            left[np.ix_(near, far)] = left[np.ix_(far, near)] = False
    return cuts
