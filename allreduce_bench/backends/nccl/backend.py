"""The nccl backend, which calls NCCL through CuPy and times until the GPU has finished."""

from collections.abc import Sequence
from functools import partial

from allreduce_bench.backends.base import Backend, Operation
from allreduce_bench.backends.buffers import Pool, Step, chain_calls
from allreduce_bench.backends.nccl.common import nccl_facts, nccl_unsupported, require_gpu_memory
from allreduce_bench.backends.nccl.gpu import CupyGpu, device_properties, gpu_problem, nccl_version
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLTOALL, BARRIER, GATHER, ROOT, SCATTER, SENDRECV
from allreduce_bench.cases.dtypes import Array, name_of
from allreduce_bench.comm.memory import address
from allreduce_bench.world import World

# The codes in nccl.h. Older CuPy releases have no names for bfloat16 and avg, but pass them on.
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

Parts = list[tuple[int, Array]]  # pairs of a peer, and the array that goes to it or comes from it


class NcclBackend(Backend):
    device = "gpu"
    can_rotate = True

    def missing(self, world: World) -> str | None:
        return gpu_problem(world)

    def library_facts(self, world: World) -> dict[str, str]:
        return nccl_facts(nccl_version(), device_properties(world)["name"].decode())

    def start(self, world: World) -> None:
        self.gpu = CupyGpu(world, peers=world)
        self._capability = device_properties(world)["major"]

    def unsupported(self, case: Case, world: World) -> str | None:
        return nccl_unsupported(case, nccl_version(), self._capability)

    def prepare(self, case: Case, world: World) -> Operation:
        return NcclOperation(case, world, self.gpu)

    def stop(self) -> None:
        self.gpu.close()


class DeviceOperation(Operation):
    """An operation that keeps a copy of the host block in GPU memory."""

    def __init__(self, case: Case, world: World, gpu: CupyGpu) -> None:
        super().__init__(case, world)
        self.gpu = gpu
        self.memory = self.allocate_on_gpu(self.block.size + 1)
        self._barrier_byte = self.memory + self.block.size

    def allocate_on_gpu(self, size_bytes: int) -> int:
        require_gpu_memory(self.world, size_bytes, self.gpu.runtime.memGetInfo()[0])
        pointer: int = self.gpu.runtime.malloc(size_bytes)
        return pointer

    def device_address(self, array: Array, memory: int | None = None) -> int:
        """Return the address of a view of `block` in its GPU copy, or in the copy at `memory`."""
        return (memory or self.memory) + address(array) - address(self.block)

    def write(self) -> None:
        self.gpu.make_current()
        self.gpu.enqueue_upload(self.memory, self.block)
        self.gpu.wait()

    def read(self) -> None:
        for output in self.outputs:
            self.gpu.enqueue_download(output, self.device_address(output))
        self.gpu.wait()

    def enqueue_barrier(self) -> None:
        arguments = (1, DATATYPES["uint8"], OPS["max"], self.gpu.stream)
        self.gpu.communicator.allReduce(self._barrier_byte, self._barrier_byte, *arguments)

    def line_up(self) -> None:
        """Wait on the GPUs too: a TCP barrier leaves more skew than a small NCCL call takes."""
        super().line_up()
        self.enqueue_barrier()
        self.gpu.wait()

    def close(self) -> None:
        self.gpu.runtime.free(self.memory)


class NcclOperation(DeviceOperation):
    def __init__(self, case: Case, world: World, gpu: CupyGpu) -> None:
        super().__init__(case, world, gpu)
        if case.collective in (ALLTOALL, GATHER, SCATTER):
            self.note = f"{case.collective.name} emulated with grouped sends and receives"
        if case.collective is BARRIER:
            self.note = "barrier emulated with an all-reduce of one byte"
        self._calls = self.bind_calls(self.memory)

    def bind_calls(self, memory: int) -> list[Step]:
        """Return functions that enqueue one step on the copy of `block` at the address `memory`."""
        if self.case.collective is BARRIER:
            return [self.enqueue_barrier]
        pairs = zip(self.inputs, self.outputs, strict=True)
        return [call for pair in pairs for call in self._bind_collective(*pair, memory)]

    def _bind_collective(self, source: Array, result: Array, memory: int) -> list[Step]:
        """Return the NCCL calls that run the case on one tensor."""
        comm, stream = self.gpu.communicator, self.gpu.stream
        datatype, op = DATATYPES[name_of(self.case.dtype)], OPS[self.case.op]
        # NCCL counts what a rank sends for allgather, and what it receives for reduce_scatter.
        count = min(source.size, result.size)
        buffers = [self.device_address(array, memory) for array in (source, result)]
        data = (*buffers, count, datatype)
        single_calls = {
            "allreduce": partial(comm.allReduce, *data, op, stream),
            "reduce": partial(comm.reduce, *data, op, ROOT, stream),
            "reduce_scatter": partial(comm.reduceScatter, *data, op, stream),
            "broadcast": partial(comm.broadcast, *data, ROOT, stream),
            "allgather": partial(comm.allGather, *data, stream),
        }
        if self.case.collective.name in single_calls:
            return [single_calls[self.case.collective.name]]
        sends, receives = self._sends_and_receives(source, result)
        transfers = [
            partial(call, self.device_address(part, memory), part.size, datatype, peer, stream)
            for call, parts in ((comm.send, sends), (comm.recv, receives))
            for peer, part in parts
        ]
        return [self.gpu.nccl.groupStart, *transfers, self.gpu.nccl.groupEnd]

    def _sends_and_receives(self, source: Array, result: Array) -> tuple[Parts, Parts]:
        """Return this rank's transfers for a collective that NCCL lacks."""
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
        return _CupyPool(self, slots)


class _CupyPool(Pool):
    def __init__(self, operation: NcclOperation, slots: int) -> None:
        self._operation, self._gpu, slot_bytes = operation, operation.gpu, operation.block.size
        memory = operation.allocate_on_gpu(slots * slot_bytes)
        self._slots = range(memory, memory + slots * slot_bytes, slot_bytes)

    def copy_to_slot(self, slot: int, block: Array) -> None:
        self._gpu.enqueue_upload(self._slots[slot], block)
        self._gpu.wait()

    def copy_from_slot(self, slot: int, block: Array) -> None:
        self._gpu.enqueue_download(block, self._slots[slot])
        self._gpu.wait()

    def make_step(self, slots: Sequence[int]) -> Step:
        calls = [call for slot in slots for call in self._operation.bind_calls(self._slots[slot])]
        return chain_calls([*calls, self._gpu.wait])

    def close(self) -> None:
        self._gpu.runtime.free(self._slots[0])
