"""Turning each overload of a torch collective into its long form: lists of tensors, and options.

Ranks may use different overloads for one call. In the long form the options come right after the
tensors, so they arrive here as the short form's `op`, `root` or `timeout`.
"""

from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from allreduce_bench.comm.torch.tensors import Tensor


def allreduce(
    tensors: Any = None,
    op: Any = None,
    timeout: Any = None,
    *,
    tensor: Any = None,
    opts: Any = None,
) -> tuple[list[Tensor], Any]:
    opts = _options(c10d.AllreduceOptions, opts or op, reduceOp=op, timeout=timeout)
    return _listed(tensors, tensor), opts


def reduce(
    tensors: Any = None,
    root: Any = None,
    op: Any = None,
    timeout: Any = None,
    *,
    tensor: Any = None,
    opts: Any = None,
) -> tuple[list[Tensor], Any]:
    opts = _options(c10d.ReduceOptions, opts or root, rootRank=root, reduceOp=op, timeout=timeout)
    return _listed(tensors, tensor), opts


def broadcast(
    tensors: Any = None,
    root: Any = None,
    timeout: Any = None,
    *,
    tensor: Any = None,
    opts: Any = None,
) -> tuple[list[Tensor], Any]:
    opts = _options(c10d.BroadcastOptions, opts or root, rootRank=root, timeout=timeout)
    return _listed(tensors, tensor), opts


def allgather(
    output_tensors: Any,
    input_tensors: Any = None,
    timeout: Any = None,
    *,
    input_tensor: Any = None,
    opts: Any = None,
) -> tuple[list[list[Tensor]], list[Tensor], Any]:
    is_short = input_tensors is None or isinstance(input_tensors, torch.Tensor)
    outputs = [output_tensors] if is_short else output_tensors
    opts = _options(c10d.AllgatherOptions, opts or timeout, timeout=timeout)
    return outputs, _listed(input_tensors, input_tensor), opts


def reduce_scatter(
    output_tensors: Any = None,
    input_tensors: Any = None,
    op: Any = None,
    timeout: Any = None,
    *,
    output: Any = None,
    input: Any = None,
    opts: Any = None,
) -> tuple[list[Tensor], list[list[Tensor]], Any]:
    is_short = output_tensors is None or isinstance(output_tensors, torch.Tensor)
    inputs = [_listed(input_tensors, input)] if is_short else input_tensors
    opts = _options(c10d.ReduceScatterOptions, opts or op, reduceOp=op, timeout=timeout)
    return _listed(output_tensors, output), inputs, opts


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Any,
    input_split_sizes: Any,
    timeout: Any = None,
    *,
    opts: Any = None,
) -> tuple[Tensor, Tensor, list[int], list[int], Any]:
    opts = _options(c10d.AllToAllOptions, opts or timeout, timeout=timeout)
    return output, input, [*output_split_sizes], [*input_split_sizes], opts


def barrier(timeout: Any = None, *, opts: Any = None) -> Any:
    return _options(c10d.BarrierOptions, opts or timeout, timeout=timeout)


def _options(kind: Any, given: Any, **fields: Any) -> Any:
    if isinstance(given, kind):
        return given
    options = kind()
    for name, value in fields.items():
        if value is not None:
            setattr(options, name, value)
    return options


def _listed(tensors: Any, tensor: Any) -> list[Tensor]:
    given = tensor if tensors is None else tensors
    return [given] if isinstance(given, torch.Tensor) else [*given]
