"""The torch-gloo backend, which runs on the CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.buffers import Step, chain_calls, rebase_views
from allreduce_bench.backends.torch.base import Started, TorchBackend, TorchOperation, wait_for
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLTOALL, SENDRECV
from allreduce_bench.cases.dtypes import Array, divide, is_fp8
from allreduce_bench.devices.arrays import as_integers
from allreduce_bench.rendezvous.gloo import gloo_connection_error
from allreduce_bench.world import World
from allreduce_bench.world.framework_groups import new_process_group, require_reachable_by_gloo


class GlooBackend(TorchBackend):
    memory_factor = 2.0  # its allgather, gather and reduce_scatter go through a copy

    def start(self, world: World) -> None:
        require_reachable_by_gloo(world)
        try:
            self.group = new_process_group(world, "gloo")
        except RuntimeError as error:
            raise gloo_connection_error(error) from None

    def unsupported(self, case: Case, world: World) -> str | None:
        if case.in_place and case.collective in (ALLTOALL, SENDRECV):
            return f"Gloo has no {case.collective.name} in place"
        if is_fp8(case.dtype):
            return "Gloo has no fp8"
        return super().unsupported(case, world)

    def prepare(self, case: Case, world: World) -> Operation:
        return GlooOperation(case, world, self.group)


class GlooOperation(TorchOperation):
    """An operation that starts all tensors before it waits for any, as DDP does with buckets."""

    is_async = True
    has_avg = False

    def __init__(self, case: Case, world: World, group: ProcessGroup) -> None:
        super().__init__(case, world, group)
        self._calls = self.bind_calls(self.block)

    def as_tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(as_integers(array)).view(getattr(torch, array.dtype.name))

    def start(self) -> None:
        self._started = [call() for call in self._calls]

    def wait(self) -> None:
        self._finish(self._started, self.outputs)

    def _finish(self, started: Sequence[Started], outputs: Sequence[Array]) -> None:
        wait_for(started)
        for total in outputs if self._emulates_avg else ():
            divide(total, self.world.size)

    def run(self) -> None:
        self._finish([call() for call in self._calls], self.outputs)

    def _make_step_on(self, block: Array) -> Step:
        calls, outputs = self.bind_calls(block), rebase_views(self.outputs, self.block, block)
        return lambda: self._finish([call() for call in calls], outputs)

    def make_step_on(self, blocks: Sequence[Array]) -> Step:
        return chain_calls([self._make_step_on(block) for block in blocks])

    def close(self) -> None:
        self._started = []
        del self._calls, self._group  # or the group's threads would outlive the backend
