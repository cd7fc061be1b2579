"""Judging a survey of links: each rail by its own standard, and a finding for each fault."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.links.faults import MAX_LINKS_NAMED, Fault, RailFaults
from allreduce_bench.analysis.links.rail import MIN_LOSS, RailVerdict, healthy_level
from allreduce_bench.analysis.links.switches import Topology, saved_topology
from allreduce_bench.analysis.links.table import LinkTable, hosts_of
from allreduce_bench.results.console import fold_hosts, link_rate
from allreduce_bench.results.draining import spare_a_majority
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.units import counted

DEFAULT_TOLERANCE = 0.3
_MAX_ASYMMETRY = 2  # between the two directions of a healthy pair
# Above this share of the main rails' rate, a rail may be one of them that has lost half its lanes.
_MAX_SHARE_OF_MANAGEMENT = 0.4


def max_slowdown(tolerance: float) -> float:
    """Return the factor by which time may grow if a rate may fall by the fraction `tolerance`."""
    return 1 / (1 - tolerance)


def healthy_rate(table: LinkTable, tolerance: float = DEFAULT_TOLERANCE) -> float:
    """Return the GB/s of a rail's healthy pairs, or NaN if no pair has a result."""
    return healthy_level(table.slower_direction_gb_s(), tolerance)


@dataclass(frozen=True)
class LinkStandard:
    """What the links are judged by. With no rate, it is the healthy pairs of their own rail."""

    tolerance: float = DEFAULT_TOLERANCE
    link_gb_s: float | None = None  # of the main rails
    rails: Sequence[str] = ()  # If the user chose the rails, they are all main rails.
    expects_port_speeds: bool = False  # A rail with no other rate should reach its ports' speed.
    topology: Topology = field(default_factory=dict)  # of the main rails
    unit: str = "GB/s"

    def as_saved(self) -> dict[str, object]:
        return {
            "link_rate_gb_s": self.link_gb_s,
            "chosen_rails": self.rails,
            "expects_port_speeds": self.expects_port_speeds,
            "topology": self.topology,
        }

    def with_saved(self, facts: Mapping[str, object]) -> "LinkStandard":
        """Return the standard of a saved run, except for what this one gives itself."""
        rate, rails = facts.get("link_rate_gb_s"), facts.get("chosen_rails")
        saved_rate = rate if isinstance(rate, int | float) and rate > 0 else None
        return replace(
            self,
            link_gb_s=self.link_gb_s or saved_rate,
            rails=self.rails or (rails if isinstance(rails, list) else ()),
            expects_port_speeds=bool(facts.get("expects_port_speeds")),
            topology=self.topology or saved_topology(facts),
        )


