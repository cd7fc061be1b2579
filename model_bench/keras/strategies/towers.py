"""One process with a replica on each device: TensorFlow's MirroredStrategy."""

from model_bench.keras.framework import tf
from model_bench.keras.strategies.base import Context
from model_bench.keras.strategies.mirrored import Mirrored


class Towers(Mirrored):
    def __init__(self, context: Context) -> None:
        towers = context.settings.num_towers
        devices = [f"{context.device}:{index}" for index in range(towers)]
        super().__init__(context, tf.distribute.MirroredStrategy(devices))
        self.workers, self.own_workers = towers, range(towers)
        self.devices = devices
