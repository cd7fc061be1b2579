"""The mpi backend, which calls the MPI library's own collectives."""

import ctypes
from collections.abc import Iterator
from functools import cache, partial

import numpy as np
from mpi4py import MPI

from allreduce_bench import native
from allreduce_bench.backends.base import Backend, Operation
from allreduce_bench.backends.compute import HostCompute
from allreduce_bench.backends.mpi_requests import NonBlockingPlan
from allreduce_bench.backends.planned import PlannedOperation
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import (
    ALLTOALLV,
    BROADCAST,
    CHUNK_ALIGNMENT_BYTES,
    REDUCE_SCATTER,
    ROOT,
    SENDRECV,
)
from allreduce_bench.cases.dtypes import OPS, Array, DType, is_fp8
from allreduce_bench.comm.calls import kernel_codes
from allreduce_bench.comm.plan import Plan
from allreduce_bench.frameworks.mpi_library import function_address
from allreduce_bench.world import World

COUNT_LIMIT = 1 << 31  # counts are C ints
_HALF_DTYPES = ("float16", "bfloat16")  # MPI lacks these, so we reduce them ourselves
_DATATYPES = dict.fromkeys(_HALF_DTYPES, MPI.UINT16_T) | {
    "float32": MPI.FLOAT,
    "float64": MPI.DOUBLE,
    "int8": MPI.INT8_T,
    "uint8": MPI.UINT8_T,
    "int32": MPI.INT32_T,
    "int64": MPI.INT64_T,
}
_OPS = {"sum": MPI.SUM, "avg": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}


class MpiBackend(Backend):
    memory_factor = 1.5  # the library's scratch buffer
    can_rotate = can_overlap = True

    def unsupported(self, case: Case, world: World) -> str | None:
        if is_fp8(case.dtype):
            return "MPI has no fp8"
        if (
            case.collective is ALLTOALLV
            and max(*case.counts, *case.output_counts(world.size)) >= COUNT_LIMIT
        ):
            return "MPI_Alltoallv cannot count this many elements"
        if case.compute and case.in_place and case.collective is SENDRECV:
            return "MPI has no non-blocking sendrecv in place"
        chunk = case.largest_count * case.dtype.itemsize // world.size
        if _only_moves_chunks(case) and chunk // CHUNK_ALIGNMENT_BYTES >= COUNT_LIMIT:
            return "MPI cannot count a chunk this large"
        return None

    def prepare(self, case: Case, world: World) -> Operation:
        return MpiOperation(case, world)


