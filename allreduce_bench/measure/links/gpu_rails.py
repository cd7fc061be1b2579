"""The rails of GPU hosts. Each GPU has its own path, and NCCL chooses the port for it."""

from collections.abc import Iterator, Sequence

from allreduce_bench.analysis import group_by
from allreduce_bench.measure.links.rail_meter import RailMeter
from allreduce_bench.measure.links.rails import Rail, is_named, usual_name
from allreduce_bench.measure.links.rounds import Round, disjoint_rounds
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.findings import Finding
from allreduce_bench.world import World


def gpu_rails(world: World, names: Sequence[str]) -> list[Rail]:
    """Return a rail for the first GPU of every host, one for the second, and so on."""
    by_host = [*group_by(range(world.size), lambda rank: world.facts[rank].host_id).values()]
    rails = []
    for gpu in range(max(map(len, by_host))):
        having = [host for host, ranks in enumerate(by_host) if gpu < len(ranks)]
        if having[1:]:
            ranks = [by_host[host][gpu] for host in having]
            rails.append(Rail(f"gpu{gpu}", [names[host] for host in having], ranks))
    return rails


def find_ports_of_gpus(meter: RailMeter, world: World, wanted: Sequence[str]) -> list[Finding]:
    """Send from one GPU of each host at a time, to learn its port, and name its rail after that.

    GPUs that share a port become one rail. Return what keeps a port from being tested.
    """
    kept: dict[str, Rail] = {}
    for number, rail in enumerate(meter.rails):
        hosts = len(rail.members)
        for pairs in disjoint_rounds([(host, (host + 1) % hosts) for host in range(0, hosts, 2)]):
            meter.measure({number: Round(pairs)})
        rail.ports = meter.carriers(rail)
        rail.name = usual_name(rail.ports) or rail.name
        if not wanted or is_named(rail.name, wanted):
            kept.setdefault(rail.name, rail)
    rails = meter.rails = [*kept.values()]
    ports = [
        (r.members[at], one) for r in rails for at in r.ports for one in r.ports[at].split("+")
    ]
    are_all_known = all(len(rail.ports) == len(rail.members) for rail in rails)
    meter.measures_rails_at_once = are_all_known and len(set(ports)) == len(ports)
    return list(_untested_ports(rails, world, wanted))


def _untested_ports(
    rails: Sequence[Rail], world: World, wanted: Sequence[str]
) -> Iterator[Finding]:
    for name in wanted:
        if not any(is_named(rail.name, [name]) for rail in rails):
            message = f"no GPU sends through {name}, so it was not tested"
            yield Finding("rails", "unknown", message, remedy="Correct --rails")
    unseen = [(r, at) for r in rails for at in range(len(r.members)) if at not in r.ports]
    if unseen:
        hosts = sorted({rail.members[at] for rail, at in unseen})
        message = f"no port's counters show the traffic of some GPUs of {fold_hosts(hosts)}"
        if any(world.facts[rail.ranks[at]].rdma_ports for rail, at in unseen):
            remedy = "If NVLink joins the hosts, set NCCL_MNNVL_ENABLE=0 to test their ports"
            yield Finding("rails", "unknown", message, remedy=remedy, hosts=tuple(hosts))
        else:
            yield Finding("rails", "warn", f"{message}, so a fault is named by its GPU")
    by_host = group_by(world.facts, lambda facts: facts.host)
    if idle := [host for host, ranks in by_host.items() if len(ranks) < len(ranks[0].gpus)]:
        message = f"some GPUs of {fold_hosts(idle)} have no rank, so their ports were not tested"
        yield Finding("rails", "unknown", message, remedy="Give each GPU a slot", hosts=tuple(idle))
