"""Backends that run inside a TensorFlow graph: their base classes, and the tensorflow backend."""

from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING

from allreduce_bench.backends.base import Backend, Operation
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, ROOT
from allreduce_bench.cases.dtypes import is_fp8
from allreduce_bench.frameworks.loading import load_tensorflow, wait_for_local_devices
from allreduce_bench.world import World
from allreduce_bench.world.framework_groups import multi_worker_strategy

if TYPE_CHECKING:
    from tensorflow import Tensor

TensorFunction = Callable[["Tensor"], "Tensor"]
_MERGE_OPS = {"sum": "Add", "avg": "Add", "prod": "Mul", "min": "Min", "max": "Max"}
# These are far from the keys that TensorFlow hands out to its strategies.
_GROUP_KEY = 1 << 20
_instance_keys = count(1 << 24)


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
    """An operation that applies `collective` to one variable per tensor, in one `tf.function`."""

    def __init__(self, case: Case, world: World, device: str, collective: TensorFunction) -> None:
        super().__init__(case, world)
        tf = load_tensorflow()
        self._wait: Callable[[], None] = wait_for_local_devices if "GPU" in device else lambda: None
        self._results: list[Tensor] = []
        with tf.device(device):
            self._variables = [tf.Variable(values) for values in self.inputs]

        def step() -> "list[Tensor]":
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


class TensorFlowBackend(GraphBackend):
    """The collective ops under MultiWorkerMirroredStrategy.

    They always run on the CPU, since on GPUs TensorFlow may silently replace NCCL with its ring.
    """

    def start(self, world: World) -> None:
        multi_worker_strategy(world)

    def unsupported(self, case: Case, world: World) -> str | None:
        if case.collective not in (ALLREDUCE, BROADCAST, ALLGATHER, ALLTOALL):
            return f"TensorFlow has no {case.collective.name} on the CPU"
        if case.dtype.name in ("int8", "uint8"):
            return f"TensorFlow's collectives have no {case.dtype.name}"
        if case.dtype.name == "bfloat16" and case.collective in (BROADCAST, ALLGATHER):
            return f"TensorFlow's {case.collective.name} has no bfloat16"
        if world.size == 1:
            return "TensorFlow's collectives need two ranks or more"
        return super().unsupported(case, world)

    def prepare(self, case: Case, world: World) -> Operation:
        ops = load_tensorflow().raw_ops

        def collective(tensor: "Tensor") -> "Tensor":
            key = next(_instance_keys)
            group = {"group_size": world.size, "group_key": _GROUP_KEY, "instance_key": key}
            if case.collective is ALLREDUCE:
                merge_op, final_op = _MERGE_OPS[case.op], "Div" if case.op == "avg" else "Id"
                return ops.CollectiveReduceV2(
                    input=tensor, ordering_token=[], merge_op=merge_op, final_op=final_op, **group
                )
            if case.collective is ALLGATHER:
                return ops.CollectiveGatherV2(input=tensor, ordering_token=[], **group)
            if case.collective is ALLTOALL:
                chunks = ops.Reshape(tensor=tensor, shape=[world.size, -1])
                swapped = ops.CollectiveAllToAllV2(input=chunks, ordering_token=[], **group)
                return ops.Reshape(tensor=swapped, shape=[-1])
            if world.rank == ROOT:
                return ops.CollectiveBcastSendV2(input=tensor, **group)
            return ops.CollectiveBcastRecvV2(shape=list(tensor.shape), T=tensor.dtype, **group)

        device = f"/job:worker/replica:0/task:{world.rank}/device:CPU:0"
        return GraphOperation(case, world, device, collective)
