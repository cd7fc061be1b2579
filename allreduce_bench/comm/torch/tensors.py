"""Giving torch's tensors to a Communicator, which takes arrays."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from allreduce_bench.cases.dtypes import Array, DType, choose_dtype, dtype_named
from allreduce_bench.comm.calls import MOVED_DTYPES, REDUCED_DTYPES
from allreduce_bench.comm.torch.work import Action

REDUCED, MOVED = (
    frozenset(getattr(torch, name) for name in names) for names in (REDUCED_DTYPES, MOVED_DTYPES)
)
_ANY_MEMORY: Any = ctypes.c_char * (1 << 62)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def tensors_in(nested: object) -> list[Tensor]:
    if isinstance(nested, list | tuple):
        return [tensor for part in nested for tensor in tensors_in(part)]
    return [nested] if isinstance(nested, Tensor) else []


def are_dense(tensors: Sequence[Tensor], dtypes: frozenset[torch.dtype]) -> bool:
    """Return whether all are real, strided CPU tensors of these dtypes, whatever their class."""
    for tensor in tensors:
        if not (tensor.is_cpu and tensor.layout is torch.strided and tensor.dtype in dtypes):
            return False
    return bool(tensors) and not are_fake(tensors)


def are_fake(tensors: Sequence[Tensor]) -> bool:
    """Return whether torch is only inferring shapes, in which case ranks do not communicate."""
    for tensor in tensors:
        if tensor.is_meta or (type(tensor) not in _PLAIN_TYPES and is_fake(tensor)):
            return True
    return is_in_torch_dispatch_mode() and bool(
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    )


def raise_if_tracing() -> None:
    if torch._C._is_tracing() or (is_in_torch_dispatch_mode() and get_proxy_mode()):
        raise RuntimeError(
            "torch.jit.trace and make_fx cannot record this collective, and the traced program "
            "would skip it. Use torch.compile or torch.export, or call it outside the traced code"
        )


def bind_arrays(
    collective: Callable[..., object],
    sources: Sequence[Tensor],
    results: Sequence[Tensor],
    *how: object,
) -> Action:
    """Return a function that calls `collective(source, *how, out=result)` on each pair."""
    targets = [*map(_as_plain, results)]
    inputs = targets if sources is results else [*map(_as_plain, sources)]

    def action() -> None:
        for source, target, result in zip(inputs, targets, results, strict=True):
            # The tensors are kept in variables, as an array on one does not keep it alive.
            dense = _contiguous(target)
            sent, out = dense if source is target else _contiguous(source), _array_view(dense)
            collective(out if source is target else _array_view(sent), *how, out=out)
            if dense is not result:
                overwrite(result, dense)

    return action


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Copy from any thread, unseen by autograd, as Gloo does."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values.data)


def _as_plain(tensor: Tensor) -> Tensor:
    """Return the tensor, or a plain copy if it is of a subclass, which may have no memory."""
    if type(tensor) in _PLAIN_TYPES:
        return tensor
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    overwrite(copy, tensor)
    return copy


def _contiguous(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy, whose memory holds just its values in order."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def _array_view(tensor: Tensor) -> Array:
    """Return an array on the tensor's memory. After `numpy()`, FSDP could never resize that."""
    memory = _ANY_MEMORY.from_address(tensor.data_ptr() or 64)  # an empty tensor has no address
    array: Array = np.frombuffer(memory, _numpy_dtype(tensor.dtype), tensor.numel())
    return array


@cache
def _numpy_dtype(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    return dtype_named(choose_dtype(name) if name.startswith("float8") else name)
