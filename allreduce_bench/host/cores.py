"""How the cores of a machine are divided among its ranks."""

from collections.abc import Sequence

from allreduce_bench.host.facts import RankFacts


def by_machine(facts: Sequence[RankFacts]) -> list[list[RankFacts]]:
    machines: dict[str, list[RankFacts]] = {}
    for rank in facts:
        machines.setdefault(rank.machine, []).append(rank)
    return list(machines.values())


def neighbours_of(facts: Sequence[RankFacts], rank: int) -> list[RankFacts]:
    """The ranks of this rank's machine, itself included."""
    return [other for other in facts if other.machine == facts[rank].machine]


def bound_cores(neighbours: Sequence[RankFacts]) -> frozenset[int]:
    return frozenset().union(*(rank.cores for rank in neighbours))


def usable_cores(neighbours: Sequence[RankFacts]) -> float:
    """The cores that the ranks of one machine have between them, within their hosts' quotas."""
    quota = sum({rank.host_id: rank.cpu_quota for rank in neighbours}.values())
    return min(len(bound_cores(neighbours)), quota)


def is_oversubscribed(facts: Sequence[RankFacts]) -> bool:
    return any(len(ranks) > usable_cores(ranks) for ranks in by_machine(facts))


def cores_of(facts: Sequence[RankFacts], rank: int) -> int:
    """The cores in this rank's affinity, each divided among the ranks that may use it."""
    neighbours = neighbours_of(facts, rank)
    own = sum(1 / sum(core in other.cores for other in neighbours) for core in facts[rank].cores)
    within_quota = usable_cores(neighbours) / len(bound_cores(neighbours))
    return max(1, int(own * within_quota + 1e-6))
