"""Judging one survey of links: each pair of hosts, the bisection, and the network that it used."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from allreduce_bench.analysis.links.causes import find_causes, pairs_in
from allreduce_bench.analysis.links.matrix import LinkMatrix
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.results.console import fold_hosts, link_rate, number
from allreduce_bench.results.draining import spare_a_majority
from allreduce_bench.results.findings import Finding, Kind, Strictness
from allreduce_bench.units import counted

DEFAULT_TOLERANCE = 0.3
_SLOW_LATENCY_FACTOR = 10
_MAX_LINKS_NAMED = 100
_MatrixIndex = Array | int | tuple[int, int]  # a mask of pairs, one host's pairs, or one pair


def max_slowdown(tolerance: float) -> float:
    """Return the factor by which time may grow if a rate may fall by the fraction `tolerance`."""
    return 1 / (1 - tolerance)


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


class LinkVerdict:
    """Judges pairs by `link_gb_s` or the healthy pairs. A pair is slow if either direction is."""

    def __init__(
        self,
        matrix: LinkMatrix,
        tolerance: float = DEFAULT_TOLERANCE,
        link_gb_s: float | None = None,
        unit: str = "GB/s",
        healthy_us: float | None = None,
    ) -> None:
        self._names, self._tolerance, self._unit = matrix.names, tolerance, unit
        self._matrix = matrix
        self._link_gb_s, self._gb_s = link_gb_s, matrix.slower_direction_gb_s()
        self.healthy_gb_s = healthy_level(self._gb_s, tolerance)
        # If even the best pairs miss the rate, that is one finding, and they set the standard.
        self._best_share = 1.0  # of the given rate, that the best pairs reach
        if link_gb_s:
            shares = self._gb_s / matrix.at_most_port_speed(link_gb_s)
            self._best_share = healthy_level(shares, tolerance)
        self._is_slow_everywhere = self._best_share < 1 - tolerance
        self._given_gb_s = None if self._is_slow_everywhere else link_gb_s
        self._expected_gb_s = matrix.at_most_port_speed(self._given_gb_s or self.healthy_gb_s)
        self._low_rate = self._gb_s < (1 - tolerance) * self._expected_gb_s
        self._latency_us = np.fmax(matrix.latency_us, matrix.latency_us.T)
        self._healthy_us = healthy_us or healthy_latency(self._latency_us)
        self._slow = self._low_rate | (self._latency_us > _SLOW_LATENCY_FACTOR * self._healthy_us)
        self._pairs = ~np.eye(len(self._names), dtype=bool)
        self._missing = np.isnan(matrix.gb_s + matrix.gb_s.T) & self._pairs & ~self._slow

    def slow_pairs(self) -> list[tuple[int, int]]:
        return pairs_in(self._slow)

    def findings(self, strictness: Strictness = Strictness.NORMAL) -> list[Finding]:
        """Return what is slow or was not measured, or else a pass."""
        faults = [*self._check_link_rate(), *self._report_slow(), *self._report_missing(strictness)]
        if any(finding.status != "warn" for finding in faults):
            return spare_a_majority(faults, len(self._names))
        if len(self._names) <= 2 and not self._link_gb_s:
            message = "There is only one pair, so its rate has nothing to be compared with"
            remedy, tolerated = "Give --link-rate", strictness.tolerates(optional=True)
            return [Finding("links", "unknown", message, remedy=remedy, tolerated=tolerated)]
        at = np.unravel_index(np.nanargmin(self._gb_s), self._gb_s.shape)
        slowest, expected = float(self._gb_s[at]), float(self._expected_gb_s[at])
        headline = (
            f"No link is slow: the slowest of {counted(self._pairs.sum() // 2, 'pair')} of hosts "
            f"gives {self._format(slowest)}"
        )
        passed = self._judge_rate(
            f"No slow node or link: the slowest pair gives {self._format(slowest)}",
            slowest,
            expected,
        )
        return [*faults, replace(passed, headline=headline)]

    def _format(self, rate: float) -> str:
        return link_rate(rate) if self._unit == "GB/s" else f"{number(rate)} {self._unit}"

    def _judge_rate(self, detail: str, rate: float, expected: float) -> Finding:
        """Return a pass, or a failure if the rate is more than the tolerance below `expected`."""
        limit = (1 - self._tolerance) * expected
        return Finding.against_limit(
            "links", detail, value=rate, limit=limit, unit=self._unit, expected=expected
        )

    def _check_link_rate(self) -> Iterator[Finding]:
        """Fail if the best pairs miss the given link rate, and warn if they far exceed it."""
        if not self._link_gb_s:
            return
        best, rate = self.healthy_gb_s, self.healthy_gb_s / self._best_share
        share = f"{self._best_share:.0%} of the expected {self._format(rate)}"
        figures = f"the best pairs give {self._format(best)}, which is {share}"
        if self._is_slow_everywhere:
            fault = self._judge_rate(figures, best, rate)
            yield replace(fault, kind="SLOW EVERYWHERE", headline=f"Every link is slow: {figures}")
        elif self._best_share > max_slowdown(self._tolerance):
            remedy = "Check that rate, and that the traffic uses the intended network"
            yield Finding("links", "warn", figures, remedy=remedy)

    def _report_slow(self) -> Iterator[Finding]:
        """Yield a failure for each slow node, cut and link that explains the slow pairs."""
        causes = find_causes(self._slow, ~self._slow & ~np.isnan(self._gb_s))
        if nodes := causes.nodes:
            of_nodes = np.zeros_like(self._slow)
            of_nodes[nodes] = True
            summary = (
                f"{self._fold(nodes)} {'are' if nodes[1:] else 'is'} slow with most other hosts"
            )
            headline = f"{summary}: {self._shortfall(of_nodes).detail}"
        for node in nodes:
            slow, measured = self._slow[node].sum(), (~np.isnan(self._gb_s[node])).sum()
            opening = f"{self._names[node]} ({slow} of {measured} pairs slow: "
            opening += self._describe_path([node], np.flatnonzero(self._slow[node]).tolist())
            found = self._fault("SLOW NODE", opening, [node], node, headline)
            yield replace(found, drains=True, is_relative=not self._given_gb_s)
        for groups in causes.cuts:
            across = np.zeros_like(self._slow)
            for a, b in combinations(groups, 2):
                across[np.ix_(a, b)] = True
            sides = [self._fold(group) for group in groups]
            between = " and ".join(sides) if len(sides) <= 3 else f"{len(sides)} groups of hosts"
            headline = f"The network is slow between {between}: {self._shortfall(across).detail}"
            members = np.concatenate(groups)
            opening = f"{' '.join(sides)} ("
            if len(groups) == 2:
                opening += self._describe_path(groups[0].tolist(), groups[1].tolist())
            yield self._fault("SLOW BETWEEN", opening, members, across, headline)
        if links := causes.links:
            ends = " and ".join(self._names[end] for end in links[0])
            summary = f"{len(links)} links are slow, such as" if links[1:] else "One link is slow,"
            headline = f"{summary} the one between {ends}: {self._shortfall(links[0]).detail}"
        for link in links[:_MAX_LINKS_NAMED]:
            opening = f"{self._names[link[0]]} {self._names[link[1]]} ("
            opening += self._describe_path([link[0]], [link[1]])
            yield self._fault("SLOW LINK", opening, link, link, headline)
        if (more := len(links) - _MAX_LINKS_NAMED) > 0:
            message = f"And {counted(more, 'more slow link')}"
            yield Finding("links", "fail", message, headline=headline)

    def _report_missing(self, strictness: Strictness) -> Iterator[Finding]:
        """Yield a NOT MEASURED finding for each node, cut and link that has no result."""
        causes = find_causes(self._missing, self._pairs & ~self._missing)
        headline = f"There is no result for {counted(self._missing.sum() // 2, 'pair')} of hosts"
        if causes.nodes:
            headline += f", which leaves {self._fold(causes.nodes)} unjudged"
        nodes: list[Sequence[Iterable[int]]] = [[[node]] for node in causes.nodes]
        for sides in (*nodes, *causes.cuts_and_links()[:_MAX_LINKS_NAMED]):
            where = "between them" if sides[1:] else "for most of its pairs"
            yield Finding(
                "links",
                "unknown",
                f"{' '.join(map(self._fold, sides))} (no result {where})",
                kind="NOT MEASURED",
                hosts=tuple(self._names[member] for side in sides for member in side),
                headline=headline,
                tolerated=strictness.tolerates(optional=False),
            )

    def _fold(self, members: Iterable[int]) -> str:
        """Return the names of these hosts in Slurm's range form."""
        return fold_hosts(self._names[member] for member in members)

    def _describe_path(self, near: list[int], far: list[int]) -> str:
        """Return the ports of the `near` hosts, and the direction in which they are slow."""
        outward, inward = np.ix_(near, far), np.ix_(far, near)
        limit = (1 - self._tolerance) * self._expected_gb_s[outward]
        is_slow_out = (self._matrix.gb_s[outward] < limit).mean() >= 0.5
        is_slow_in = (limit > self._matrix.gb_s[inward].T).mean() >= 0.5
        direction = "both ways" if is_slow_out else ""  # It is neither if only latency is high.
        if is_slow_out != is_slow_in:
            direction = f"{'from' if is_slow_out else 'to'} {self._fold(near)}"
        ports = sorted({self._matrix.ports.get(self._names[host], "") for host in near} - {""})
        return "".join(f"{part}, " for part in ("+".join(ports), direction) if part)

    def _shortfall(self, where: _MatrixIndex) -> Finding:
        """Judge the median rate of the slow pairs here, or their latency if no rate is low."""
        if (rates := np.extract(self._low_rate[where], self._gb_s[where])).size:
            wanted = np.extract(self._low_rate[where], self._expected_gb_s[where])
            rate, expected = float(np.median(rates)), float(np.median(wanted))
            standard = "expected" if self._given_gb_s else "healthy"
            detail = f"{self._format(rate)}, against the {standard} {self._format(expected)}"
            return self._judge_rate(detail, rate, expected)
        latency = float(np.median(np.extract(self._slow[where], self._latency_us[where])))
        return Finding.against_limit(
            "links",
            f"{number(latency)} us against the healthy {number(self._healthy_us)}",
            value=latency,
            limit=_SLOW_LATENCY_FACTOR * self._healthy_us,
            limit_is_maximum=True,
            unit="us",
            expected=self._healthy_us,
        )

    def _fault(
        self, kind: Kind, opening: str, members: Iterable[int], where: _MatrixIndex, headline: str
    ) -> Finding:
        """Return the failure for one cause. Its figures close the bracket that `opening` opens."""
        found, hosts = self._shortfall(where), tuple(self._names[member] for member in members)
        detail = f"{opening}{found.detail})"
        return replace(found, kind=kind, detail=detail, hosts=hosts, headline=headline)