class LinkVerdict:
    """The verdict on all rails. The "main" ones are the fastest, and those meant to be as fast."""

    def __init__(self, tables: Sequence[LinkTable], standard: LinkStandard) -> None:
        self._standard, tolerance = standard, standard.tolerance
        levels = np.nan_to_num([healthy_rate(table, tolerance) for table in tables])
        # If a port is slow in one direction only, the other direction shows its proper rate.
        peaks = np.nan_to_num([healthy_level(t.faster_direction_gb_s(), tolerance) for t in tables])
        speeds = [_usual_speed(table) for table in tables]
        rates = peaks if peaks.max() > _MAX_ASYMMETRY * levels.max() else levels
        best, best_speed = float(rates.max()), speeds[int(rates.argmax())]
        self.rails: list[RailVerdict] = []
        self.main_rails: list[RailVerdict] = []
        for table, level, peak, speed in zip(tables, levels, peaks, speeds, strict=True):
            is_fast = level >= (1 - tolerance) * best
            is_fast_one_way = peak >= (1 - tolerance) * best and level < (1 - tolerance) * peak
            has_best_speed = speed and speed == best_speed
            should_be_fast = table.is_of_gpus or standard.rails or has_best_speed or is_fast_one_way
            is_main = is_fast or should_be_fast
            rate = speed if standard.expects_port_speeds else None
            if is_main and standard.link_gb_s:
                rate, table = standard.link_gb_s, replace(table, speeds_gb_s={})
            elif should_be_fast and not (is_fast or rate):
                rate = best
            topology = standard.topology if is_main else {}
            self.rails.append(RailVerdict(table, tolerance, rate, topology))
            self.main_rails += self.rails[-1:] * bool(is_main)

    def findings(self, strictness: Strictness = Strictness.NORMAL) -> list[Finding]:
        """Return what is slow, lossy or was not measured, or else a pass."""
        found = [*self._report_faults(strictness), *self._report_remarks()]
        hosts = len(hosts_of(rail.table for rail in self.rails))
        if any(finding.fails or finding.status == "unknown" for finding in found):
            return spare_a_majority(found, hosts)
        in_every_pair = self.main_rails[0].table.hosts_in_every_pair()
        if in_every_pair and not all(rail.link_gb_s for rail in self.main_rails):
            message = (
                "There is only one pair, so its rate has nothing to be compared with"
                if in_every_pair[1:]
                else f"The links cannot be judged, as {in_every_pair[0]} is in every pair and may "
                "be slowing them all"
            )
            remedy, tolerated = "Give --link-rate", strictness.tolerates(optional=True)
            return [Finding("links", "unknown", message, remedy=remedy, tolerated=tolerated)]
        found += self._report_slower_rails(strictness, has_one_pair=hosts <= 2)
        if any(finding.status == "unknown" for finding in found):
            return found
        return [*found, self._report_pass()]

    def _report_slower_rails(self, strictness: Strictness, has_one_pair: bool) -> Iterator[Finding]:
        """Report each slower rail whose ports do not say that it is meant to be slower."""
        best = max(rail.healthy_gb_s for rail in self.main_rails)
        for rail in self.rails:
            if rail in self.main_rails or _usual_speed(rail.table):
                continue
            is_in_doubt = has_one_pair or rail.healthy_gb_s > _MAX_SHARE_OF_MANAGEMENT * best
            yield Finding(
                "links",
                "unknown" if is_in_doubt else "warn",
                f"{rail.table.rail} gives only {link_rate(rail.healthy_gb_s)}, and its ports "
                "report no speed. It may be a management network, or a faulty main one",
                remedy="List the networks that should be fast in --rails",
                subject=rail.table.rail,
                tolerated=strictness.tolerates(optional=has_one_pair),
            )

    def _report_faults(self, strictness: Strictness) -> Iterator[Finding]:
        faults: list[Fault] = []
        for rail in self.rails:
            of_rail = RailFaults(rail, self._standard.unit)
            for fault in (*of_rail.slow(), *of_rail.lossy(), *of_rail.unmeasured()):
                # A fault on a management network does not keep a host from training.
                drains = fault.figures.drains and rail in self.main_rails
                faults.append(replace(fault, figures=replace(fault.figures, drains=drains)))
        for alike in group_by(
            faults, lambda f: (f.kind, frozenset(map(frozenset, f.sides)))
        ).values():
            if alike[0].kind == "NOT MEASURED":
                tolerated = strictness.tolerates(optional=False)
                yield replace(self._unmeasured(alike), tolerated=tolerated)
            elif alike[0].kind == "LOSSY" or self._is_of_some_ports(alike):
                yield from map(_port_finding, alike)
            else:
                yield self._slow_finding(alike)
        links = (len(rail.slow_causes[2]) - MAX_LINKS_NAMED for rail in self.rails)
        if more := sum(max(0, count) for count in links):
            yield Finding("links", "fail", f"And {counted(more, 'more slow link')}")

    def _is_of_some_ports(self, alike: Sequence[Fault]) -> bool:
        """Return whether these are faults of one host, which is fine on another of its rails."""
        if alike[0].kind != "SLOW NODE":
            return False
        return len(alike) < sum(alike[0].hosts[0] in rail.table.names for rail in self.rails)

    def _slow_finding(self, alike: Sequence[Fault]) -> Finding:
        """Return one finding for a fault on several rails, with the figures of its worst one."""
        worst = min(alike, key=lambda f: (not f.figures.drains, _share_of_expected(f.figures)))
        ports, figures = _join_ports(alike), worst.figures.detail
        if len(alike) == len(self.rails) > 2:
            ports = f"all {len(alike)} rails"
        sides = [fold_hosts(side) for side in worst.sides]
        on_rails = f" on {ports}" if self.rails[1:] else ""
        path = [ports, worst.direction, figures]
        if worst.kind == "SLOW EVERYWHERE":
            detail = f"on {ports}, {figures}" if on_rails else figures
            headline = f"Every link{on_rails} is slow"
        elif worst.kind == "SLOW NODE":
            detail = f"{sides[0]} ({worst.remark}: {_join(path)})"
            headline = f"{sides[0]} is slow with most other hosts"
        else:
            detail = f"{' '.join(sides)} ({_join([worst.remark, *path])})"
            between = " and ".join(sides) if len(sides) <= 3 else f"{len(sides)} groups of hosts"
            what = "link" if worst.kind == "SLOW LINK" else "network"
            at_switch = f", at {worst.remark}" if worst.remark else ""
            headline = f"The {what} is slow between {between}{on_rails}{at_switch}"
        return replace(
            worst.figures,
            kind=worst.kind,
            detail=detail,
            hosts=worst.hosts,
            headline=f"{headline}: {figures}",
        )

    def _unmeasured(self, alike: Sequence[Fault]) -> Finding:
        sides = [fold_hosts(side) for side in alike[0].sides]
        on_rails = f" on {_join_ports(alike)}" if len(alike) < len(self.rails) else ""
        where = "between them" if sides[1:] else "for most of its pairs"
        subject = f"between {' and '.join(sides)}" if sides[1:] else f"for {sides[0]}"
        return replace(
            alike[0].figures,
            kind="NOT MEASURED",
            detail=f"{' '.join(sides)} (no result{on_rails} {where})",
            hosts=alike[0].hosts,
            headline=f"There is no result{on_rails} {subject}",
        )

    def _report_remarks(self) -> Iterator[Finding]:
        """Warn of a rate far above the given one, of miscabled hosts, and of a sample's limit."""
        for rail in self.rails:
            if rail.usual_loss > MIN_LOSS:
                where = f" on {rail.table.rail}" * bool(rail.table.rail)
                share = f"{rail.usual_loss:.1%} of their TCP segments or more"
                message = f"nearly all pairs{where} retransmit {share}"
                yield Finding("links", "warn", message, remedy="Look at the switches")
        for rail in self.main_rails:
            of_rail = RailFaults(rail, self._standard.unit)
            if rail.best_share > max_slowdown(self._standard.tolerance):
                remedy = "Check that rate, and that the traffic uses the intended network"
                yield Finding(
                    "links", "warn", of_rail.best_against_given_rate().detail, remedy=remedy
                )
            yield from of_rail.miscabled()
        if (table := self.main_rails[0].table).is_sampled:
            hosts, on_rails = len(table.names), " on each rail" if self.rails[1:] else ""
            message = (
                f"{len(table.ends):,} of the {hosts * (hosts - 1) // 2:,} pairs were sampled"
                f"{on_rails}. That shows a slow port, host or switch, but could miss a fault "
                "between two particular hosts or racks"
            )
            yield Finding("pairs", "warn", message, remedy="To find one, run links --pairs all")

    def _report_pass(self) -> Finding:
        """Return a pass with the figures of the slowest pair on the main rails."""
        rail = min(self.main_rails, key=lambda one: float(np.nanmin(one.gb_s)))
        at, of_rail = np.nanargmin(rail.gb_s), RailFaults(rail, self._standard.unit)
        slowest, expected = float(rail.gb_s[at]), float(rail.expected_gb_s[at])
        figure, what = of_rail.format_rate(slowest), "node or link"
        if self.rails[1:]:
            figure += f", on {rail.table.rail}"
            what = f"node, port or link on {', '.join(one.table.rail for one in self.rails)}"
        pair = "pair" if self.rails == self.main_rails else "pair on the main rails"
        message = f"No slow {what}: the slowest {pair} gives {figure}"
        passed = of_rail.judge_rate(message, slowest, expected)
        pairs = counted(len(rail.gb_s), "pair")
        return replace(
            passed, headline=f"No link is slow: the slowest of {pairs} of hosts gives {figure}"
        )


