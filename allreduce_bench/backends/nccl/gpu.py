"""This rank's GPU: finding it, its memory, and one stream on it."""

import os
import socket
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from allreduce_bench.backends.buffers import address
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.world import World

_INSTALL = "From the checkout, run: pip install '.[cuda12]' (or cuda13)"
_CUDA_NOT_READY = 600
_POLLS_PER_ERROR_CHECK = 1000


def cupy_missing() -> str | None:
    return f"CuPy is not installed. {_INSTALL}" if find_spec("cupy") is None else None


def count_gpus() -> int:
    """Those that CuPy can use on this rank."""
    try:
        runtime, _ = load_cupy()
    except BadInput:
        return 0
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError:
        return 0


def load_cupy() -> tuple[Any, Any]:
    """CuPy's CUDA runtime and NCCL modules."""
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


def _nccl_host() -> str:
    """NCCL takes ranks with different NCCL_HOSTID values to be on different hosts."""
    return os.environ.get("NCCL_HOSTID") or socket.gethostname()


def own_device(runtime: Any, world: World) -> int:
    try:
        devices: int = runtime.getDeviceCount()
        cause = "CUDA sees none"
    except runtime.CUDARuntimeError as error:
        devices, cause = 0, first_line(error)
    if not devices:
        raise BadInput(f"there is no GPU ({cause}). Check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return world.local_rank % devices


def gpu_problem(world: World) -> str | None:
    """Why not every rank has a GPU of its own. Collective."""
    problem = place = None
    try:
        runtime, _ = load_cupy()
        # By PCI id: with CUDA_VISIBLE_DEVICES, every rank's GPU may be number 0.
        place = (_nccl_host(), runtime.deviceGetPCIBusId(own_device(runtime, world)))
    except BadInput as error:
        problem = str(error)
    if problem := world.first_problem(problem):
        return problem
    owners: dict[object, int] = {}
    for rank, found in enumerate(world.allgather(place)):
        if found and owners.setdefault(found, rank) != rank:
            return (
                f"ranks {owners[found]} and {rank} share GPU {found[1]} on {found[0]}. Start at "
                "most one rank per GPU"
            )
    return None


class Gpu:
    def __init__(self, world: World) -> None:
        self.runtime, self.nccl = load_cupy()
        self.runtime.setDevice(own_device(self.runtime, world))
        self.stream = self.runtime.streamCreateWithFlags(self.runtime.streamNonBlocking)
        self.communicator: Any = None

    def connect(self, world: World) -> None:
        unique_id = world.broadcast(self.nccl.get_unique_id() if world.rank == 0 else None)
        self.communicator = self.nccl.NcclCommunicator(world.size, unique_id, world.rank)

    def upload(self, pointer: int, values: Array) -> None:
        kind = self.runtime.memcpyHostToDevice
        self.runtime.memcpyAsync(pointer, address(values), values.nbytes, kind, self.stream)

    def download(self, values: Array, pointer: int) -> None:
        kind = self.runtime.memcpyDeviceToHost
        self.runtime.memcpyAsync(address(values), pointer, values.nbytes, kind, self.stream)

    def wait(self) -> None:
        """Poll: a blocking wait would never learn that a peer has failed."""
        query, stream, polls = self.runtime.streamQuery, self.stream, 0
        while (status := query(stream)) == _CUDA_NOT_READY:
            polls += 1
            if polls % _POLLS_PER_ERROR_CHECK == 0:
                self.communicator.check_async_error()
        if status:
            raise self.runtime.CUDARuntimeError(status)

    def close(self) -> None:
        self.communicator.destroy()
        self.runtime.streamDestroy(self.stream)
