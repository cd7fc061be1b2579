"""Two or more ranks of one host, whose collectives run in shared memory: in C, or else in numpy."""

from collections.abc import Callable
from functools import partial

import numpy as np

from allreduce_bench import native
from allreduce_bench.cases.dtypes import OPS, Array, divide
from allreduce_bench.comm.calls import HALF_DTYPES, NATIVE_CODES, Call
from allreduce_bench.comm.counts import Counts
from allreduce_bench.comm.host.topology import Locality, build_tree, number_caches
from allreduce_bench.comm.host.window import FAILURE_BYTES, Window
from allreduce_bench.comm.memory import address, split
from allreduce_bench.comm.placement import Placement
from allreduce_bench.comm.plan import Plan, PythonPlan, bind
from allreduce_bench.comm.waiting import AWAKE_SECONDS, FailureMonitor, WaitPolicy

_SPINS = 1000  # some tens of microseconds
_PIECE_BYTES = 448 << 10  # of what numpy reduces at a time


class NativeShmGroup:
    """Adds the collectives of native/collectives.c to plans."""

    @staticmethod
    def part_bytes(ranks: int) -> int:
        """Return the size of each rank's part of the window."""
        return native.extension.shm_sizes(ranks)[1]

    def __init__(
        self,
        window: Window,
        placement: Placement,
        localities: list[Locality],
        monitor: FailureMonitor,
    ) -> None:
        members, size = placement.local_ranks, len(placement.local_ranks)
        self.signatures = np.zeros((size, 2), np.uint64)  # every rank's, after a disagreement
        self._memory, self._rank = window.memory, placement.local_rank
        self._struct = np.zeros(native.extension.shm_sizes(size)[0], np.uint8)  # C's ShmGroup
        self.address = group = address(self._struct)

        def find_late() -> list[int]:
            is_late = np.empty(size, np.bool_)
            bind(native.extension.find_late_ranks, group, is_late)()
            return [members[index] for index in np.flatnonzero(is_late)]

        spins = 0 if placement.is_oversubscribed else _SPINS
        self.wait_policy = WaitPolicy(
            lambda _, seconds: monitor.check_shm_wait(find_late, seconds), spins, AWAKE_SECONDS
        )
        layout = (self._memory, window.parts.shape[1], placement.local_rank, size)
        parents = np.array(build_tree(localities, native.extension.MAX_FAN_IN), np.int64)
        arrays = (self.signatures, parents, np.array(number_caches(localities), np.int64))
        bind(native.extension.init_shm_group, group, self.wait_policy, *layout, *arrays)()

    def add(
        self,
        plan: Plan,
        call: Call,
        source: Array,
        result: Array,
        divisor: int,
        chunk_bytes: int = 0,
    ) -> None:
        """Add any collective. Its first step checks that all ranks have made the same call.

        In a reduce_scatter or an allgather, `chunk_bytes` may make the first ranks' chunks larger
        than an equal share. The last ranks' are then short or empty.
        """
        code, size = NATIVE_CODES.encode(call)
        plan.c(
            native.extension.shm_collective,
            self._struct,
            code,
            source,
            result,
            size,
            divisor,
            chunk_bytes,
        )

    def add_alltoallv(
        self, plan: Plan, call: Call, source: Array, result: Array, counts: Counts
    ) -> None:
        in_starts, out_starts = plan.keep_alive(counts.starts())
        arrays, checksum = (source, in_starts, result, out_starts), counts.checksum(self._rank)
        code, _ = NATIVE_CODES.encode(call)
        plan.c(native.extension.shm_alltoallv, self._struct, code, *arrays, checksum)


class NumpyShmGroup:
    """Adds reductions in numpy to plans. Each rank shares its input, and sums one chunk of all."""

    @staticmethod
    def part_bytes(ranks: int) -> int:
        return FAILURE_BYTES + 2 * _PIECE_BYTES

    def __init__(self, window: Window, rank: int, add_barrier: Callable[[Plan], None]) -> None:
        self._rank, self._size, self._add_barrier = rank, len(window.parts), add_barrier
        # With inputs and sums kept apart, two barriers per piece are enough.
        self._inputs = window.parts[:, FAILURE_BYTES : FAILURE_BYTES + _PIECE_BYTES]
        self._sums = window.parts[0, FAILURE_BYTES + _PIECE_BYTES :][:_PIECE_BYTES]

    def add(self, plan: Plan, call: Call, source: Array, result: Array, divisor: int) -> None:
        """Add an all-reduce, a reduce to the host's first rank, or a broadcast from that rank."""
        length = _PIECE_BYTES // source.itemsize
        for start in range(0, source.size, length):
            piece = source[start : start + length]
            sums = self._sums.view(piece.dtype)[: piece.size]
            if call.collective == "broadcast":
                self._add_barrier(plan)
                if self._rank == 0:
                    plan.copy(piece, sums)
            else:
                terms = self._add_exchange(plan, piece)
                self._add_sum(plan, call, terms, split(sums, self._size)[self._rank], divisor)
            self._add_barrier(plan)
            if call.collective != ("reduce" if self._rank else "broadcast"):
                plan.copy(sums, result[start : start + length])

    def _add_exchange(self, plan: Plan, piece: Array) -> list[Array]:
        """Share the peers' chunks of a piece, and return every rank's term of this rank's chunk."""
        chunks, me = split(piece, self._size), self._rank
        shared = [split(part.view(piece.dtype)[: piece.size], self._size) for part in self._inputs]
        for peer in range(self._size):
            if peer != me:
                plan.copy(chunks[peer], shared[me][peer])
        self._add_barrier(plan)
        return [chunks[me] if peer == me else part[me] for peer, part in enumerate(shared)]

    def _add_sum(
        self, plan: Plan, call: Call, terms: list[Array], total: Array, divisor: int
    ) -> None:
        assert isinstance(plan, PythonPlan)
        # This rank's own term goes first, because in place it is also `total`.
        terms = terms[self._rank :] + terms[: self._rank]
        plan.python(partial(_reduce, call, terms, total, divisor))


def _reduce(call: Call, terms: list[Array], total: Array, divisor: int) -> None:
    """Reduce two or more terms into `total`. The half dtypes accumulate in float32."""
    wide = np.empty(total.size, np.float32) if call.dtype in HALF_DTYPES else total
    so_far = terms[0]
    for term in terms[1:]:
        so_far = OPS[call.op](so_far, term, wide, dtype=wide.dtype)
    if divisor > 1:
        divide(wide, divisor)
    if wide is not total:
        total[:] = wide