def _usual_speed(table: LinkTable) -> float | None:
    """Return the speed of the rail's fastest ports, if that of at least half of them is known."""
    speeds = [table.speeds_gb_s[name] for name in table.names if name in table.speeds_gb_s]
    return max(speeds) if 2 * len(speeds) >= len(table.names) else None


def _share_of_expected(figures: Finding) -> float:
    return (figures.value or 0) / (figures.expected or 1)


def _join(parts: Sequence[str]) -> str:
    return ", ".join(filter(None, parts))


def _join_ports(alike: Sequence[Fault]) -> str:
    return "+".join(filter(None, (fault.port for fault in alike)))


def _port_finding(fault: Fault) -> Finding:
    """Return the finding for a port that is slow or lossy, or for a switch's lossy ports."""
    port, figures = f"{fold_hosts(fault.hosts)} {fault.port}".strip(), fault.figures.detail
    is_lossy, path = fault.kind == "LOSSY", _join([fault.direction, figures])
    return replace(
        fault.figures,
        kind="LOSSY" if is_lossy else "SLOW PORT",
        detail=f"{port} ({': '.join(filter(None, [fault.remark, path]))})",
        hosts=fault.hosts,
        headline=f"Port {port} {'loses packets' if is_lossy else 'is slow'}: {path}",
    )
