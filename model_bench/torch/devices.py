"""This rank's CPU or GPU, and the process groups that reach the others'."""

import os
import time
from importlib import import_module
from typing import Any, SupportsFloat

import torch

from allreduce_bench.host import cores_of
from allreduce_bench.world import SharedRefusal, World
from allreduce_bench.world.torch import gloo_refusal, new_process_group, require_reachable_by_gloo


class Cpu:
    name = "CPU"
    place: Any = torch.device("cpu")

    def wait(self) -> None:
        """Until the work that was queued is done."""

    def begin_step(self) -> None:
        """`now` is called in a step."""

    def now(self) -> SupportsFloat:
        """The wall clock when the work queued so far is done."""
        return time.time()

    def new_group(self, world: World, backend: str) -> Any:
        require_reachable_by_gloo(world)
        if backend == "cpu":
            import_module("allreduce_bench.comm.torch")
        try:
            return new_process_group(world, "allreduce_bench" if backend == "cpu" else "gloo")
        except RuntimeError as error:
            raise gloo_refusal(error) from None


class Gpu(Cpu):
    name = "GPU"

    def __init__(self, index: int) -> None:
        self.place = torch.device("cuda", index)
        torch.cuda.set_device(self.place)
        torch.backends.cudnn.benchmark = True  # as in Horovod's benchmark

    def wait(self) -> None:
        torch.cuda.synchronize(self.place)

    def begin_step(self) -> None:
        self._began = time.time(), _recorded_event()

    def now(self) -> SupportsFloat:
        return _EventTime(*self._began, _recorded_event())

    def new_group(self, world: World, backend: str) -> Any:
        if backend == "cpu":
            raise SharedRefusal(
                "the cpu backend moves only tensors in host memory. Pass --no-cuda, or use "
                "--backend torch-nccl"
            )
        if backend == "torch-nccl":
            return new_process_group(world, "nccl", device_id=self.place)
        return super().new_group(world, backend)


class _EventTime:
    """Read once the iteration is over, so that no step waits for it."""

    def __init__(self, wall_clock: float, start: Any, end: Any) -> None:
        self._wall_clock, self._start, self._end = wall_clock, start, end

    def __float__(self) -> float:
        return self._wall_clock + float(self._start.elapsed_time(self._end)) / 1e3


def _recorded_event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def count_gpus() -> int:
    return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0


def choose_device(world: World) -> Cpu:
    gpus = count_gpus()
    has_gpu = world.allgather(gpus > 0)
    if any(has_gpu) and not all(has_gpu):
        raise SharedRefusal(
            f"PyTorch sees no GPU on {world.hosts[has_gpu.index(False)]}, but does elsewhere. "
            "Check nvidia-smi there, or pass --no-cuda"
        )
    return Gpu(world.gpu_index % gpus) if gpus else Cpu()


def set_threads(world: World) -> tuple[int, int]:
    """Returns this rank's threads, and its cores. OMP_NUM_THREADS can make the first fewer."""
    cores, asked = cores_of(world.facts, world.rank), os.environ.get("OMP_NUM_THREADS", "")
    threads = min(cores, int(asked) or cores) if asked.isdecimal() else cores
    torch.set_num_threads(threads)
    return threads, cores
