"""Running an operation on known inputs, and comparing every step's result with the answer."""

import time
from collections.abc import Callable
from itertools import cycle

import numpy as np

from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.planned import PlannedOperation
from allreduce_bench.cases.case import PIPELINED_CALLS
from allreduce_bench.cases.collectives import BARRIER, BROADCAST, ROOT, SCATTER
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.plan import NativePlan
from allreduce_bench.measure.known_values import KnownValues

_MIN_DELAY_SECONDS = 0.002
_MAX_DELAY_SECONDS = 1.0


class CheckedOperation:
    """An operation on known inputs, whose result is checked after every step.

    `buffers` is how many sets of buffers the calls of a step take in turn.
    """

    def __init__(self, operation: Operation, buffers: int = 1) -> None:
        self.world, self.calls_per_step = operation.world, operation.calls_per_step
        self.settling_steps = operation.settling_steps
        self.switch_alignment = operation.switch_alignment
        self.error: str | None = None  # the first that this rank found
        self.note: str | None = None
        self._operation, self._case = operation, operation.case
        self.compute = operation.compute if self._case.compute else None
        self._values = KnownValues(operation)
        self._next_rounds = cycle((1, 0))
        # In place, a call overwrites its inputs, and the next one leaves no time to refill them.
        self._repeats_in_place = self._case.in_place and self._reuses_buffers(buffers)
        if self._repeats_in_place:
            self.note = self._values.select_repeatable()
        self._values.fill()
        self._native_timer: Callable[[int], Array] | None = None
        if isinstance(operation, PlannedOperation) and operation.loop == "native":
            self._native_timer = self._make_native_timer(operation)

    def _reuses_buffers(self, buffers: int) -> bool:
        return self._case.calls_in_a_row > buffers or self._case.graph_launches > 1

    def time(self, steps: int) -> Array:
        """Time and check `steps` steps, and return this rank's seconds for each."""
        if not self._native_timer:
            return np.array([self._time_and_check_one() for _ in range(steps)])
        seconds = self._native_timer(steps)
        self._record_error(self._values.native_mismatch())
        return seconds

    def _time_and_check_one(self) -> float:
        keeps_data_elsewhere = self._operation.keeps_data_elsewhere
        if keeps_data_elsewhere:
            # We cannot overwrite its last result, so we make that the wrong answer for this step.
            self._values.select(next(self._next_rounds))
            if self.note:  # Repeatable inputs always have the same answer, so get another first.
                self._check_one_call()
                self._values.select_repeatable()
        if keeps_data_elsewhere or self._case.in_place:
            self._values.fill()
        else:
            self._values.poison_sample()
        seconds = float(self._operation.time(1)[0])
        self.world.job.barrier()  # a check must not slow a rank that is still being timed
        self._read_and_compare()
        return seconds

    def _make_native_timer(self, operation: PlannedOperation) -> Callable[[int], Array]:
        def add_checks(before: NativePlan, after: NativePlan) -> None:
            self._values.add_native_poison(before)
            if self._case.in_place:
                self._values.add_native_fill(before)
            self._values.add_native_comparison(after, operation.outputs)

        return operation.make_native_timer(self.world.job, self.calls_per_step, add_checks)

    def finish(self, step_seconds: float) -> None:
        """Run the checks that timed steps cannot make: a late rank, and different inputs."""
        if self.world.size > 1 and (self._case.collective is BARRIER or not self._native_timer):
            self._check_that_a_step_waits(step_seconds)
        rounds = self._values.rounds
        calls = rounds - 1
        if self._reuses_buffers(1):  # Only a step's last call may have been seen, so check more.
            calls = max(rounds, min(self.calls_per_step, PIPELINED_CALLS))
        for call in range(1, calls + 1):
            self._values.select(call % rounds)
            self._check_one_call()

    def _check_one_call(self) -> None:
        self._values.fill()
        self.world.barrier()
        self._operation.run_as_timed() if self._case.compute else self._operation.run()
        self._read_and_compare()

    def _check_that_a_step_waits(self, step_seconds: float) -> None:
        """Start one rank late, and record an error if a rank that needs its data finishes early."""
        world, case = self.world, self._case
        late_ranks = [ROOT if case.collective in (BROADCAST, SCATTER) else world.size - 1]
        if case.collective is BARRIER:
            late_ranks += [0, world.size // 2]  # a barrier has no result to check instead
        elif step_seconds < 0.01:
            late_ranks *= 3
        segments = case.expected(case.largest_count, world.rank, world.size)
        for late in late_ranks:
            needs_it = world.rank != late and (
                case.collective is BARRIER or any(late in segment.ranks for segment in segments)
            )
            if not case.in_place:
                self._values.poison_sample()
            elif not self._repeats_in_place:
                self._values.fill()
            world.barrier()
            start = time.perf_counter()
            world.barrier()
            usual = step_seconds + max(world.allgather(time.perf_counter() - start))
            delay = min(_MIN_DELAY_SECONDS + 2 * usual, _MAX_DELAY_SECONDS)
            start = time.perf_counter()  # before the barrier, so before the late rank's sleep
            world.barrier()
            if world.rank == late:
                time.sleep(delay)
            self._operation.run_as_timed()
            if needs_it and time.perf_counter() - start < 0.9 * delay:
                self._record_error(
                    f"a step ended before rank {world.job_ranks[late]} had begun it, so its work "
                    "was skipped or left for later, and its time means nothing"
                )
            self._read_and_compare()

    def _read_and_compare(self) -> None:
        self._operation.read()
        self._record_error(self._values.find_mismatch(self._operation.outputs))

    def _record_error(self, error: str | None) -> None:
        self.error = self.error or error
