"""The horovod backend, which runs Horovod's collectives on TensorFlow tensors."""

from functools import partial

from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.tensorflow import GraphBackend, GraphOperation, TensorFunction
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import REDUCE_SCATTER, ROOT
from allreduce_bench.cases.dtypes import is_integer
from allreduce_bench.frameworks.loading import load_horovod, pin_gpu
from allreduce_bench.world import World
from allreduce_bench.world.gpus import describe_shared_gpu

_OPS = {"sum": "Sum", "avg": "Average", "min": "Min", "max": "Max", "prod": "Product"}
_COLLECTIVES = ("allreduce", "reduce_scatter", "broadcast", "allgather", "alltoall")


class HorovodBackend(GraphBackend):
    def start(self, world: World) -> None:
        self._hvd = world.run_or_fail_all(load_horovod)
        # Without NCCL, Horovod would move GPU tensors through the host.
        on_gpu = pin_gpu(world.gpu_index) and self._hvd.nccl_built()
        self.device = "gpu" if all(world.allgather(on_gpu)) else "cpu"
        if self.device == "gpu":
            self.caveat = describe_shared_gpu(world)
        # Under --gloo the World itself runs on Horovod, and keeps it running.
        self._is_over_mpi = world.launcher.transport != "horovod"
        if self._is_over_mpi:
            self._hvd.init(world.require_mpi("Horovod under this launcher"))

    def unsupported(self, case: Case, world: World) -> str | None:
        collective, dtype = case.collective, case.dtype
        if collective.name not in _COLLECTIVES:
            return f"Horovod has no {collective.name}"
        if dtype.name == "bfloat16":
            return "Horovod has no bfloat16"
        if collective is REDUCE_SCATTER and (dtype.itemsize == 1 or case.op not in ("sum", "avg")):
            return "Horovod's reduce_scatter has only sum and avg, and no 8-bit dtype"
        if collective.reduces and case.op == "avg" and is_integer(dtype):
            return "Horovod averages by a floating-point factor, which is not exact for integers"
        over_mpi = self.device == "cpu" and self._is_over_mpi
        is_not_a_sum = collective.reduces and case.op in ("min", "max", "prod")
        if over_mpi and is_not_a_sum and dtype.name == "float16":
            return "over MPI, Horovod can only sum float16"
        return super().unsupported(case, world)

    def prepare(self, case: Case, world: World) -> Operation:
        hvd = self._hvd
        op = getattr(hvd, _OPS[case.op])
        collectives: dict[str, TensorFunction] = {
            "allreduce": partial(hvd.allreduce, op=op),
            "reduce_scatter": partial(hvd.reducescatter, op=op),
            "broadcast": partial(hvd.broadcast, root_rank=ROOT),
            "allgather": hvd.allgather,
            "alltoall": hvd.alltoall,
        }
        device = f"/{self.device.upper()}:0"
        return GraphOperation(case, world, device, collectives[case.collective.name])

    def stop(self) -> None:
        # If it were left running, its polling thread would slow everything that follows.
        if self._is_over_mpi:
            self._hvd.shutdown()
