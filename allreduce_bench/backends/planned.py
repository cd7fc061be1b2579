"""An operation whose step is a plan."""

from abc import abstractmethod
from collections.abc import Sequence

from allreduce_bench import native
from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.buffers import address
from allreduce_bench.backends.plan import NativePlan, Plan, new_plan
from allreduce_bench.cases.dtypes import Array


class PlannedOperation(Operation):
    """Subclasses call `replan` once they are set up."""

    loop = "native" if native.AVAILABLE else "python"

    @abstractmethod
    def build(self, plan: Plan) -> None:
        """Add one step's calls on `inputs` and `outputs`."""

    def replan(self) -> None:
        self._plan = new_plan(self.case)
        self.build(self._plan)

    def use_inputs(self, arrays: Sequence[Array]) -> None:
        moved = [*map(address, arrays)] != [*map(address, self.inputs)]
        self.inputs = list(arrays)
        if moved:
            self.replan()

    def run(self) -> None:
        self._plan.run()

    def time_calls(self, calls: int, steps: int) -> Array:
        if not isinstance(self._plan, NativePlan):
            return super().time_calls(calls, steps)
        barrier = NativePlan(self.case)
        barrier.mpi("MPI_Barrier", self.world.require_mpi("the timing loop"))
        self.world.arrive()
        return self._plan.time(barrier, calls, steps)
