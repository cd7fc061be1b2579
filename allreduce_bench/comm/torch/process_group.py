"""A ProcessGroup over a Communicator, which passes to Gloo the calls that it does not handle.

Every rank must route a call the same way. So the route depends only on what the ranks of a legal
program share: the collective, dtype, layout, size and op, and facts of the whole group.
"""

import atexit
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C._autograd import _profiler_enabled
from torch.distributed import Work

from allreduce_bench import native
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.communicator import Communicator
from allreduce_bench.comm.peers import TorchPeers
from allreduce_bench.comm.torch import overloads
from allreduce_bench.comm.torch.tensors import (
    MOVED,
    REDUCED,
    are_dense,
    are_fake,
    bind_arrays,
    overwrite,
    raise_if_tracing,
    tensors_in,
)
from allreduce_bench.comm.torch.work import FINISHED, Action, hide_from_dynamo
from allreduce_bench.comm.torch.work_queue import WorkQueue
from allreduce_bench.rendezvous.process import at_rank_exit

NAME = "allreduce_bench"
_OP_NAMES = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
# An op's hash is its number, and the quickest way to read it.
_OPS = {hash(getattr(c10d.ReduceOp, theirs)): ours for theirs, ours in _OP_NAMES.items()}
# Between hosts, a smaller call spends more time in Python than it saves on the link.
_MIN_BYTES_BETWEEN_HOSTS = 1 << 20
_UNSET = timedelta(seconds=-1)  # like any negative timeout
_ReduceOptions = c10d.AllreduceOptions | c10d.ReduceOptions | c10d.ReduceScatterOptions | None


def _gloo_method(name: str) -> Callable[..., Work]:
    return lambda group, *arguments, **named: group._on_gloo(name, *arguments, **named)


