"""The nccl backend, which calls NCCL from a C loop and times until the GPU has finished."""

import mmap
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from allreduce_bench import native
from allreduce_bench.backends.base import InsufficientMemory, Operation
from allreduce_bench.backends.buffers import Step, block_bytes, rebase_views
from allreduce_bench.backends.nccl.common import (
    GpuBackend,
    gpu_memory_shortfall,
    require_gpu_memory,
)
from allreduce_bench.backends.nccl.communicator import REGISTRATIONS, NcclCommunicator
from allreduce_bench.backends.nccl.library import DATATYPES, OPS, Nccl, Version, load_nccl
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import (
    ALLTOALLV,
    BARRIER,
    GATHER,
    ROOT,
    SCATTER,
    SENDRECV,
    Collective,
)
from allreduce_bench.cases.dtypes import Array, name_of
from allreduce_bench.comm.memory import address
from allreduce_bench.comm.plan import NativePlan, Plan
from allreduce_bench.devices.arrays import ArrayLibrary, gpu_bytes, load_gpu_arrays
from allreduce_bench.devices.driver import Gpu
from allreduce_bench.world import World

# NCCL has had the last three since 2.28. RCCL has had them for longer, one with another spelling.
_FUNCTIONS = {
    "allreduce": ["ncclAllReduce"],
    "reduce": ["ncclReduce"],
    "reduce_scatter": ["ncclReduceScatter"],
    "broadcast": ["ncclBroadcast"],
    "allgather": ["ncclAllGather"],
    "alltoall": ["ncclAlltoAll", "ncclAllToAll"],
    "gather": ["ncclGather"],
    "scatter": ["ncclScatter"],
}
_MIN_VERSION_TO_REGISTER = {"local": "2.19", "symmetric": "2.27"}
_ADMITS_FALLBACK = (2, 29, 7)  # Older ones give a local registration in place of a symmetric one.

Parts = list[tuple[int, Array]]  # pairs of a peer, and the array that goes to it or comes from it


class NcclBackend(GpuBackend):
    has_graphs_and_registration = can_overlap = True

    def load(self, gpu: Gpu) -> None:
        # PyTorch must load first. It would take our NCCL for its own, though that may be too old.
        self._arrays = load_gpu_arrays(gpu.index)
        load_nccl()

    def loaded_nccl(self) -> tuple[Version, str]:
        return load_nccl().version, load_nccl().path

    def start(self, world: World) -> None:
        super().start(world)
        self.communicator = NcclCommunicator(self.gpu, self._peers(world))
        self.connection = {**self.connection, **self.communicator.connection}

    def _peers(self, world: World) -> World:
        """Return the ranks that NCCL connects this one with."""
        return world

    def unsupported(self, case: Case, world: World) -> str | None:
        if case.register and not load_nccl().has(REGISTRATIONS[case.register][0]):
            version = _MIN_VERSION_TO_REGISTER[case.register]
            return f"NCCL has {case.register} registration from version {version}"
        is_beyond_p2p = {"NET", "SHM"}.intersection(self.connection["transport"].split("+"))
        if (
            case.register == "symmetric"
            and is_beyond_p2p
            and load_nccl().version < _ADMITS_FALLBACK
        ):
            return "this NCCL has symmetric registration only between GPUs with P2P"
        return super().unsupported(case, world)

    def prepare(self, case: Case, world: World) -> Operation:
        if self.communicator.retired:
            needed = block_bytes(case, world.size) + 2 * (case.rotation_bytes or 0)
            if gpu_memory_shortfall(world, self.gpu, needed):  # Only closing frees retired memory.
                self.communicator.close()
                self.communicator = NcclCommunicator(self.gpu, world)
        return NcclOperation(case, world, self.communicator, self._arrays)

    def stop(self) -> None:
        self.communicator.close()
        super().stop()


class DeviceOperation(Operation):
    """An operation whose buffers are in the memory of the communicator's GPU."""

    def __init__(
        self, case: Case, world: World, communicator: NcclCommunicator, arrays: ArrayLibrary
    ) -> None:
        self.communicator, self.array_library = communicator, arrays
        self._clean_ups: list[Callable[[], None]] = []
        super().__init__(case, world)

    def allocate_block(self, size_bytes: int) -> Array:
        communicator, kind = self.communicator, self.case.register
        allocated_bytes = max(size_bytes, mmap.PAGESIZE)  # a barrier has no buffers
        require_gpu_memory(self.world, communicator.gpu, allocated_bytes)
        memory = communicator.allocate(allocated_bytes, kind)
        declined = f"NCCL declined {kind} registration here. NCCL_DEBUG=INFO may say why"
        if kind and (
            problem := self.world.first_problem(None if memory.is_registered else declined)
        ):
            communicator.release(memory, was_in_a_graph=False)
            raise InsufficientMemory(problem)
        self._clean_ups.append(
            partial(communicator.release, memory, bool(self.case.graph_launches))
        )
        return gpu_bytes(memory.address, size_bytes)

    def line_up(self) -> None:
        """Wait on the GPUs too: a TCP barrier leaves more skew than a small NCCL call takes."""
        super().line_up()
        self.communicator.run(self.communicator.barrier)

    def close(self) -> None:
        while self._clean_ups:
            self._clean_ups.pop()()


