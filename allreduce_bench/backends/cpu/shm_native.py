"""The shared-memory all-reduce of native/shm.c, as calls in a plan."""

import ctypes

from mpi4py import MPI

from allreduce_bench import native
from allreduce_bench.backends.buffers import address, round_up
from allreduce_bench.backends.cpu.window import Window
from allreduce_bench.backends.plan import Plan
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.world import World

# What a rank handles per round. With the buffers beside it, this stays within L2.
_ROUND_BYTES = 256 << 10
_SMALLEST_PIECE_BYTES = 8 << 10
_SPINS_BEFORE_YIELDING = 4000


def _words(names: str) -> list[tuple[str, type[ctypes.c_size_t]]]:
    return [(name, ctypes.c_size_t) for name in names.split()]


class _Team(ctypes.Structure):
    _fields_ = _words("window rank size piece_bytes spins barriers exchanges pieces")


class _Reduction(ctypes.Structure):
    _fields_ = _words("combine divide itemsize streaming")


class NativeTeam:
    """The ranks of one host. Its methods mirror NumpyTeam's."""

    def __init__(self, world: World, node: MPI.Intracomm, case: Case) -> None:
        piece_bytes = max(_SMALLEST_PIECE_BYTES, round_up(_ROUND_BYTES // node.size, 4096))
        window_bytes = native.extension.window_bytes(node.size, piece_bytes)
        self.window = Window(world, node, -(-window_bytes // node.size))
        spins = 0 if world.oversubscribed else _SPINS_BEFORE_YIELDING
        self._team = _Team(address(self.window.memory), node.rank, node.size, piece_bytes, spins)
        kernels = native.extension.kernels(case.dtype.name)
        divide = kernels["divide"] if case.op == "avg" else 0
        self._whole = _Reduction(kernels[case.op], divide, case.dtype.itemsize)
        self._partial = _Reduction(kernels[case.op], 0, case.dtype.itemsize)

    def stream(self, streaming: bool) -> None:
        """Whether results are written past the cache."""
        self._whole.streaming = streaming

    def allreduce(self, plan: Plan, source: Array, result: Array | None, average: bool) -> None:
        how = self._whole if average else self._partial
        plan.c(native.extension.shm_allreduce, self._team, how, source, result, source.nbytes)

    def allreduce_resident(self, plan: Plan, sources: list[Array], results: list[Array]) -> None:
        stride = address(sources[1]) - address(sources[0])
        buffers = (sources[0], results[0], stride, sources[0].nbytes)
        plan.c(native.extension.shm_allreduce_resident, self._team, self._whole, *buffers)

    def broadcast(self, plan: Plan, data: Array) -> None:
        plan.c(native.extension.shm_broadcast, self._team, data, data.nbytes)
