"""The MPI library's own collectives."""

from collections.abc import Iterator
from functools import cache, partial

from mpi4py import MPI

from allreduce_bench.backends import mpi_types
from allreduce_bench.backends.base import Backend, Operation
from allreduce_bench.backends.planned import PlannedOperation
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import (
    BARRIER,
    BROADCAST,
    CHUNK_ALIGNMENT_BYTES,
    REDUCE_SCATTER,
    ROOT,
)
from allreduce_bench.cases.dtypes import Array, is_fp8
from allreduce_bench.comm.plan import Plan
from allreduce_bench.world import World

COUNT_LIMIT = 1 << 31  # counts are C ints


class MpiBackend(Backend):
    memory_factor = 1.5  # the library's scratch buffer
    can_rotate = True

    def unsupported(self, case: Case, world: World) -> str | None:
        if is_fp8(case.dtype):
            return "MPI has no fp8"
        chunk = case.largest_count * case.dtype.itemsize // world.size
        if _only_moves_chunks(case) and chunk // CHUNK_ALIGNMENT_BYTES >= COUNT_LIMIT:
            return "MPI cannot count a chunk this large"
        return None

    def prepare(self, case: Case, world: World) -> Operation:
        return MpiOperation(case, world)


class MpiOperation(PlannedOperation):
    def __init__(self, case: Case, world: World) -> None:
        super().__init__(case, world)
        self._datatype = mpi_types.datatype(case.dtype)
        self._op = mpi_types.operation(case.dtype, case.op)
        self._segmented = case.largest_count >= COUNT_LIMIT
        if case.collective is BROADCAST and world.rank == ROOT:
            self.outputs = self.inputs
        if case.collective is REDUCE_SCATTER and case.in_place and not self._segmented:
            # MPI leaves the chunk at the start of the buffer.
            self.outputs = [whole[: whole.size // world.size] for whole in self.inputs]
        self.note = "; ".join(self._departures()) or None
        self.switch_alignment = partial(_send_one_way, world)
        self.make_plan()

    def _departures(self) -> Iterator[str]:
        case = self.case
        if case.collective.reduces and mpi_types.mpi_lacks(case.dtype):
            yield f"{case.dtype.name} emulated with a user-defined MPI operation"
        if case.collective.reduces and case.op == "avg":
            yield "avg emulated as a sum, then a division"
        if case.collective is BROADCAST and not case.in_place:
            yield "MPI_Bcast has one buffer, so the root copies nothing"
        if self._segmented and not _only_moves_chunks(case):
            yield "sent in chunks, as MPI counts are 32-bit"

    def build(self, plan: Plan) -> None:
        if self.case.collective is BARRIER:
            plan.mpi("MPI_Barrier", self.world.comm)
            return
        add_calls = getattr(self, f"_{self.case.collective.name}")
        for source, result in zip(self.inputs, self.outputs, strict=True):
            if self.case.collective.has_chunks:
                add_calls(plan, source, result)
            else:
                for segment in segments(source, result):
                    add_calls(plan, *segment)

    def _sent(self, source: Array) -> object:
        return MPI.IN_PLACE if self.case.in_place else source

    def _allreduce(self, plan: Plan, source: Array, result: Array) -> None:
        add_allreduce(plan, self.case, self.world, source, result)

    def _broadcast(self, plan: Plan, source: Array, result: Array) -> None:
        plan.mpi("MPI_Bcast", result, result.size, self._datatype, ROOT, self.world.comm)

    def _reduce(self, plan: Plan, source: Array, result: Array, root: int = ROOT) -> None:
        is_root = self.world.rank == root
        buffers = (self._sent(source), result) if is_root else (source, None)
        plan.mpi(
            "MPI_Reduce", *buffers, source.size, self._datatype, self._op, root, self.world.comm
        )
        if is_root:
            plan.divide(result, self.case.divisor(self.world.size))

    def _reduce_scatter(self, plan: Plan, source: Array, result: Array) -> None:
        if self._segmented:
            for root, chunk in enumerate(source.reshape(self.world.size, -1)):
                for segment in segments(chunk, result):
                    self._reduce(plan, *segment, root)
            return
        reduction = (result.size, self._datatype, self._op)
        plan.mpi(
            "MPI_Reduce_scatter_block", self._sent(source), result, *reduction, self.world.comm
        )
        plan.divide(result, self.case.divisor(self.world.size))

    def _allgather(self, plan: Plan, source: Array, result: Array) -> None:
        chunk = self._chunk(result)
        plan.mpi("MPI_Allgather", self._sent(source), *chunk, result, *chunk, self.world.comm)

    def _alltoall(self, plan: Plan, source: Array, result: Array) -> None:
        chunk = self._chunk(result)
        plan.mpi("MPI_Alltoall", self._sent(source), *chunk, result, *chunk, self.world.comm)

    def _gather(self, plan: Plan, source: Array, result: Array) -> None:
        chunk = self._chunk(result)
        sent = self._sent(source) if self.world.rank == ROOT else source
        plan.mpi("MPI_Gather", sent, *chunk, result, *chunk, ROOT, self.world.comm)

    def _scatter(self, plan: Plan, source: Array, result: Array) -> None:
        chunk = self._chunk(source)
        received = MPI.IN_PLACE if self.case.in_place and self.world.rank == ROOT else result
        plan.mpi("MPI_Scatter", source, *chunk, received, *chunk, ROOT, self.world.comm)

    def _sendrecv(self, plan: Plan, source: Array, result: Array) -> None:
        rank, size, comm = self.world.rank, self.world.size, self.world.comm
        message = (source.size, self._datatype)
        to, from_ = ((rank + 1) % size, 0), ((rank - 1) % size, 0)
        if self.case.in_place:
            plan.mpi_with_status("MPI_Sendrecv_replace", result, *message, *to, *from_, comm)
        else:
            plan.mpi_with_status(
                "MPI_Sendrecv", source, *message, *to, result, *message, *from_, comm
            )

    def _chunk(self, whole: Array) -> tuple[int, MPI.Datatype]:
        if self._segmented:
            return whole.nbytes // self.world.size // CHUNK_ALIGNMENT_BYTES, _wide_datatype()
        return whole.size // self.world.size, self._datatype


def add_allreduce(plan: Plan, case: Case, world: World, source: Array, result: Array) -> None:
    how = (mpi_types.datatype(case.dtype), mpi_types.operation(case.dtype, case.op))
    for part, total in segments(source, result):
        sent = MPI.IN_PLACE if case.in_place else part
        plan.mpi("MPI_Allreduce", sent, total, total.size, *how, world.comm)
    plan.divide(result, case.divisor(world.size))


def _send_one_way(world: World) -> None:
    """Send a tiny message that gets no reply.

    On Open MPI's shared memory, a call of up to 8 bytes can take twice as long after an odd number
    of one-way messages. The likely cause is that the queues of the two directions are then half a
    cache line apart. The number of our own set-up messages must not decide the result.
    """
    world.require_mpi("the mpi backend").Bcast(bytearray(4), ROOT)


def _only_moves_chunks(case: Case) -> bool:
    return case.collective.has_chunks and not case.collective.reduces


def segments(source: Array, result: Array) -> Iterator[tuple[Array, Array]]:
    length = source.size if source.size < COUNT_LIMIT else COUNT_LIMIT // 2
    for start in range(0, source.size, length):
        yield source[start : start + length], result[start : start + length]


@cache
def _wide_datatype() -> MPI.Datatype:
    return MPI.BYTE.Create_contiguous(CHUNK_ALIGNMENT_BYTES).Commit()
