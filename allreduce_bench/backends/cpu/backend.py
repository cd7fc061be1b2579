"""The cpu backend: picks an algorithm for each tensor, and plans it."""

from functools import cached_property

from mpi4py import MPI

from allreduce_bench import native
from allreduce_bench.backends import mpi_types
from allreduce_bench.backends.base import Backend, NoRoom, Operation
from allreduce_bench.backends.buffers import address, block_bytes, lay_out
from allreduce_bench.backends.cpu.algorithms import POINT_TO_POINT, ring
from allreduce_bench.backends.cpu.schedule import Schedule, Workspace
from allreduce_bench.backends.cpu.shm_native import NativeTeam
from allreduce_bench.backends.cpu.shm_numpy import NumpyTeam
from allreduce_bench.backends.cpu.window import Window
from allreduce_bench.backends.mpi import segments
from allreduce_bench.backends.plan import Plan
from allreduce_bench.backends.planned import PlannedOperation
from allreduce_bench.cases.algorithms import AUTO, parse_rule, pick
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLREDUCE
from allreduce_bench.cases.dtypes import Array, is_fp8
from allreduce_bench.units import KIB
from allreduce_bench.world import World

# Below this per hop of a ring, latency rules, and MPI's logarithmic algorithms win.
_TINY_BYTES_PER_HOP = 16 * KIB
_STREAMING_TRIAL_BYTES = 512 * KIB
_SHARED_MEMORY_ALGORITHMS = ("shm", "hierarchical")


class Topology:
    """Communicators of our own, so that our messages cannot meet anyone else's."""

    def __init__(self, world: World) -> None:
        what = "the cpu backend"
        self.everyone = world.require_mpi(what).Dup()
        node, leaders = world.split_by_host()
        self.node = node.require_mpi(what)
        self.leaders = leaders.require_mpi(what) if leaders else None
        self.hosts = world.host_count

    def free(self) -> None:
        for comm in filter(None, (self.everyone, self.node, self.leaders)):
            comm.Free()


class CpuBackend(Backend):
    can_rotate = True

    def start(self, world: World) -> None:
        self._topology = Topology(world)

    def unsupported(self, case: Case, world: World) -> str | None:
        if case.collective is not ALLREDUCE:
            return "cpu has only allreduce"
        if is_fp8(case.dtype):
            return "cpu has no fp8"
        if case.rotates and case.buffers == "resident":
            return "resident buffers stay in one place, so they cannot rotate"
        rule = parse_rule(case.algorithm)
        asks_for_shm = any(pick(rule, n * case.dtype.itemsize) == "shm" for n in set(case.counts))
        if asks_for_shm and self._topology.hosts > 1:
            return "shm works inside one host; use hierarchical"
        return None

    def prepare(self, case: Case, world: World) -> Operation:
        return CpuOperation(case, world, self._topology)

    def stop(self) -> None:
        self._topology.free()


