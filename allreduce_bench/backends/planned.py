"""An operation whose step is a plan."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

from allreduce_bench import native
from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.buffers import moved
from allreduce_bench.backends.pool import HostPool
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.plan import NativePlan, Plan, new_plan
from allreduce_bench.world import World

# Checking this much stays in a core's own cache, and disturbs other ranks less than a barrier.
_LIGHT_CHECK_BYTES = 64 << 10


class PlannedOperation(Operation):
    """Subclasses call `make_plan` once they are set up."""

    loop = "native" if native.AVAILABLE else "python"
    can_move_inputs = True

    @abstractmethod
    def build(self, plan: Plan) -> None:
        """Add one step's calls on `inputs` and `outputs`."""

    def new_plan(self) -> Plan:
        return new_plan()

    def add_barrier(self, plan: Plan, together: World) -> None:
        plan.mpi("MPI_Barrier", together.require_mpi("the timing loop"))

    def make_plan(self) -> None:
        self._plan = self.new_plan()
        self.build(self._plan)
        self._move_inputs: Callable[[Sequence[Array]], None] | None = None

    def use_inputs(self, arrays: Sequence[Array]) -> None:
        """This runs inside a timed training step, so it never builds the plan again."""
        if not (isinstance(self._plan, NativePlan) and self.can_move_inputs):
            super().use_inputs(arrays)
            return
        self._move_inputs = self._move_inputs or self._plan.mover(self.inputs)
        self._move_inputs(arrays)
        self.inputs = list(arrays)

    def run(self) -> None:
        self._plan.run()

    def plan_on(self, block: Array) -> Plan:
        """The same step, on another block."""
        plan, own = self.new_plan(), (self.inputs, self.outputs)
        self.inputs, self.outputs = (moved(views, self.block, block) for views in own)
        self.build(plan)
        self.inputs, self.outputs = own
        return plan

    def make_pool(self, slots: int) -> HostPool:
        return HostPool(slots, self.block.size, lambda block: self.plan_on(block).run)

    def time_calls(self, calls: int, steps: int) -> Array:
        if self.loop != "native":
            return super().time_calls(calls, steps)
        return self.native_timer(self.world, calls)(steps)

    def native_timer(
        self,
        together: World,
        calls: int,
        add: Callable[[NativePlan, NativePlan], None] = lambda before, after: None,
        plan: Plan | None = None,
    ) -> Callable[[int], Array]:
        """Times steps in C. `add` gives the untimed calls before and after each."""
        timed, before, after = plan or self._plan, NativePlan(), NativePlan()
        assert isinstance(timed, NativePlan)
        if self.case.size_bytes > _LIGHT_CHECK_BYTES:
            # What follows must not slow a rank that is still timed.
            self.add_barrier(after, together)
        add(before, after)
        self.add_barrier(before, together)

        def time(steps: int) -> Array:
            together.arrive()
            return timed.time(before, after, calls, steps)

        return time
