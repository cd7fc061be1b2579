"""NCCL's facts and limits, which are the same whether CuPy or PyTorch calls it."""

from allreduce_bench.backends.base import InsufficientMemory
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLTOALL, SENDRECV
from allreduce_bench.cases.dtypes import is_fp8
from allreduce_bench.frameworks.mpi_library import loaded_library
from allreduce_bench.units import MIB, format_bytes
from allreduce_bench.world import World

Version = tuple[int, ...]
_RESERVED_FOR_NCCL = 512 * MIB
_MIN_VERSION_FOR_FP8 = (2, 24)
_MIN_CAPABILITY_FOR_FP8 = 9


def nccl_facts(version: Version, gpu: str) -> dict[str, str]:
    """Return NCCL's version and path, and the GPU's name, for the header and the metadata."""
    path = loaded_library("libnccl.so") or "linked in"
    return {"nccl": ".".join(map(str, version)), "nccl_path": path, "gpu": gpu}


def nccl_unsupported(case: Case, version: Version, compute_capability: int) -> str | None:
    """Return why this NCCL and GPU cannot run the case, or None if they can."""
    if case.in_place and case.collective in (ALLTOALL, SENDRECV):
        return f"NCCL has no {case.collective.name} in place"
    if is_fp8(case.dtype) and version < _MIN_VERSION_FOR_FP8:
        return "NCCL has fp8 from version 2.24"
    is_too_old = compute_capability < _MIN_CAPABILITY_FOR_FP8
    if is_fp8(case.dtype) and case.collective.reduces and is_too_old:
        return "NCCL reduces fp8 on GPUs of compute capability 9.0 and above"
    return None


def require_gpu_memory(world: World, needed: int, free: int) -> None:
    """Raise InsufficientMemory on all ranks if any rank's GPU lacks `needed` bytes. Collective."""
    shortfall = f"needs {format_bytes(needed)} on a GPU with {format_bytes(free)} free"
    if problem := world.first_problem(shortfall if needed + _RESERVED_FOR_NCCL > free else None):
        raise InsufficientMemory(problem)
