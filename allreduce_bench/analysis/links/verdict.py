"""Judging a matrix of links against what its healthy pairs show, or against a given rate."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from allreduce_bench.analysis.links.causes import explain
from allreduce_bench.analysis.links.matrix import LinkMatrix
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding, Kind, Strictness
from allreduce_bench.results.host_lists import fold_hosts
from allreduce_bench.units import counted

DEFAULT_TOLERANCE = 0.3
_SLOW_LATENCY_FACTOR = 10
_MOST_LINKS_NAMED = 100


def healthy_level(values: Array, tolerance: float) -> float:
    """The middle of the highest cluster. A median would sink once half of the values are slow."""
    ordered = np.sort(values[~np.isnan(values)])
    if not ordered.size:
        return np.nan
    level = float(ordered[-1])
    while True:
        middle = float(np.median(ordered[np.searchsorted(ordered, (1 - tolerance) * level) :]))
        if middle >= level:
            return level
        level = middle


def healthy_latency(values: Array) -> float:
    """Not the very lowest: two hosts on one machine or one switch can be far quicker than most."""
    known = values[values > 0]
    return float(np.quantile(known, 0.1, method="lower")) if known.size else np.nan


class LinkVerdict:
    """A pair is slow if either direction is."""

    def __init__(
        self,
        matrix: LinkMatrix,
        tolerance: float = DEFAULT_TOLERANCE,
        link_gb_s: float | None = None,
        unit: str = "GB/s",
        healthy_us: float | None = None,
    ) -> None:
        self._names, self._tolerance, self._unit = matrix.names, tolerance, unit
        self._link_gb_s, self._gb_s = link_gb_s, matrix.both_ways()
        self.healthy_gb_s = healthy_level(self._gb_s, tolerance)
        # If even the best pairs miss the rate, that is one finding, and the rest are held to those.
        self._is_slow_everywhere = self.healthy_gb_s < (1 - tolerance) * (link_gb_s or 0)
        is_by_rate = link_gb_s and not self._is_slow_everywhere
        self._expected = float(link_gb_s or 0) if is_by_rate else self.healthy_gb_s
        self._starved = self._gb_s < (1 - tolerance) * self._expected
        self._latency_us = np.fmax(matrix.latency_us, matrix.latency_us.T)
        self._healthy_us = healthy_us or healthy_latency(self._latency_us)
        self.slow = self._starved | (self._latency_us > _SLOW_LATENCY_FACTOR * self._healthy_us)
        self._pairs = ~np.eye(len(self._names), dtype=bool)
        self._missing = np.isnan(matrix.gb_s + matrix.gb_s.T) & self._pairs & ~self.slow

    def slow_pairs(self) -> list[tuple[int, int]]:
        return [(a, b) for a, b in np.argwhere(np.triu(self.slow)).tolist()]

    def findings(self, strictness: Strictness = Strictness.NORMAL) -> list[Finding]:
        faults = [*self._against_the_rate(), *self._slow(), *self._unmeasured(strictness)]
        if any(finding.status != "warn" for finding in faults):
            return faults
        if len(self._names) <= 2 and not self._link_gb_s:
            message = "One pair has none to be judged against"
            remedy, tolerated = "Give --link-rate", strictness.tolerates(optional=True)
            return [Finding("links", "unknown", message, remedy=remedy, tolerated=tolerated)]
        slowest = float(np.nanmin(self._gb_s))
        limit = (1 - self._tolerance) * self._expected
        headline = (
            f"No link is slow: the slowest of {counted(self._pairs.sum() // 2, 'pair')} of hosts "
            f"gives {number(slowest)} {self._unit}"
        )
        passed = Finding.against_limit(
            "links",
            "No slow node or link",
            value=slowest,
            limit=limit,
            unit=self._unit,
            expected=self._expected,
            headline=headline,
        )
        return [*faults, passed]

    def _against_the_rate(self) -> Iterator[Finding]:
        rate, best, unit = self._link_gb_s, self.healthy_gb_s, self._unit
        if not rate:
            return
        figures = f"the best pairs give {number(best)} {unit}, {best / rate:.0%} of {number(rate)}"
        if self._is_slow_everywhere:
            yield Finding.against_limit(
                "links",
                figures,
                kind="SLOW EVERYWHERE",
                value=best,
                limit=(1 - self._tolerance) * rate,
                unit=unit,
                expected=rate,
                headline=f"Every link is slow: {figures}",
            )
        elif best > rate / (1 - self._tolerance):
            remedy = "Check that rate, and that the traffic takes the network that it is of"
            yield Finding("links", "warn", f"{figures} expected", remedy=remedy)

    def _slow(self) -> Iterator[Finding]:
        found = explain(self.slow, ~self.slow & ~np.isnan(self._gb_s))
        if found.nodes:
            rows = np.zeros_like(self.slow)
            rows[found.nodes] = True
            hosts, verb = self._fold(found.nodes), "are" if found.nodes[1:] else "is"
            headline = f"{hosts} {verb} slow with most other hosts: {self._figures(rows)[0]}"
        for node in found.nodes:
            bad, known = self.slow[node].sum(), (~np.isnan(self._gb_s[node])).sum()
            opening = f"{self._names[node]} ({bad} of {known} pairs slow: "
            yield replace(self._fault("SLOW NODE", opening, [node], node, headline), drains=True)
        if len(found.nodes) > len(self._names) / 2 and not self._link_gb_s:
            others = self._fold(set(range(len(self._names))) - set(found.nodes))
            message = f"Most hosts are slow only against {others}"
            yield Finding(
                "links", "warn", message, remedy="If those are just faster, give --link-rate"
            )
        for groups in found.cuts:
            across = np.zeros_like(self.slow)
            for a, b in combinations(groups, 2):
                across[np.ix_(a, b)] = True
            sides = [self._fold(group) for group in groups]
            between = " and ".join(sides) if len(sides) <= 3 else f"{len(sides)} groups of hosts"
            headline = f"The network is slow between {between}: {self._figures(across)[0]}"
            members = np.concatenate(groups)
            yield self._fault("SLOW BETWEEN", f"{' '.join(sides)} (", members, across, headline)
        if found.links:
            ends = " and ".join(self._names[end] for end in found.links[0])
            which = f"{len(found.links)} links are slow, such as the one"
            which = which if found.links[1:] else "One link is slow, the one"
            headline = f"{which} between {ends}: {self._figures(found.links[0])[0]}"
        for link in found.links[:_MOST_LINKS_NAMED]:
            opening = f"{self._names[link[0]]} {self._names[link[1]]} ("
            yield self._fault("SLOW LINK", opening, link, link, headline)
        if (more := len(found.links) - _MOST_LINKS_NAMED) > 0:
            yield Finding("links", "fail", f"{more} more links are slow", headline=headline)

    def _unmeasured(self, strictness: Strictness) -> Iterator[Finding]:
        found = explain(self._missing, self._pairs & ~self._missing)
        pairs = counted(self._missing.sum() // 2, "pair")
        headline = f"There is no result for {pairs} of hosts"
        if found.nodes:
            headline += f", which leaves {self._fold(found.nodes)} unjudged"
        causes: list[Sequence[Iterable[int]]] = [
            *([[node]] for node in found.nodes),
            *found.sides()[:_MOST_LINKS_NAMED],
        ]
        for sides in causes:
            what = "between them" if sides[1:] else "for most of its pairs"
            message = f"{' '.join(map(self._fold, sides))} (no result {what})"
            hosts = tuple(self._names[member] for side in sides for member in side)
            yield Finding(
                "links",
                "unknown",
                message,
                kind="NOT MEASURED",
                hosts=hosts,
                headline=headline,
                tolerated=strictness.tolerates(optional=False),
            )

    def _fold(self, members: Iterable[int]) -> str:
        return fold_hosts(self._names[member] for member in members)

    def _figures(self, where: Array | int | tuple[int, int]) -> tuple[str, float, float, str]:
        """Of the slow pairs at this index: a phrase, and the value, limit and unit in it."""
        is_slow = np.asarray(self.slow[where])
        if np.any(self._starved[where]):
            found, usual, unit = self._gb_s, self._expected, self._unit
            is_slow, limit = np.asarray(self._starved[where]), (1 - self._tolerance) * usual
        else:
            found, usual, unit = self._latency_us, self._healthy_us, "us"
            limit = _SLOW_LATENCY_FACTOR * usual
        value = float(np.median(np.asarray(found[where])[is_slow]))
        standard = "expected" if usual == self._link_gb_s else "healthy"
        return f"{number(value)} {unit} against the {standard} {number(usual)}", value, limit, unit

    def _fault(
        self,
        kind: Kind,
        opening: str,
        members: Iterable[int],
        where: Array | int | tuple[int, int],
        headline: str,
    ) -> Finding:
        phrase, value, limit, unit = self._figures(where)
        return Finding.against_limit(
            "links",
            f"{opening}{phrase})",
            kind=kind,
            limit_is_maximum=unit != self._unit,
            hosts=tuple(self._names[member] for member in members),
            value=value,
            limit=limit,
            unit=unit,
            expected=self._expected if unit == self._unit else self._healthy_us,
            headline=headline,
        )
