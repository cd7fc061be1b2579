"""This machine: its hardware, its resource limits, and its libraries' settings."""

from allreduce_bench.host.cores import core_share, ranks_on_same_machine
from allreduce_bench.host.facts import RankFacts, own_facts
from allreduce_bench.host.limits import available_memory

__all__ = ["RankFacts", "available_memory", "core_share", "own_facts", "ranks_on_same_machine"]
