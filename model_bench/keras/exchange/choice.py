"""Choosing the gradient exchange and its bucket size for a backend."""

import os

from allreduce_bench.backends.registry import backend_record, make_backend
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.units import MIB
from allreduce_bench.world import World
from model_bench.keras.exchange.base import GradientExchange
from model_bench.keras.exchange.device import (
    DeviceExchange,
    HierarchicalExchange,
    OverlappedDeviceExchange,
)
from model_bench.keras.exchange.horovod import HorovodExchange
from model_bench.keras.exchange.host import HostExchange, OverlappedExchange
from model_bench.keras.replica import Replica
from model_bench.settings import Settings

_BUCKET_BYTES = 64 * MIB
_HOROVOD_BUCKET_BYTES = 128 * MIB
_OVERLAPPED_BUCKET_BYTES = 4 * MIB


def make_exchange(
    settings: Settings, replica: Replica, world: World, device: str
) -> GradientExchange:
    name = settings.backend
    assert name
    dtype = "float16" if settings.fp16_allreduce else "float32"

    def choose_fusion(default_bytes: int) -> Fusion:
        if settings.fuse:
            return Fusion("all")
        size = settings.fusion_size or default_bytes
        return Fusion("buckets", size) if size else Fusion()

    if name == "horovod":
        threshold = os.environ.get("HOROVOD_FUSION_THRESHOLD", "")
        default = int(threshold) if threshold.isdecimal() else _HOROVOD_BUCKET_BYTES
        return HorovodExchange(replica, dtype, choose_fusion(default))
    record = backend_record(name)
    # NCCL's kernels would compete with the backward pass's, so it overlaps only when asked.
    overlaps = settings.overlaps(world.host_count > 1 and not record.count_gpus)
    buckets = choose_fusion(_OVERLAPPED_BUCKET_BYTES if overlaps else _BUCKET_BYTES)
    if name == "nccl+cpu" and device == "GPU":
        return HierarchicalExchange(replica, dtype, buckets)
    if name == "nccl" and device == "GPU":
        return (OverlappedDeviceExchange if overlaps else DeviceExchange)(replica, dtype, buckets)
    if overlaps:
        return OverlappedExchange(replica, dtype, buckets, make_backend(name))
    if record.uses_shared_memory and world.host_count == 1:
        buckets = choose_fusion(0)  # Here a call costs less than copying a gradient into a bucket.
    return HostExchange(replica, dtype, buckets, make_backend(name))
