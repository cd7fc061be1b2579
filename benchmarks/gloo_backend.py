"""PyTorch's Gloo as a backend, so that it is timed and checked like the others. One host only."""

import tempfile

import torch
import torch.distributed as dist

from allreduce_bench import Backend, Operation


class GlooOperation(Operation):
    def __init__(self, case, world):
        super().__init__(case, world)
        self.tensors = [torch.from_numpy(values) for values in self.inputs]

    def run(self):
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in self.tensors]:
            work.wait()


class Gloo(Backend):
    def start(self, world):
        self.folder = tempfile.TemporaryDirectory()
        store = f"file://{world.broadcast(self.folder.name)}/store"
        dist.init_process_group("gloo", store, rank=world.rank, world_size=world.size)

    def unsupported(self, case, world):
        if not case.in_place or case.collective.name != "allreduce" or case.op != "sum":
            return "only allreduce, sum, in place"
        return None

    def prepare(self, case, world):
        return GlooOperation(case, world)

    def stop(self):
        dist.destroy_process_group()