def bisection_finding(
    slowdown: float, pairs: Sequence[tuple[str, str]], tolerance: float
) -> Finding:
    """Warn if the (sender, receiver) pairs were much slower all at once than they were apart."""
    found = Finding.against_limit(
        "bisection",
        f"With half of the hosts sending at once, a pair is {slowdown:.1f} times as slow",
        value=slowdown,
        limit=max_slowdown(tolerance),
        unit="ratio",
        limit_is_maximum=True,
        on_miss="warn",
    )
    if found.status == "pass":
        return found
    senders, receivers = map(fold_hosts, zip(*pairs, strict=True))
    return replace(
        found,
        kind="OVERSUBSCRIBED",
        detail=f"{slowdown:.1f} to 1, when {senders} send to {receivers}",
        remedy="Many fabrics are built that way",
        headline=f"The network is oversubscribed {slowdown:.1f} to 1, as many are by design",
    )


def bypassed_rdma_findings(
    backend: str, hosts: int, has_rdma_ports: bool, strictness: Strictness
) -> Iterator[Finding]:
    """Yield an `unknown` if the hosts have RDMA ports that the survey's backend cannot use."""
    if has_rdma_ports and backend == "torch-gloo" and hosts > 1:
        message = "Gloo measured the links over TCP, not over the hosts' RDMA ports"
        remedy = "Use --backend torch-nccl, or start it with mpirun"
        tolerated = strictness.tolerates(optional=True)
        yield Finding(
            "links", "unknown", message, remedy=remedy, subject="RDMA", tolerated=tolerated
        )
