"""Access to this rank's GPU through CuPy."""

import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TypedDict, cast

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import address
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.world import World
from allreduce_bench.world.gpus import describe_shared_gpu, nccl_host_id

_INSTALL = "From the checkout, run: pip install '.[cuda12]' (or cuda13)"
_CUDA_NOT_READY = 600
_POLLS_PER_ERROR_CHECK = 1000


class DeviceProperties(TypedDict):
    name: bytes
    major: int  # of the compute capability


def cupy_missing() -> str | None:
    return f"CuPy is not installed. {_INSTALL}" if find_spec("cupy") is None else None


def count_gpus() -> int:
    """Return the number of GPUs that CuPy can use on this rank."""
    try:
        return _require_gpus(load_cupy()[0])
    except BadInput:
        return 0


def load_cupy() -> tuple[ModuleType, ModuleType]:
    """Import and return CuPy's CUDA runtime and NCCL modules."""
    if problem := cupy_missing():
        raise BadInput(problem)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            runtime, nccl = import_module("cupy.cuda.runtime"), import_module("cupy.cuda.nccl")
    except ImportError as error:
        cause = first_line(error.__cause__ or error)
        raise BadInput(f"CuPy does not load: {cause}. {_INSTALL}") from None
    if not nccl.available:
        raise BadInput(f"CuPy cannot find the NCCL library. {_INSTALL}")
    return runtime, nccl


def _require_gpus(runtime: ModuleType) -> int:
    """Return the number of GPUs that CUDA sees, or raise BadInput if it sees none."""
    try:
        devices: int = runtime.getDeviceCount()
        cause = "CUDA sees none"
    except runtime.CUDARuntimeError as error:
        devices, cause = 0, first_line(error)
    if not devices:
        raise BadInput(f"there is no GPU ({cause}). Check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return devices


def gpu_problem(world: World) -> str | None:
    """Return why not every rank has a GPU of its own, or None if each has. Collective."""
    problem = bus_id = None
    try:
        runtime, _ = load_cupy()
        # Compare PCI ids, since with CUDA_VISIBLE_DEVICES every rank's GPU may be number 0.
        bus_id = runtime.deviceGetPCIBusId(world.gpu_index % _require_gpus(runtime))
    except BadInput as error:
        problem = str(error)
    return world.first_problem(problem) or describe_shared_gpu(world, nccl_host_id(world), bus_id)


def nccl_version() -> tuple[int, int, int]:
    code: int = load_cupy()[1].get_version()
    return code // 10000, code // 100 % 100, code % 100


def device_properties(world: World) -> DeviceProperties:
    runtime, _ = load_cupy()
    device = world.gpu_index % _require_gpus(runtime)
    return cast(DeviceProperties, runtime.getDeviceProperties(device))


class CupyGpu:
    """This rank's GPU, with one stream and an NCCL communicator over the ranks of `peers`."""

    def __init__(self, world: World, peers: World) -> None:
        self.runtime, self.nccl = load_cupy()
        self._device = world.gpu_index % _require_gpus(self.runtime)
        self.make_current()
        self.stream = self.runtime.streamCreateWithFlags(self.runtime.streamNonBlocking)
        unique_id = peers.broadcast(self.nccl.get_unique_id() if peers.rank == 0 else None)
        self.communicator = self.nccl.NcclCommunicator(peers.size, unique_id, peers.rank)

    def make_current(self) -> None:
        """Select this GPU for the calling thread, as every thread starts on GPU 0."""
        self.runtime.setDevice(self._device)

    def enqueue_upload(self, pointer: int, values: Array) -> None:
        kind = self.runtime.memcpyHostToDevice
        self.runtime.memcpyAsync(pointer, address(values), values.nbytes, kind, self.stream)

    def enqueue_download(self, values: Array, pointer: int) -> None:
        kind = self.runtime.memcpyDeviceToHost
        self.runtime.memcpyAsync(address(values), pointer, values.nbytes, kind, self.stream)

    def wait(self) -> None:
        """Poll until the stream is idle. A blocking wait would never learn that a peer failed."""
        query, stream, polls = self.runtime.streamQuery, self.stream, 0
        while (status := query(stream)) == _CUDA_NOT_READY:
            os.sched_yield()  # NCCL's proxy thread may have no other core
            polls += 1
            if polls % _POLLS_PER_ERROR_CHECK == 0:
                self.communicator.check_async_error()
        if status:
            raise self.runtime.CUDARuntimeError(status)

    def close(self) -> None:
        self.communicator.destroy()
        self.runtime.streamDestroy(self.stream)
