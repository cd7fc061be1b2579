"""Sums through a backend's own operations, so that training uses the code that is benchmarked."""

from concurrent.futures import Future, ThreadPoolExecutor

from allreduce_bench.backends.base import Backend, InsufficientMemory, Operation
from allreduce_bench.backends.staged import with_host_arrays
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.world import SharedRefusal, World
from model_bench.keras.exchange.base import TwoGraphExchange, send_when_ready
from model_bench.keras.replica import Replica
from model_bench.keras.runtime import Tensor, flat_view, tensor_view


class HostExchange(TwoGraphExchange):
    """The backend reads TensorFlow's gradients in place, and TensorFlow reads its sums in place."""

    def __init__(self, replica: Replica, dtype: str, fusion: Fusion, backend: Backend) -> None:
        super().__init__(replica, dtype, fusion)
        self._backend = backend

    def cases(self) -> list[Case]:
        """Return a case for each operation. Together they hold all the buckets."""
        return [Case(tuple(self.counts), dtype=self.dtype)]

    def connect(self, world: World) -> None:
        self._backend.start(world)
        prepared = (prepare_operation(self._backend, case, world) for case in self.cases())
        self.operations = list(map(with_host_arrays, prepared))

    def output_tensors(self) -> list[Tensor]:
        """Return new views of the sums. TensorFlow would reuse an old view's copy on a GPU."""
        return [tensor_view(output) for op in self.operations for output in op.outputs]

    def disconnect(self) -> None:
        for operation in self.operations:
            operation.close()
        self._backend.stop()

    def sum(self, packed: list[Tensor]) -> list[Tensor]:
        run_on_tensors(self.operations[0], packed)
        return self.output_tensors()


class OverlappedExchange(HostExchange):
    """Sends each bucket from another thread while the backward pass computes the next."""

    note = "overlapped"

    def cases(self) -> list[Case]:
        return [Case((count,), dtype=self.dtype, in_background=True) for count in self.counts]

    def connect(self, world: World) -> None:
        super().connect(world)
        self._sender = ThreadPoolExecutor(1)
        self._sending: list[Future[None]] = []

    def disconnect(self) -> None:
        self._sender.shutdown()
        super().disconnect()

    def start_sums(self, packed: list[Tensor]) -> list[Tensor]:
        return send_when_ready(packed, self._send)

    def _send(self, index: int, bucket: Tensor) -> None:
        self._sending.append(self._sender.submit(run_on_tensors, self.operations[index], [bucket]))

    def sum(self, packed: list[Tensor]) -> list[Tensor]:
        while self._sending:
            self._sending.pop().result()
        return self.output_tensors()


def prepare_operation(backend: Backend, case: Case, world: World) -> Operation:
    try:
        return backend.prepare(case, world)
    except InsufficientMemory as shortfall:
        raise SharedRefusal(f"the gradients' buffer {shortfall}. Choose a smaller model") from None


def run_on_tensors(operation: Operation, tensors: list[Tensor]) -> None:
    operation.use_inputs([flat_view(tensor) for tensor in tensors])
    operation.write()
    operation.run()
    operation.read()
