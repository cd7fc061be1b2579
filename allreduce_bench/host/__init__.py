"""This machine: its facts, its limits, and the variables that matter."""

from allreduce_bench.host.cores import cores_of, neighbours_of
from allreduce_bench.host.facts import RankFacts, own_facts
from allreduce_bench.host.limits import available_memory

__all__ = ["RankFacts", "available_memory", "cores_of", "neighbours_of", "own_facts"]
