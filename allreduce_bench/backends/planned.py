"""An operation whose step is a plan."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

from allreduce_bench import native
from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.buffers import moved
from allreduce_bench.backends.plan import NativePlan, Plan, new_plan
from allreduce_bench.backends.pool import HostPool
from allreduce_bench.cases.dtypes import Array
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

    def make_plan(self) -> None:
        self._plan = new_plan(self.case)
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
        plan, own = new_plan(self.case), (self.inputs, self.outputs)
        self.inputs, self.outputs = (moved(views, self.block, block) for views in own)
        self.build(plan)
        self.inputs, self.outputs = own
        return plan

    def make_pool(self, slots: int) -> HostPool:
        return HostPool(slots, self.block.size, lambda block: self.plan_on(block).run)

    def time_calls(self, calls: int, steps: int) -> Array:
        if not isinstance(self._plan, NativePlan):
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
        timed, before, after = plan or self._plan, NativePlan(self.case), NativePlan(self.case)
        assert isinstance(timed, NativePlan)
        comm = together.require_mpi("the timing loop")
        if self.case.size_bytes > _LIGHT_CHECK_BYTES:
            after.mpi("MPI_Barrier", comm)  # what follows must not slow a rank that is still timed
        add(before, after)
        before.mpi("MPI_Barrier", comm)

        def time(steps: int) -> Array:
            together.arrive()
            return timed.time(before, after, calls, steps)

        return time
