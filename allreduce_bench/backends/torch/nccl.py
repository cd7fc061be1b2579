"""NCCL, one GPU per rank, timed to completion on the device."""

import os
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.nccl.library import nccl_facts, nccl_lacks, require_room
from allreduce_bench.backends.pool import Pool, Step, in_turn
from allreduce_bench.backends.torch.base import (
    Call,
    Tensor,
    TorchBackend,
    TorchOperation,
    why_not_sendrecv,
)
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array, is_fp8
from allreduce_bench.frameworks.torch import count_torch_gpus, load_torch, torch_nccl_missing
from allreduce_bench.world import World
from allreduce_bench.world.gpus import nccl_host, shared_gpu

_NO_GPU = "there is no GPU (PyTorch sees none). Check nvidia-smi and CUDA_VISIBLE_DEVICES"


class TorchNcclBackend(TorchBackend):
    device = "gpu"

    def missing(self, world: World) -> str | None:
        problem = super().missing(world) or torch_nccl_missing()
        if problem := world.first_problem(problem or (None if count_torch_gpus() else _NO_GPU)):
            return problem
        # By its id: with CUDA_VISIBLE_DEVICES, every rank's GPU may be number 0.
        return shared_gpu(world, nccl_host(world), str(_properties(world).uuid))

    def library_facts(self, world: World) -> dict[str, str]:
        return nccl_facts(_nccl_version(), _properties(world).name)

    def start(self, world: World) -> None:
        torch = load_torch()
        self._device = torch.device("cuda", _own_gpu(world))
        torch.cuda.set_device(self._device)
        self.join_group(world, "nccl", device_id=self._device)

    def unsupported(self, case: Case, world: World) -> str | None:
        lack = world.first_problem(nccl_lacks(case, _nccl_version(), _properties(world).major))
        if not lack and is_fp8(case.dtype) and case.collective.reduces and not self._reduces_fp8:
            return "this PyTorch does not reduce fp8"
        return lack or why_not_sendrecv(case, world)

    @cached_property
    def _reduces_fp8(self) -> bool:
        """That depends on the NCCL that it was compiled against, so only a try can tell."""
        torch = load_torch()
        zeros = torch.zeros(16, dtype=torch.uint8, device=self._device)
        try:
            self.dist.all_reduce(zeros.view(torch.float8_e4m3fn), group=self.group)
        except RuntimeError as error:
            if "float8" not in str(error).lower():
                raise
            return False
        return True

    def prepare(self, case: Case, world: World) -> Operation:
        return TorchNcclOperation(case, world, self.group, self._device)


def _own_gpu(world: World) -> int:
    return world.gpu_index % count_torch_gpus()


def _properties(world: World) -> Any:
    return load_torch().cuda.get_device_properties(_own_gpu(world))


def _nccl_version() -> tuple[int, ...]:
    return tuple(load_torch().cuda.nccl.version()[:3])


class TorchNcclOperation(TorchOperation):
    """Mirrors the host block in GPU memory."""

    def __init__(self, case: Case, world: World, group: Any, device: Any) -> None:
        super().__init__(case, world, group)
        self._device = device
        self._is_idle = self._torch.cuda.current_stream(device).query
        self._memory, self._token = self.allocate(self.block.size), self.allocate(1)
        self._calls = self.calls_on(self._memory)

    def allocate(self, size_bytes: int) -> Tensor:
        torch = self._torch
        torch.cuda.empty_cache()
        require_room(self.world, size_bytes, torch.cuda.mem_get_info(self._device)[0])
        return torch.zeros(size_bytes, dtype=torch.uint8, device=self._device)

    def copier(self, source: Tensor, target: Tensor) -> Call:
        return partial(target.copy_, source)

    def write(self) -> None:
        self._memory.copy_(self._torch.from_numpy(self.block))
        self.wait()

    def read(self) -> None:
        self._torch.from_numpy(self.block).copy_(self._memory)

    def wait(self) -> None:
        while not self._is_idle():
            os.sched_yield()  # NCCL's proxy thread may have no other core

    def line_up(self) -> None:
        """Ranks leave a barrier over TCP further apart than a small NCCL call takes."""
        super().line_up()
        self._torch.distributed.all_reduce(self._token, group=self._group)
        self.wait()

    def run(self) -> None:
        self.run_back_to_back(1)

    def run_back_to_back(self, calls: int) -> None:
        for _ in range(calls):
            for enqueue in self._calls:
                enqueue()
        self.wait()

    def make_pool(self, slots: int) -> Pool:
        return _DevicePool(self, self.allocate(slots * self.block.size).view(slots, -1))

    def close(self) -> None:
        del self._calls, self._memory, self._group


class _DevicePool(Pool):
    def __init__(self, operation: TorchNcclOperation, blocks: Tensor) -> None:
        self._operation, self._blocks = operation, blocks

    def store(self, slot: int, block: Array) -> None:
        self._blocks[slot].copy_(load_torch().from_numpy(block))

    def load(self, slot: int, block: Array) -> None:
        load_torch().from_numpy(block).copy_(self._blocks[slot])

    def steps_on(self, slots: Sequence[int]) -> Step:
        calls = [call for slot in slots for call in self._operation.calls_on(self._blocks[slot])]
        return in_turn([*calls, self._operation.wait])

    def close(self) -> None:
        del self._blocks