class CpuOperation(PlannedOperation):
    def __init__(self, case: Case, world: World, topology: Topology) -> None:
        self._topology = topology
        self._notes: list[str] = []
        self._team: NativeTeam | NumpyTeam | None = None
        self._resident: Window | None = None
        self._algorithms = self._choose_algorithms(case, world)
        if case.buffers == "resident":
            try:
                self._resident = Window(world, topology.node, block_bytes(case, world.size))
            except NoRoom as shortfall:
                self._notes.append(f"private buffers, not resident: {shortfall}")
        block = self._resident.parts[topology.node.rank] if self._resident else None
        super().__init__(case, world, block)
        self.buffers = "resident" if self._resident else "private"
        self.can_move_inputs = not self._resident
        self.algorithm = "+".join(sorted(set(self._algorithms)))
        self.make_plan()
        if "shm" in self._algorithms and case.size_bytes >= _STREAMING_TRIAL_BYTES:
            self._try_streaming()
        self.note = "; ".join(self._notes) or None

    def _choose_algorithms(self, case: Case, world: World) -> list[str]:
        rule = parse_rule(case.algorithm)
        sizes = [count * case.dtype.itemsize for count in case.counts]
        asked = [pick(rule, size) for size in sizes]

        def resolve(has_shm: bool) -> list[str]:
            return [
                self._automatic(case, size, has_shm) if name == AUTO else name
                for name, size in zip(asked, sizes, strict=True)
            ]

        chosen = resolve(has_shm=True)
        if world.size > 1 and set(chosen) & set(_SHARED_MEMORY_ALGORITHMS):
            node = self._topology.node
            try:
                self._team = (
                    NativeTeam(world, node, case) if native.AVAILABLE else NumpyTeam(world, node)
                )
            except NoRoom as shortfall:
                if set(asked) & set(_SHARED_MEMORY_ALGORITHMS):
                    raise
                self._notes.append(f"not in shared memory: {shortfall}")
                return resolve(has_shm=False)
        return chosen

    def _automatic(self, case: Case, size_bytes: int, has_shm: bool) -> str:
        hosts, ranks = self._topology.hosts, self._topology.everyone.size
        if has_shm and hosts == 1 and native.AVAILABLE:
            return "shm"
        if size_bytes <= _TINY_BYTES_PER_HOP * (hosts if has_shm else ranks):
            return "halving-doubling" if mpi_types.mpi_lacks(case.dtype) else "mpi"
        if not has_shm or hosts == ranks:
            return "ring"
        return "shm" if hosts == 1 else "hierarchical"

    @cached_property
    def _workspace(self) -> Workspace:
        return Workspace()

    def build(self, plan: Plan) -> None:
        topology = self._topology
        parts = self._resident.parts if self._resident else ()
        neighbours = [lay_out(self.case, 0, self.world.size, part) for part in parts]
        for index, name in enumerate(self._algorithms):
            source, result = self.inputs[index], self.outputs[index]
            if self.world.size == 1:
                plan.copy(source, result)
            elif name == "shm":
                assert self._team
                if neighbours:
                    sources, results = (
                        [views[side][index] for views in neighbours] for side in (0, 1)
                    )
                    plan.copy(source, sources[topology.node.rank])
                    self._team.allreduce_resident(plan, sources, results)
                else:
                    self._team.allreduce(plan, source, result, average=True)
            elif name == "hierarchical":
                self._hierarchical(plan, source, result)
            elif name == "mpi":
                self._hand_to_mpi(plan, source, result)
            else:
                POINT_TO_POINT[name](self._schedule(plan, topology.everyone), source, result)
                plan.average(result, self.world.size)

    def _schedule(self, plan: Plan, comm: MPI.Intracomm) -> Schedule:
        return Schedule(plan, comm, self._workspace, self.case.in_background)

    def _hierarchical(self, plan: Plan, source: Array, result: Array) -> None:
        """Sum inside each host, run the ring between their first ranks, and copy back out."""
        assert self._team
        node, held = self._topology.node, source
        if node.size > 1:
            self._team.allreduce(plan, source, result if node.rank == 0 else None, average=False)
            held = result
        if self._topology.leaders:
            if self._topology.hosts > 1:
                ring(self._schedule(plan, self._topology.leaders), held, result)
            plan.average(result, self.world.size)
        if node.size > 1:
            self._team.broadcast(plan, result)

    def _hand_to_mpi(self, plan: Plan, source: Array, result: Array) -> None:
        dtype = self.case.dtype
        how = (mpi_types.datatype(dtype), mpi_types.operation(dtype, self.case.op))
        for part, total in segments(source, result):
            sent = MPI.IN_PLACE if address(part) == address(total) else part
            plan.mpi("MPI_Allreduce", sent, total, total.size, *how, self._topology.everyone)
        plan.average(result, self.world.size)

    def _try_streaming(self) -> None:
        """Where streaming stores start to pay differs between processors, so time both ways."""
        if not isinstance(self._team, NativeTeam):
            return
        for source in self.inputs:
            source[:] = 1  # some processors stream zeros faster than any other data
        steps = 4 if self.case.size_bytes > 8 << 20 else 24
        seconds = []
        for streaming in (False, True):
            self._team.stream(streaming)
            times = self.world.reduce(self.time_calls(1, steps), "max")
            seconds.append(times[steps // 2 :].min())  # a cache takes several passes to fill
        self._team.stream(bool(seconds[1] < seconds[0]))
        if seconds[1] < seconds[0]:
            self._notes.append("streaming stores")

    def close(self) -> None:
        for window in (self._resident, self._team and self._team.window):
            if window:
                window.free()
