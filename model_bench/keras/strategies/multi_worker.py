"""A replica on each rank: TensorFlow's MultiWorkerMirroredStrategy."""

from allreduce_bench.world.tensorflow_cluster import multi_worker_strategy
from model_bench.keras.strategies.base import Context
from model_bench.keras.strategies.mirrored import Mirrored


class MultiWorker(Mirrored):
    def __init__(self, context: Context) -> None:
        super().__init__(context, multi_worker_strategy(context.world))
