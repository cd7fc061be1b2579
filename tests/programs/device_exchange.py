"""The exchange for GPUs, on the stand-in, with host memory playing the device's."""

import ctypes

import numpy as np

from allreduce_bench.cases.fusion import Fusion
from model_bench.keras.exchange.device import (
    DeviceExchange,
    HierarchicalExchange,
    OverlappedDeviceExchange,
)
from model_bench.keras.replica import Replica
from model_bench.keras.runtime import tf
from model_bench.settings import Settings
from tests.programs import joined
from tests.support.models import normalised_task

ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_takes_host_memory").value = 1


def buckets_and_right_sums(kind, world):
    replica = Replica(normalised_task(), Settings(eager=kind is not OverlappedDeviceExchange))
    exchange = kind(replica, "float32", Fusion("buckets", 80))
    exchange.connect(world)
    ramps = [
        np.arange(n, dtype="f4").reshape(v.shape)
        for n, v in zip(replica.counts, replica.variables, strict=True)
    ]
    right = 0
    for scale in (1, 10):
        totals = exchange.sum_tensors(
            [tf.constant(scale * (world.rank + 1) * ramp) for ramp in ramps]
        )
        right += sum(map(np.array_equal, totals, (3 * scale * ramp for ramp in ramps)))
    exchange.disconnect()
    return len(exchange.buckets), right


with joined() as world:
    for kind in (DeviceExchange, OverlappedDeviceExchange, HierarchicalExchange):
        found = buckets_and_right_sums(kind, world)
        if world.rank == 0:
            print(*found)
