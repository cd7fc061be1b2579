"""Sums through a Backend's own Operation, so that what is measured is what trains."""

from allreduce_bench.backends.base import Backend, NoRoom, Operation
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.world import SharedRefusal, World
from model_bench.keras.exchange.base import BetweenGraphs
from model_bench.keras.framework import Tensor, flat_view, tensor_on
from model_bench.keras.replica import Replica


class HostExchange(BetweenGraphs):
    """The backend reads TensorFlow's gradients where they lie, and TensorFlow reads its sums."""

    def __init__(self, replica: Replica, dtype: str, fusion: Fusion, backend: Backend) -> None:
        super().__init__(replica, dtype, fusion)
        self._backend = backend

    def cases(self) -> list[Case]:
        """One for each operation, which together hold the buckets."""
        return [Case(tuple(self.counts), dtype=self.dtype)]

    def connect(self, world: World) -> None:
        self._backend.start(world)
        self.operations = [prepared(self._backend, case, world) for case in self.cases()]

    def sums(self) -> list[Tensor]:
        """Made anew each step: TensorFlow keeps its first copy of a tensor on another device."""
        return [tensor_on(output) for operation in self.operations for output in operation.outputs]

    def disconnect(self) -> None:
        for operation in self.operations:
            operation.close()
        self._backend.stop()

    def sum(self, packed: list[Tensor]) -> list[Tensor]:
        run_on(self.operations[0], packed)
        return self.sums()


def prepared(backend: Backend, case: Case, world: World) -> Operation:
    try:
        return backend.prepare(case, world)
    except NoRoom as shortfall:
        raise SharedRefusal(f"the gradients' buffer {shortfall}. Choose a smaller model") from None


def run_on(operation: Operation, tensors: list[Tensor]) -> None:
    operation.use_inputs([flat_view(tensor) for tensor in tensors])
    operation.write()
    operation.run()
    operation.read()
