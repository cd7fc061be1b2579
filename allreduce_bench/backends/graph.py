"""What the backends that run inside a TensorFlow graph share."""

from collections.abc import Callable
from typing import Any

from allreduce_bench.backends.base import Backend, Operation
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import is_fp8
from allreduce_bench.frameworks.loading import load_tensorflow, wait_for_local_devices
from allreduce_bench.world import World


class GraphBackend(Backend):
    memory_factor = 3.0  # host arrays, TensorFlow's copies, and the library's scratch

    def unsupported(self, case: Case, world: World) -> str | None:
        if case.in_place:
            return "TensorFlow's tensors cannot be changed in place"
        if is_fp8(case.dtype):
            return "its collectives have no fp8"
        if case.largest_count >= 1 << 31:
            return "it cannot count 2^31 elements or more"
        return None


class GraphOperation(Operation):
    """Applies `collective` to a variable per tensor, all in one `tf.function`."""

    def __init__(
        self, case: Case, world: World, device: str, collective: Callable[[Any], Any]
    ) -> None:
        super().__init__(case, world)
        tf = load_tensorflow()
        self._wait: Callable[[], None] = wait_for_local_devices if "GPU" in device else lambda: None
        self._results: list[Any] = []
        with tf.device(device):
            self._variables = [tf.Variable(values) for values in self.inputs]

        def step() -> list[Any]:
            with tf.device(device):
                return [collective(variable.value()) for variable in self._variables]

        self._step = tf.function(step, autograph=False).get_concrete_function()

    def write(self) -> None:
        self._results = []
        for variable, values in zip(self._variables, self.inputs, strict=True):
            variable.assign(values)

    def run(self) -> None:
        self._results = self._step()
        self._wait()

    def read(self) -> None:
        for output, result in zip(self.outputs, self._results, strict=True):
            output[:] = result.numpy()

    def close(self) -> None:
        # The graph refers back to this object, so its buffers would wait for a full collection.
        self._variables.clear()
        self._results, self.inputs, self.outputs = [], [], []
        del self._step, self.block
