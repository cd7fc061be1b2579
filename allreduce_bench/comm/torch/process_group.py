"""A ProcessGroup over a Communicator. Whatever it does not override or take goes to Gloo."""

import atexit
import ctypes
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from allreduce_bench import native
from allreduce_bench.cases.dtypes import Array, DType, choose_dtype, dtype_named
from allreduce_bench.comm.calls import MOVED_DTYPES, REDUCED_DTYPES
from allreduce_bench.comm.communicator import Communicator
from allreduce_bench.comm.peers import TorchPeers
from allreduce_bench.comm.torch.work import WorkQueue, untraced

__all__ = ["NAME", "ProcessGroup", "dist"]

NAME = "allreduce_bench"
Tensor = Any

_OP_NAMES = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
# An op's hash is its number, and the quickest way to that.
_OPS = {hash(getattr(dist.ReduceOp, theirs)): ours for theirs, ours in _OP_NAMES.items()}
_REDUCED, _MOVED = (
    frozenset(getattr(torch, name) for name in names) for names in (REDUCED_DTYPES, MOVED_DTYPES)
)
_ANY_MEMORY: Any = ctypes.c_char * (1 << 62)
_is_profiling = torch.autograd._profiler_enabled
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# Between hosts, a smaller call spends more time in Python than it saves on the link.
_LEAST_BYTES_BETWEEN_HOSTS = 1 << 20


