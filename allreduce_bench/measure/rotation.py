"""Timing and checking an operation whose calls take their buffers from a pool in turn.

A block holds one call's inputs and outputs. The pool holds many copies of it, called slots.
"""

from collections.abc import Callable
from itertools import cycle, islice

from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.buffers import block_bytes, rebase_views
from allreduce_bench.backends.planned import PlannedOperation
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.plan import NativePlan
from allreduce_bench.devices.arrays import NUMPY
from allreduce_bench.host.limits import largest_cache
from allreduce_bench.measure.checking import CheckedOperation
from allreduce_bench.units import MIB

_MIN_POOL_BYTES = 256 * MIB
_MAX_GPU_CACHE_BYTES = 256 * MIB  # MI300X's


def pool_slots(case: Case, ranks: int, is_on_gpu: bool = False) -> int:
    """Return how many slots the case's pool has, or 0 if all its calls use one buffer.

    With --rotate the pool is at least twice the largest cache. nccl-tests moves each call of its
    loop on by the size, within buffers of the largest size.
    """
    if not case.rotates:
        slots = min(case.pipelined_calls, (case.rotation_bytes or 0) // max(1, case.size_bytes))
        return slots if slots > 1 else 0
    pool_bytes = max(_MIN_POOL_BYTES, 2 * (_MAX_GPU_CACHE_BYTES if is_on_gpu else largest_cache()))
    slots, calls = max(2, -(-pool_bytes // block_bytes(case, ranks))), case.calls_in_a_row
    # If a step uses slots twice, their number must divide its calls, so that the coldest is next.
    while slots < calls and calls % slots:
        slots += 1
    return slots


class RotatedOperation(CheckedOperation):
    """A checked operation in which each call uses the pool's next slot.

    Each slot is checked and refilled after its call. Doing so before the call would warm the
    cache. Refilling it is also what pushes the other slots out. It is refilled from the
    operation's own block, on which no timed call runs.
    """

    def __init__(self, operation: Operation) -> None:
        is_on_gpu = operation.array_library is not NUMPY
        self._slots = pool_slots(operation.case, operation.world.size, is_on_gpu)
        self._pool = operation.allocate_block(self._slots * operation.block.size)
        self._next_slots = cycle(range(self._slots))
        super().__init__(operation, self._slots)
        library = self._library = operation.array_library
        library.view(self._pool).reshape(self._slots, -1)[:] = library.view(operation.block)
        library.wait()

    def _slot(self, index: int) -> Array:
        size = self._operation.block.size
        return self._pool[index * size : (index + 1) * size]

    def _time_and_check_one(self) -> float:
        operation, library = self._operation, self._library
        if self._case.graph_launches:
            self._next_slots = cycle(range(self._slots))  # so that one graph serves every step
        indices = list(islice(self._next_slots, self._case.calls_in_a_row))
        seconds = operation.time_on([*map(self._slot, indices)])
        self.world.job.barrier()
        for slot in map(self._slot, dict.fromkeys(indices)):
            outputs = rebase_views(operation.outputs, operation.block, slot)
            self._record_error(self._values.find_mismatch(outputs))
            library.view(slot)[:] = library.view(operation.block)
        library.wait()
        return seconds

    def _make_native_timer(self, operation: PlannedOperation) -> Callable[[int], Array]:
        """Plan a call and a check on the first slot. Each moves on by a slot whenever it runs."""
        blocks, calls = self._pool.reshape(self._slots, -1), self.calls_per_step
        step, self._check = operation.make_plan_on(blocks[0]), NativePlan()
        assert isinstance(step, NativePlan)
        outputs = rebase_views(operation.outputs, operation.block, blocks[0])
        self._values.add_native_comparison(self._check, outputs)
        self._check.copy(operation.block, blocks[0])
        for plan in (step, self._check):
            plan.rotate(blocks)

        def add_checks(before: NativePlan, after: NativePlan) -> None:
            after.repeat(self._check, min(calls, self._slots))

        return operation.make_native_timer(self.world.job, calls, add_checks, step)
