"""Giving TensorFlow this rank's part of the machine, before it first runs."""

from allreduce_bench.frameworks.loading import pin_gpu
from allreduce_bench.host import cores_of
from allreduce_bench.world import SharedRefusal, World
from model_bench.keras.framework import tf
from model_bench.memory import cap_memory
from model_bench.settings import Settings


def set_threads(settings: Settings, cores: int, across_hosts: bool) -> None:
    # With only one op at a time, TensorFlow leaves all sending until after the backward pass.
    ops_at_once = 2 if settings.overlaps(across_hosts) else min(cores, 2)
    tf.config.threading.set_intra_op_parallelism_threads(cores)
    tf.config.threading.set_inter_op_parallelism_threads(max(settings.towers, ops_at_once))


def configure(settings: Settings, world: World) -> tuple[str, int]:
    """Set threads and devices. Returns `CPU` or `GPU`, whichever trains, and the threads."""
    towers = settings.towers
    if not tf.config.threading.get_intra_op_parallelism_threads():  # else set before joining
        set_threads(settings, cores_of(world.facts, world.rank), world.host_count > 1)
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
            pin_gpu(world.gpu_index)
        return "GPU", threads
    if towers:
        logical = [tf.config.LogicalDeviceConfiguration()] * towers
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], logical
        )
    cap_memory(world)
    return "CPU", threads
