"""The torch-nccl backend, which takes one GPU per rank and times until the GPU has finished."""

import os
from collections.abc import Sequence
from functools import cached_property, partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.buffers import Pool, Step, chain_calls
from allreduce_bench.backends.nccl.common import nccl_facts, nccl_unsupported, require_gpu_memory
from allreduce_bench.backends.torch.base import BoundCall, TorchBackend, TorchOperation
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array, is_fp8
from allreduce_bench.frameworks.loading import count_torch_gpus, torch_nccl_missing
from allreduce_bench.world import World
from allreduce_bench.world.framework_groups import new_process_group
from allreduce_bench.world.gpus import describe_shared_gpu, nccl_host_id

_NO_GPU = "there is no GPU (PyTorch sees none). Check nvidia-smi and CUDA_VISIBLE_DEVICES"


class TorchNcclBackend(TorchBackend):
    device = "gpu"

    def missing(self, world: World) -> str | None:
        problem = super().missing(world) or torch_nccl_missing()
        if problem := world.first_problem(problem or (None if count_torch_gpus() else _NO_GPU)):
            return problem
        # Compare UUIDs, since with CUDA_VISIBLE_DEVICES every rank's GPU may be number 0.
        uuid = torch.cuda.get_device_properties(_gpu_index(world)).uuid
        return describe_shared_gpu(world, nccl_host_id(world), str(uuid))

    def library_facts(self, world: World) -> dict[str, str]:
        return nccl_facts(_nccl_version(), torch.cuda.get_device_properties(_gpu_index(world)).name)

    def start(self, world: World) -> None:
        self._device = torch.device("cuda", _gpu_index(world))
        torch.cuda.set_device(self._device)
        self.group = new_process_group(world, "nccl", device_id=self._device)

    def unsupported(self, case: Case, world: World) -> str | None:
        capability = torch.cuda.get_device_properties(_gpu_index(world)).major
        why = world.first_problem(nccl_unsupported(case, _nccl_version(), capability))
        if not why and is_fp8(case.dtype) and case.collective.reduces and not self._reduces_fp8:
            return "this PyTorch does not reduce fp8"
        return why or super().unsupported(case, world)

    @cached_property
    def _reduces_fp8(self) -> bool:
        """Whether torch reduces fp8. That depends on the NCCL it was compiled with, so try it."""
        zeros = torch.zeros(16, dtype=torch.uint8, device=self._device)
        try:
            dist.all_reduce(zeros.view(torch.float8_e4m3fn), group=self.group)
        except RuntimeError as error:
            if "float8" not in str(error).lower():
                raise
            return False
        return True

    def prepare(self, case: Case, world: World) -> Operation:
        return TorchNcclOperation(case, world, self.group, self._device)


def _gpu_index(world: World) -> int:
    return world.gpu_index % count_torch_gpus()


def _nccl_version() -> tuple[int, ...]:
    return tuple(torch.cuda.nccl.version()[:3])  # type: ignore[no-untyped-call]


class TorchNcclOperation(TorchOperation):
    """An operation that keeps a copy of the host block in GPU memory."""

    def __init__(
        self, case: Case, world: World, group: dist.ProcessGroup, gpu: torch.device
    ) -> None:
        super().__init__(case, world, group)
        self._device = gpu
        self._is_idle = torch.cuda.current_stream(gpu).query
        self._memory, self._barrier_byte = self._allocate(self.block.size), self._allocate(1)
        self._calls = self.bind_calls(self._memory)

    def _allocate(self, size_bytes: int) -> Tensor:
        torch.cuda.empty_cache()
        require_gpu_memory(self.world, size_bytes, torch.cuda.mem_get_info(self._device)[0])
        return torch.zeros(size_bytes, dtype=torch.uint8, device=self._device)

    def bind_copy(self, source: Tensor, target: Tensor) -> BoundCall:
        return cast(BoundCall, partial(target.copy_, source))  # its result is never used

    def write(self) -> None:
        self._memory.copy_(torch.from_numpy(self.block))
        self.wait()

    def read(self) -> None:
        torch.from_numpy(self.block).copy_(self._memory)

    def wait(self) -> None:
        """Poll until the GPU's stream is idle."""
        while not self._is_idle():
            os.sched_yield()  # NCCL's proxy thread may have no other core

    def line_up(self) -> None:
        """Wait on the GPUs too: a TCP barrier leaves more skew than a small NCCL call takes."""
        super().line_up()
        dist.all_reduce(self._barrier_byte, group=self._group)
        self.wait()

    def run(self) -> None:
        self.run_back_to_back(1)

    def run_back_to_back(self, calls: int) -> None:
        for _ in range(calls):
            for enqueue in self._calls:
                enqueue()
        self.wait()

    def make_pool(self, slots: int) -> Pool:
        return _TorchPool(self, self._allocate(slots * self.block.size).view(slots, -1))

    def close(self) -> None:
        del self._calls, self._memory, self._group


class _TorchPool(Pool):
    def __init__(self, operation: TorchNcclOperation, blocks: Tensor) -> None:
        self._operation, self._blocks = operation, blocks

    def copy_to_slot(self, slot: int, block: Array) -> None:
        self._blocks[slot].copy_(torch.from_numpy(block))

    def copy_from_slot(self, slot: int, block: Array) -> None:
        torch.from_numpy(block).copy_(self._blocks[slot])

    def make_step(self, slots: Sequence[int]) -> Step:
        calls = [call for slot in slots for call in self._operation.bind_calls(self._blocks[slot])]
        return chain_calls([*calls, self._operation.wait])

    def close(self) -> None:
        del self._blocks
