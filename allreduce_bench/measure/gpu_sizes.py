"""How large the default messages are on GPUs, whose links need gigabytes to reach their peak."""

from dataclasses import replace

from allreduce_bench.backends.buffers import block_bytes
from allreduce_bench.backends.registry import make_backend
from allreduce_bench.cases.case import Case, Workload
from allreduce_bench.measure.rotation import pool_slots
from allreduce_bench.units import GIB
from allreduce_bench.world import World

LARGEST_GPU_BYTES = 8 * GIB


def extend_to_fit_gpus(
    workload: Workload, backend: str, world: World, limit: int = LARGEST_GPU_BYTES
) -> Workload:
    """Return the sweep with its last size doubled again and again, up to `limit` or what fits.

    For a backend whose buffers are not on GPUs, it stays as it is. Collective.
    """
    room, sizes = make_backend(backend).max_gpu_bytes(world), list(workload.sizes)
    while room and (larger := 2 * sizes[-1]) <= limit:
        cases = replace(workload, sizes=[sizes[-1], larger]).cases(world.size, False)
        if max(_gpu_bytes(case, world.size) for case in cases) > room:
            break
        sizes.append(larger)
    return replace(workload, sizes=sizes)


def largest_allreduce(backend: str, world: World, minimum: int, limit: int) -> int:
    """Return the size to which `extend_to_fit_gpus` takes an all-reduce of `minimum` bytes."""
    return extend_to_fit_gpus(Workload(Case(), [minimum]), backend, world, limit).sizes[-1]


def _gpu_bytes(case: Case, ranks: int) -> int:
    return (1 + pool_slots(case, ranks, is_on_gpu=True)) * block_bytes(case, ranks)
