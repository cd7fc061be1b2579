"""Finding the fewest nodes, cuts and single links that explain a cluster's bad pairs.

A pair of hosts is "bad" if it has the fault in question, such as being slow, and "good" if it was
measured and does not. `bad` and `good` are boolean matrices, indexed by host. A "cut" is two or
more groups of hosts that are bad with each other, such as racks behind a slow uplink.
"""

from dataclasses import dataclass, field

import numpy as np

from allreduce_bench.cases.dtypes import Array

_REFINEMENTS = 3
# A host joins one side of a cut if it is bad with this share of the hosts on the other side.
_MIN_BAD_SHARE = 0.8
_MIN_LINKS_FOR_CUT = 8  # This many bad links of one host are reported as one cut.


@dataclass
class Causes:
    """The hosts, cuts and single links that are at fault. Each host is given by its index."""

    nodes: list[int] = field(default_factory=list)
    cuts: list[list[Array]] = field(default_factory=list)
    links: list[tuple[int, int]] = field(default_factory=list)

    def cuts_and_links(self) -> list[list[Array]]:
        """Return the cuts, and each link as a cut between two hosts."""
        return [*self.cuts, *([*np.reshape(link, (2, 1))] for link in self.links)]


def find_causes(bad: Array, good: Array) -> Causes:
    """Explain the bad pairs. Both masks are symmetric, and a pair in neither is unknown."""
    causes, unexplained, groups = Causes(), bad.copy(), _healthy_groups(bad, good)
    is_grouped, inside = np.zeros(len(bad), bool), np.zeros_like(bad)
    for group in groups:
        is_grouped[group] = inside[np.ix_(group, group)] = True
    # A host in no group needs two bad pairs, since one cannot show which end is at fault.
    causes.nodes = np.flatnonzero(~is_grouped & (bad.sum(axis=1) >= 2)).tolist()
    unexplained[causes.nodes, :] = unexplained[:, causes.nodes] = False
    across = unexplained & ~inside & np.outer(is_grouped, is_grouped)
    if across.any():
        causes.cuts.append(sorted((group for group in groups if across[group].any()), key=min))
        unexplained &= ~across
    causes.cuts += _take_partial_cuts(unexplained)
    causes.links = pairs_in(unexplained)
    return causes


def explain_pairs(hosts: int, ends: Array, bad: Array, good: Array, is_sampled: bool) -> Causes:
    """Explain the bad ones among listed pairs. `bad` and `good` have an entry for each pair."""
    if not bad.any():
        return Causes()
    if is_sampled:
        return _explain_sample(hosts, ends[bad], ends[good])
    return find_causes(as_mask(hosts, ends[bad]), as_mask(hosts, ends[good]))


def as_mask(hosts: int, ends: Array) -> Array:
    """Return the symmetric matrix that is true for these pairs."""
    mask = np.zeros((hosts, hosts), bool)
    mask[ends, ends[:, ::-1]] = True
    return mask


def connected_groups(hosts: int, ends: Array) -> Array:
    """Return, for each host, the lowest host that a chain of these pairs leads to from it."""
    labels = np.arange(hosts)
    while True:
        before = labels.copy()
        np.minimum.at(labels, before[ends], before[ends[:, ::-1]])
        labels = labels[labels]
        if (labels == before).all():
            return labels


def _explain_sample(hosts: int, bad: Array, good: Array) -> Causes:
    """Explain the bad pairs of a sample, in which a chain of good pairs makes a healthy group."""
    labels = connected_groups(hosts, good)
    is_grouped = np.bincount(labels, minlength=hosts)[labels] > 1
    # A pair with another lone host says nothing, as a healthy host may have met only faulty ones.
    strikes = np.bincount(bad[is_grouped[bad[:, ::-1]]], minlength=hosts)
    is_node = ~is_grouped & (strikes >= 2)
    rest = bad[~is_node[bad].any(axis=1)]
    is_across = is_grouped[rest].all(axis=1) & (labels[rest[:, 0]] != labels[rest[:, 1]])
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels[rest[is_across]])]
    links = [(a, b) for a, b in rest[~is_across].tolist()]
    return Causes(np.flatnonzero(is_node).tolist(), [groups] if groups else [], links)


def pairs_in(mask: Array) -> list[tuple[int, int]]:
    """Return each pair of a symmetric mask once."""
    return [(a, b) for a, b in np.argwhere(np.triu(mask)).tolist()]


def _healthy_groups(bad: Array, good: Array) -> list[Array]:
    """Return disjoint groups of hosts, in which at least half of each member's pairs are good."""
    groups, ungrouped, good_pairs = [], np.ones(len(bad), bool), good.sum(axis=1)
    while (good_pairs * ungrouped).any():
        pivot = int((good_pairs * ungrouped).argmax())
        members = good[pivot] & ungrouped
        members[pivot] = True
        # Start from the host with the most good pairs and its good partners. Then keep the hosts
        # that have at least as many good pairs as bad ones with the present members.
        for _ in range(_REFINEMENTS):
            good_counts, bad_counts = good[members].sum(axis=0), bad[members].sum(axis=0)
            members = ungrouped & (good_counts > 0) & (good_counts >= bad_counts)
        if members.sum() >= 2:
            groups.append(np.flatnonzero(members))
        else:
            members = np.arange(len(bad)) == pivot
        ungrouped &= ~members
        good_pairs = good_pairs - good[members].sum(axis=0)
    return groups


def _take_partial_cuts(unexplained: Array) -> list[list[Array]]:
    """Return the cuts between two sets of hosts that are both good with all the other hosts.

    The pairs that these cuts explain are cleared in `unexplained`.
    """
    cuts = []
    for host in np.argsort(-unexplained.sum(axis=1), kind="stable"):
        far = np.flatnonzero(unexplained[host])
        if far.size < 2:
            continue
        near = np.flatnonzero(unexplained[far].sum(axis=0) >= _MIN_BAD_SHARE * far.size)
        near = np.setdiff1d(near, far)
        if near.size >= 2 or far.size >= _MIN_LINKS_FOR_CUT:
            cuts.append(sorted([near, far], key=min))
            unexplained[np.ix_(near, far)] = unexplained[np.ix_(far, near)] = False
    return cuts
