"""Loading one rail: each switch's uplink if there is a topology, or else halves of the hosts."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from allreduce_bench.analysis.links.load import Uplink, slowdown_finding
from allreduce_bench.analysis.links.rail import RailVerdict
from allreduce_bench.analysis.links.switches import Switch, miscabled_finding
from allreduce_bench.analysis.links.table import Pair
from allreduce_bench.analysis.links.verdict import max_slowdown
from allreduce_bench.measure.links.rounds import Procedure, Round, ring_rounds
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.findings import Finding

_MIN_HOSTS = 4
_Neighbours = tuple[Switch, Switch]


@dataclass
class _Transfer:
    """All the hosts of one switch sending to those of another."""

    sender: Switch
    receiver: Switch
    pairs: list[Pair]
    slowdowns: dict[Pair, float] = field(default_factory=dict)


class LoadSurvey:
    """The load on a rail whose pairs have been judged. What was found to be slow is left out."""

    def __init__(self, verdict: RailVerdict, chance: random.Random) -> None:
        self._verdict, self._table, self._chance = verdict, verdict.table, chance
        self._limit = max_slowdown(verdict.tolerance)
        ends = self._table.ends
        self._is_healthy = np.isin(np.arange(len(self._table.names)), ends[verdict.is_good])
        self._bad_pairs = {frozenset(pair) for pair in ends[~verdict.is_good].tolist()}
        self._miscabled: dict[int, Finding] = {}
        self.uplinks: list[Uplink] = []

    def measure(self) -> Procedure[list[Finding]]:
        """Fill in `uplinks`, and return what can be judged from this rail alone."""
        verdict = self._verdict
        # Across a cut that is slow already, load would only show the same fault again.
        if self._is_healthy.sum() < _MIN_HOSTS or verdict.slow_causes[1]:
            return []
        if not (depths := list(verdict.switches.families_by_depth())):
            return (yield from self._bisect())
        for depth, families in enumerate(depths):
            yield from self._load_uplinks(depth, families)
        return [*self._miscabled.values()]

    def _slowdowns(self, pairs: Sequence[Pair]) -> Procedure[dict[Pair, float]]:
        """Return each pair's time while all of them send, over that of a healthy pair alone."""
        sound = [pair for pair in pairs if frozenset(pair) not in self._bad_pairs]
        readings = yield Round(sound, is_under_load=True)
        gb_s = {(one.source, one.destination): one.gb_s for one in readings if one.gb_s > 0}
        measured = [pair for pair in sound if pair in gb_s]
        ends = np.array(measured, int).reshape(-1, 2)
        healthy = self._table.at_most_port_speed(self._verdict.healthy_gb_s, ends).tolist()
        return {pair: alone / gb_s[pair] for pair, alone in zip(measured, healthy, strict=True)}

    def _bisect(self) -> Procedure[list[Finding]]:
        """Have half of the hosts send to the other half, and report the worst way to split them.

        A slowdown beyond the tolerance is measured again, and the lower figure counts.
        """
        splits: list[tuple[float, list[Pair]]] = []
        for pairs in _halves(np.flatnonzero(self._is_healthy).tolist(), self._chance):
            splits.append((max((yield from self._slowdowns(pairs)).values(), default=0), pairs))
        while (worst := max(splits))[0] > self._limit:
            again = max((yield from self._slowdowns(worst[1])).values(), default=0)
            splits[splits.index(worst)] = worst = (min(again, worst[0]), worst[1])
            if again > self._limit:
                break
        if not worst[0]:
            return []
        names = self._table.names
        senders, receivers = (
            fold_hosts(names[h] for h in side) for side in zip(*worst[1], strict=True)
        )
        when = f"when {senders} send to {receivers}" + f" on {self._table.rail}" * bool(
            self._table.rail
        )
        return [slowdown_finding(worst[0], when, self._verdict.tolerance)]

    def _load_uplinks(self, depth: int, families: Sequence[Sequence[Switch]]) -> Procedure[None]:
        """Have each switch exchange with two of its siblings, since either could be the limit."""
        pairings: dict[int, list[_Neighbours]] = {}
        for siblings in families:
            for number, pairs in enumerate(ring_rounds(len(siblings))):
                pairings.setdefault(number, []).extend((siblings[a], siblings[b]) for a, b in pairs)
        transfers: list[_Transfer] = []
        for neighbours in pairings.values():
            there, back = zip(*map(self._plan_exchange, neighbours), strict=True)
            for together in (there, back):
                yield from self._run_transfers(together)
            probes = filter(None, map(self._plan_cabling_probe, there, back))
            yield from self._probe_cabling(list(probes))
            transfers += [*there, *back]
        by_switch: dict[Switch, list[_Transfer]] = {}
        for transfer in transfers:
            for switch in (transfer.sender, transfer.receiver):
                by_switch.setdefault(switch, []).append(transfer)
        for switch, own in by_switch.items():
            self.uplinks += self._describe_uplink(switch, depth, own)

    def _plan_exchange(self, neighbours: _Neighbours) -> tuple[_Transfer, _Transfer]:
        """Return a transfer each way. On the way back, each host has another partner."""
        healthy = [[host for host in one.hosts if self._is_healthy[host]] for one in neighbours]
        near, far = (self._chance.sample(hosts, min(map(len, healthy))) for hosts in healthy)
        there = _Transfer(*neighbours, list(zip(near, far, strict=True)))
        back = list(zip(far[1:] + far[:1], near, strict=True))
        return there, _Transfer(there.receiver, there.sender, back)

    def _run_transfers(self, transfers: Sequence[_Transfer]) -> Procedure[None]:
        found = yield from self._slowdowns([pair for one in transfers for pair in one.pairs])
        for one in transfers:
            one.slowdowns = {pair: found[pair] for pair in one.pairs if pair in found}

    def _plan_cabling_probe(self, there: _Transfer, back: _Transfer) -> _Transfer | None:
        """Plan a second look at hosts that a full uplink did not slow, as if they did not use it.

        Each is paired with a host of its listed switch, while the others fill the uplink again.
        """
        spared = []
        for transfer in (there, back):
            limit = min(self._limit, max(transfer.slowdowns.values(), default=0) / self._limit)
            spared.append({h for pair, s in transfer.slowdowns.items() if s < limit for h in pair})
        suspects = spared[0] & spared[1]
        if not suspects or there.sender.children or there.receiver.children:
            return None
        near, far = (
            [h for h in side if h not in suspects] for side in zip(*there.pairs, strict=True)
        )
        pairs = []
        for host in sorted(suspects):
            if host in there.sender.hosts and near:
                pairs.append((near.pop(), host))
            elif host in there.receiver.hosts and far:
                pairs.append((host, far.pop()))
        return _Transfer(there.sender, there.receiver, [*pairs, *zip(near, far, strict=False)])

    def _probe_cabling(self, probes: Sequence[_Transfer]) -> Procedure[None]:
        """Note each host that the full uplink slows, although its partner is on its own switch."""
        if probes:
            yield from self._run_transfers(probes)
        for probe in probes:
            near, far = probe.sender, probe.receiver
            for (source, destination), slowdown in probe.slowdowns.items():
                is_inside = destination in near.hosts or source in far.hosts
                if is_inside and slowdown > self._limit:
                    host, listed, found = (
                        (source, far, near) if source in far.hosts else (destination, near, far)
                    )
                    name, port = self._table.names[host], self._table.port_of(host)
                    self._miscabled[host] = miscabled_finding(name, port, listed.name, found.name)

    def _describe_uplink(
        self, switch: Switch, depth: int, transfers: Sequence[_Transfer]
    ) -> list[Uplink]:
        """Return the uplink's figures in its slower direction, or nothing if it has none."""
        loads: dict[str, list[tuple[float, float]]] = {}  # by direction, the GB/s and the slowdown
        for one in transfers:
            crossing = [s for pair, s in one.slowdowns.items() if not self._miscabled.keys() & pair]
            if crossing:
                gb_s = len(crossing) * self._verdict.healthy_gb_s / max(crossing)
                direction = "from" if one.sender is switch else "to"
                loads.setdefault(direction, []).append((gb_s, max(crossing)))
        best = {direction: self._fullest(own) for direction, own in loads.items()}
        hosts = [self._table.names[host] for host in switch.hosts]
        slower = sorted(best, key=best.__getitem__)[:1]
        return [Uplink(switch.name, self._table.rail, depth, hosts, d, *best[d]) for d in slower]

    def _fullest(self, loads: Sequence[tuple[float, float]]) -> tuple[float, float]:
        """Return the load that got most through. Of two alike, a small neighbour's shows less."""
        most = max(loads)[0]
        alike = (load for load in loads if self._limit * load[0] >= most)
        return max(
            alike, key=lambda load: (round(load[0] * load[1] / self._verdict.healthy_gb_s), load[0])
        )


def _halves(hosts: list[int], chance: random.Random) -> Iterator[list[Pair]]:
    """Yield (sender, receiver) pairs, each way, for three splits of the hosts into halves.

    The splits are by the listed order, which usually follows the racks, alternately and at random.
    """
    half = len(hosts) // 2
    for order in (hosts, hosts[::2] + hosts[1::2], chance.sample(hosts, len(hosts))):
        first, second = order[:half], order[-half:]
        yield list(zip(first, second, strict=True))
        yield list(zip(second, first, strict=True))
