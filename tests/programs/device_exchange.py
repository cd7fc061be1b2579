"""The exchange for GPUs, on the stand-in, with host memory playing the device's."""

import numpy as np
from cupy.cuda import runtime

from allreduce_bench.cases.fusion import Fusion
from model_bench.keras.exchange.device import DeviceExchange
from model_bench.keras.framework import tf
from model_bench.keras.replica import Replica
from model_bench.settings import Settings
from tests.programs import joined
from tests.support.models import normalised

runtime._on_device = runtime._on_host

with joined() as world:
    replica = Replica(normalised(), (6,), Settings(eager=True))
    exchange = DeviceExchange(replica, "float32", Fusion("buckets", 80))
    exchange.connect(world)
    ramps = [
        np.arange(n, dtype="f4").reshape(v.shape)
        for n, v in zip(replica.counts, replica.variables, strict=True)
    ]
    sums = []
    step = exchange.make_step(
        lambda scale, offer: offer([tf.constant(scale * ramp) for ramp in ramps]),
        lambda totals, _: sums.append([total.numpy().copy() for total in totals]),
    )
    step(world.rank + 1)
    step(10 * (world.rank + 1))
    exchange.disconnect()
    right = [
        np.array_equal(total, scale * ramp)
        for scale, totals in zip((3, 30), sums, strict=True)
        for total, ramp in zip(totals, ramps, strict=True)
    ]
    if world.rank == 0:
        print(len(exchange.buckets), sum(right))
