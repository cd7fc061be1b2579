"""Gloo, on the CPU."""

from functools import partial
from typing import Any

import numpy as np

from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.buffers import moved
from allreduce_bench.backends.pool import HostPool, Pool, Step
from allreduce_bench.backends.torch.base import (
    Call,
    Tensor,
    TorchBackend,
    TorchOperation,
    why_not_sendrecv,
)
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLTOALL, SENDRECV
from allreduce_bench.cases.dtypes import Array, divide, is_fp8
from allreduce_bench.frameworks.torch import load_torch
from allreduce_bench.world import World
from allreduce_bench.world.torch import gloo_refusal, require_reachable_by_gloo


class GlooBackend(TorchBackend):
    memory_factor = 2.0  # its allgather, gather and reduce_scatter go through a copy

    def start(self, world: World) -> None:
        require_reachable_by_gloo(world)
        try:
            self.join_group(world, "gloo")
        except RuntimeError as error:
            raise gloo_refusal(error) from None

    def unsupported(self, case: Case, world: World) -> str | None:
        if case.in_place and case.collective in (ALLTOALL, SENDRECV):
            return f"Gloo has no {case.collective.name} in place"
        if is_fp8(case.dtype):
            return "Gloo has no fp8"
        return why_not_sendrecv(case, world)

    def prepare(self, case: Case, world: World) -> Operation:
        return GlooOperation(case, world, self.group)


class GlooOperation(TorchOperation):
    """A model's tensors are all started before any is waited for, as DDP starts its buckets."""

    is_async = True
    has_avg = False

    def __init__(self, case: Case, world: World, group: Any) -> None:
        super().__init__(case, world, group)
        self._step = self._step_on(self.block)

    def copier(self, source: Tensor, target: Tensor) -> Call:
        # torch's own copy wakes a thread on every core, in every rank.
        as_bytes = (tensor.view(load_torch().uint8).numpy() for tensor in (target, source))
        return partial(np.copyto, *as_bytes)

    def _step_on(self, block: Array) -> Step:
        calls, ranks = self.calls_on(load_torch().from_numpy(block)), self.world.size
        averages = self.case.collective.reduces and self.case.op == "avg"
        totals = moved(self.outputs, self.block, block) if averages else []

        def step() -> None:
            for work in [call() for call in calls]:
                if work is not None:
                    work.wait()
            for total in totals:
                divide(total, ranks)

        return step

    def run(self) -> None:
        self._step()

    def make_pool(self, slots: int) -> Pool:
        return HostPool(slots, self.block.size, self._step_on)

    def close(self) -> None:
        del self._step, self._group  # or the group's threads would outlive the backend
