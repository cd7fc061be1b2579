"""Operations that record a step once as a plan, which the C extension can run and time."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

from allreduce_bench import native
from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.buffers import Step, chain_calls, rebase_views
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.plan import NativePlan, Plan, new_plan
from allreduce_bench.world import World

# A check of this size stays in a core's own cache, and disturbs other ranks less than a barrier.
_MAX_BYTES_WITHOUT_BARRIER = 64 << 10


class PlannedOperation(Operation):
    """An operation that runs a `Plan`. Subclasses call `make_plan` once they are set up."""

    loop = "native" if native.AVAILABLE else "python"
    can_move_inputs = True

    @abstractmethod
    def build(self, plan: Plan) -> None:
        """Add one step's calls on `inputs` and `outputs` to `plan`."""

    def empty_plan(self) -> Plan:
        return new_plan()

    def add_barrier(self, plan: Plan, world: World) -> None:
        plan.mpi("MPI_Barrier", world.require_mpi("the timing loop"))

    def make_plan(self) -> None:
        """Build the plan that `run` executes."""
        self._plan = self.empty_plan()
        self.build(self._plan)
        self._move_inputs: Callable[[Sequence[Array]], None] | None = None

    def use_inputs(self, arrays: Sequence[Array]) -> None:
        """Point the plan at `arrays`. This is timed in training, so it never rebuilds the plan."""
        if not (isinstance(self._plan, NativePlan) and self.can_move_inputs):
            super().use_inputs(arrays)
            return
        self._move_inputs = self._move_inputs or self._plan.make_rebinder(self.inputs)
        self._move_inputs(arrays)
        self.inputs = list(arrays)

    def run(self) -> None:
        self._plan.run()

    def make_plan_on(self, block: Array) -> Plan:
        """Return a plan that runs the same step on another block of memory."""
        plan, original = self.empty_plan(), (self.inputs, self.outputs)
        self.inputs, self.outputs = (rebase_views(views, self.block, block) for views in original)
        self.build(plan)
        self.inputs, self.outputs = original
        return plan

    def make_step_on(self, blocks: Sequence[Array]) -> Step:
        return chain_calls([self.make_plan_on(block).run for block in blocks])

    def time_calls(self, calls: int, steps: int) -> Array:
        if self.loop != "native":
            return super().time_calls(calls, steps)
        return self.make_native_timer(self.world, calls)(steps)

    def make_native_timer(
        self,
        world: World,
        calls: int,
        add_untimed: Callable[[NativePlan, NativePlan], None] = lambda before, after: None,
        plan: Plan | None = None,
    ) -> Callable[[int], Array]:
        """Return a function that times steps in C, each after a barrier over `world`.

        `add_untimed` adds calls to the two plans that run before and after each step.
        """
        timed, before, after = plan or self._plan, NativePlan(), NativePlan()
        assert isinstance(timed, NativePlan)
        if self.case.size_bytes > _MAX_BYTES_WITHOUT_BARRIER:
            # The check must not slow a rank that is still being timed.
            self.add_barrier(after, world)
        add_untimed(before, after)
        self.add_barrier(before, world)

        def time(steps: int) -> Array:
            world.count_arrival()
            return timed.time(before, after, calls, steps)

        return time
