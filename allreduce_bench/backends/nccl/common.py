"""What the backends on NCCL share, whether they call it themselves or through PyTorch."""

import os

from allreduce_bench.backends.base import Backend, InsufficientMemory
from allreduce_bench.backends.nccl.library import Version
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLTOALL, SENDRECV
from allreduce_bench.cases.dtypes import is_fp8
from allreduce_bench.devices.driver import Gpu, GpuError, describe_lost_gpus, gpu_of_rank
from allreduce_bench.errors import BadInput
from allreduce_bench.host.cores import choose_cores_near
from allreduce_bench.units import GIB, format_bytes
from allreduce_bench.world import World
from allreduce_bench.world.gpus import describe_shared_gpu, nccl_host_id

_RESERVED_BYTES = GIB  # for connections that NCCL makes later, and the checker's temporary arrays
_COMMUNICATOR_SHARE, _MAX_COMMUNICATOR_BYTES = 1 / 16, 4 * GIB  # as nccl-tests sets aside
_MIN_VERSION_FOR_FP8, _MOVES_FP8_ON_ANY_GPU = (2, 24), (2, 28)
_MIN_CAPABILITY_FOR_FP8 = (9, 0)


class GpuBackend(Backend):
    """A backend on NCCL. Its buffers are on this rank's GPU, and it runs near that GPU."""

    device = "gpu"
    memory_factor = 0.0
    can_rotate = True

    def load(self, gpu: Gpu) -> None:
        """Load the libraries that it needs on this GPU, or raise BadInput."""
        raise NotImplementedError

    def loaded_nccl(self) -> tuple[Version, str]:
        """Return the version and the path of its NCCL."""
        raise NotImplementedError

    def missing(self, world: World) -> str | None:
        try:
            gpu = gpu_of_rank(world.gpu_index)
        except BadInput as error:
            return world.first_problem(str(error))
        if problem := world.first_problem(None):
            return problem
        if shared := describe_shared_gpu(world, nccl_host_id(world)):
            return world.first_problem(describe_lost_gpus()) or shared
        try:
            gpu.make_current()
            self.load(gpu)
        except (BadInput, GpuError) as error:
            return str(error)
        return None

    def library_facts(self, world: World) -> dict[str, str]:
        gpu, (version, path) = gpu_of_rank(world.gpu_index), self.loaded_nccl()
        name = gpu.vendor.nccl
        return {name: ".".join(map(str, version)), f"{name}_path": path, "gpu": gpu.name}

    def max_gpu_bytes(self, world: World) -> int:
        gpu = gpu_of_rank(world.gpu_index)
        gpu.make_current()
        free = min(world.allgather(gpu.free_bytes()))
        for_communicator = min(int(_COMMUNICATOR_SHARE * free), _MAX_COMMUNICATOR_BYTES)
        return max(0, free - for_communicator - _RESERVED_BYTES)

    def start(self, world: World) -> None:
        """Select the GPU, and bind this thread near it. The threads that NCCL starts follow."""
        self.gpu = gpu_of_rank(world.gpu_index)
        self.gpu.make_current()
        self.load(self.gpu)
        self._cores_before = os.sched_getaffinity(0)
        allowed = world.facts[world.rank].launcher_cores
        cores = choose_cores_near(self.gpu.pci.near_cores(), self._cores_before, allowed)
        os.sched_setaffinity(0, cores)
        counts = world.distinct_values(str(len(os.sched_getaffinity(0))))
        self.connection = {"cores": counts}

    def unsupported(self, case: Case, world: World) -> str | None:
        name = self.gpu.vendor.nccl.upper()
        if case.in_place and case.collective in (ALLTOALL, SENDRECV):
            return f"{name} has no {case.collective.name} in place"
        if not is_fp8(case.dtype):
            return None
        version, capability = self.loaded_nccl()[0], self.gpu.capability
        if version < _MIN_VERSION_FOR_FP8:
            return f"{name} has fp8 from version 2.24"
        if not capability:
            different = f"{name} may reduce fp8 in another encoding than the one that we check"
            return different if case.collective.reduces else None
        needs_capability = case.collective.reduces or version < _MOVES_FP8_ON_ANY_GPU
        if needs_capability and capability < _MIN_CAPABILITY_FOR_FP8:
            return f"this NCCL has an fp8 {case.collective.name} from compute capability 9.0"
        return None

    def stop(self) -> None:
        os.sched_setaffinity(0, self._cores_before)


def gpu_memory_shortfall(world: World, gpu: Gpu, needed: int) -> str | None:
    """Return a message if any rank's GPU lacks `needed` bytes. Collective."""
    free = gpu.free_bytes()
    shortfall = (
        f"needs {format_bytes(needed)}, and {format_bytes(_RESERVED_BYTES)} to spare, on a GPU "
        f"with {format_bytes(free)} free"
    )
    return world.first_problem(shortfall if needed + _RESERVED_BYTES > free else None)


def require_gpu_memory(world: World, gpu: Gpu, needed: int) -> None:
    if shortfall := gpu_memory_shortfall(world, gpu, needed):
        raise InsufficientMemory(shortfall)
