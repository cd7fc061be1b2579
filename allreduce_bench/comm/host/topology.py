"""The caches and NUMA nodes that a host's ranks are bound to, and the tree that follows them."""

from collections.abc import Iterable, Sequence
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

from allreduce_bench.text import read_kernel_file

_CPUS = Path("/sys/devices/system/cpu")


class Locality(NamedTuple):
    """What all of a rank's cores share. A field is empty if they differ, or if it is unknown."""

    socket: str = ""
    numa_node: str = ""
    cache: str = ""  # the cores that share the L3 cache


def find_locality(cores: Iterable[int], cpus: Path = _CPUS) -> Locality:
    found = [_locality_of(cpus / f"cpu{core}") for core in cores]
    return Locality(
        *(first if len({first, *rest}) == 1 else "" for first, *rest in zip(*found, strict=True))
    )


def _locality_of(cpu: Path) -> Locality:
    nodes = (node.name for node in cpu.glob("node[0-9]*"))
    socket = read_kernel_file(cpu / "topology/physical_package_id")
    return Locality(socket, next(nodes, ""), read_kernel_file(cpu / "cache/index3/shared_cpu_list"))


def number_caches(localities: Sequence[Locality]) -> list[int]:
    """Return a number for each rank, counted from 0, that it shares with the ranks of its cache."""
    numbers: dict[Locality, int] = {}
    return [numbers.setdefault(locality, len(numbers)) for locality in localities]


def build_tree(localities: Sequence[Locality], fan_in: int) -> list[int]:
    """Return the parent of each node of a tree over n ranks, or -1 for the root and unused nodes.

    Node r is rank r, and node n + r is an inner node that lies in rank r's memory. Ranks meet first
    within their cache, then within their NUMA node and their socket, and last across the host.
    """
    ranks = len(localities)
    parents = [-1] * (2 * ranks)
    first_ranks = [*range(ranks), *[0] * ranks]  # the lowest rank below each node

    def join(children: list[int]) -> int:
        if len(children) == 1:
            return children[0]
        node = ranks + first_ranks[children[1]]  # no other node's second child starts with it
        first_ranks[node] = first_ranks[children[0]]
        for child in children:
            parents[child] = node
        return node

    def join_all(nodes: list[int]) -> int:
        """Return the root of a tree over these nodes, with the fewest levels and even branches."""
        levels = next(n for n in count() if fan_in**n >= len(nodes))
        for level in range(levels, 0, -1):
            width = next(n for n in count(1) if n**level >= len(nodes))
            groups = -(-len(nodes) // width)
            ends = [len(nodes) * group // groups for group in range(groups + 1)]
            nodes = [join(nodes[start:end]) for start, end in pairwise(ends)]
        return nodes[0]

    def subtree(members: list[int], field: int) -> int:
        if field == len(Locality._fields):
            return join_all(members)
        parts: dict[str, list[int]] = {}
        for rank in members:
            parts.setdefault(localities[rank][field], []).append(rank)
        return join_all([subtree(part, field + 1) for part in parts.values()])

    subtree([*range(ranks)], 0)
    return parents
