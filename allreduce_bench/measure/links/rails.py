"""Finding the rails of a job: the networks that its hosts share, or the paths of their GPUs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Interface

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.links.table import Pair, Reading
from allreduce_bench.host import RankFacts

Network = dict[int, str]  # the port of each host that has one, by the host's index
_MAX_TRIES = 4


@dataclass
class Rail:
    """A rail's members, which are hosts, or ranks if the job has one host."""

    name: str
    members: list[str]
    ranks: list[int]  # the rank that sends for each member
    # The ports that the traffic must use, by member. It is empty if the library chooses them.
    ports: dict[int, str] = field(default_factory=dict)
    absent: set[int] = field(default_factory=set)  # the members that have no working port on it
    _tries: Counter[int] = field(default_factory=Counter)
    _working: set[int] = field(default_factory=set)

    def note_round(self, pairs: Sequence[Pair], readings: Sequence[Reading]) -> None:
        """Give up a port that has never had a reading, as each try may wait for a timeout."""
        self._tries.update(one for pair in pairs if self.absent.isdisjoint(pair) for one in pair)
        self._working.update(reading.source for reading in readings)
        self.absent |= {one for one, n in self._tries.items() if n >= _MAX_TRIES} - self._working


def usual_name(ports: Mapping[int, str]) -> str:
    """Return the name that most hosts have for a rail's port."""
    return Counter(ports.values()).most_common(1)[0][0] if ports else ""


def is_named(port: str, names: Sequence[str]) -> bool:
    """Return whether a user's list has this port. An RDMA port's number may be left out."""
    return any(part in names or part.partition(":")[0] in names for part in port.split("+"))


def tcp_networks(hosts: Sequence[RankFacts]) -> dict[str, Network]:
    """Return the IP networks that two or more of the hosts share, by their usual port's name.

    Ports are on one network if most hosts have an address in their subnet. The others, such as
    those of a routed fabric with a subnet for each rack, are matched by their names.
    """
    by_subnet: dict[object, Network] = {}
    for index, host in enumerate(hosts):
        subnets = {port: IPv4Interface(address).network for port, address in host.addresses.items()}
        for subnet, own in group_by(sorted(subnets), subnets.__getitem__).items():
            for place, port in enumerate(own):
                by_subnet.setdefault((subnet, place), {})[index] = port
    # An address that several hosts have, as on a BMC's USB port, is local to each of them.
    shared = [
        ports
        for ports in by_subnet.values()
        if len(ports) == 1 or len({hosts[at].addresses[port] for at, port in ports.items()}) > 1
    ]
    networks: dict[str, Network] = {}
    for ports in sorted(shared, key=len, reverse=True):
        is_of_most = 2 * len(ports) > len(hosts)
        name = usual_name(ports)
        if is_of_most and name in networks:
            name += f"-{len(networks)}"
        for index, port in ports.items():
            networks.setdefault(name if is_of_most else port, {}).setdefault(index, port)
    return {name: ports for name, ports in sorted(networks.items()) if len(ports) > 1}


def rdma_networks(hosts: Sequence[RankFacts]) -> dict[str, Network]:
    """Return the active RDMA ports that two or more of the hosts have under one name."""
    networks: dict[str, Network] = {}
    for index, host in enumerate(hosts):
        for port in host.rdma_ports:
            networks.setdefault(port, {})[index] = port
    return {name: ports for name, ports in networks.items() if len(ports) > 1}


def network_rail(
    name: str, ports: Network, hosts: Sequence[RankFacts], whole: Rail, is_required: bool
) -> Rail:
    """Return a network's part of the `whole`.

    If it is required, or half of the hosts are on it, the others are members too, but absent.
    """
    members = range(len(hosts)) if is_required or 2 * len(ports) >= len(hosts) else sorted(ports)
    own = {member: ports.get(host, name) for member, host in enumerate(members)}
    uses = Counter(hosts[host].addresses[port] for host, port in ports.items())
    working = {
        host
        for host, port in ports.items()
        if port in hosts[host].interfaces and uses[hosts[host].addresses[port]] == 1
    }
    absent = {member for member, host in enumerate(members) if host not in working}
    names, ranks = [whole.members[h] for h in members], [whole.ranks[h] for h in members]
    return Rail(name, names, ranks, own, absent)
