"""An operation whose step is a plan."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

from allreduce_bench import native
from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.plan import NativePlan, Plan, new_plan
from allreduce_bench.cases.dtypes import Array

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

    def time_calls(self, calls: int, steps: int) -> Array:
        if not isinstance(self._plan, NativePlan):
            return super().time_calls(calls, steps)
        before, after = self.plans_between_steps()
        return self.time_between(before, after, calls, steps)

    def plans_between_steps(
        self, add: Callable[[NativePlan, NativePlan], None] = lambda before, after: None
    ) -> tuple[NativePlan, NativePlan]:
        """What runs before each timed step and after it: `add`'s calls, with the barriers."""
        before, after = NativePlan(self.case), NativePlan(self.case)
        comm = self.world.require_mpi("the timing loop")
        if self.case.size_bytes > _LIGHT_CHECK_BYTES:
            after.mpi("MPI_Barrier", comm)  # what follows must not slow a rank that is still timed
        add(before, after)
        before.mpi("MPI_Barrier", comm)
        return before, after

    def time_between(self, before: NativePlan, after: NativePlan, calls: int, steps: int) -> Array:
        assert isinstance(self._plan, NativePlan)
        self.world.arrive()
        return self._plan.time(before, after, calls, steps)
