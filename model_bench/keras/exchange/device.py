"""Sums with NCCL straight from TensorFlow's GPU memory."""

import ctypes

from allreduce_bench.backends.nccl.backend import NcclBackend
from allreduce_bench.backends.nccl.hierarchy import HierarchicalOperation, NcclCpuBackend
from allreduce_bench.backends.nccl.library import DATATYPES, OPS
from allreduce_bench.cases.case import Case
from allreduce_bench.frameworks.loading import wait_for_local_devices
from allreduce_bench.world import World
from model_bench.keras.exchange.base import TwoGraphExchange, send_when_ready
from model_bench.keras.exchange.host import prepare_operation
from model_bench.keras.runtime import Tensor, tf

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DeviceExchange(TwoGraphExchange):
    backend_type = NcclBackend

    def connect(self, world: World) -> None:
        self._backend = self.backend_type()
        self._backend.start(world)
        # Not tf.zeros, which may hand out one cached buffer twice.
        self._sums = [tf.random.uniform([count], dtype=self.dtype.name) for count in self.counts]
        self._targets = [_data_pointer(total) for total in self._sums]

    def disconnect(self) -> None:
        self._backend.stop()

    def sum(self, packed: list[Tensor]) -> list[Tensor]:
        wait_for_local_devices()  # TensorFlow computes on a stream of its own
        for index, bucket in enumerate(packed):
            self._enqueue_allreduce(index, bucket)
        self._backend.communicator.wait()
        return self._sums

    def _enqueue_allreduce(self, index: int, bucket: Tensor) -> None:
        buffers = (_data_pointer(bucket), self._targets[index], self.counts[index])
        datatype = DATATYPES[self.dtype.name]
        self._backend.communicator.enqueue("ncclAllReduce", *buffers, datatype, OPS["sum"])


class OverlappedDeviceExchange(DeviceExchange):
    """Starts each bucket on NCCL's stream while the backward pass works on the next."""

    note = "overlapped"

    def connect(self, world: World) -> None:
        super().connect(world)
        self._in_flight: list[Tensor] = []  # kept, or TensorFlow would reuse their memory

    def start_sums(self, packed: list[Tensor]) -> list[Tensor]:
        return send_when_ready(packed, self._send)

    def _send(self, index: int, bucket: Tensor) -> None:
        self._backend.gpu.make_current()
        self._in_flight.append(tf.identity(bucket))  # on the GPU, wherever this op was placed
        wait_for_local_devices()
        self._enqueue_allreduce(index, self._in_flight[-1])

    def sum(self, packed: list[Tensor]) -> list[Tensor]:
        self._backend.communicator.wait()
        self._in_flight.clear()
        return self._sums


class HierarchicalExchange(DeviceExchange):
    """Sums with NCCL inside each host, and on the CPU between hosts."""

    backend_type = NcclCpuBackend

    def connect(self, world: World) -> None:
        super().connect(world)
        case = Case(tuple(self.counts), dtype=self.dtype, in_place=True)
        self._operation = prepare_operation(self._backend, case, world)

    def disconnect(self) -> None:
        self._operation.close()
        super().disconnect()

    def sum(self, packed: list[Tensor]) -> list[Tensor]:
        assert isinstance(self._operation, HierarchicalOperation)
        wait_for_local_devices()
        sources = map(_data_pointer, packed)
        self._operation.run_on([*zip(sources, self._targets, self.counts, strict=True)])
        return self._sums


def _data_pointer(tensor: Tensor) -> int:
    """Return the address of a tensor's data, which is the first field of its DLPack record."""
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    return ctypes.c_void_p.from_address(_capsule_pointer(capsule, b"dltensor")).value or 0
