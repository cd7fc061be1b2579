"""Keeping a rank within its part of the host's memory."""

import resource
from contextlib import suppress

import psutil

from allreduce_bench.host import available_memory, neighbours_of
from allreduce_bench.world import World


def cap_memory(world: World) -> None:
    """Make an allocation fail, with a message, where the kernel would kill without one."""
    allowance = available_memory() // len(neighbours_of(world.facts, world.rank))
    untouched = 1 << 30  # thread stacks and the like count, though they take no memory
    with suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = psutil.Process().memory_info().data + allowance + untouched
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
