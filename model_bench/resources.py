"""The limits and checks on memory and GPUs that both frameworks share."""

import resource
from contextlib import suppress

import psutil

from allreduce_bench.host import available_memory, ranks_on_same_machine
from allreduce_bench.world import SharedRefusal, World


def cap_memory(world: World) -> None:
    """Limit this rank to its share of memory, so that it gets an error and not the OOM killer."""
    allowance = available_memory() // len(ranks_on_same_machine(world.facts, world.rank))
    untouched_bytes = 1 << 30  # Thread stacks and the like count, though they use no memory.
    with suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = psutil.Process().memory_info().data + allowance + untouched_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def require_gpus_everywhere_or_nowhere(world: World, framework: str, gpus: int) -> None:
    has_gpu = world.allgather(gpus > 0)
    if any(has_gpu) and not all(has_gpu):
        raise SharedRefusal(
            f"{framework} sees no GPU on {world.hosts[has_gpu.index(False)]}, but does on other "
            "ranks. Check nvidia-smi there, or pass --no-cuda"
        )
