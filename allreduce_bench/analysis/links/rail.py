"""Judging the pairs of one rail, and finding the hosts, cuts and links that are at fault."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from allreduce_bench.analysis.links.causes import (
    Causes,
    as_mask,
    connected_groups,
    explain_pairs,
    find_causes,
)
from allreduce_bench.analysis.links.switches import Switch, Topology, switch_tree
from allreduce_bench.analysis.links.table import LinkTable
from allreduce_bench.cases.dtypes import Array

SLOW_LATENCY_FACTOR = 10
_MIN_SHARE_OF_SWITCH = 0.75  # If this share of its hosts has a fault, it is the switch's.
# A pair is lossy above this share of retransmitted segments, and this many times the usual share.
MIN_LOSS, _LOSS_FACTOR = 0.003, 5


def healthy_level(rates: Array, tolerance: float) -> float:
    """Return the median of the highest cluster of rates, which stays high even if most are slow."""
    ordered = np.sort(rates[~np.isnan(rates)])
    if not ordered.size:
        return np.nan
    level = float(ordered[-1])
    while True:
        middle = float(np.median(ordered[np.searchsorted(ordered, (1 - tolerance) * level) :]))
        if middle >= level:
            return level
        level = middle


def healthy_latency(latencies: Array) -> float:
    """Return the 10th percentile, as a few pairs on one machine or switch may be far below it."""
    known = latencies[latencies > 0]
    return float(np.quantile(known, 0.1, method="lower")) if known.size else np.nan


@dataclass(frozen=True)
class Cut:
    groups: Sequence[Array]
    slow_switch: Switch | None = None  # the first group's, if its hosts are slow with each other


class RailVerdict:
    """Judges pairs by `link_gb_s` or the healthy pairs. A pair is slow if either direction is.

    Each array has an entry for each pair of the table.
    """

    def __init__(
        self, table: LinkTable, tolerance: float, link_gb_s: float | None, topology: Topology
    ) -> None:
        self.table, self.tolerance, self.link_gb_s = table, tolerance, link_gb_s
        self._topology = topology
        self.gb_s = table.slower_direction_gb_s()
        self.healthy_gb_s = healthy_level(self.gb_s, tolerance)
        self.best_share = 1.0  # of `link_gb_s`, that the best pairs reach
        if link_gb_s:
            shares = self.gb_s / table.at_most_port_speed(link_gb_s)
            self.best_share = healthy_level(shares, tolerance)
        # If even the best pairs miss the rate, that is one finding, and they set the standard.
        self.is_slow_everywhere = self.best_share < 1 - tolerance
        if link_gb_s and self.is_slow_everywhere and len(table.ends) == 1:
            # If the only pair is fine in one direction, it is a slow link, which has a direction.
            self.is_slow_everywhere = table.faster_direction_gb_s()[0] < (1 - tolerance) * link_gb_s
        self.given_gb_s = None if self.is_slow_everywhere else link_gb_s
        self.expected_gb_s = table.at_most_port_speed(self.given_gb_s or self.healthy_gb_s)
        self.has_low_rate = self.gb_s < (1 - tolerance) * self.expected_gb_s
        self.latency_us = np.fmax(*table.latency_us.T)
        self.healthy_us = table.healthy_us or healthy_latency(self.latency_us)
        self.is_slow = self.has_low_rate | (self.latency_us > SLOW_LATENCY_FACTOR * self.healthy_us)
        self.is_good = ~self.is_slow & ~np.isnan(self.gb_s)
        self.is_missing = np.isnan(table.gb_s).any(axis=1) & ~self.is_slow
        self._loss = np.fmax(*table.retransmitted.T)
        known = self._loss[~np.isnan(self._loss)]
        # Our own load makes some fabrics drop packets, but it does so for every pair alike.
        self.usual_loss = float(np.quantile(known, 0.1, method="lower")) if known.size else 0.0
        self.max_loss = max(MIN_LOSS, _LOSS_FACTOR * self.usual_loss)
        self.is_lossy = self._loss > self.max_loss

    def rejudge(self, table: LinkTable) -> "RailVerdict":
        """Return the verdict on newer readings of this rail, by the same standard."""
        table = replace(table, speeds_gb_s=self.table.speeds_gb_s)
        return RailVerdict(table, self.tolerance, self.link_gb_s, self._topology)

    @cached_property
    def switches(self) -> Switch:
        return switch_tree(self._topology, self.table.names)

    def explain(self, bad: Array, good: Array) -> Causes:
        table = self.table
        return explain_pairs(len(table.names), table.ends, bad, good, table.is_sampled)

    @cached_property
    def slow_causes(self) -> tuple[list[int], list[Cut], list[tuple[int, int]]]:
        """The slow hosts, cuts and links."""
        causes = self.explain(self.is_slow, self.is_good)
        healthy = np.setdiff1d(np.arange(len(self.table.names)), causes.nodes)
        nodes, by_switch = self._blame_switches(causes.nodes)
        of_switches = [Cut([np.array(own), healthy], switch) for switch, own in by_switch.items()]
        return nodes, [*map(Cut, causes.cuts), *of_switches], causes.links

    def lossy_causes(self) -> tuple[list[int], dict[Switch, list[int]]]:
        """Return the lossy hosts, and the lossy switches with their hosts."""
        is_sound = self._loss <= self.max_loss
        return self._blame_switches(
            self.explain(self.is_lossy, is_sound).nodes * bool(is_sound.any())
        )

    def _blame_switches(self, hosts: list[int]) -> tuple[list[int], dict[Switch, list[int]]]:
        """Divide faulty hosts into those at fault themselves, and those of a faulty switch.

        A switch is blamed only if most hosts of the other switches are sound.
        """
        left, by_switch = set(hosts), {}
        for switch in self.switches.descendants() if hosts else ():
            own = [host for host in switch.hosts if host in left]
            are_others_sound = 2 * (len(hosts) - len(own)) < len(self.table.names) - len(
                switch.hosts
            )
            if (
                are_others_sound
                and own[1:]
                and len(own) >= _MIN_SHARE_OF_SWITCH * len(switch.hosts)
            ):
                by_switch[switch] = own
                left.difference_update(own)
        return sorted(left), by_switch

    def unmeasured_sides(self) -> Iterator[Sequence[Sequence[int] | Array]]:
        """Yield each host that has no result, and each set of groups with none between them."""
        hosts, measured = len(self.table.names), self.table.ends[~self.is_missing]
        if self.table.is_sampled:
            causes = self.explain(self.is_missing, ~self.is_missing)
            labels = connected_groups(hosts, self.table.ends)
            # Our own samples connect all hosts. If this one does not, some of it is lost.
            if labels.any() and not self.table.is_imported:
                causes.cuts.append([np.flatnonzero(labels == one) for one in np.unique(labels)])
        elif len(measured) < hosts * (hosts - 1) // 2:
            known = as_mask(hosts, measured)
            causes = find_causes(~known & ~np.eye(hosts, dtype=bool), known)
        else:
            return
        yield from ([[node]] for node in causes.nodes)
        yield from causes.cuts_and_links()

    def pairs_between(self, groups: Sequence[Sequence[int] | Array]) -> Array:
        """Return which pairs have their ends in two of these groups, or one end in a lone one."""
        labels = np.full(len(self.table.names), -1 if groups[1:] else len(groups))
        for number, group in enumerate(groups):
            labels[group] = number
        first, second = labels[self.table.ends].T
        return np.asarray((first != second) & (first >= 0) & (second >= 0))

    def has_met_every_group(self, node: int) -> bool:
        """Return whether a slow host was measured with each side of the cuts.

        If it was not, it may be a healthy host of a side that the sample never paired it with.
        """
        partners = self.table.ends[self.pairs_between([[node]]) & ~self.is_missing]
        sides = (
            group for cut in self.slow_causes[1] if not cut.slow_switch for group in cut.groups
        )
        return all(np.isin(partners, group).any() for group in sides)

    def bad_directions(
        self, near: Sequence[int] | Array, pairs: Array, is_bad: Array
    ) -> tuple[bool, bool]:
        """Return whether most of these pairs are bad away from the `near` hosts, and towards them.

        `is_bad` has an entry for each direction, as the table's arrays do.
        """
        starts_near = np.isin(self.table.ends[pairs], near)
        outward, inward = is_bad[pairs][starts_near], is_bad[pairs][~starts_near]
        return 2 * outward.sum() >= max(1, outward.size), 2 * inward.sum() >= max(1, inward.size)
