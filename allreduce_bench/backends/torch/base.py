"""What the Gloo and NCCL backends share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from allreduce_bench.backends.base import Backend, Operation
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLREDUCE, BARRIER, BROADCAST, REDUCE, ROOT
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import address
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.torch import load_torch
from allreduce_bench.world import World
from allreduce_bench.world.torch import new_process_group

Tensor = Any
Call = Callable[[], Any]

_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX", "avg": "AVG"}
_ONLY_IN_PLACE = (ALLREDUCE, REDUCE, BROADCAST)


class TorchBackend(Backend):
    can_rotate = True

    def missing(self, world: World) -> str | None:
        try:
            dist = load_torch().distributed
        except BadInput as error:
            return str(error)
        job = (world.rank, world.size)
        if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != job:
            return "torch's default group has other ranks than the job. Destroy it first"
        return None

    def join_group(self, world: World, library: str, **options: object) -> None:
        self.dist = load_torch().distributed
        self.group = new_process_group(world, library, **options)

    def stop(self) -> None:
        self.dist.destroy_process_group(self.group)
        del self.group


class TorchOperation(Operation):
    is_async = False
    has_avg = True

    def __init__(self, case: Case, world: World, group: Any) -> None:
        super().__init__(case, world)
        self._torch, self._group = load_torch(), group
        if case.collective is BROADCAST and world.rank == ROOT:
            self.outputs = self.inputs
        self.note = "; ".join(self._departures()) or None

    def _departures(self) -> Iterator[str]:
        case = self.case
        if case.collective is BROADCAST and not case.in_place:
            yield "torch's broadcast has one buffer, so the root copies nothing"
        elif case.collective in _ONLY_IN_PLACE and not case.in_place:
            yield "with a copy, as torch reduces only in place"
        if case.collective.reduces and case.op == "avg" and not self.has_avg:
            yield "avg emulated as a sum, then a division"

    @abstractmethod
    def copier(self, source: Tensor, target: Tensor) -> Call: ...

    def calls_on(self, memory: Tensor) -> list[Call]:
        """One step's, on bytes that are laid out as `block` is. Each returns its work, or None."""
        dist, dtype = self._torch.distributed, getattr(self._torch, self.case.dtype.name)
        if self.case.collective is BARRIER:
            return [self._bound(dist.barrier)]

        def tensor(array: Array) -> Tensor:
            start = address(array) - address(self.block)
            return memory[start : start + array.nbytes].view(dtype)

        calls = []
        for source, result in zip(map(tensor, self.inputs), map(tensor, self.outputs), strict=True):
            if self.case.collective in (ALLREDUCE, REDUCE) and not self.case.in_place:
                calls.append(self.copier(source, result))
            calls.append(getattr(self, f"_{self.case.collective.name}")(dist, source, result))
        return calls

    def _bound(self, function: Callable[..., Any], *arguments: object) -> Call:
        return partial(function, *arguments, group=self._group, async_op=self.is_async)

    @property
    def _op(self) -> Any:
        op = "sum" if self.case.op == "avg" and not self.has_avg else self.case.op
        return getattr(self._torch.distributed.ReduceOp, _OPS[op])

    def _allreduce(self, dist: Any, source: Tensor, result: Tensor) -> Call:
        return self._bound(dist.all_reduce, result, self._op)

    def _reduce(self, dist: Any, source: Tensor, result: Tensor) -> Call:
        return self._bound(dist.reduce, result, ROOT, self._op)

    def _broadcast(self, dist: Any, source: Tensor, result: Tensor) -> Call:
        return self._bound(dist.broadcast, result, ROOT)

    def _allgather(self, dist: Any, source: Tensor, result: Tensor) -> Call:
        function = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return self._bound(function, result, source)

    def _reduce_scatter(self, dist: Any, source: Tensor, result: Tensor) -> Call:
        function = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return self._bound(function, result, source, self._op)

    def _alltoall(self, dist: Any, source: Tensor, result: Tensor) -> Call:
        return self._bound(dist.all_to_all_single, result, source)

    def _gather(self, dist: Any, source: Tensor, result: Tensor) -> Call:
        return self._bound(dist.gather, source, self._roots_chunks(result), ROOT)

    def _scatter(self, dist: Any, source: Tensor, result: Tensor) -> Call:
        return self._bound(dist.scatter, result, self._roots_chunks(source), ROOT)

    def _roots_chunks(self, whole: Tensor) -> list[Tensor] | None:
        return list(whole.chunk(self.world.size)) if self.world.rank == ROOT else None

    def _sendrecv(self, dist: Any, source: Tensor, result: Tensor) -> Call:
        rank, size = self.world.rank, self.world.size
        transfers = [
            dist.P2POp(dist.isend, source, (rank + 1) % size, self._group),
            dist.P2POp(dist.irecv, result, (rank - 1) % size, self._group),
        ]

        def exchange() -> None:
            for work in dist.batch_isend_irecv(transfers):
                work.wait()

        return exchange


def why_not_sendrecv(case: Case, world: World) -> str | None:
    if case.collective.name == "sendrecv" and world.size == 1:
        return "torch cannot send from a rank to itself"
    return None
