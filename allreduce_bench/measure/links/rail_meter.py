"""Running rounds on rails, and seeing by the ports' byte counters where their traffic went."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from allreduce_bench.analysis.links.table import Reading
from allreduce_bench.host.counters import sent_bytes
from allreduce_bench.measure.links.meters import LinkMeter
from allreduce_bench.measure.links.rails import Rail
from allreduce_bench.measure.links.rounds import Round
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.findings import Finding
from allreduce_bench.world import World

_MIN_SHARE_OF_BUSIEST = 0.2  # A port that sent less than this carried someone else's traffic.
_Order = tuple[Round, Mapping[int, str]]  # a round of ranks, and the port of each


class RailMeter:
    """Measures the rounds that rank 0 asks for. The other ranks `follow` until it dismisses them.

    A reading counts only if both of its ends sent through the ports of its rail.
    """

    def __init__(
        self, world: World, meter: LinkMeter, rails: Sequence[Rail], size_bytes: int
    ) -> None:
        self._world, self._meter, self._size_bytes = world, meter, size_bytes
        self.rails = rails
        self.measures_rails_at_once = False  # which needs a rank and a port for each
        self._carriers: dict[int, Counter[str]] = {}  # by rank, the ports that it sent through
        self._strays: dict[tuple[str, str], set[str]] = {}  # by rail and wrong port, the hosts

    def follow(self) -> None:
        while order := self._world.broadcast(cast(_Order | None, None)):
            self._carry_out(order)

    def dismiss(self) -> None:
        self._world.broadcast(None)

    def measure(self, rounds: Mapping[int, Round]) -> dict[int, list[Reading]]:
        """Measure a round on each of these rails, and return the readings of each."""
        batches = [rounds] if self.measures_rails_at_once else [{n: rounds[n]} for n in rounds]
        return {n: own for batch in batches for n, own in self._measure_at_once(batch).items()}

    def carriers(self, rail: Rail) -> dict[int, str]:
        """Return the ports that each member has most often sent through, where any did."""
        counts = (self._carriers.get(rank, Counter()) for rank in rail.ranks)
        usual = {member: own.most_common(1)[0][0] for member, own in enumerate(counts) if own}
        return {member: ports for member, ports in usual.items() if ports}

    def stray_findings(self) -> Iterator[Finding]:
        for (rail, port), hosts in self._strays.items():
            way = f"left through {port}" if port else "showed on no port's counters"
            message = f"the traffic of {fold_hosts(hosts)} that was meant for {rail} {way}"
            remedy = "Ports in one subnet need a routing rule for each source address"
            yield Finding("rails", "unknown", message, remedy=remedy, hosts=tuple(sorted(hosts)))

    def _measure_at_once(self, rounds: Mapping[int, Round]) -> dict[int, list[Reading]]:
        pairs, ports = [], dict[int, str]()
        is_under_load = any(one.is_under_load for one in rounds.values())
        places: dict[int, tuple[int, int]] = {}  # by rank, its rail and its member
        for number, round_ in rounds.items():
            rail = self.rails[number]
            present = (pair for pair in round_.pairs if rail.absent.isdisjoint(pair))
            pairs += [(rail.ranks[a], rail.ranks[b]) for a, b in present]
            ports |= {rail.ranks[member]: port for member, port in rail.ports.items()}
            places |= {rank: (number, member) for member, rank in enumerate(rail.ranks)}
        reports = self._carry_out(self._world.broadcast((Round(pairs, is_under_load), ports)))
        taken = [reading for own, _ in reports for reading in own]
        senders = () if is_under_load else {reading.source for reading in taken}
        strayed = {r for r in senders if not self._note_ports(*places[r], sent=reports[r][1])}
        readings: dict[int, list[Reading]] = {number: [] for number in rounds}
        for one in taken:
            if strayed.isdisjoint((one.source, one.destination)):
                (number, source), (_, destination) = places[one.source], places[one.destination]
                readings[number].append(one._replace(source=source, destination=destination))
        for number, round_ in rounds.items():
            self.rails[number].note_round(round_.pairs, readings[number])
        return readings

    def _carry_out(self, order: _Order) -> list[tuple[list[Reading], dict[str, int]]]:
        """Measure a round. Return each rank's readings and the bytes of its ports, on rank 0."""
        world, (round_, ports) = self._world, order
        is_in_a_pair = any(world.rank in pair for pair in round_.pairs)
        before = sent_bytes() if is_in_a_pair else {}
        readings = self._meter.measure(round_, ports.get(world.rank, ""))
        after, own = sent_bytes() if is_in_a_pair else {}, world.facts[world.rank].ports
        sent = {
            port: after[port] - before[port] for port in own if port in before and port in after
        }
        return world.gather((readings, sent))

    def _note_ports(self, number: int, member: int, sent: Mapping[str, int]) -> bool:
        """Note which ports a member sent through, and return whether its rail's were among them."""
        rail = self.rails[number]
        enough = [port for port, count in sorted(sent.items()) if count >= self._size_bytes / 4]
        least = _MIN_SHARE_OF_BUSIEST * max(sent.values(), default=0)
        carriers = "+".join(port for port in enough if sent[port] >= least)
        self._carriers.setdefault(rail.ranks[member], Counter())[carriers] += 1
        if member not in rail.ports or set(enough).issuperset(rail.ports[member].split("+")):
            return True
        self._strays.setdefault((rail.name, carriers), set()).add(rail.members[member])
        return False
