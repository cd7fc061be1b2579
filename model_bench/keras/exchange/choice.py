"""Which exchange a run gets."""

import os

from allreduce_bench.backends.registry import make_backend, record_of
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.units import MIB
from allreduce_bench.world import World
from model_bench.keras.exchange.base import GradientExchange
from model_bench.keras.exchange.device import DeviceExchange
from model_bench.keras.exchange.horovod import HorovodExchange
from model_bench.keras.exchange.host import HostExchange
from model_bench.keras.exchange.overlapped import OverlappedExchange
from model_bench.keras.replica import Replica
from model_bench.settings import Settings

_BUCKET_BYTES = 64 * MIB  # Horovod's default too
_OVERLAPPED_BUCKET_BYTES = 4 * MIB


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
    if settings.overlaps(world.host_count > 1) and name != "nccl":
        fusion = Fusion("buckets", size or _OVERLAPPED_BUCKET_BYTES)
        return OverlappedExchange(replica, dtype, fusion, make_backend(name))
    # In shared memory a call costs less than copying a gradient into a bucket would.
    is_unfused = record_of(name).uses_shared_memory and world.host_count == 1 and not size
    fusion = Fusion() if is_unfused else Fusion("buckets", size or _BUCKET_BYTES)
    return HostExchange(replica, dtype, fusion, make_backend(name))
