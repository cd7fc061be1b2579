"""Timing and checking an operation on buffers that have left the cache."""

import time
from collections.abc import Callable
from itertools import cycle, islice

from allreduce_bench.backends.base import PIPELINED_CALLS, Operation
from allreduce_bench.backends.buffers import HostPool, block_bytes
from allreduce_bench.backends.planned import PlannedOperation
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import allocate
from allreduce_bench.comm.plan import NativePlan
from allreduce_bench.host.limits import largest_cache
from allreduce_bench.measure.checking import CheckedOperation
from allreduce_bench.units import MIB

_MIN_POOL_BYTES = 256 * MIB  # at least twice a GPU's cache


def pool_slots(case: Case, ranks: int) -> int:
    """Return how many slots the pool needs to be at least twice the largest cache."""
    pool_bytes = max(_MIN_POOL_BYTES, 2 * largest_cache())
    slots = max(2, -(-pool_bytes // block_bytes(case, ranks)))
    # A step that goes round the pool must end where it began, so that each slot is checked once.
    while case.timing == "pipelined" and slots < PIPELINED_CALLS and PIPELINED_CALLS % slots:
        slots += 1
    return slots


class RotatedOperation(CheckedOperation):
    """A checked operation in which each call uses the pool's next slot.

    A slot is checked and written afresh just after its use, not before, which would bring it
    into the cache. Writing it whole is also what pushes the other slots out.
    """

    def __init__(self, operation: Operation) -> None:
        self._slots = pool_slots(operation.case, operation.world.size)
        self._pool = operation.make_pool(self._slots)
        self._next_slots = cycle(range(self._slots))
        self._initial_block = allocate(operation.block.size)
        super().__init__(operation)
        self._initial_block[:] = operation.block
        for slot in range(self._slots):
            self._pool.copy_to_slot(slot, self._initial_block)

    def _time_and_check_one(self) -> float:
        slots = list(islice(self._next_slots, self.calls_per_step))
        run = self._pool.make_step(slots)
        self._operation.line_up()
        start = time.perf_counter()
        run()
        seconds = (time.perf_counter() - start) / len(slots)
        self.world.job.barrier()
        for slot in dict.fromkeys(slots):
            self._pool.copy_from_slot(slot, self._operation.block)
            self._compare()
            self._pool.copy_to_slot(slot, self._initial_block)
        return seconds

    def _make_native_timer(self, operation: PlannedOperation) -> Callable[[int], Array]:
        assert isinstance(self._pool, HostPool)
        blocks, calls = self._pool.blocks, self.calls_per_step
        step, self._check = operation.make_plan_on(blocks[0]), NativePlan()
        assert isinstance(step, NativePlan)
        self._add_native_comparison(self._check, blocks[0])
        self._check.copy(self._initial_block, blocks[0])
        for plan in (step, self._check):
            plan.rotate(blocks)

        def add_checks(before: NativePlan, after: NativePlan) -> None:
            after.repeat(self._check, min(calls, self._slots))

        return operation.make_native_timer(self.world.job, calls, add_checks, step)

    def finish(self, step_seconds: float) -> None:
        self._poison_and_fill()  # the block was used to check the slots' results
        super().finish(step_seconds)

    def release(self) -> None:
        self._pool.close()
