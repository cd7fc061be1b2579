"""The parts that the torch-gloo and torch-nccl backends share."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np
import torch.distributed as dist
from torch import Tensor

from allreduce_bench.backends.base import Backend, Operation
from allreduce_bench.backends.buffers import rebase_views
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import (
    ALLREDUCE,
    ALLTOALLV,
    BARRIER,
    BROADCAST,
    GATHER,
    REDUCE,
    ROOT,
    SENDRECV,
)
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.devices.arrays import as_integers
from allreduce_bench.world import World

Started: TypeAlias = "dist.Work | list[dist.Work] | None"  # None, unless the call is asynchronous
BoundCall = Callable[[], Started]
_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX", "avg": "AVG"}


class TorchBackend(Backend):
    can_rotate = can_overlap = True
    group: dist.ProcessGroup  # set by `start`

    def missing(self, world: World) -> str | None:
        job = (world.rank, world.size)
        if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != job:
            return "torch's default group has different ranks from the job. Destroy it first"
        return None

    def unsupported(self, case: Case, world: World) -> str | None:
        is_self_send = case.collective is SENDRECV and world.size == 1
        return "torch cannot send from a rank to itself" if is_self_send else None

    def stop(self) -> None:
        dist.destroy_process_group(self.group)
        del self.group


def needs_copy(case: Case) -> bool:
    """Return whether the case is out of place, although torch has its collective only in place."""
    return case.collective in (ALLREDUCE, REDUCE) and not case.in_place


class TorchOperation(Operation):
    is_async = False
    has_avg = True

    def __init__(self, case: Case, world: World, group: dist.ProcessGroup) -> None:
        super().__init__(case, world)
        self._group, self.is_async = group, self.is_async or bool(case.compute)
        self._copies_input = needs_copy(case)
        self._emulates_avg = case.collective.reduces and case.op == "avg" and not self.has_avg
        if case.collective is BROADCAST and world.rank == ROOT:
            self.outputs = self.inputs
        self.note = "; ".join(self._emulation_notes()) or None

    def _emulation_notes(self) -> Iterator[str]:
        if self.case.collective is BROADCAST and not self.case.in_place:
            yield "torch's broadcast has one buffer, so the root copies nothing"
        if self._copies_input:
            yield "with a copy, as torch reduces only in place"
        if self._emulates_avg:
            yield "avg emulated as a sum, then a division"

    @abstractmethod
    def as_tensor(self, array: Array) -> Tensor:
        """Return a tensor that shares the memory and the dtype of one of the buffers."""

    def bind_calls(self, block: Array) -> list[BoundCall]:
        """Return one step's calls on a block that is laid out like the operation's own."""
        if self.case.collective is BARRIER:
            return [partial(dist.barrier, group=self._group, async_op=self.is_async)]
        bind = self._bind_sendrecv if self.case.collective is SENDRECV else self._bind_collective
        sides = (rebase_views(side, self.block, block) for side in (self.inputs, self.outputs))
        calls: list[BoundCall] = []
        for tensor, (source, result) in enumerate(zip(*sides, strict=True)):
            if self._copies_input:  # torch's own copy would wake a thread on every core
                calls.append(partial(np.copyto, as_integers(result), as_integers(source)))
            calls.append(bind(self.as_tensor(source), self.as_tensor(result), tensor))
        return calls

    def _bind_collective(self, source: Tensor, result: Tensor, tensor: int) -> BoundCall:
        """Return the torch.distributed call that runs the case on one tensor."""
        if self.case.collective is ALLTOALLV:
            sent, received = (counts.tolist() for counts in self.counts_by_rank(tensor))
            arguments = result, source, received, sent, self._group, self.is_async
            return partial(dist.all_to_all_single, *arguments)
        op = getattr(dist.ReduceOp, _OPS["sum" if self._emulates_avg else self.case.op])
        # Later releases of torch have new names for these two.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        whole = result if self.case.collective is GATHER else source
        chunks = list(whole.chunk(self.world.size)) if self.world.rank == ROOT else None
        calls: dict[str, Callable[..., dist.Work | None]] = {
            "allreduce": partial(dist.all_reduce, result, op),
            "reduce": partial(dist.reduce, result, ROOT, op),
            "broadcast": partial(dist.broadcast, result, ROOT),
            "allgather": partial(gather, result, source),
            "reduce_scatter": partial(scatter, result, source, op),
            "alltoall": partial(dist.all_to_all_single, result, source),
            "gather": partial(dist.gather, source, chunks, ROOT),
            "scatter": partial(dist.scatter, result, chunks, ROOT),
        }
        return partial(calls[self.case.collective.name], group=self._group, async_op=self.is_async)

    def _bind_sendrecv(self, source: Tensor, result: Tensor, tensor: int) -> BoundCall:
        """Return a call that sends to the next rank, and receives from the previous one."""
        rank, size = self.world.rank, self.world.size
        transfers = [
            dist.P2POp(dist.isend, source, (rank + 1) % size, self._group),
            dist.P2POp(dist.irecv, result, (rank - 1) % size, self._group),
        ]

        start = partial(dist.batch_isend_irecv, transfers)
        return start if self.is_async else lambda: wait_for([start()])


def wait_for(started: Iterable[Started]) -> None:
    """Wait for what some calls returned. On a GPU, it is only the current stream that waits."""
    for works in filter(None, started):
        for work in works if isinstance(works, list) else [works]:
            work.wait()
