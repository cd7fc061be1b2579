"""This rank's CPU or GPU: its clock, its threads, and process groups for its tensors."""

import os
import time
from importlib import import_module
from typing import SupportsFloat

import torch
from torch.distributed import ProcessGroup

from allreduce_bench.host import core_share
from allreduce_bench.rendezvous.gloo import gloo_connection_error
from allreduce_bench.world import SharedRefusal, World
from allreduce_bench.world.framework_groups import new_process_group, require_reachable_by_gloo
from model_bench.resources import require_gpus_everywhere_or_nowhere


class CpuDevice:
    name = "CPU"
    torch_device = torch.device("cpu")

    def wait(self) -> None:
        """Wait until all queued work is done."""

    def begin_step(self) -> None:
        """Mark the start of a step, which must come before any call of `now`."""

    def now(self) -> SupportsFloat:
        """Return the wall-clock time at which the work queued so far is done."""
        return time.time()

    def new_group(self, world: World, backend: str) -> ProcessGroup:
        require_reachable_by_gloo(world)
        if backend == "cpu":
            import_module("allreduce_bench.comm.torch")  # registers the backend
        library = "allreduce_bench" if backend == "cpu" else "gloo"
        try:
            group: ProcessGroup = new_process_group(world, library)
        except RuntimeError as error:
            raise gloo_connection_error(error) from None
        return group


class GpuDevice(CpuDevice):
    name = "GPU"

    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cuda", index)
        torch.cuda.set_device(self.torch_device)
        torch.backends.cudnn.benchmark = True  # as in Horovod's benchmark

    def wait(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def begin_step(self) -> None:
        self._began = time.time(), _recorded_event()

    def now(self) -> SupportsFloat:
        return _EventTime(*self._began, _recorded_event())

    def new_group(self, world: World, backend: str) -> ProcessGroup:
        if backend == "cpu":
            raise SharedRefusal(
                "the cpu backend moves only tensors in host memory. Pass --no-cuda, or use "
                "--backend torch-nccl"
            )
        if backend == "torch-nccl":
            group: ProcessGroup = new_process_group(world, "nccl", device_id=self.torch_device)
            return group
        return super().new_group(world, backend)


class _EventTime:
    """The time of a CUDA event. It is read after the iteration, so that no step waits for it."""

    def __init__(self, wall_clock: float, start: torch.cuda.Event, end: torch.cuda.Event) -> None:
        self._wall_clock, self._start, self._end = wall_clock, start, end

    def __float__(self) -> float:
        return self._wall_clock + float(self._start.elapsed_time(self._end)) / 1e3


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event


def count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def choose_device(world: World) -> CpuDevice:
    gpus = count_gpus()
    require_gpus_everywhere_or_nowhere(world, "PyTorch", gpus)
    return GpuDevice(world.gpu_index % gpus) if gpus else CpuDevice()


def set_threads(world: World) -> tuple[int, int]:
    """Use a thread per core, or OMP_NUM_THREADS if fewer. Return the threads and the cores."""
    cores, asked = core_share(world.facts, world.rank), os.environ.get("OMP_NUM_THREADS", "")
    threads = min(cores, int(asked) or cores) if asked.isdecimal() else cores
    torch.set_num_threads(threads)
    return threads, cores
