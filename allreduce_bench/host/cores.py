"""How the cores of a machine are divided among its ranks."""

from collections.abc import Sequence, Set

from allreduce_bench.host.facts import RankFacts


def group_by_machine(facts: Sequence[RankFacts]) -> list[list[RankFacts]]:
    machines: dict[str, list[RankFacts]] = {}
    for rank in facts:
        machines.setdefault(rank.machine, []).append(rank)
    return list(machines.values())


def ranks_on_same_machine(facts: Sequence[RankFacts], rank: int) -> list[RankFacts]:
    """Return the facts of the ranks on this rank's machine, itself included."""
    return [other for other in facts if other.machine == facts[rank].machine]


def bound_cores(ranks: Sequence[RankFacts]) -> frozenset[int]:
    """Return the cores that any of these ranks is allowed to run on."""
    return frozenset().union(*(rank.cores for rank in ranks))


def usable_cores(ranks: Sequence[RankFacts]) -> float:
    """Return how many cores one machine's ranks have between them, within their CPU quotas."""
    quota = sum({rank.host_id: rank.cpu_quota for rank in ranks}.values())
    return min(len(bound_cores(ranks)), quota)


def is_oversubscribed(facts: Sequence[RankFacts]) -> bool:
    return any(len(ranks) > usable_cores(ranks) for ranks in group_by_machine(facts))


def core_share(facts: Sequence[RankFacts], rank: int) -> int:
    """Return this rank's share of cores, dividing each among the ranks that may run on it."""
    sharers = ranks_on_same_machine(facts, rank)
    own = sum(1 / sum(core in other.cores for other in sharers) for core in facts[rank].cores)
    within_quota = usable_cores(sharers) / len(bound_cores(sharers))
    return max(1, int(own * within_quota + 1e-6))


def choose_cores_near(near: Set[int], own: Set[int], allowed: Set[int]) -> Set[int]:
    """Return the cores for a rank that drives a GPU, given those near it and those it has now.

    mpirun binds with no regard to GPUs, and NCCL only ever narrows that binding. So a rank keeps
    its own cores only if two of them are near, as NCCL's proxy thread needs one too.
    """
    if len(own & near) >= 2:
        return own & near
    return (allowed & near) or own
