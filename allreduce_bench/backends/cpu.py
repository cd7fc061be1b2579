"""The cpu backend, which records the calls of allreduce_bench.comm in a plan that C can time."""

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from allreduce_bench import native
from allreduce_bench.backends.base import Backend, InsufficientMemory, Operation
from allreduce_bench.backends.buffers import block_bytes
from allreduce_bench.backends.planned import PlannedOperation
from allreduce_bench.cases.algorithms import AUTO, algorithm_for_size, parse_rule
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLREDUCE, ALLTOALLV, BROADCAST, ROOT
from allreduce_bench.cases.dtypes import is_fp8
from allreduce_bench.comm.calls import COLLECTIVES, Call
from allreduce_bench.comm.counts import Counts
from allreduce_bench.comm.host.shared_memory import CannotShare, allocate_shared
from allreduce_bench.comm.messages.transport import Transport
from allreduce_bench.comm.peers import MpiPeers, Peers
from allreduce_bench.comm.placement import Placement
from allreduce_bench.comm.plan import Plan
from allreduce_bench.comm.router import HIERARCHICAL, SHM, Router
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.loading import torch_missing
from allreduce_bench.world import SharedRefusal, World
from allreduce_bench.world.framework_groups import new_store

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

T = TypeVar("T")
_EMPTY = np.empty(0, np.uint8)


class _WorldPeers(Peers):
    """A World's ranks as the library's peers. It has no timeout, as the watchdog ends a hang."""

    def __init__(self, world: World) -> None:
        super().__init__(world.rank, world.size)
        self._world = world

    def allgather(self, value: T) -> list[T]:
        return self._world.allgather(value)

    def connect(self, placement: Placement) -> Transport:
        comm = self._world.comm
        try:
            return MpiPeers(comm).connect(placement) if comm else super().connect(placement)
        except BadInput as error:
            raise SharedRefusal(f"the cpu backend cannot run: {error}") from None

    def new_store(self, spans_hosts: bool) -> "Store":
        return new_store(self._world)


class CpuBackend(Backend):
    can_rotate = can_overlap = True

    def missing(self, world: World) -> str | None:
        needs_gloo = not world.comm and (world.host_count > 1 or not native.AVAILABLE)
        problem = torch_missing() if needs_gloo else None
        return problem and f"without MPI it sends through Gloo, and {problem}"

    def start(self, world: World) -> None:
        hosts = [facts.host_id for facts in world.facts]
        placement = Placement(world.rank, hosts, world.oversubscribed)
        self._router = Router(_WorldPeers(world), placement)

    def unsupported(self, case: Case, world: World) -> str | None:
        if case.collective.name not in COLLECTIVES:
            return f"cpu has no {case.collective.name}"
        if is_fp8(case.dtype):
            return "cpu has no fp8"
        if case.rotates and case.buffers == "resident":
            return "resident buffers stay in one place, so they cannot rotate"
        if case.compute and world.thread_level in ("single", "funneled"):
            return "cpu overlaps on a second thread, which needs --thread-level serialized"
        requested = set(_requested_algorithms(case))
        if SHM in requested and world.host_count > 1:
            return "shm works inside one host; use hierarchical"
        for_any_collective = {AUTO, SHM} if native.AVAILABLE else {AUTO}
        if case.collective is not ALLREDUCE and requested - for_any_collective:
            return f"{case.algorithm} is an algorithm for allreduce"
        return world.why_no_mpi("the mpi algorithm") if "mpi" in requested else None

    def prepare(self, case: Case, world: World) -> Operation:
        return CpuOperation(case, world, self._router)

    def stop(self) -> None:
        self._router.close()


class CpuOperation(PlannedOperation):
    settling_steps = native.extension.TRIAL_CALLS if native.AVAILABLE else 0

    def __init__(self, case: Case, world: World, router: Router) -> None:
        self._router, self._requested, notes = router, _requested_algorithms(case), []
        if router.why_no_window and set(self._requested) & {SHM, HIERARCHICAL}:
            raise InsufficientMemory(router.why_no_window)
        if router.why_no_window and AUTO in self._requested:
            notes.append(f"not in shared memory: {router.why_no_window}")
        message_algorithms = set(self._requested) - {AUTO, SHM, HIERARCHICAL}
        self._sends = router.needs_messages or bool(message_algorithms)
        if self._sends:
            router.connect()
        router.wait_in_background(case.in_background or bool(case.compute))
        block = None
        if case.buffers == "resident":
            try:
                block = allocate_shared(
                    world.allgather, router.placement, block_bytes(case, world.size)
                )
            except CannotShare as reason:
                notes.append(f"private buffers, not resident: {reason}")
        super().__init__(case, world, block)
        if case.collective is BROADCAST and world.rank == ROOT:
            self.outputs = self.inputs
        if case.collective is BROADCAST and not case.in_place:
            notes.append("broadcast has one buffer, so the root copies nothing")
        op = case.op if case.collective.reduces else "sum"
        name, dtype = case.collective.name, case.dtype
        calls = [Call(name, dtype.name, count * dtype.itemsize, op) for count in case.counts]
        if case.collective is ALLTOALLV:
            calls = [call._replace(size_bytes=0) for call in calls]
        self._calls = calls or [Call()]  # a barrier has no tensors
        if AUTO in self._requested and router.always_widens(self._calls[0]):
            notes.append("avg sends wider integers, so that their sum cannot overflow")
        self._algorithms = [
            router.choose_algorithm(call) if name == AUTO else name
            for call, name in zip(self._calls, self._requested, strict=True)
        ]
        self.algorithm = "+".join(sorted(set(self._algorithms)))
        self.note = "; ".join(notes) or None
        self.buffers = "private" if block is None else "resident"
        self.can_move_inputs = block is None
        # Without MPI, the only barrier that C can call is this group's own.
        if case.compute or (not world.comm and (self._sends or world.job is not world)):
            self.loop = "python"
        # As for torch's async calls, a second thread runs a call that has been started.
        self._thread = ThreadPoolExecutor(1) if case.compute else None
        self.make_plan()

    def start(self) -> None:
        assert self._thread
        self._started = self._thread.submit(self.run)

    def wait(self) -> None:
        self._started.result()

    def empty_plan(self) -> Plan:
        return self._router.new_plan() if self._sends else super().empty_plan()

    def add_barrier(self, plan: Plan, world: World) -> None:
        if world.comm:
            super().add_barrier(plan, world)
        else:
            self._router.add_call(plan, Call(), _EMPTY, _EMPTY)

    def build(self, plan: Plan) -> None:
        router, world = self._router, self.world
        arrays = zip(self.inputs or [_EMPTY], self.outputs or [_EMPTY], strict=True)
        for index, (source, result) in enumerate(arrays):
            call, algorithm = self._calls[index], self._algorithms[index]
            if self.case.collective is ALLTOALLV:
                counts = Counts(*(side * source.itemsize for side in self.counts_by_rank(index)))
                router.add_alltoallv(plan, call, source, result, counts)
            elif self._requested[index] == AUTO:
                router.add_call(plan, call, source, result)
            elif algorithm == "mpi":
                from allreduce_bench.backends.mpi import add_allreduce

                add_allreduce(plan, self.case, world, source, result)
            else:
                router.add_allreduce(plan, call, source, result, algorithm)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()


def _requested_algorithms(case: Case) -> list[str]:
    """Return the algorithm that the case's rule gives each tensor, or gives a barrier."""
    rule = parse_rule(case.algorithm)
    return [algorithm_for_size(rule, count * case.dtype.itemsize) for count in case.counts or [0]]
