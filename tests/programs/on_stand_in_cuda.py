"""Runs a module with a stand-in for PyTorch's CUDA: the CPU plays each GPU, and Gloo plays NCCL.

The calls are the real torch.distributed's, but for the reductions that Gloo lacks.
"""

import os
import runpy
import sys
import time
from itertools import cycle
from types import SimpleNamespace

import torch
import torch.distributed as dist

from model_bench.torch.devices import GpuDevice

GPUS = int(os.environ.get("STAND_IN_GPUS", 8))
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
REDUCTIONS = {"SUM": torch.sum, "PRODUCT": torch.prod, "MIN": torch.amin, "MAX": torch.amax}
real = SimpleNamespace(**vars(dist), zeros=torch.zeros)
current = []


def zeros(*shape, device=None, **options):
    assert device in (None, *current[-1:]), "memory on another rank's GPU"
    return real.zeros(*shape, **options)


def init_process_group(backend, device_id=None, **options):
    assert device_id == (current[-1] if backend == "nccl" else None)
    real.init_process_group("gloo", **options)


def reduced(tensor, op, group):
    terms = torch.empty(dist.get_world_size(group), tensor.numel(), dtype=tensor.dtype)
    real.all_gather_single(
        terms.view(-1).view(torch.uint8), tensor.view(-1).view(torch.uint8), group
    )
    total = REDUCTIONS.get(op.name, torch.sum)(
        terms.double() if tensor.is_floating_point() else terms, 0
    )
    if op.name == "AVG":
        total = total.div(len(terms), rounding_mode=None if tensor.is_floating_point() else "trunc")
    return total.to(tensor.dtype)


def all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
    tensor.copy_(reduced(tensor, op, group).view_as(tensor))
    # For a Work whose result is the tensor, which is the same on every rank by now.
    return real.broadcast(tensor, group=group, async_op=True, group_src=0) if async_op else None


def reduce(tensor, dst, op, group, async_op):
    total = reduced(tensor, op, group)
    if dist.get_rank() == dst:
        tensor.copy_(total)


def reduce_scatter_single(output, input, op, group, async_op=False):
    output.copy_(reduced(input, op, group).view(-1, output.numel())[dist.get_rank()])


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self._at = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end._at - self._at)


def train_on_the_cpu(gpu, index, start=GpuDevice.__init__):
    start(gpu, index)
    gpu.torch_device = current[-1] = torch.device("cpu")


def with_fp8(function):
    def as_bytes(value):
        if isinstance(value, list):
            return [*map(as_bytes, value)]
        return value.view(torch.uint8) if getattr(value, "dtype", None) in FP8 else value

    return lambda *arguments, **options: function(*map(as_bytes, arguments), **options)


torch.zeros, torch.version.cuda = zeros, "stand-in"
vars(torch.cuda).update(
    Event=Event,
    synchronize=lambda device=None: None,
    device_count=lambda: GPUS,
    set_device=current.append,
    get_device_properties=lambda index: SimpleNamespace(name="Stand-in", major=9, uuid=f"u{index}"),
    mem_get_info=lambda device: (4 << 30, 4 << 30),
    current_stream=lambda device: SimpleNamespace(query=cycle([False, True]).__next__),
    is_available=lambda: GPUS > 0,
    nccl=SimpleNamespace(version=lambda: (2, 27, 5)),
)
GpuDevice.__init__ = train_on_the_cpu
dist.is_nccl_available = lambda: True
for replacement in (init_process_group, all_reduce, reduce, reduce_scatter_single):
    setattr(dist, replacement.__name__, replacement)
for name in ("broadcast", "all_gather_single", "all_to_all_single", "gather", "scatter", "P2POp"):
    setattr(dist, name, with_fp8(getattr(real, name)))

sys.argv.pop(0)
runpy.run_module(sys.argv[0], run_name="__main__")