class MpiOperation(PlannedOperation):
    def __init__(self, case: Case, world: World) -> None:
        super().__init__(case, world)
        self._datatype, self._op = _datatype_and_op(case)
        self._exceeds_count_limit = case.largest_count >= COUNT_LIMIT
        if case.collective is BROADCAST and world.rank == ROOT:
            self.outputs = self.inputs
        if case.collective is REDUCE_SCATTER and case.in_place and not self._exceeds_count_limit:
            # MPI leaves the chunk at the start of the buffer.
            self.outputs = [whole[: whole.size // world.size] for whole in self.inputs]
        self.note = "; ".join(self._emulation_notes()) or None
        self.switch_alignment = partial(_send_one_way_message, world)
        self.make_plan()

    def _emulation_notes(self) -> Iterator[str]:
        case = self.case
        if case.collective.reduces and case.dtype.name in _HALF_DTYPES:
            yield f"{case.dtype.name} emulated with a user-defined MPI operation"
        if case.collective.reduces and case.op == "avg":
            yield "avg emulated as a sum, then a division"
        if case.collective is BROADCAST and not case.in_place:
            yield "MPI_Bcast has one buffer, so the root copies nothing"
        if self._exceeds_count_limit and not _only_moves_chunks(case):
            yield "sent in chunks, as MPI counts are 32-bit"

    def empty_plan(self) -> Plan:
        return NonBlockingPlan() if self.case.compute else super().empty_plan()

    def run_as_timed(self) -> None:
        self.run()  # The plan has the compute in it.

    def build(self, plan: Plan) -> None:
        if not self.case.collective.moves_data:
            plan.mpi("MPI_Barrier", self.world.comm)
        for tensor, (source, result) in enumerate(zip(self.inputs, self.outputs, strict=True)):
            if self.case.collective is ALLTOALLV:
                self._add_alltoallv(plan, source, result, tensor)
            elif _only_moves_chunks(self.case):
                self._add_chunk_exchange(plan, source, result)
            elif self.case.collective is REDUCE_SCATTER:
                self._add_reduce_scatter(plan, source, result)
            else:
                add_calls = getattr(self, f"_add_{self.case.collective.name}")
                for segment in _split_at_count_limit(source, result):
                    add_calls(plan, *segment)
        if isinstance(plan, NonBlockingPlan):
            assert isinstance(self.compute, HostCompute)
            plan.add_compute_and_waits(self.compute)

    def _add_alltoallv(self, plan: Plan, source: Array, result: Array, tensor: int) -> None:
        sides = []
        for buffer, counts in zip((source, result), self.counts_by_rank(tensor), strict=True):
            layout = plan.keep_alive(np.array([counts, counts.cumsum() - counts], np.intc))
            sides += [buffer, *layout, self._datatype]
        plan.mpi("MPI_Alltoallv", *sides, self.world.comm)

    def _add_allreduce(self, plan: Plan, source: Array, result: Array) -> None:
        add_allreduce(plan, self.case, self.world, source, result)

    def _add_broadcast(self, plan: Plan, source: Array, result: Array) -> None:
        plan.mpi("MPI_Bcast", result, result.size, self._datatype, ROOT, self.world.comm)

    def _add_reduce(self, plan: Plan, source: Array, result: Array, root: int = ROOT) -> None:
        is_root, comm = self.world.rank == root, self.world.comm
        buffers = (_unless_in_place(self.case, source), result) if is_root else (source, None)
        plan.mpi("MPI_Reduce", *buffers, source.size, self._datatype, self._op, root, comm)
        if is_root:
            plan.divide(result, self.case.divisor(self.world.size))

    def _add_reduce_scatter(self, plan: Plan, source: Array, result: Array) -> None:
        if self._exceeds_count_limit:
            for root, chunk in enumerate(source.reshape(self.world.size, -1)):
                for segment in _split_at_count_limit(chunk, result):
                    self._add_reduce(plan, *segment, root)
            return
        sent, comm = _unless_in_place(self.case, source), self.world.comm
        reduction = (result.size, self._datatype, self._op)
        plan.mpi("MPI_Reduce_scatter_block", sent, result, *reduction, comm)
        plan.divide(result, self.case.divisor(self.world.size))

    def _add_chunk_exchange(self, plan: Plan, source: Array, result: Array) -> None:
        """Add an allgather, alltoall, gather or scatter."""
        case, world, whole = self.case, self.world, max(source, result, key=len)
        chunk = (whole.size // world.size, self._datatype)
        if self._exceeds_count_limit:
            chunk = (whole.nbytes // world.size // CHUNK_ALIGNMENT_BYTES, _wide_datatype())
        sent, received = _unless_in_place(case, source), _unless_in_place(case, result)
        match case.collective.name:
            case "allgather":
                plan.mpi("MPI_Allgather", sent, *chunk, result, *chunk, world.comm)
            case "alltoall":
                plan.mpi("MPI_Alltoall", sent, *chunk, result, *chunk, world.comm)
            case "gather":
                sent = sent if world.rank == ROOT else source
                plan.mpi("MPI_Gather", sent, *chunk, result, *chunk, ROOT, world.comm)
            case "scatter":
                received = received if world.rank == ROOT else result
                plan.mpi("MPI_Scatter", source, *chunk, received, *chunk, ROOT, world.comm)

    def _add_sendrecv(self, plan: Plan, source: Array, result: Array) -> None:
        rank, size, comm = self.world.rank, self.world.size, self.world.comm
        data, tag = (source.size, self._datatype), 0
        to, from_ = ((rank + 1) % size, tag), ((rank - 1) % size, tag)
        if self.case.in_place:
            plan.mpi_with_status("MPI_Sendrecv_replace", result, *data, *to, *from_, comm)
        else:
            plan.mpi_with_status("MPI_Sendrecv", source, *data, *to, result, *data, *from_, comm)


def add_allreduce(plan: Plan, case: Case, world: World, source: Array, result: Array) -> None:
    """Add MPI_Allreduce to `plan`, in several calls if the count is too large for one."""
    for part, total in _split_at_count_limit(source, result):
        sent = _unless_in_place(case, part)
        plan.mpi("MPI_Allreduce", sent, total, total.size, *_datatype_and_op(case), world.comm)
    plan.divide(result, case.divisor(world.size))


def _unless_in_place(case: Case, buffer: Array) -> object:
    """Return `buffer`, or MPI_IN_PLACE if the case is in place."""
    return MPI.IN_PLACE if case.in_place else buffer


def _send_one_way_message(world: World) -> None:
    """Send a tiny message that gets no reply.

    On Open MPI's shared memory, a call of up to 8 bytes can take twice as long after an odd number
    of one-way messages. The likely cause is that the queues of the two directions are then half a
    cache line apart. The number of our own set-up messages must not decide the result.
    """
    world.require_mpi("the mpi backend").Bcast(bytearray(4), ROOT)


def _only_moves_chunks(case: Case) -> bool:
    return case.collective.has_chunks and not case.collective.reduces


def _split_at_count_limit(source: Array, result: Array) -> Iterator[tuple[Array, Array]]:
    """Yield matching slices of the two arrays, each small enough for one MPI call."""
    length = source.size if source.size < COUNT_LIMIT else COUNT_LIMIT // 2
    for start in range(0, source.size, length):
        yield source[start : start + length], result[start : start + length]


@cache
def _wide_datatype() -> MPI.Datatype:
    """Return a datatype of 16 bytes, in which a large chunk's count still fits a C int."""
    return MPI.BYTE.Create_contiguous(CHUNK_ALIGNMENT_BYTES).Commit()


def _datatype_and_op(case: Case) -> tuple[MPI.Datatype, MPI.Op]:
    is_half = case.dtype.name in _HALF_DTYPES
    op = _user_defined_op(case.dtype, case.op) if is_half else _OPS[case.op]
    return _DATATYPES[case.dtype.name], op


@cache
def _user_defined_op(dtype: DType, op: str) -> MPI.Op:
    """Create an MPI operation that reduces in our C extension, or else in numpy."""
    if native.AVAILABLE:
        # An operation created through mpi4py would call back into Python.
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
        create = prototype(function_address("MPI_Op_create"))
        created, commutes = MPI.Op(), True
        function = native.extension.user_function_for(*kernel_codes(dtype, op))
        if error := create(function, commutes, MPI._addressof(created)):
            raise MPI.Exception(error)
        return created

    def combine(term: MPI.buffer, total: MPI.buffer, _: MPI.Datatype) -> None:
        totals = np.asarray(total).view(dtype)
        OPS[op](np.asarray(term).view(dtype), totals, totals)

    return MPI.Op.Create(combine, commute=True)  # type: ignore[arg-type]
