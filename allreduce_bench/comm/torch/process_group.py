"""A ProcessGroup over a Communicator, which passes to Gloo the calls that it does not take.

Every rank must send a call the same way. So the way depends only on what the ranks of a legal
program share: the collective, dtype, layout, size and op, and facts of the whole group.
"""

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from allreduce_bench import native
from allreduce_bench.comm.communicator import Communicator
from allreduce_bench.comm.peers import TorchPeers
from allreduce_bench.comm.torch import overloads
from allreduce_bench.comm.torch.tensors import (
    MOVED,
    REDUCED,
    Tensor,
    are_dense,
    are_fake,
    job_on_arrays,
    overwrite,
    refuse_tracing,
    tensors_in,
)
from allreduce_bench.comm.torch.work import FINISHED, Job, untraced
from allreduce_bench.comm.torch.work_queue import WorkQueue

__all__ = ["NAME", "ProcessGroup", "dist"]

NAME = "allreduce_bench"

_OP_NAMES = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
# An op's hash is its number, and the quickest way to that.
_OPS = {hash(getattr(dist.ReduceOp, theirs)): ours for theirs, ours in _OP_NAMES.items()}
_is_profiling = torch.autograd._profiler_enabled
# Between hosts, a smaller call spends more time in Python than it saves on the link.
_LEAST_BYTES_BETWEEN_HOSTS = 1 << 20


def _always_on_gloo(name: str) -> Callable[..., Any]:
    def collective(self: "ProcessGroup", *arguments: Any, **named: Any) -> Any:
        return self._on_gloo(name, *arguments, **named)

    return collective