@untraced
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store = store
        # A group that is made again may get the same name, and so the keys that it left.
        store = dist.PrefixStore(str(store.add(f"groups made by {rank}", 1)), store)
        backend = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
        # A group of torch's own: `super()` would hold the GIL, which Gloo's threads need.
        self._gloo = dist.ProcessGroup(store, rank, size)
        for group in (self, self._gloo):
            group._register_backend(torch.device("cpu"), self.BackendType.GLOO, backend)
            group._set_default_backend(self.BackendType.GLOO)
        seconds = timeout.total_seconds()
        peers = TorchPeers(dist.PrefixStore("ours", store), rank, size, seconds)
        self._comm = Communicator(peers, seconds)
        self._is_fast = not self._comm._router.needs_messages
        self._queue = WorkQueue(self._comm._router.wait_in_background)
        atexit.register(self._end)

    def _end(self) -> None:
        """Calls that were never waited for still count, unless an exception is ending this rank."""
        if not hasattr(sys, "last_value"):
            self.shutdown()

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> Any:
        return self._store

    def shutdown(self) -> None:
        self._queue.run(lambda: None)
        self.abort()

    def abort(self) -> None:
        atexit.unregister(self._end)
        self._queue.close()
        self._comm.close()

    def allreduce(self, tensors: Any, opts: Any = None, **short_form: Any) -> Any:
        if short_form or not (op := self._reduction(opts, tensors)) or len(tensors) != 1:
            return self._gloo.allreduce(tensors, *_given(opts), **short_form)
        self._show("allreduce", tensors)
        return self._start(
            partial(self._each, self._comm.allreduce, tensors, tensors, op), tensors, opts
        )

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Any:
        if not (op := self._reduction(opts, tensors)):
            return self._gloo.allreduce_coalesced(tensors, *_given(opts))
        self._show("allreduce", tensors)
        return self._start(
            partial(self._each, self._comm.allreduce, tensors, tensors, op), tensors, opts
        )

    def reduce(self, tensors: Any, opts: Any = None, *rest: Any, **short_form: Any) -> Any:
        if not (op := self._reduction(opts, tensors)) or len(tensors) != 1 or not opts:
            return self._gloo.reduce(tensors, *_given(opts), *rest, **short_form)
        self._show("reduce", tensors)
        job = partial(self._each, self._comm.reduce, tensors, tensors, op, opts.rootRank)
        return self._start(job, tensors, opts)

    def broadcast(self, tensors: Any, opts: Any = None, **short_form: Any) -> Any:
        if not self._moves(tensors) or len(tensors) != 1 or not opts:
            return self._gloo.broadcast(tensors, *_given(opts), **short_form)
        self._show("broadcast", tensors)
        root = opts.rootRank
        job = partial(self._each, lambda _, out: self._comm.broadcast(out, root), tensors, tensors)
        return self._start(job, tensors, opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        is_even = (
            self._moves(inputs)
            and len(inputs) == len(outputs) == 1
            and len(outputs[0]) == self._comm.size
            and all((o.shape, o.dtype) == (inputs[0].shape, inputs[0].dtype) for o in outputs[0])
        )
        if not is_even:
            return self._gloo.allgather(outputs, inputs, *_given(opts))

        def gather_and_deal() -> None:
            whole = inputs[0].new_empty((self._comm.size, *inputs[0].shape))
            self._each(self._comm.allgather, inputs, [whole])
            for output, part in zip(outputs[0], whole, strict=True):
                output.data.copy_(part)

        self._show("allgather", outputs[0])
        return self._start(gather_and_deal, outputs[0], opts)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Any:
        if not self._moves([output, source]):
            return self._gloo._allgather_base(output, source, *_given(opts))
        return self.all_gather_single_coalesced([output], [source], opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        if not self._moves([*outputs, *inputs]):
            return self._one_by_one(self.all_gather_single, outputs, inputs, opts)
        self._show("allgather", outputs)
        return self._start(
            partial(self._each, self._comm.allgather, inputs, outputs), outputs, opts
        )

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Any:
        if not self._reduction(opts, [source, output]):
            return self._gloo._reduce_scatter_base(output, source, *_given(opts))
        return self.reduce_scatter_single_coalesced([output], [source], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        if not (op := self._reduction(opts, [*inputs, *outputs])):
            return self._one_by_one(self.reduce_scatter_single, outputs, inputs, opts)
        self._show("reduce_scatter", inputs)
        job = partial(self._each, self._comm.reduce_scatter, inputs, outputs, op)
        return self._start(job, outputs, opts)

    def all_to_all_single(
        self, output: Tensor, source: Tensor, out_sizes: Any, in_sizes: Any, opts: Any = None
    ) -> Any:
        # Even sizes here do not prove that they are even on every rank.
        if out_sizes or in_sizes or not self._moves([output, source]):
            return self._gloo.alltoall_base(output, source, out_sizes, in_sizes, *_given(opts))
        self._show("alltoall", [source])
        return self._start(
            partial(self._each, self._comm.alltoall, [source], [output]), [output], opts
        )

    def barrier(self, opts: Any = None) -> Any:
        if not self._is_fast:
            self._queue.run(lambda: None)
            return self._gloo.barrier(*_given(opts))
        self._show("barrier", [])
        return self._start(self._comm.barrier, [], opts)

    # Left out, these would go the way of `super()`.
    def reduce_scatter(self, *arguments: Any) -> Any:
        return self._gloo.reduce_scatter(*arguments)

    def send(self, *arguments: Any) -> Any:
        return self._gloo.send(*arguments)

    def recv(self, *arguments: Any) -> Any:
        return self._gloo.recv(*arguments)

    # Their names in earlier releases of torch.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _moves(self, tensors: Any) -> bool:
        """This and `_reduction` rest only on what all ranks have in common."""
        return self._is_fast and _are_plain(tensors, _MOVED)

    def _reduction(self, opts: Any, tensors: Any) -> str | None:
        """Our name for the op, if the call is ours."""
        op = "sum" if opts is None else _OPS.get(hash(getattr(opts, "reduceOp", None)))
        if not (op and _are_plain(tensors, _REDUCED)):
            return None
        if self._is_fast or op == "avg":  # Gloo's float16 mean can overflow, where it has one
            return op
        is_large = tensors[0].nbytes >= _LEAST_BYTES_BETWEEN_HOSTS
        return op if is_large and native.AVAILABLE else None

    def _show(self, collective: str, tensors: Sequence[Tensor]) -> None:
        """Leave a mark in torch's profile, for `replay`. It does not see our own thread."""
        if _is_profiling():
            dtype = str(tensors[0].dtype).removeprefix("torch.") if tensors else "none"
            count = sum(tensor.numel() for tensor in tensors)
            mark = f"{NAME}:{collective} {dtype} {count} {self._comm.size}"
            with torch.profiler.record_function(mark):
                pass

    def _start(self, job: Callable[[], object], tensors: Any, opts: Any) -> Any:
        if getattr(opts, "asyncOp", True):
            return self._queue.start(job, tensors)
        return self._queue.run(job)

    def _one_by_one(self, call: Callable[..., Any], outputs: Any, inputs: Any, opts: Any) -> Any:
        works = [call(output, source, opts) for output, source in zip(outputs, inputs, strict=True)]
        return self._start(lambda: [work.wait() for work in works], outputs, opts)

    def _each(
        self,
        collective: Callable[..., object],
        sources: Sequence[Tensor],
        results: Sequence[Tensor],
        *how: object,
    ) -> None:
        for source, result in zip(sources, results, strict=True):
            # Named, as an array on a tensor does not keep it alive.
            dense = _dense(result)
            sent, out = dense if source is result else _dense(source), _array_on(dense)
            collective(out if source is result else _array_on(sent), *how, out=out)
            if dense is not result:
                result.data.copy_(dense.data)


def _given(opts: Any) -> tuple[Any, ...]:
    return () if opts is None else (opts,)


def _are_plain(tensors: Any, dtypes: frozenset[Any]) -> bool:
    if type(tensors) is not list or not tensors:
        return False
    for tensor in tensors:
        is_dense = type(tensor) in _PLAIN and tensor.is_cpu and tensor.layout is torch.strided
        if not (is_dense and tensor.dtype in dtypes):
            return False
    return True


def _dense(tensor: Tensor) -> Tensor:
    """The tensor, or a copy, whose memory holds just its values in order."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def _array_on(tensor: Tensor) -> Array:
    """Not `tensor.numpy()`, after which FSDP could never resize the tensor's storage."""
    memory = _ANY_MEMORY.from_address(tensor.data_ptr() or 64)  # an empty tensor has no address
    array: Array = np.frombuffer(memory, _numpy_dtype(tensor.dtype), tensor.numel())
    return array


@cache
def _numpy_dtype(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    return dtype_named(choose_dtype(name) if name.startswith("float8") else name)
