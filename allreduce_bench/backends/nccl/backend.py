"""NCCL's collectives, timed to completion on the device."""

from collections.abc import Callable, Sequence
from functools import partial

from allreduce_bench.backends.base import Backend, Operation
from allreduce_bench.backends.nccl.gpu import Gpu, device_properties, gpu_problem, nccl_version
from allreduce_bench.backends.nccl.library import nccl_facts, nccl_lacks, require_room
from allreduce_bench.backends.pool import Pool, Step, in_turn
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLTOALL, BARRIER, GATHER, ROOT, SCATTER, SENDRECV
from allreduce_bench.cases.dtypes import Array, name_of
from allreduce_bench.comm.memory import address
from allreduce_bench.world import World

# nccl.h's numbers. Older CuPy releases have no names for bfloat16 and avg, but pass them on.
DATATYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "int64": 4,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
    "f8e4m3": 10,
    "f8e5m2": 11,
}
OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}

Enqueue = Callable[[], None]
Parts = list[tuple[int, Array]]  # each with the peer that it goes to, or comes from


class NcclBackend(Backend):
    device = "gpu"
    can_rotate = True

    def missing(self, world: World) -> str | None:
        return gpu_problem(world)

    def library_facts(self, world: World) -> dict[str, str]:
        return nccl_facts(nccl_version(), device_properties(world)["name"].decode())

    def start(self, world: World) -> None:
        self.gpu = Gpu(world)
        self.gpu.connect(world)
        self._capability = device_properties(world)["major"]

    def unsupported(self, case: Case, world: World) -> str | None:
        return nccl_lacks(case, nccl_version(), self._capability)

    def prepare(self, case: Case, world: World) -> Operation:
        return NcclOperation(case, world, self.gpu)

    def stop(self) -> None:
        self.gpu.close()


class DeviceOperation(Operation):
    """Mirrors the host block in GPU memory."""

    def __init__(self, case: Case, world: World, gpu: Gpu) -> None:
        super().__init__(case, world)
        self.gpu = gpu
        self.memory = self.allocate(self.block.size + 1)
        self._token = self.memory + self.block.size

    def allocate(self, size_bytes: int) -> int:
        require_room(self.world, size_bytes, self.gpu.runtime.memGetInfo()[0])
        pointer: int = self.gpu.runtime.malloc(size_bytes)
        return pointer

    def on_device(self, array: Array, memory: int | None = None) -> int:
        return (memory or self.memory) + address(array) - address(self.block)

    def write(self) -> None:
        self.gpu.make_current()
        self.gpu.upload(self.memory, self.block)
        self.gpu.wait()

    def read(self) -> None:
        for output in self.outputs:
            self.gpu.download(output, self.on_device(output))
        self.gpu.wait()

    def enqueue_barrier(self) -> None:
        how = (1, DATATYPES["uint8"], OPS["max"], self.gpu.stream)
        self.gpu.communicator.allReduce(self._token, self._token, *how)

    def line_up(self) -> None:
        """Ranks leave a barrier over TCP further apart than a small NCCL call takes."""
        super().line_up()
        self.enqueue_barrier()
        self.gpu.wait()

    def close(self) -> None:
        self.gpu.runtime.free(self.memory)


class NcclOperation(DeviceOperation):
    def __init__(self, case: Case, world: World, gpu: Gpu) -> None:
        super().__init__(case, world, gpu)
        if case.collective in (ALLTOALL, GATHER, SCATTER):
            self.note = f"{case.collective.name} emulated with grouped sends and receives"
        if case.collective is BARRIER:
            self.note = "barrier emulated with an all-reduce of one byte"
        self._calls = self.calls_on(self.memory)

    def calls_on(self, memory: int) -> list[Enqueue]:
        if self.case.collective is BARRIER:
            return [self.enqueue_barrier]
        pairs = zip(self.inputs, self.outputs, strict=True)
        return [call for source, result in pairs for call in self._plan(source, result, memory)]

    def _plan(self, source: Array, result: Array, memory: int) -> list[Enqueue]:
        comm, stream = self.gpu.communicator, self.gpu.stream
        datatype, op = DATATYPES[name_of(self.case.dtype)], OPS[self.case.op]
        # NCCL counts what a rank sends for allgather, and what it receives for reduce_scatter.
        data = (
            self.on_device(source, memory),
            self.on_device(result, memory),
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
        sends, receives = self._parts(source, result)
        transfers = [
            partial(call, self.on_device(part, memory), part.size, datatype, peer, stream)
            for call, parts in ((comm.send, sends), (comm.recv, receives))
            for peer, part in parts
        ]
        return [self.gpu.nccl.groupStart, *transfers, self.gpu.nccl.groupEnd]

    def _parts(self, source: Array, result: Array) -> tuple[Parts, Parts]:
        """What this rank sends, and what it receives."""
        rank, size, collective = self.world.rank, self.world.size, self.case.collective

        def chunks(whole: Array) -> Parts:
            return list(enumerate(whole.reshape(size, -1)))

        if collective is SENDRECV:
            return [((rank + 1) % size, source)], [((rank - 1) % size, result)]
        if collective is GATHER:
            return [(ROOT, source)], chunks(result) if rank == ROOT else []
        if collective is SCATTER:
            return chunks(source) if rank == ROOT else [], [(ROOT, result)]
        return chunks(source), chunks(result)

    def run(self) -> None:
        self.run_back_to_back(1)

    def run_back_to_back(self, calls: int) -> None:
        for _ in range(calls):
            for enqueue in self._calls:
                enqueue()
        self.gpu.wait()

    def make_pool(self, slots: int) -> Pool:
        return _DevicePool(self, slots)


class _DevicePool(Pool):
    def __init__(self, operation: NcclOperation, slots: int) -> None:
        self._operation, self._gpu, slot_bytes = operation, operation.gpu, operation.block.size
        memory = operation.allocate(slots * slot_bytes)
        self._slots = range(memory, memory + slots * slot_bytes, slot_bytes)

    def store(self, slot: int, block: Array) -> None:
        self._gpu.upload(self._slots[slot], block)
        self._gpu.wait()

    def load(self, slot: int, block: Array) -> None:
        self._gpu.download(block, self._slots[slot])
        self._gpu.wait()

    def steps_on(self, slots: Sequence[int]) -> Step:
        calls = [call for slot in slots for call in self._operation.calls_on(self._slots[slot])]
        return in_turn([*calls, self._gpu.wait])

    def close(self) -> None:
        self._gpu.runtime.free(self._slots[0])
