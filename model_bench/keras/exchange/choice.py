"""Which exchange a run gets."""

import os

from allreduce_bench.backends.registry import make_backend
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.loading import load_horovod
from allreduce_bench.measure.runner import require_backend
from allreduce_bench.units import MIB
from allreduce_bench.world.base import World
from model_bench.keras.exchange.base import GradientExchange
from model_bench.keras.exchange.device import DeviceExchange
from model_bench.keras.exchange.horovod import HorovodExchange
from model_bench.keras.exchange.host import HostExchange
from model_bench.keras.exchange.overlapped import OverlappedExchange
from model_bench.keras.replica import Replica
from model_bench.settings import Settings

_BUCKET_BYTES = 64 * MIB  # Horovod's default too
_OVERLAPPED_BUCKET_BYTES = 4 * MIB


def default_backend(world: World, device: str) -> str:
    if world.comm is None:
        return "horovod"
    if device == "CPU":
        return "cpu"
    try:
        has_nccl = bool(load_horovod().nccl_built())
    except BadInput:
        has_nccl = False
    name = "horovod" if all(world.allgather(has_nccl)) else "nccl"
    require_backend(name, world)
    return name


def make_exchange(
    settings: Settings, replica: Replica, world: World, device: str
) -> GradientExchange:
    name, size = settings.backend, settings.fusion_size
    assert name
    dtype = "float16" if settings.fp16_allreduce else "float32"
    if name == "horovod":
        threshold = os.environ.get("HOROVOD_FUSION_THRESHOLD", "")
        size = size or (int(threshold) if threshold.isdecimal() else _BUCKET_BYTES)
        return HorovodExchange(replica, dtype, Fusion("buckets", size) if size else Fusion())
    if name == "nccl" and device == "GPU":
        return DeviceExchange(replica, dtype, Fusion("buckets", size or _BUCKET_BYTES))
    # Only a graph yields its gradients one by one.
    pays = world.host_count > 1 and settings.execution == "graph"
    overlaps = settings.overlap == "on" or (settings.overlap == "auto" and pays)
    if overlaps and name != "nccl":
        from allreduce_bench.backends.cpu.backend import CpuBackend

        backend = CpuBackend(background=True) if name == "cpu" else make_backend(name)
        return OverlappedExchange(
            replica, dtype, Fusion("buckets", size or _OVERLAPPED_BUCKET_BYTES), backend
        )
    # In shared memory a call costs less than copying a gradient into a bucket would.
    is_unfused = name == "cpu" and world.host_count == 1 and not size
    fusion = Fusion() if is_unfused else Fusion("buckets", size or _BUCKET_BYTES)
    return HostExchange(replica, dtype, fusion, make_backend(name))
