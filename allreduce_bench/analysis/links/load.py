"""Judging the fabric under load, when many hosts send across it at once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.links.verdict import max_slowdown
from allreduce_bench.results.console import fold_hosts, format_table, link_rate, number
from allreduce_bench.results.findings import Finding


class Uplink(NamedTuple):
    """A switch's uplink on one rail, in its slower direction, while all its hosts use it."""

    switch: str
    rail: str
    depth: int  # in the tree of switches
    hosts: Sequence[str]
    direction: str  # `from` or `to` the switch
    gb_s: float  # of all its pairs together
    slowdown: float  # the slowest pair's time, over that of a healthy pair alone

    def as_saved(self) -> dict[str, object]:
        return self._asdict() | {"hosts": len(self.hosts)}


def uplink_table(uplinks: Iterable[Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """Return a header, and the cells of each switch's slowest rail. `uplinks` are as saved."""
    slowest = (
        max(own, key=lambda one: one["slowdown"])
        for own in group_by(uplinks, lambda one: one["switch"]).values()
    )
    header = ["switch", "hosts", "rail", "GB/s", "Gbit/s", "slowdown"]
    return header, [
        [
            u["switch"],
            str(u["hosts"]),
            u["rail"] or "-",
            *map(number, (u["gb_s"], 8 * u["gb_s"], u["slowdown"])),
        ]
        for u in slowest
    ]


def uplink_lines(uplinks: Sequence[Uplink]) -> Iterator[str]:
    if uplinks:
        yield "# Each uplink while all its hosts send, in its slower direction"
        yield from format_table(*uplink_table(uplink.as_saved() for uplink in uplinks))


def slowdown_finding(slowdown: float, when: str, tolerance: float) -> Finding:
    """Warn if pairs were much slower all at once than they were apart."""
    found = Finding.against_limit(
        "bisection",
        f"Under load, the pairs keep {min(1, 1 / slowdown):.0%} of their rate",
        value=slowdown,
        limit=max_slowdown(tolerance),
        unit="ratio",
        limit_is_maximum=True,
        on_miss="warn",
    )
    if found.status == "pass":
        return found
    return replace(
        found,
        kind="OVERSUBSCRIBED",
        detail=f"{slowdown:.1f} to 1, {when}",
        remedy="Many fabrics are built that way",
        headline=f"The network is oversubscribed {slowdown:.1f} to 1, as many are by design",
    )


def uplink_findings(
    uplinks: Sequence[Uplink], hosts: Sequence[str], tolerance: float
) -> Iterator[Finding]:
    """Fail each uplink that carries less than its peers, and report the others' slowdown."""
    sound, slow, limit = [], list[tuple[Uplink, float]](), max_slowdown(tolerance)
    for peers in group_by(uplinks, lambda uplink: uplink.depth).values():
        for own in peers:
            # A smaller switch carries less by design, and one with more hosts slows them more.
            better = sorted(
                other.gb_s
                for other in peers
                if other.gb_s > limit * own.gb_s and limit * other.slowdown < own.slowdown
            )
            if better and 2 * len(better) >= len(peers) - 1:
                slow.append((own, better[len(better) // 2]))
            else:
                sound.append(own)
    for alike in group_by(slow, lambda entry: entry[0].switch).values():
        uplink, usual = min(alike, key=lambda entry: entry[0].gb_s)
        rails = "+".join(one.rail for one, _ in alike)
        yield _slow_uplink(uplink._replace(rail=rails), usual, hosts, tolerance)
    if sound:
        full = [uplink for uplink in sound if uplink.slowdown > limit]
        names = fold_hosts(uplink.switch for uplink in full)
        if (rails_full := {one.rail for one in full}) != {one.rail for one in uplinks}:
            names += f", on {'+'.join(sorted(rails_full))}"
        worst = max(uplink.slowdown for uplink in sound)
        yield slowdown_finding(worst, f"on the uplinks of {names}", tolerance)


def _slow_uplink(uplink: Uplink, usual: float, hosts: Sequence[str], tolerance: float) -> Finding:
    inside = set(uplink.hosts)
    sides = f"{fold_hosts(uplink.hosts)} {fold_hosts(h for h in hosts if h not in inside)}"
    place = f"the uplink of switch {uplink.switch} under load"
    figures = f"{link_rate(uplink.gb_s)}, against {link_rate(usual)} for the other uplinks"
    path = filter(None, [place, uplink.rail, f"{uplink.direction} {uplink.switch}", figures])
    return Finding.against_limit(
        "uplinks",
        f"{sides} ({', '.join(path)})",
        value=uplink.gb_s,
        limit=(1 - tolerance) * usual,
        unit="GB/s",
        kind="SLOW BETWEEN",
        subject=uplink.switch,
        hosts=tuple(uplink.hosts),
        expected=usual,
        headline=f"The uplink of switch {uplink.switch} is slow under load: {figures}",
    )