@hide_from_dynamo
class ProcessGroup(c10d.ProcessGroup):
    def __init__(self, store: c10d.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]  # the stubs lack this form
        self._store = store
        # A group may get an earlier one's name and keys, so the peers agree on an unused prefix.
        seconds = timeout.total_seconds()
        peers = TorchPeers(c10d.PrefixStore("ours", store), rank, size, seconds)
        store = c10d.PrefixStore("torch", peers.new_store(spans_hosts=True))
        backend = c10d.ProcessGroupGloo(c10d.PrefixStore("gloo", store), rank, size, timeout)
        # Every way of changing a group's timeout changes it here.
        self._gloo_options = backend.options
        # A group of torch's own: `super()` would hold the GIL, which Gloo's threads need.
        self._gloo = c10d.ProcessGroup(store, rank, size)
        for group in (self, self._gloo):
            group._register_backend(torch.device("cpu"), self.BackendType.GLOO, backend)
            group._set_default_backend(self.BackendType.GLOO)
        self._all_have_extension = all(peers.allgather(native.AVAILABLE))
        self._comm = Communicator(peers, seconds)
        self._all_in_shared_memory = not self._comm._router.needs_messages
        self._queue = WorkQueue(self._comm._router.wait_in_background)
        self._exit_handler = at_rank_exit(self.shutdown)  # for calls that were never waited for

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> c10d.Store:
        return self._store

    def shutdown(self) -> None:
        """Finish the queued calls, and then close the group."""
        self._queue.run(lambda: None)
        self.abort()

    def abort(self) -> None:
        # The handler refers to this group, and would keep it and Gloo's threads alive. Those
        # abort the process if they free a tensor while Python is exiting.
        atexit.unregister(self._exit_handler)
        self._exit_handler = lambda: None
        self._queue.close()
        self._comm.close()

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: "c10d.Backend.Options | None" = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        """Return a group of these ranks, or None on the others. torch's needs a store in C++."""
        members = sorted(set(ranks) & set(range(self.size())))
        if not members or len(members) != len(ranks):
            raise ValueError(
                f"cannot split off ranks {ranks}. Give ranks from 0 to {self.size() - 1}, each once"
            )
        if self.rank() not in members:
            return None
        store = c10d.PrefixStore(f"split {group_name} {members}", self._store)
        timeout = timeout or (opts or self._gloo_options)._timeout
        group = ProcessGroup(store, members.index(self.rank()), len(members), timeout)
        name = group_name or f"{self.group_name}:split:{members}"
        group._set_group_name(name)  # type: ignore[arg-type]  # GroupName is not in torch 2.5
        group._set_group_desc(group_desc or f"{self.group_desc}:split")
        return group

    def allreduce(self, *arguments: Any, **named: Any) -> Work:
        tensors, opts = overloads.in_place(c10d.AllreduceOptions, *arguments, **named)
        if len(tensors) != 1 or not (op := self._handled_op(opts, tensors)):
            return self._on_gloo("allreduce", tensors, opts)
        self._mark_profile("allreduce", tensors)
        return self._start(bind_arrays(self._comm.allreduce, tensors, tensors, op), tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: _ReduceOptions = None) -> Work:
        if not (op := self._handled_op(opts, tensors)):
            return self._on_gloo("allreduce_coalesced", tensors, *_optional(opts))
        self._mark_profile("allreduce", tensors)
        return self._start(bind_arrays(self._comm.allreduce, tensors, tensors, op), tensors, opts)

    def reduce(self, *arguments: Any, **named: Any) -> Work:
        tensors, opts = overloads.in_place(c10d.ReduceOptions, *arguments, **named)
        if len(tensors) != 1 or not (op := self._handled_op(opts, tensors)):
            return self._on_gloo("reduce", tensors, opts)
        self._mark_profile("reduce", tensors)
        action = bind_arrays(self._comm.reduce, tensors, tensors, op, opts.rootRank)
        return self._start(action, tensors, opts)

    def broadcast(self, *arguments: Any, **named: Any) -> Work:
        tensors, opts = overloads.in_place(c10d.BroadcastOptions, *arguments, **named)
        if len(tensors) != 1 or not self._can_move(tensors):
            return self._on_gloo("broadcast", tensors, opts)
        self._mark_profile("broadcast", tensors)
        root = opts.rootRank
        action = bind_arrays(lambda _, out: self._comm.broadcast(out, root), tensors, tensors)
        return self._start(action, tensors, opts)

    def allgather(self, *arguments: Any, **named: Any) -> Work:
        outputs, inputs, opts = overloads.allgather(*arguments, **named)
        is_even = (
            self._can_move(inputs)
            and len(inputs) == len(outputs) == 1
            and len(outputs[0]) == self._comm.size
            and all((o.shape, o.dtype) == (inputs[0].shape, inputs[0].dtype) for o in outputs[0])
        )
        if not is_even:
            return self._on_gloo("allgather", outputs, inputs, opts)
        whole = torch.empty(self._comm.size, *inputs[0].shape, dtype=inputs[0].dtype, device="cpu")
        gather = bind_arrays(self._comm.allgather, inputs, [whole])

        def gather_and_copy_out() -> None:
            gather()
            for output, part in zip(outputs[0], whole, strict=True):
                overwrite(output, part)

        self._mark_profile("allgather", outputs[0])
        return self._start(gather_and_copy_out, outputs[0], opts)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: object = None) -> Work:
        if not self._can_move([output, source]):
            return self._on_gloo("_allgather_base", output, source, *_optional(opts))
        return self.all_gather_single_coalesced([output], [source], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: object = None
    ) -> Work:
        if not self._can_move([*outputs, *inputs]):
            return self._call_on_each_pair(self.all_gather_single, outputs, inputs, opts)
        self._mark_profile("allgather", outputs)
        return self._start(bind_arrays(self._comm.allgather, inputs, outputs), outputs, opts)

    def reduce_scatter_single(
        self, output: Tensor, source: Tensor, opts: _ReduceOptions = None
    ) -> Work:
        if not self._handled_op(opts, [source, output]):
            return self._on_gloo("_reduce_scatter_base", output, source, *_optional(opts))
        return self.reduce_scatter_single_coalesced([output], [source], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: _ReduceOptions = None
    ) -> Work:
        if not (op := self._handled_op(opts, [*inputs, *outputs])):
            return self._call_on_each_pair(self.reduce_scatter_single, outputs, inputs, opts)
        self._mark_profile("reduce_scatter", inputs)
        action = bind_arrays(self._comm.reduce_scatter, inputs, outputs, op)
        return self._start(action, outputs, opts)

    def reduce_scatter(self, *arguments: Any, **named: Any) -> Work:
        # Gloo's mean can overflow, so each chunk of a mean is reduced here, to its own rank.
        outputs, inputs, opts = overloads.reduce_scatter(*arguments, **named)
        is_whole = len(outputs) == len(inputs) == 1 and len(inputs[0]) == self._comm.size
        if not is_whole or self._handled_op(opts, [*inputs[0], *outputs]) != "avg":
            return self._on_gloo("reduce_scatter", outputs, inputs, opts)
        self._mark_profile("reduce_scatter", inputs[0])
        actions = []
        for root, chunk in enumerate(inputs[0]):
            results = outputs if root == self.rank() else [chunk]
            actions.append(bind_arrays(self._comm.reduce, [chunk], results, "avg", root))
        return self._start(lambda: [action() for action in actions], outputs, opts)

    def all_to_all_single(  # type: ignore[override]
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *rest: object,
        **named: object,
    ) -> Work:
        opts = overloads.options(c10d.AllToAllOptions, rest, named)
        call = output, input, [*output_split_sizes], [*input_split_sizes], opts
        if not self._can_move([output, input]):
            return self._on_gloo("alltoall_base", *call)
        # A rank's own chunks may be even while those of others are not, so all use alltoallv.
        received, sent = (
            self._elements_by_rank(output, call[2]),
            self._elements_by_rank(input, call[3]),
        )
        if not (sent and received):
            return self._on_gloo("alltoall_base", *call)  # It refuses them, in torch's own words.

        def exchange(source: Array, out: Array) -> None:
            source = source.copy() if np.may_share_memory(source, out) else source
            self._comm.alltoallv(source, sent, received, out)

        self._mark_profile("alltoall", [input], sent, received)
        return self._start(bind_arrays(exchange, [input], [output]), [output], opts)

    def barrier(self, *arguments: Any, **named: Any) -> Work:
        opts = overloads.options(c10d.BarrierOptions, arguments, named)
        if not self._all_in_shared_memory or are_fake([]):
            return self._on_gloo("barrier", opts)
        self._mark_profile("barrier", [])
        return self._start(self._comm.barrier, [], opts)

    allgather_coalesced = _gloo_method("allgather_coalesced")
    alltoall = _gloo_method("alltoall")
    gather = _gloo_method("gather")
    scatter = _gloo_method("scatter")

    # The inherited ones would hold the GIL, as `super()` does.
    def send(self, *arguments: Any) -> Work:
        return self._gloo.send(*arguments)

    def recv(self, *arguments: Any) -> Work:
        return self._gloo.recv(*arguments)

    # Their names in earlier releases of torch.
    _allgather_base: Callable[..., Work] = all_gather_single
    allgather_into_tensor_coalesced: Callable[..., Work] = all_gather_single_coalesced
    _reduce_scatter_base: Callable[..., Work] = reduce_scatter_single
    reduce_scatter_tensor_coalesced: Callable[..., Work] = reduce_scatter_single_coalesced
    alltoall_base: Callable[..., Work] = all_to_all_single

    def _can_move(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether we handle a collective that only moves these tensors' data."""
        return self._all_in_shared_memory and are_dense(tensors, MOVED)

    def _handled_op(self, opts: _ReduceOptions, tensors: Sequence[Tensor]) -> str | None:
        """Return our name for the op if we handle this reduction, or None if Gloo does."""
        op = "sum" if opts is None else _OPS.get(hash(opts.reduceOp))
        if not (op and are_dense(tensors, REDUCED)):
            return None
        if self._all_in_shared_memory or op == "avg":
            return op  # Gloo's float16 mean can overflow, where it has one
        is_large = tensors[0].nbytes >= _MIN_BYTES_BETWEEN_HOSTS
        return op if is_large and self._all_have_extension else None

    def _elements_by_rank(self, tensor: Tensor, split_sizes: list[int]) -> list[int] | None:
        """Return the elements in each rank's chunk, or None if the splits do not fit the tensor."""
        ranks, (rows, *rest) = self._comm.size, tensor.shape or (-1,)
        splits = split_sizes or [rows // ranks] * ranks
        fits = len(splits) == ranks and sum(splits) == rows and min(splits) >= 0
        return [split * math.prod(rest) for split in splits] if fits else None

    def _mark_profile(self, collective: str, tensors: Sequence[Tensor], *splits: list[int]) -> None:
        """Record the call for `replay` in torch's profiler, which cannot see our own thread."""
        if _profiler_enabled():
            dtype = str(tensors[0].dtype).removeprefix("torch.") if tensors else "none"
            count = sum(tensor.numel() for tensor in tensors)
            mark = f"{NAME}:{collective} {dtype} {count} {self._comm.size}"
            mark += "".join(f" {','.join(map(str, own))}" for own in splits)
            with torch.profiler.record_function(mark):
                pass

    def _start(self, action: Action, result: object, opts: object) -> Work:
        """Queue one of our own calls if it is async, or else run it."""
        raise_if_tracing()
        if getattr(opts, "asyncOp", True):
            return self._queue.start(self._with_timeout(action, opts), result)
        return self._queue.run(self._with_timeout(action, opts))

    def _with_timeout(self, action: Action, opts: object) -> Action:
        """Return the action under its call's timeout, or the group's if that is not set."""
        seconds = getattr(opts, "timeout", _UNSET).total_seconds()
        if seconds < 0:
            seconds = self._gloo_options._timeout.total_seconds()

        def timed_action() -> None:
            self._comm._router.monitor.set_timeout(seconds)
            action()

        return timed_action

    def _on_gloo(self, name: str, *arguments: Any, **named: Any) -> Work:
        """Pass a call to Gloo, in the queue's order. Outputs come first, and options last."""
        call: Callable[[], Work] = partial(getattr(self._gloo, name), *arguments, **named)
        given = [*arguments, *named.values()]
        if are_fake(tensors_in(given)):
            return call()
        raise_if_tracing()

        def submit() -> Action:
            return call().wait

        if getattr(given[-1], "asyncOp", True):
            return self._queue.start_on_gloo(submit, tensors_in(given[0]))
        return self._queue.run(lambda: submit()())

    def _call_on_each_pair(
        self, call: Callable[..., Work], outputs: list[Tensor], inputs: list[Tensor], opts: object
    ) -> Work:
        works = [call(output, source, opts) for output, source in zip(outputs, inputs, strict=True)]
        if are_fake(outputs):
            return FINISHED
        return self._start(lambda: [work.wait() for work in works], outputs, opts)


def _optional(opts: object) -> tuple[object, ...]:
    return () if opts is None else (opts,)
