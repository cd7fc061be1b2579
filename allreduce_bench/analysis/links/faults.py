"""Putting one rail's faults into words, each with its place, its direction and its figures."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from allreduce_bench.analysis.links.rail import SLOW_LATENCY_FACTOR, Cut, RailVerdict
from allreduce_bench.analysis.links.switches import miscabled_finding, misplaced_hosts, switches_of
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.results.console import fold_hosts, link_rate, number
from allreduce_bench.results.findings import Finding, Kind

MAX_LINKS_NAMED = 100


@dataclass(frozen=True)
class Fault:
    """A fault on one rail. Those of one kind and place on several rails become one finding."""

    kind: Kind
    sides: tuple[tuple[str, ...], ...]  # a host, the two ends of a link, or the groups of a cut
    port: str  # the host's own, or else the rail's name
    figures: Finding  # Its detail is the measured and the expected value.
    direction: str = ""
    remark: str = ""  # which switches are at a cut, or how many of a host's pairs are slow

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(host for side in self.sides for host in side)


class RailFaults:
    """The faults that a rail's verdict shows. `unit` is that of the table's rates."""

    def __init__(self, verdict: RailVerdict, unit: str) -> None:
        self._verdict, self._table, self._unit = verdict, verdict.table, unit

    def format_rate(self, rate: float) -> str:
        return link_rate(rate) if self._unit == "GB/s" else f"{number(rate)} {self._unit}"

    def judge_rate(self, detail: str, rate: float, expected: float) -> Finding:
        """Return a pass, or a failure if the rate is more than the tolerance below `expected`."""
        limit = (1 - self._verdict.tolerance) * expected
        found = Finding.against_limit(
            "links", detail, value=rate, limit=limit, unit=self._unit, expected=expected
        )
        return replace(found, subject=self._table.rail or None)

    def best_against_given_rate(self) -> Finding:
        best, share = self._verdict.healthy_gb_s, self._verdict.best_share
        detail = f"the best pairs give {self.format_rate(best)}"
        if self._unit == "GB/s":  # Any other unit is a share already.
            percent = f"{share:.{1 if share < 0.1 else 0}%}"
            detail += f", which is {percent} of the expected {self.format_rate(best / share)}"
        return self.judge_rate(detail, best, best / share)

    def slow(self) -> Iterator[Fault]:
        verdict, rail = self._verdict, self._table.rail
        if verdict.is_slow_everywhere:
            yield Fault("SLOW EVERYWHERE", (), rail, self.best_against_given_rate())
        nodes, cuts, links = verdict.slow_causes
        for node in nodes:
            own = verdict.pairs_between([[node]]) & ~np.isnan(verdict.gb_s)
            fault = self._slow_fault("SLOW NODE", [[node]], self._table.port_of(node))
            figures = replace(
                fault.figures,
                drains=verdict.has_met_every_group(node),
                is_relative=not verdict.given_gb_s,
            )
            remark = f"{(own & verdict.is_slow).sum()} of {own.sum()} pairs slow"
            yield replace(fault, figures=figures, remark=remark)
        for cut in cuts:
            yield replace(self._slow_fault("SLOW BETWEEN", cut.groups, rail), remark=self._at(cut))
        for a, b in links[:MAX_LINKS_NAMED]:
            yield self._slow_fault("SLOW LINK", [[a], [b]], rail)

    def lossy(self) -> Iterator[Fault]:
        verdict, shares = self._verdict, self._table.retransmitted
        lone, by_switch = verdict.lossy_causes()
        places = [([host], self._table.port_of(host), "") for host in lone]
        places += [(own, self._table.rail, f"switch {one.name}") for one, own in by_switch.items()]
        for hosts, port, switch in places:
            pairs = verdict.pairs_between([hosts]) & verdict.is_lossy
            share = float(np.median(np.fmax(*shares[pairs].T)))
            figures = Finding.against_limit(
                "links",
                f"{share:.1%} of the TCP segments were sent again",
                value=100 * share,
                limit=100 * verdict.max_loss,
                limit_is_maximum=True,
                unit="% sent again",
                subject=self._table.rail or None,
                drains=not switch,
                is_relative=True,
            )
            direction = self._direction(hosts, pairs, shares > verdict.max_loss)
            yield Fault("LOSSY", self._named([hosts]), port, figures, direction, switch)

    def unmeasured(self) -> Iterator[Fault]:
        nothing, links = Finding("links", "unknown", "", subject=self._table.rail or None), 0
        for sides in self._verdict.unmeasured_sides():
            links += len(sides) > 1
            if links > MAX_LINKS_NAMED:
                return
            port = self._table.rail if sides[1:] else self._table.port_of(sides[0][0])
            yield Fault("NOT MEASURED", self._named(sides), port, nothing)

    def miscabled(self) -> Iterator[Finding]:
        """Warn of each host that a cut separates from the rest of its switch."""
        for cut in self._verdict.slow_causes[1]:
            misplaced = misplaced_hosts(self._verdict.switches, self._sides_if_whole(cut))
            for host, switches in islice(misplaced.items(), MAX_LINKS_NAMED):
                yield miscabled_finding(
                    self._table.names[host], self._table.port_of(host), *switches
                )

    def _sides_if_whole(self, cut: Cut) -> list[list[int]]:
        """Return a cut's groups, or none if it leaves hosts out, as a slow uplink would not."""
        healthy = self._table.ends[self._verdict.is_good]
        is_whole = np.isin(healthy, np.concatenate(cut.groups)).all()
        return [group.tolist() for group in cut.groups] if is_whole else []

    def _at(self, cut: Cut) -> str:
        if cut.slow_switch:
            return f"switch {cut.slow_switch.name}, whose hosts are slow with each other too"
        names = switches_of(self._verdict.switches, self._sides_if_whole(cut))
        if not names[1:]:
            return "".join(f"the uplink of switch {name}" for name in names)
        is_either = len(names) == len(cut.groups) == 2  # No third switch shows which is at fault.
        if is_either:
            return f"the uplink of switch {' or '.join(names)}"
        return f"the uplinks of switches {fold_hosts(names)}"

    def _named(self, sides: Iterable[Iterable[int]]) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(self._table.names[host] for host in side) for side in sides)

    def _slow_fault(self, kind: Kind, sides: Sequence[Sequence[int] | Array], port: str) -> Fault:
        verdict = self._verdict
        pairs = verdict.pairs_between(sides) & verdict.is_slow
        is_low = self._table.gb_s < (1 - verdict.tolerance) * verdict.expected_gb_s[:, None]
        direction = self._direction(sides[0], pairs, is_low) if len(sides) <= 2 else ""
        return Fault(kind, self._named(sides), port, self._shortfall(pairs), direction)

    def _direction(self, near: Sequence[int] | Array, pairs: Array, is_bad: Array) -> str:
        """Return the direction of a fault. It has none if only the latency is high."""
        outward, inward = self._verdict.bad_directions(near, pairs, is_bad)
        if outward == inward:
            return "both ways" if outward else ""
        return f"{'from' if outward else 'to'} {fold_hosts(self._named([near])[0])}"

    def _shortfall(self, pairs: Array) -> Finding:
        """Judge the median rate of these slow pairs, or their latency if no rate is low."""
        verdict = self._verdict
        if (low := pairs & verdict.has_low_rate).any():
            rate, wanted = np.median(verdict.gb_s[low]), np.median(verdict.expected_gb_s[low])
            standard = "expected" if verdict.given_gb_s else "healthy"
            detail = self.format_rate(rate)
            if self._unit == "GB/s" or not verdict.given_gb_s:
                detail += f", against the {standard} {self.format_rate(wanted)}"
            return self.judge_rate(detail, float(rate), float(wanted))
        latency = float(np.median(verdict.latency_us[pairs]))
        return Finding.against_limit(
            "links",
            f"a latency of {number(latency)} us, against the healthy {number(verdict.healthy_us)}",
            value=latency,
            limit=SLOW_LATENCY_FACTOR * verdict.healthy_us,
            limit_is_maximum=True,
            unit="us",
            subject=self._table.rail or None,
            expected=verdict.healthy_us,
        )
