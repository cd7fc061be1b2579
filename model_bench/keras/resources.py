"""Giving TensorFlow this rank's share of the machine, before it first runs."""

import resource
from collections.abc import Sequence
from contextlib import suppress

import psutil

from allreduce_bench.frameworks.loading import pin_gpu
from allreduce_bench.host.facts import RankFacts, usable_cores
from allreduce_bench.host.limits import available_memory
from allreduce_bench.world.base import SharedRefusal, World
from model_bench.catalog import STRATEGIES
from model_bench.keras.framework import tf
from model_bench.settings import Settings


def own_cores(facts: Sequence[RankFacts], rank: int) -> int:
    """The cores in this rank's affinity, each shared with the other ranks that may use it."""
    neighbours = [other for other in facts if other.machine == facts[rank].machine]
    share = sum(1 / sum(core in other.cores for other in neighbours) for core in facts[rank].cores)
    allowed = usable_cores(neighbours) / len(frozenset().union(*(n.cores for n in neighbours)))
    return max(1, int(share * allowed + 1e-6))


def set_threads(cores: int, overlaps: bool, towers: int = 0) -> None:
    """With only one op at a time, TensorFlow leaves all sending until after the backward pass."""
    tf.config.threading.set_intra_op_parallelism_threads(cores)
    tf.config.threading.set_inter_op_parallelism_threads(max(towers, min(cores, 2), 2 * overlaps))


def configure(settings: Settings, world: World) -> tuple[str, int]:
    """Set threads and devices. Returns `CPU` or `GPU`, whichever trains, and the threads."""
    towers = (
        settings.num_towers
        if any(STRATEGIES[name].has_towers for name in settings.strategies)
        else 0
    )
    if world.comm is not None:
        overlaps = world.host_count > 1 or settings.overlap == "on"
        set_threads(own_cores(world.facts, world.rank), overlaps, towers)
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    gpus = len(tf.config.get_visible_devices("GPU"))
    has_gpu = world.allgather(gpus > 0)
    if any(has_gpu) and not all(has_gpu):
        raise SharedRefusal(
            f"TensorFlow sees no GPU on {world.hosts[has_gpu.index(False)]}, but does elsewhere. "
            "Check nvidia-smi there, or pass --no-cuda"
        )
    if 0 < gpus < towers:
        raise SharedRefusal(
            f"{towers} towers need as many GPUs, and there are {gpus}. Lower --num-towers"
        )
    if gpus:
        if not towers:
            pin_gpu(world.local_rank)
        return "GPU", threads
    if towers:
        logical = [tf.config.LogicalDeviceConfiguration()] * towers
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], logical
        )
    _cap_memory(world)
    return "CPU", threads


def _cap_memory(world: World) -> None:
    """Make an allocation fail, with a message, where the kernel would kill without one."""
    machine = world.facts[world.rank].machine
    share = available_memory() // sum(facts.machine == machine for facts in world.facts)
    untouched = 1 << 30  # thread stacks and the like count, though they take no memory
    with suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = psutil.Process().memory_info().data + share + untouched
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
