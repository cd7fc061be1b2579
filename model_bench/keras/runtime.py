"""TensorFlow and Keras, and their threads and devices. Importing this module loads them."""

from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.frameworks.loading import load_tensorflow, pin_gpu, silenced_stderr
from allreduce_bench.host import core_share
from allreduce_bench.world import SharedRefusal, World
from model_bench.resources import cap_memory, require_gpus_everywhere_or_nowhere
from model_bench.settings import Settings

tf: Any = load_tensorflow()
with silenced_stderr():
    keras: Any = import_module("keras")

Tensor: TypeAlias = Any


def flat_view(tensor: Tensor) -> Array:
    """Return a read-only flat array on the tensor's memory, or a copy if that is on a GPU."""
    values = tensor.numpy() if "GPU" in tensor.device else np.asarray(memoryview(tensor))
    flat: Array = values.reshape(-1)
    return flat


def tensor_view(array: Array) -> Tensor:
    """Return a tensor that shares the array's memory, and so sees later writes to it."""
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def set_threads(settings: Settings, cores: int, across_hosts: bool) -> None:
    # With only one op at a time, TensorFlow leaves all sending until after the backward pass.
    ops_at_once = 2 if settings.overlaps(across_hosts) else min(cores, 2)
    tf.config.threading.set_intra_op_parallelism_threads(cores)
    tf.config.threading.set_inter_op_parallelism_threads(max(settings.towers, ops_at_once))


def set_up_devices(settings: Settings, world: World) -> tuple[str, int]:
    """Set threads and devices before TensorFlow runs. Return `CPU` or `GPU`, and the threads."""
    towers = settings.towers
    if not tf.config.threading.get_intra_op_parallelism_threads():  # not set before joining
        set_threads(settings, core_share(world.facts, world.rank), world.host_count > 1)
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    gpus = len(tf.config.get_visible_devices("GPU"))
    require_gpus_everywhere_or_nowhere(world, "TensorFlow", gpus)
    if 0 < gpus < towers:
        raise SharedRefusal(
            f"{towers} towers need as many GPUs, but only {gpus} can be used. Lower --num-towers"
        )
    if gpus:
        if not towers:
            pin_gpu(world.gpu_index)
        return "GPU", threads
    if towers:
        cpu = tf.config.list_physical_devices("CPU")[0]
        logical_cpus = [tf.config.LogicalDeviceConfiguration()] * towers
        tf.config.set_logical_device_configuration(cpu, logical_cpus)
    cap_memory(world)
    return "CPU", threads
