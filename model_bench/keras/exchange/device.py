"""Sums with NCCL straight from TensorFlow's GPU memory."""

import ctypes

from allreduce_bench.backends.nccl.backend import DATATYPES, OPS, NcclBackend
from allreduce_bench.world import World
from model_bench.keras.exchange.base import BetweenGraphs
from model_bench.keras.framework import Tensor, tf, wait_for_devices

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DeviceExchange(BetweenGraphs):
    def connect(self, world: World) -> None:
        self._backend = NcclBackend()
        self._backend.start(world)
        # Not tf.zeros, which may hand out one cached buffer twice.
        self._sums = [tf.random.uniform([count], dtype=self.dtype.name) for count in self.counts]
        self._targets = [_address(total) for total in self._sums]

    def disconnect(self) -> None:
        self._backend.stop()

    def sum(self, packed: list[Tensor]) -> list[Tensor]:
        gpu, how = self._backend.gpu, (DATATYPES[self.dtype.name], OPS["sum"])
        wait_for_devices()  # TensorFlow computes on a stream of its own
        for bucket, target, count in zip(packed, self._targets, self.counts, strict=True):
            gpu.communicator.allReduce(_address(bucket), target, count, *how, gpu.stream)
        gpu.wait()
        return self._sums


def _address(tensor: Tensor) -> int:
    """A DLPack record starts with the address of the data."""
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    return ctypes.c_void_p.from_address(_capsule_pointer(capsule, b"dltensor")).value or 0
