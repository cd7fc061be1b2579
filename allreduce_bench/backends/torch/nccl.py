"""The torch-nccl backend, which takes one GPU per rank and times until the GPU has finished."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.buffers import Step, chain_calls
from allreduce_bench.backends.nccl.common import GpuBackend, require_gpu_memory
from allreduce_bench.backends.nccl.library import Version, torch_nccl
from allreduce_bench.backends.nccl.log import flush_log, recording_transport
from allreduce_bench.backends.torch.base import TorchBackend, TorchOperation, needs_copy, wait_for
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array, is_fp8
from allreduce_bench.comm.memory import address
from allreduce_bench.devices.arrays import TorchArrays, gpu_bytes
from allreduce_bench.devices.driver import Gpu
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.loading import count_torch_gpus
from allreduce_bench.world import World
from allreduce_bench.world.framework_groups import new_process_group


class TorchNcclBackend(GpuBackend, TorchBackend):
    def load(self, gpu: Gpu) -> None:
        if not count_torch_gpus():
            raise BadInput(f"PyTorch sees no GPU. Install a build for {gpu.vendor.runtime}")
        self.arrays = TorchArrays(gpu.index)

    def loaded_nccl(self) -> tuple[Version, str]:
        if nccl := torch_nccl():
            return nccl.version, nccl.path
        return tuple(torch.cuda.nccl.version()[:3]), "linked in"  # type: ignore[no-untyped-call]

    def missing(self, world: World) -> str | None:
        problem = world.first_problem(TorchBackend.missing(self, world))
        return problem or GpuBackend.missing(self, world)

    def start(self, world: World) -> None:
        super().start(world)
        device = self.arrays.device
        self._barrier_value = torch.zeros(1, device=device)  # Every algorithm can sum floats.
        with recording_transport(self.loaded_nccl()[1], world) as connection:
            self.group = new_process_group(world, "nccl", device_id=device)
            self._is_idle = torch.cuda.current_stream(device).query
            self.barrier()
        self.connection = {**self.connection, **connection}

    def wait(self) -> None:
        """Poll until the GPU's stream is idle."""
        while not self._is_idle():
            os.sched_yield()  # NCCL's proxy thread may have no other core

    def barrier(self) -> None:
        dist.all_reduce(self._barrier_value, group=self.group)
        self.wait()

    def unsupported(self, case: Case, world: World) -> str | None:
        why = world.first_problem(GpuBackend.unsupported(self, case, world))
        if not why and is_fp8(case.dtype) and case.collective.reduces and not self._reduces_fp8:
            return "this PyTorch does not reduce fp8"
        return why or TorchBackend.unsupported(self, case, world)

    @cached_property
    def _reduces_fp8(self) -> bool:
        """Whether torch reduces fp8. That depends on the NCCL it was compiled with, so try it."""
        zeros = torch.zeros(16, dtype=torch.uint8, device=self.arrays.device)
        try:
            dist.all_reduce(zeros.view(torch.float8_e4m3fn), group=self.group)
        except RuntimeError as error:
            if "float8" not in str(error).lower():
                raise
            return False
        return True

    def prepare(self, case: Case, world: World) -> Operation:
        if not needs_copy(case):
            return TorchNcclOperation(case, world, self)
        # A copy of ours before each call would add about 15% to a large all-reduce.
        operation = TorchNcclOperation(replace(case, in_place=True), world, self)
        operation.note = "run in place, as torch reduces only in place"
        return operation

    def stop(self) -> None:
        TorchBackend.stop(self)
        flush_log(self.loaded_nccl()[1])
        GpuBackend.stop(self)


class TorchNcclOperation(TorchOperation):
    """An operation whose buffers are in GPU memory from PyTorch's allocator."""

    def __init__(self, case: Case, world: World, backend: TorchNcclBackend) -> None:
        self._backend, self.array_library = backend, backend.arrays
        self._allocations: list[Tensor] = []
        super().__init__(case, world, backend.group)
        self._calls = self.bind_calls(self.block)

    def allocate_block(self, size_bytes: int) -> Array:
        require_gpu_memory(self.world, self._backend.gpu, size_bytes)
        memory = torch.empty(size_bytes, dtype=torch.uint8, device=self._backend.arrays.device)
        self._allocations.append(memory)
        return gpu_bytes(memory.data_ptr(), size_bytes)

    def as_tensor(self, array: Array) -> Tensor:
        offsets = ((memory, address(array) - memory.data_ptr()) for memory in self._allocations)
        memory, start = next(found for found in offsets if 0 <= found[1] < len(found[0]))
        return memory[start : start + array.nbytes].view(getattr(torch, array.dtype.name))

    def line_up(self) -> None:
        """Wait on the GPUs too: a TCP barrier leaves more skew than a small NCCL call takes."""
        super().line_up()
        self._backend.barrier()

    def run(self) -> None:
        self.run_back_to_back(1)

    def run_back_to_back(self, calls: int) -> None:
        for _ in range(calls):
            self.start()
        self.wait()

    def start(self) -> None:
        self._started = [enqueue() for enqueue in self._calls]

    def wait(self) -> None:
        wait_for(self._started)
        self._backend.wait()

    def make_step_on(self, blocks: Sequence[Array]) -> Step:
        calls = [call for block in blocks for call in self.bind_calls(block)]
        return chain_calls([*calls, self._backend.wait])

    def close(self) -> None:
        self._started = []
        del self._calls, self._allocations, self._group
        torch.cuda.empty_cache()  # so that the driver counts the memory as free
