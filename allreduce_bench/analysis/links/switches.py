"""The switches that a topology file puts the hosts under, and what slow cuts say about them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.findings import Finding

Topology = Mapping[str, Sequence[str]]  # for each switch, all the hosts below it, lowest first


@dataclass(eq=False)
class Switch:
    name: str
    hosts: list[int]  # all below it, by their index in a rail's table
    children: list["Switch"] = field(default_factory=list)

    def descendants(self) -> Iterator["Switch"]:
        """Yield every switch below this one, each before its own children."""
        for child in self.children:
            yield child
            yield from child.descendants()

    def leaves(self) -> list["Switch"]:
        return [switch for switch in self.descendants() if not switch.children]

    def families_by_depth(self) -> Iterator[list[list["Switch"]]]:
        """Yield, for each depth from the top, the children of each switch that has several."""
        parents = [self]
        while parents := [parent for parent in parents if parent.children]:
            if families := [parent.children for parent in parents if parent.children[1:]]:
                yield families
            parents = [child for parent in parents for child in parent.children]


def switch_tree(topology: Topology, names: Sequence[str]) -> Switch:
    """Return the tree of switches over these hosts, under a root that has no name.

    A fat tree lists several spines over the same leaves. The first of them stands for all.
    """
    index = {name: place for place, name in enumerate(names)}
    listed = [(name, {index[h] for h in hosts if h in index}) for name, hosts in topology.items()]
    highest: dict[int, Switch] = {}  # by host
    for name, hosts in sorted(listed, key=lambda entry: len(entry[1])):
        children = list(dict.fromkeys(highest[host] for host in sorted(hosts) if host in highest))
        is_nested = all(hosts > set(child.hosts) for child in children)
        if hosts and is_nested:
            highest |= dict.fromkeys(hosts, Switch(name, sorted(hosts), children))
    tops = list(dict.fromkeys(highest[host] for host in sorted(highest)))
    return Switch("", list(range(len(names))), tops)


def saved_topology(facts: Mapping[str, object]) -> Topology:
    """Return the topology in a run's metadata, without whatever is damaged in it."""
    saved = facts.get("topology")
    entries = saved.items() if isinstance(saved, dict) else ()
    return {name: [*map(str, hosts)] for name, hosts in entries if isinstance(hosts, list)}


def misplaced_hosts(root: Switch, groups: Sequence[Sequence[int]]) -> dict[int, tuple[str, str]]:
    """Return the hosts that a cut separates from most of their leaf switch.

    Each comes with its listed switch, and the switches of the group that it is fast with. If a
    switch's hosts are split evenly, the smaller group keeps it.
    """
    group_of = {host: number for number, group in enumerate(groups) for host in group}
    home: dict[Switch, int] = {}
    for leaf in root.leaves():
        if counts := Counter(group_of[host] for host in leaf.hosts if host in group_of):
            home[leaf] = max(counts, key=lambda number: (counts[number], -len(groups[number])))
    return {
        host: (leaf.name, fold_hosts(one.name for one in home if home[one] == group_of[host]))
        for leaf, own in home.items()
        for host in leaf.hosts
        if group_of.get(host, own) != own
    }


def switches_of(root: Switch, groups: Sequence[Sequence[int]]) -> list[str]:
    """Return the name of each switch whose hosts make up just one of the cut's groups."""
    judged = {host for group in groups for host in group} - set(misplaced_hosts(root, groups))
    names = {frozenset(judged.intersection(one.hosts)): one.name for one in root.descendants()}
    wanted = (frozenset(judged.intersection(group)) for group in groups)
    return [names[hosts] for hosts in wanted if hosts and hosts in names]


def miscabled_finding(host: str, port: str, listed: str, found: str) -> Finding:
    """Warn that a host is listed under one switch, but is measured to be under another."""
    actual = f"{f'its {port}' if port else 'it'} behaves as if it were on {found or 'another one'}"
    return Finding(
        "topology",
        "warn",
        f"{host} (the topology lists it under switch {listed}, but {actual})",
        kind="MISCABLED",
        remedy="Check its cable, or correct the topology",
        hosts=(host,),
        headline=f"{host} is listed under switch {listed}, but {actual}",
    )
