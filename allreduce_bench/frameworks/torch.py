"""Importing PyTorch, which only a run that asks for it does."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.frameworks.loading import uncollected

INSTALL_TORCH = "Run: pip install torch"


def torch_missing() -> str | None:
    return f"PyTorch is not installed. {INSTALL_TORCH}" if find_spec("torch") is None else None


@cache
def load_torch() -> Any:
    if problem := torch_missing():
        raise BadInput(problem)
    try:
        with uncollected():
            torch = import_module("torch")
            dist = import_module("torch.distributed")
    except (ImportError, OSError) as error:
        raise BadInput(f"PyTorch does not load: {first_line(error)}. Reinstall it") from None
    if not (dist.is_available() and dist.is_gloo_available()):
        raise BadInput(f"this PyTorch was built without torch.distributed. {INSTALL_TORCH}")
    return torch


def torch_nccl_missing() -> str | None:
    try:
        has_nccl = load_torch().distributed.is_nccl_available()
    except BadInput as error:
        return str(error)
    return None if has_nccl else "this PyTorch was built without NCCL. Install a build for CUDA"


def count_torch_gpus() -> int:
    """Those that PyTorch can use with NCCL on this rank."""
    if torch_nccl_missing():
        return 0
    cuda = load_torch().cuda
    return int(cuda.device_count()) if cuda.is_available() else 0


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch says so with a plain RuntimeError."""
    if isinstance(error, MemoryError | load_torch().OutOfMemoryError):
        return True
    words = ("can't allocate memory", "bad_alloc", "could not create a primitive")
    return isinstance(error, RuntimeError) and any(word in str(error) for word in words)