@untraced
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store = store
        # A group that is made again may get the same name, and so the keys that it left.
        # The peers agree on a part of the store that nobody has used.
        seconds = timeout.total_seconds()
        peers = TorchPeers(dist.PrefixStore("ours", store), rank, size, seconds)
        store = dist.PrefixStore("torch", peers.new_store(spans_hosts=True))
        backend = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
        # Every way of changing a group's timeout changes it here.
        self._gloo_options = backend.options
        # A group of torch's own: `super()` would hold the GIL, which Gloo's threads need.
        self._gloo = dist.ProcessGroup(store, rank, size)
        for group in (self, self._gloo):
            group._register_backend(torch.device("cpu"), self.BackendType.GLOO, backend)
            group._set_default_backend(self.BackendType.GLOO)
        self._all_have_extension = all(peers.allgather(native.AVAILABLE))
        self._comm = Communicator(peers, seconds)
        self._is_fast = not self._comm._router.needs_messages
        self._queue = WorkQueue(self._comm._router.wait_in_background)
        atexit.register(self._end, os.getpid())

    def _end(self, pid: int) -> None:
        """Calls that were never waited for still count, unless an exception is ending this rank."""
        if os.getpid() == pid and not hasattr(sys, "last_value"):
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

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "ProcessGroup | None":
        """Return a group of these ranks, or None on the others. torch's needs a store in C++."""
        members = sorted(set(ranks) & set(range(self.size())))
        if not members or len(members) != len(ranks):
            raise ValueError(
                f"cannot split off ranks {ranks}. Give ranks from 0 to {self.size() - 1}, each once"
            )
        if self.rank() not in members:
            return None
        store = dist.PrefixStore(f"split {group_name} {members}", self._store)
        timeout = timeout or (opts or self._gloo_options)._timeout
        group = ProcessGroup(store, members.index(self.rank()), len(members), timeout)
        group._set_group_name(group_name or f"{self.group_name}:split:{members}")
        group._set_group_desc(group_desc or f"{self.group_desc}:split")
        return group

    def allreduce(self, *arguments: Any, **named: Any) -> Any:
        tensors, opts = overloads.allreduce(*arguments, **named)
        if len(tensors) != 1 or not (op := self._reduction(opts, tensors)):
            return self._on_gloo("allreduce", tensors, opts)
        self._show("allreduce", tensors)
        return self._start(job_on_arrays(self._comm.allreduce, tensors, tensors, op), tensors, opts)

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Any:
        if not (op := self._reduction(opts, tensors)):
            return self._on_gloo("allreduce_coalesced", tensors, *_given(opts))
        self._show("allreduce", tensors)
        return self._start(job_on_arrays(self._comm.allreduce, tensors, tensors, op), tensors, opts)

    def reduce(self, *arguments: Any, **named: Any) -> Any:
        tensors, opts = overloads.reduce(*arguments, **named)
        if len(tensors) != 1 or not (op := self._reduction(opts, tensors)):
            return self._on_gloo("reduce", tensors, opts)
        self._show("reduce", tensors)
        job = job_on_arrays(self._comm.reduce, tensors, tensors, op, opts.rootRank)
        return self._start(job, tensors, opts)

    def broadcast(self, *arguments: Any, **named: Any) -> Any:
        tensors, opts = overloads.broadcast(*arguments, **named)
        if len(tensors) != 1 or not self._moves(tensors):
            return self._on_gloo("broadcast", tensors, opts)
        self._show("broadcast", tensors)
        root = opts.rootRank
        job = job_on_arrays(lambda _, out: self._comm.broadcast(out, root), tensors, tensors)
        return self._start(job, tensors, opts)

    def allgather(self, *arguments: Any, **named: Any) -> Any:
        outputs, inputs, opts = overloads.allgather(*arguments, **named)
        is_even = (
            self._moves(inputs)
            and len(inputs) == len(outputs) == 1
            and len(outputs[0]) == self._comm.size
            and all((o.shape, o.dtype) == (inputs[0].shape, inputs[0].dtype) for o in outputs[0])
        )
        if not is_even:
            return self._on_gloo("allgather", outputs, inputs, opts)
        shape = (self._comm.size, *inputs[0].shape)
        whole = torch.empty(shape, dtype=inputs[0].dtype, device="cpu")
        gather = job_on_arrays(self._comm.allgather, inputs, [whole])

        def gather_and_deal() -> None:
            gather()
            for output, part in zip(outputs[0], whole, strict=True):
                overwrite(output, part)

        self._show("allgather", outputs[0])
        return self._start(gather_and_deal, outputs[0], opts)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Any:
        if not self._moves([output, source]):
            return self._on_gloo("_allgather_base", output, source, *_given(opts))
        return self.all_gather_single_coalesced([output], [source], opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        if not self._moves([*outputs, *inputs]):
            return self._one_by_one(self.all_gather_single, outputs, inputs, opts)
        self._show("allgather", outputs)
        return self._start(job_on_arrays(self._comm.allgather, inputs, outputs), outputs, opts)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Any:
        if not self._reduction(opts, [source, output]):
            return self._on_gloo("_reduce_scatter_base", output, source, *_given(opts))
        return self.reduce_scatter_single_coalesced([output], [source], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        if not (op := self._reduction(opts, [*inputs, *outputs])):
            return self._one_by_one(self.reduce_scatter_single, outputs, inputs, opts)
        self._show("reduce_scatter", inputs)
        job = job_on_arrays(self._comm.reduce_scatter, inputs, outputs, op)
        return self._start(job, outputs, opts)

    def reduce_scatter(self, *arguments: Any, **named: Any) -> Any:
        """Gloo's mean can overflow, so each chunk of a mean is reduced here, to its own rank."""
        outputs, inputs, opts = overloads.reduce_scatter(*arguments, **named)
        is_whole = len(outputs) == len(inputs) == 1 and len(inputs[0]) == self._comm.size
        if not is_whole or self._reduction(opts, [*inputs[0], *outputs]) != "avg":
            return self._on_gloo("reduce_scatter", outputs, inputs, opts)
        self._show("reduce_scatter", inputs[0])
        jobs = [
            job_on_arrays(
                self._comm.reduce, [chunk], outputs if root == self.rank() else [chunk], "avg", root
            )
            for root, chunk in enumerate(inputs[0])
        ]
        return self._start(lambda: [job() for job in jobs], outputs, opts)

    def all_to_all_single(self, *arguments: Any, **named: Any) -> Any:
        """A rank's own chunks may be even while those of others are not, so the ranks compare."""
        call = overloads.all_to_all_single(*arguments, **named)
        output, source, out_sizes, in_sizes, opts = call
        if not self._moves([output, source]):
            return self._on_gloo("alltoall_base", *call)
        if not (self._is_even(output, out_sizes) and self._is_even(source, in_sizes)):
            tell = self._timed(partial(self._are_all_even, False), opts)
            return self._on_gloo("alltoall_base", *call, before_waiting=tell)
        exchange = job_on_arrays(self._comm.alltoall, [source], [output])

        def compare_and_exchange() -> None:
            if self._are_all_even(True):
                exchange()
            else:
                self._gloo.alltoall_base(*call).wait()

        self._show("alltoall", [source])
        return self._start(compare_and_exchange, [output], opts, may_call_gloo=True)

    def barrier(self, *arguments: Any, **named: Any) -> Any:
        opts = overloads.barrier(*arguments, **named)
        if not self._is_fast or are_fake([]):
            return self._on_gloo("barrier", opts)
        self._show("barrier", [])
        return self._start(self._comm.barrier, [], opts)

    allgather_coalesced = _always_on_gloo("allgather_coalesced")
    alltoall = _always_on_gloo("alltoall")
    gather = _always_on_gloo("gather")
    scatter = _always_on_gloo("scatter")

    # Left out, these would go the way of `super()`.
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

    def _moves(self, tensors: Sequence[Tensor]) -> bool:
        return self._is_fast and are_dense(tensors, MOVED)

    def _reduction(self, opts: Any, tensors: Sequence[Tensor]) -> str | None:
        """Our name for the op, if the call is ours."""
        op = "sum" if opts is None else _OPS.get(hash(opts.reduceOp))
        if not (op and are_dense(tensors, REDUCED)):
            return None
        if self._is_fast or op == "avg":  # Gloo's float16 mean can overflow, where it has one
            return op
        is_large = tensors[0].nbytes >= _LEAST_BYTES_BETWEEN_HOSTS
        return op if is_large and self._all_have_extension else None

    def _is_even(self, tensor: Tensor, split_sizes: list[int]) -> bool:
        ranks = self._comm.size
        return not split_sizes or split_sizes == [len(tensor) / ranks] * ranks

    def _are_all_even(self, is_even: bool) -> bool:
        return bool(self._comm.alltoall(np.full(self._comm.size, is_even)).all())

    def _show(self, collective: str, tensors: Sequence[Tensor]) -> None:
        """Leave a mark in torch's profile, for `replay`. It does not see our own thread."""
        if _is_profiling():
            dtype = str(tensors[0].dtype).removeprefix("torch.") if tensors else "none"
            count = sum(tensor.numel() for tensor in tensors)
            mark = f"{NAME}:{collective} {dtype} {count} {self._comm.size}"
            with torch.profiler.record_function(mark):
                pass

    def _start(self, job: Job, result: object, opts: Any, may_call_gloo: bool = False) -> Any:
        refuse_tracing()
        if getattr(opts, "asyncOp", True):
            return self._queue.start(self._timed(job, opts), result, may_call_gloo)
        return self._queue.run(self._timed(job, opts))

    def _timed(self, job: Job, opts: Any) -> Job:
        """Give the job its call's timeout, or else the group's. One that is not set is negative."""
        seconds = opts.timeout.total_seconds() if opts else -1
        if seconds < 0:
            seconds = self._gloo_options._timeout.total_seconds()

        def timed_job() -> None:
            self._comm._router.watch.set_timeout(seconds)
            job()

        return timed_job

    def _on_gloo(
        self, name: str, *arguments: Any, before_waiting: Job = lambda: None, **named: Any
    ) -> Any:
        """Every collective of torch's takes its outputs first, and its options last."""
        call = partial(getattr(self._gloo, name), *arguments, **named)
        given = [*arguments, *named.values()]
        if are_fake(tensors_in(given)):
            return call()
        refuse_tracing()

        def hand_over() -> Job:
            work = call()
            return lambda: (before_waiting(), work.wait())

        if getattr(given[-1], "asyncOp", True):
            return self._queue.start_on_gloo(hand_over, tensors_in(given[0]))
        return self._queue.run(lambda: hand_over()())

    def _one_by_one(self, call: Callable[..., Any], outputs: Any, inputs: Any, opts: Any) -> Any:
        works = [call(output, source, opts) for output, source in zip(outputs, inputs, strict=True)]
        if are_fake(outputs):
            return FINISHED
        return self._start(lambda: [work.wait() for work in works], outputs, opts)


def _given(opts: Any) -> tuple[Any, ...]:
    return () if opts is None else (opts,)
