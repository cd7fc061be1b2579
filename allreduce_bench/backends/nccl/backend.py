"""NCCL's collectives, timed to completion on the device."""

from collections.abc import Callable
from functools import partial

from allreduce_bench.backends.base import Backend, NoRoom, Operation
from allreduce_bench.backends.buffers import address
from allreduce_bench.backends.nccl.gpu import Gpu, gpu_problem
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLTOALL, ROOT, SENDRECV
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.units import MIB, format_bytes
from allreduce_bench.world import World

# nccl.h's numbers. Older CuPy releases have no names for bfloat16 and avg, but pass them on.
DATATYPES = {
    "int8": 0,
    "int32": 2,
    "int64": 4,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
}
OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
_LEFT_FOR_NCCL = 512 * MIB

Enqueue = Callable[[], None]


class NcclBackend(Backend):
    device = "gpu"

    def missing(self, world: World) -> str | None:
        return gpu_problem(world)

    def start(self, world: World) -> None:
        self.gpu = Gpu(world)
        self.gpu.connect(world)

    def unsupported(self, case: Case, world: World) -> str | None:
        if case.in_place and case.collective in (ALLTOALL, SENDRECV):
            return f"NCCL has no {case.collective.name} in place"
        return None

    def prepare(self, case: Case, world: World) -> Operation:
        return NcclOperation(case, world, self.gpu)

    def stop(self) -> None:
        self.gpu.close()


class DeviceOperation(Operation):
    """Mirrors the host block in GPU memory."""

    def __init__(self, case: Case, world: World, gpu: Gpu) -> None:
        super().__init__(case, world)
        self.gpu = gpu
        free = gpu.runtime.memGetInfo()[0]
        shortfall = f"needs {format_bytes(self.block.size)} on a GPU with {format_bytes(free)} free"
        if problem := world.first_problem(
            shortfall if self.block.size + _LEFT_FOR_NCCL > free else None
        ):
            raise NoRoom(problem)
        self._memory: int = gpu.runtime.malloc(self.block.size)

    def on_device(self, array: Array) -> int:
        return self._memory + address(array) - address(self.block)

    def write(self) -> None:
        self.gpu.upload(self._memory, self.block)
        self.gpu.wait()

    def read(self) -> None:
        for output in self.outputs:
            self.gpu.download(output, self.on_device(output))
        self.gpu.wait()

    def close(self) -> None:
        self.gpu.runtime.free(self._memory)


class NcclOperation(DeviceOperation):
    def __init__(self, case: Case, world: World, gpu: Gpu) -> None:
        super().__init__(case, world, gpu)
        if case.collective is ALLTOALL:
            self.note = "alltoall emulated with grouped sends and receives, as in nccl-tests"
        pairs = zip(self.inputs, self.outputs, strict=True)
        self._calls = [call for source, result in pairs for call in self._plan(source, result)]

    def _plan(self, source: Array, result: Array) -> list[Enqueue]:
        comm, stream = self.gpu.communicator, self.gpu.stream
        datatype, op = DATATYPES[self.case.dtype.name], OPS[self.case.op]
        # NCCL counts what a rank sends for allgather, and what it receives for reduce_scatter.
        data = (
            self.on_device(source),
            self.on_device(result),
            min(source.size, result.size),
            datatype,
        )
        single_calls = {
            "allreduce": partial(comm.allReduce, *data, op, stream),
            "reduce": partial(comm.reduce, *data, op, ROOT, stream),
            "reduce_scatter": partial(comm.reduceScatter, *data, op, stream),
            "broadcast": partial(comm.broadcast, *data, ROOT, stream),
            "allgather": partial(comm.allGather, *data, stream),
        }
        if self.case.collective.name in single_calls:
            return [single_calls[self.case.collective.name]]
        rank, size = self.world.rank, self.world.size
        if self.case.collective is SENDRECV:
            sends, receives = [((rank + 1) % size, source)], [((rank - 1) % size, result)]
        else:
            sends, receives = (list(enumerate(a.reshape(size, -1))) for a in (source, result))
        transfers = [
            partial(call, self.on_device(part), part.size, datatype, peer, stream)
            for call, parts in ((comm.send, sends), (comm.recv, receives))
            for peer, part in parts
        ]
        return [self.gpu.nccl.groupStart, *transfers, self.gpu.nccl.groupEnd]

    def run(self) -> None:
        self.run_back_to_back(1)

    def run_back_to_back(self, calls: int) -> None:
        for _ in range(calls):
            for enqueue in self._calls:
                enqueue()
        self.gpu.wait()
