"""Importing this makes PyTorch a build for GPUs: the CPU plays each GPU, and Gloo plays NCCL.

The calls are the real torch.distributed's, but for the reductions that Gloo lacks.
"""

import ctypes
import os
import time
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from model_bench.torch.devices import GpuDevice

LIBRARIES = Path(__file__).resolve().parents[4] / ".venv" / "stand-in"
IS_ROCM = "MI300" in os.environ.get("STAND_IN_MODEL", "")
# It is linked with NCCL, or with RCCL and HIP.
torch._C.__file__ = str(LIBRARIES / ("rccl/librccl.so.1" if IS_ROCM else "nccl/libnccl.so.2"))
driver, count = ctypes.CDLL(torch._C.__file__), ctypes.c_int()
driver.stand_in_storage.restype = ctypes.c_void_p
driver.cuInit(0), driver.cuDeviceGetCount(ctypes.byref(count))
GPUS = count.value
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
REDUCTIONS = {"SUM": torch.sum, "PRODUCT": torch.prod, "MIN": torch.amin, "MAX": torch.amax}
real = SimpleNamespace(**vars(dist), as_tensor=torch.as_tensor)
current = []


def on_the_cpu(function):
    def allocate(*arguments, device=None, **options):
        if getattr(device, "type", None) == "cuda":
            assert device == current[-1], "memory on another rank's GPU"
            device = None
        return function(*arguments, device=device, **options)

    return allocate


def as_tensor(source, **options):
    """Wrap the stand-in driver's memory, or a tensor's own, as PyTorch wraps a GPU's."""
    if not (interface := getattr(source, "__cuda_array_interface__", None)):
        return real.as_tensor(source, **options)
    dtype, (length,), address = (
        np.dtype(interface["typestr"]),
        interface["shape"],
        interface["data"][0],
    )
    size = ctypes.c_size_t(length * dtype.itemsize)
    storage = driver.stand_in_storage(ctypes.c_void_p(address), size) or address
    return torch.from_numpy(
        np.frombuffer((ctypes.c_char * size.value).from_address(storage), dtype)
    )


def init_process_group(backend, device_id=None, **options):
    assert device_id in (current if backend == "nccl" else [None])
    real.init_process_group("gloo", **options)
    if os.environ.get("NCCL_DEBUG") == "INFO":
        with Path(os.environ.get("NCCL_DEBUG_FILE", os.devnull)).open("a") as log:
            print("host:1:1 [0] NCCL INFO Using network IB", file=log)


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


torch.zeros, torch.empty, torch.as_tensor = map(on_the_cpu, (torch.zeros, torch.empty, as_tensor))
torch.ones = on_the_cpu(torch.ones)
torch.version.cuda = "stand-in"
vars(torch.cuda).update(
    Event=Event,
    synchronize=lambda device=None: None,
    device_count=lambda: GPUS,
    set_device=current.append,
    current_stream=lambda device: SimpleNamespace(
        query=cycle([False, True]).__next__, synchronize=lambda: None
    ),
    is_available=lambda: GPUS > 0,
    nccl=SimpleNamespace(version=lambda: (2, 27, 5)),
)
GpuDevice.__init__ = train_on_the_cpu
dist.is_nccl_available = lambda: True
for replacement in (init_process_group, all_reduce, reduce, reduce_scatter_single):
    setattr(dist, replacement.__name__, replacement)
for name in ("broadcast", "all_gather_single", "all_to_all_single", "gather", "scatter", "P2POp"):
    setattr(dist, name, with_fp8(getattr(real, name)))
