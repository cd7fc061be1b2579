"""Sums with Horovod's ops inside the graph. Horovod does its own fusing and overlapping."""

import os
from collections.abc import Callable

from allreduce_bench.backends.horovod import HorovodBackend
from allreduce_bench.frameworks.loading import load_horovod
from allreduce_bench.world import World
from model_bench.keras.exchange.base import A, Consume, GradientExchange, Produce, R
from model_bench.keras.runtime import Tensor


class HorovodExchange(GradientExchange):
    def connect(self, world: World) -> None:
        if self.fusion.amount:
            os.environ["HOROVOD_FUSION_THRESHOLD"] = str(self.fusion.amount)
        self._backend = HorovodBackend()
        self._backend.start(world)

    def disconnect(self) -> None:
        self._backend.stop()

    def make_step(self, produce: Produce[A, R], consume: Consume[R]) -> Callable[[A], R]:
        hvd = load_horovod()
        compression = hvd.Compression.fp16 if self.dtype.name == "float16" else hvd.Compression.none

        def step(argument: A) -> R:
            tensors: list[Tensor] = []
            result = produce(argument, tensors.extend)
            is_packed = self.fusion.kind == "all"
            # Horovod's DistributedGradientTape does this too, but fails on Keras 3 variables.
            sums = [
                hvd.allreduce(tensor, op=hvd.Sum, compression=compression, name=f"gradient_{index}")
                for index, tensor in enumerate(self.pack(tensors) if is_packed else tensors)
            ]
            consume(self.unpack(sums) if is_packed else sums, result)
            return result

        return self.replica.compile(step)
