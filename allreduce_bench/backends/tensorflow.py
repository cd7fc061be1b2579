"""TensorFlow's own collective ops, the ones under MultiWorkerMirroredStrategy."""

from itertools import count
from typing import Any

from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.graph import GraphBackend, GraphOperation
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, ROOT
from allreduce_bench.frameworks.loading import load_tensorflow
from allreduce_bench.world import World
from allreduce_bench.world.tensorflow_cluster import multi_worker_strategy

_MERGE_OPS = {"sum": "Add", "avg": "Add", "prod": "Mul", "min": "Min", "max": "Max"}
# Far from the keys that TensorFlow hands out to its strategies.
_GROUP_KEY = 1 << 20
_instance_keys = count(1 << 24)


class TensorFlowBackend(GraphBackend):
    """Always on the CPU: on GPUs TensorFlow may swap NCCL for its ring without a word."""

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

        def collective(tensor: Any) -> Any:
            group = {
                "group_size": world.size,
                "group_key": _GROUP_KEY,
                "instance_key": next(_instance_keys),
            }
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