class NcclOperation(DeviceOperation):
    loop = "native" if native.AVAILABLE else "python"

    def __init__(
        self, case: Case, world: World, communicator: NcclCommunicator, arrays: ArrayLibrary
    ) -> None:
        super().__init__(case, world, communicator, arrays)
        self._function = _own_function(communicator.nccl, case.collective)
        self._graphs: dict[tuple[int, ...], int] = {}  # by the addresses of their calls' blocks
        self._plans: dict[int, Plan] = {}  # on the operation's own block, by their calls
        if case.compute:  # The array library's work is enqueued from Python.
            self.loop, self._calls = "python", communicator.new_plan()
            self._add_calls(self._calls, [self.block])
        if case.collective is BARRIER:
            self.note = "barrier emulated with an all-reduce of one value"
        elif not self._function and case.collective not in (ALLTOALLV, SENDRECV):
            self.note = f"{case.collective.name} emulated with grouped sends and receives"

    def run(self) -> None:
        self.run_back_to_back(1)

    def start(self) -> None:
        self.communicator.run(self._calls)

    def wait(self) -> None:
        self.communicator.wait()

    def run_back_to_back(self, calls: int) -> None:
        self.communicator.run(self._plan_of(calls))

    def make_step_on(self, blocks: Sequence[Array]) -> Step:
        return partial(self.communicator.run, self._make_plan(blocks, self.case.graph_launches))

    def time_calls(self, calls: int, steps: int) -> Array:
        plan = self._plan_of(calls)
        if self.case.compute or not isinstance(plan, NativePlan):
            return super().time_calls(calls, steps)
        return np.array([self._time(plan) / calls for _ in range(steps)])

    def time_on(self, blocks: Sequence[Array]) -> float:
        if self.loop != "native":
            return super().time_on(blocks)
        plan = self._make_plan(blocks, self.case.graph_launches)
        assert isinstance(plan, NativePlan)
        return self._time(plan) / self.calls_per_step

    def _time(self, plan: NativePlan) -> float:
        self.world.job.barrier()
        return self.communicator.time(plan)

    def _plan_of(self, calls: int) -> Plan:
        """Return a plan of this many calls. Only a whole step launches its graph several times."""
        if calls not in self._plans:
            launches = max(1, self.case.graph_launches) if calls == self.calls_per_step else 1
            self._plans[calls] = self._make_plan([self.block] * (calls // launches), launches)
        return self._plans[calls]

    def _make_plan(self, blocks: Sequence[Array], launches: int) -> Plan:
        """Return a plan that calls the collective on each block in turn, and then waits."""
        plan = self.communicator.new_plan()
        if self.case.graph_launches:
            graph = self._graph_of(blocks)
            for _ in range(launches):
                self.communicator.add_launch(plan, graph)
        else:
            self._add_calls(plan, blocks)
        self.communicator.add_wait(plan)
        return plan

    def _graph_of(self, blocks: Sequence[Array]) -> int:
        key, communicator = tuple(map(address, blocks)), self.communicator
        if key not in self._graphs:
            calls = communicator.new_plan()
            self._add_calls(calls, blocks)
            graph = self._graphs[key] = communicator.stream.capture_graph(calls.run)
            self._clean_ups.append(partial(communicator.stream.destroy_graph, graph))
        return self._graphs[key]

    def _add_calls(self, plan: Plan, blocks: Sequence[Array]) -> None:
        for block in blocks:
            if self.case.collective is BARRIER:
                self.communicator.add_barrier(plan)
            sides = (rebase_views(side, self.block, block) for side in (self.inputs, self.outputs))
            for tensor, (source, result) in enumerate(zip(*sides, strict=True)):
                self._add_collective(plan, source, result, tensor)

    def _add_collective(self, plan: Plan, source: Array, result: Array, tensor: int) -> None:
        """Add the NCCL calls that run the case on one tensor."""
        communicator, collective = self.communicator, self.case.collective
        datatype = DATATYPES[name_of(self.case.dtype)]
        if self._function:
            # Where ranks have chunks, NCCL counts the elements of one.
            chunks = self.world.size if collective.has_chunks else 1
            count = max(source.size, result.size) // chunks
            options = [OPS[self.case.op]] * collective.reduces + [ROOT] * collective.has_root
            buffers = (address(source), address(result))
            communicator.add_call(plan, self._function, *buffers, count, datatype, *options)
            return
        plan.c(communicator.nccl.address("ncclGroupStart"))
        sends, receives = self._sends_and_receives(source, result, tensor)
        for function, parts in (("ncclSend", sends), ("ncclRecv", receives)):
            for peer, part in parts:
                communicator.add_call(plan, function, address(part), part.size, datatype, peer)
        plan.c(communicator.nccl.address("ncclGroupEnd"))

    def _sends_and_receives(self, source: Array, result: Array, tensor: int) -> tuple[Parts, Parts]:
        """Return this rank's transfers for a collective that NCCL has no function for."""
        rank, size, collective = self.world.rank, self.world.size, self.case.collective

        def chunks(whole: Array, counts: Array | None = None) -> Parts:
            lengths = [whole.size // size] * size if counts is None else counts.tolist()
            bounds = enumerate(pairwise(accumulate([0, *lengths])))
            return [(peer, whole[start:end]) for peer, (start, end) in bounds if end > start]

        if collective is ALLTOALLV:
            sent, received = self.counts_by_rank(tensor)
            return chunks(source, sent), chunks(result, received)
        if collective is SENDRECV:
            return [((rank + 1) % size, source)], [((rank - 1) % size, result)]
        if collective is GATHER:
            return [(ROOT, source)], chunks(result) if rank == ROOT else []
        if collective is SCATTER:
            return chunks(source) if rank == ROOT else [], [(ROOT, result)]
        return chunks(source), chunks(result)


def _own_function(nccl: Nccl, collective: Collective) -> str | None:
    """Return the name of this NCCL's function for a collective, if it has one."""
    return next(filter(nccl.has, _FUNCTIONS.get(collective.name, ())), None)
