"""The cpu backend: allreduce_bench.comm's own calls, in a plan that can be timed from C."""

from typing import Any

import numpy as np

from allreduce_bench import native
from allreduce_bench.backends.base import Backend, NoRoom, Operation
from allreduce_bench.backends.buffers import block_bytes, lay_out
from allreduce_bench.backends.planned import PlannedOperation
from allreduce_bench.cases.algorithms import AUTO, parse_rule, pick
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLREDUCE, BROADCAST, ROOT
from allreduce_bench.cases.dtypes import is_fp8
from allreduce_bench.comm.calls import COLLECTIVES, Call
from allreduce_bench.comm.host.window import NoWindow, Window
from allreduce_bench.comm.messages.transport import Transport
from allreduce_bench.comm.peers import MpiPeers, Peers
from allreduce_bench.comm.placement import Placement
from allreduce_bench.comm.plan import Plan
from allreduce_bench.comm.router import HIERARCHICAL, SHM, Router
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.torch import torch_missing
from allreduce_bench.world import SharedRefusal, World
from allreduce_bench.world.torch import new_store

_NOTHING = np.empty(0, np.uint8)


class _WorldPeers(Peers):
    """With no timeout: the watchdog ends a job that hangs."""

    def __init__(self, world: World) -> None:
        super().__init__(world.rank, world.size)
        self._world = world

    def allgather(self, value: Any) -> list[Any]:
        return self._world.allgather(value)

    def connect(self, spans_hosts: bool) -> Transport:
        comm = self._world.comm
        try:
            return MpiPeers(comm).connect(spans_hosts) if comm else super().connect(spans_hosts)
        except BadInput as error:
            raise SharedRefusal(f"the cpu backend cannot run: {error}") from None

    def new_store(self, spans_hosts: bool) -> Any:
        return new_store(self._world)


class CpuBackend(Backend):
    can_rotate = True

    def missing(self, world: World) -> str | None:
        needs_gloo = not world.comm and (world.host_count > 1 or not native.AVAILABLE)
        problem = torch_missing() if needs_gloo else None
        return problem and f"without MPI it sends through Gloo, and {problem}"

    def start(self, world: World) -> None:
        hosts = [facts.host_id for facts in world.facts]
        self._router = Router(
            _WorldPeers(world), Placement(world.rank, hosts, world.oversubscribed)
        )

    def unsupported(self, case: Case, world: World) -> str | None:
        if case.collective.name not in COLLECTIVES:
            return f"cpu has no {case.collective.name}"
        if is_fp8(case.dtype):
            return "cpu has no fp8"
        if case.rotates and case.buffers == "resident":
            return "resident buffers stay in one place, so they cannot rotate"
        asked = set(_asked_algorithms(case))
        if SHM in asked and world.host_count > 1:
            return "shm works inside one host; use hierarchical"
        if case.collective is not ALLREDUCE and asked - {AUTO, SHM if native.AVAILABLE else AUTO}:
            return f"{case.algorithm} is an algorithm for allreduce"
        return world.why_no_mpi("the mpi algorithm") if "mpi" in asked else None

    def prepare(self, case: Case, world: World) -> Operation:
        return CpuOperation(case, world, self._router)

    def stop(self) -> None:
        self._router.close()


class CpuOperation(PlannedOperation):
    settling_steps = native.extension.TRIAL_CALLS if native.AVAILABLE else 0

    def __init__(self, case: Case, world: World, router: Router) -> None:
        self._router, self._asked, notes = router, _asked_algorithms(case), []
        if router.why_no_window and set(self._asked) & {SHM, HIERARCHICAL}:
            raise NoRoom(router.why_no_window)
        if router.why_no_window and AUTO in self._asked:
            notes.append(f"not in shared memory: {router.why_no_window}")
        self._sends = router.needs_messages or bool(set(self._asked) - {AUTO, SHM, HIERARCHICAL})
        if self._sends:
            router.connect()
        router.wait_in_background(case.in_background)
        self._resident: Window | None = None
        if case.buffers == "resident":
            try:
                self._resident = router.new_window(max(1, block_bytes(case, world.size)))
            except NoWindow as reason:
                notes.append(f"private buffers, not resident: {reason}")
        block = self._resident.parts[world.local_rank] if self._resident else None
        super().__init__(case, world, block)
        if case.collective is BROADCAST and world.rank == ROOT:
            self.outputs = self.inputs
        if case.collective is BROADCAST and not case.in_place:
            notes.append("broadcast has one buffer, so the root copies nothing")
        self._calls = [self._call_on(count) for count in case.counts] or [Call()]
        if AUTO in self._asked and router.always_widens(self._calls[0]):
            notes.append("avg sends wider integers, so that their sum cannot overflow")
        self._algorithms = [
            router.choose(call) if name == AUTO else name
            for call, name in zip(self._calls, self._asked, strict=True)
        ]
        self.algorithm, self.note = (
            "+".join(sorted(set(self._algorithms))),
            "; ".join(notes) or None,
        )
        self.buffers = "resident" if self._resident else "private"
        self.can_move_inputs = not self._resident
        # Without MPI, the only barrier that C can call is this group's own.
        if not world.comm and (self._sends or world.job is not world):
            self.loop = "python"
        self.make_plan()

    def _call_on(self, count: int) -> Call:
        case = self.case
        op = case.op if case.collective.reduces else "sum"
        return Call(case.collective.name, case.dtype.name, count * case.dtype.itemsize, op)

    def new_plan(self) -> Plan:
        return self._router.new_plan() if self._sends else super().new_plan()

    def add_barrier(self, plan: Plan, together: World) -> None:
        if together.comm:
            super().add_barrier(plan, together)
        else:
            self._router.add(plan, Call(), _NOTHING, _NOTHING)

    def build(self, plan: Plan) -> None:
        router, world = self._router, self.world
        parts = self._resident.parts if self._resident and self.case.collective is ALLREDUCE else ()
        neighbours = [lay_out(self.case, 0, world.size, part) for part in parts]
        arrays = zip(self.inputs or [_NOTHING], self.outputs or [_NOTHING], strict=True)
        for index, (source, result) in enumerate(arrays):
            call, algorithm = self._calls[index], self._algorithms[index]
            if algorithm == SHM and neighbours and router.team:
                sources, results = ([views[side][index] for views in neighbours] for side in (0, 1))
                router.team.add_resident(plan, call, sources, results)
            elif self._asked[index] == AUTO:
                router.add(plan, call, source, result)
            elif algorithm == "mpi":
                from allreduce_bench.backends.mpi import add_allreduce

                add_allreduce(plan, self.case, world, source, result)
            else:
                router.add_allreduce(plan, call, source, result, algorithm)

    def close(self) -> None:
        if self._resident:
            self._resident.leave()


def _asked_algorithms(case: Case) -> list[str]:
    rule = parse_rule(case.algorithm)
    return [pick(rule, count * case.dtype.itemsize) for count in case.counts or [0]]
