"""Running an operation on known inputs, and comparing every step's result with the answer."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from allreduce_bench import native
from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.buffers import rebase_views
from allreduce_bench.backends.planned import PlannedOperation
from allreduce_bench.cases.collectives import BARRIER, BROADCAST, ROOT, SCATTER
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.plan import NativePlan
from allreduce_bench.measure.patterns import Pattern, within_tolerance

_PERIODS_PER_BLOCK = 32  # limits the size of numpy's temporary arrays
_MIN_POISONED = 32  # elements of each output, before each step
_PAGE_BYTES = 4096
_POISON_SHIFT = 389  # how far the poisoned elements move with each step, as in check.c
_MIN_DELAY_SECONDS = 0.002
_MAX_DELAY_SECONDS = 1.0


class _ExpectedPart(NamedTuple):
    """A part of an output tensor, and one period of the values that it must hold."""

    tensor: int
    start: int
    length: int
    period: Array


class CheckedOperation:
    """An operation on known inputs, whose result is checked after every step."""

    def __init__(self, operation: Operation) -> None:
        self.world, self.calls_per_step = operation.world, operation.calls_per_step
        self.settling_steps = operation.settling_steps
        self.switch_alignment = operation.switch_alignment
        self.error: str | None = None  # the first that this rank found
        self.note: str | None = None
        self._operation = operation
        self._case = case = operation.case
        self._pattern = Pattern(case, self.world.size)
        # Each tensor starts at its own offset in the pattern, so that swapped tensors are caught.
        self._offsets = [0, *accumulate(case.counts)]
        self._poison = self._pattern.poison
        # In place, a step overwrites its inputs. Pipelined calls leave no time to refill them.
        self._refills_inputs = case.in_place and self.calls_per_step == 1
        if case.in_place and not self._refills_inputs:
            self._load_constant_inputs()
        else:
            self._load_round(0)
        self._poison_offset = np.zeros(1, np.uint64)
        self._mismatch = np.zeros(3, np.uint64)  # native.h's Mismatch
        self._native_timer: Callable[[int], Array] | None = None
        if isinstance(operation, PlannedOperation) and operation.loop == "native":
            self._native_timer = self._make_native_timer(operation)

    def time(self, steps: int) -> Array:
        """Time and check `steps` steps, and return this rank's seconds for each."""
        if not self._native_timer:
            return np.array([self._time_and_check_one() for _ in range(steps)])
        seconds = self._native_timer(steps)
        self._report_native_mismatch()
        return seconds

    def _time_and_check_one(self) -> float:
        self._reset_buffers()
        seconds = float(self._operation.time(1)[0])
        self.world.job.barrier()  # a check must not slow a rank that is still being timed
        self._read_and_compare()
        return seconds

    def _make_native_timer(self, operation: PlannedOperation) -> Callable[[int], Array]:
        job, calls = self.world.job, self.calls_per_step
        return operation.make_native_timer(job, calls, self._add_native_checks)

    def finish(self, step_seconds: float) -> None:
        """Run the checks that timed steps cannot make: a late rank, and different inputs."""
        if self.world.size > 1 and (self._case.collective is BARRIER or not self._native_timer):
            self._check_that_a_step_waits(step_seconds)
        # Only a pipelined step's last call was checked, so check as many calls again, one by one.
        rounds = self._pattern.rounds
        calls = rounds - 1 if self.calls_per_step == 1 else max(rounds, self.calls_per_step)
        for call in range(1, calls + 1):
            self._load_round(call % rounds)
            self.world.barrier()
            self._operation.run()
            self._read_and_compare()

    def release(self) -> None:
        """Free what this object holds, apart from the operation."""

    def _check_that_a_step_waits(self, step_seconds: float) -> None:
        """Start one rank late, and record an error if a rank that needs its data finishes early."""
        world, case = self.world, self._case
        late_ranks = [ROOT if case.collective in (BROADCAST, SCATTER) else world.size - 1]
        if case.collective is BARRIER:
            late_ranks += [0, world.size // 2]  # a barrier has no result to check instead
        elif step_seconds < 0.01:
            late_ranks *= 3
        segments = case.collective.expected(case.largest_count, world.rank, world.size)
        for late in late_ranks:
            needs_it = world.rank != late and (
                case.collective is BARRIER or any(late in segment.ranks for segment in segments)
            )
            self._reset_buffers()
            world.barrier()
            start = time.perf_counter()
            world.barrier()
            usual = step_seconds + max(world.allgather(time.perf_counter() - start))
            delay = min(_MIN_DELAY_SECONDS + 2 * usual, _MAX_DELAY_SECONDS)
            start = time.perf_counter()  # before the barrier, so before the late rank's sleep
            world.barrier()
            if world.rank == late:
                time.sleep(delay)
            if case.timing == "pipelined":
                self._operation.run_back_to_back(1)
            else:
                self._operation.run()
            if needs_it and time.perf_counter() - start < 0.9 * delay:
                self._record_error(
                    f"a step ended before rank {world.job_ranks[late]} had begun it, so its work "
                    "was skipped or left for later, and its time means nothing"
                )
            self._read_and_compare()

    def _load_round(self, round_: int) -> None:
        """Load one round of the pattern: fill the inputs, and compute the expected outputs."""
        rank, ranks, pattern = self.world.rank, self.world.size, self._pattern
        own = np.tile(pattern.input(rank, round_), 2)
        self._input_periods = [
            self._slice_period(own, offset, values.size)
            for values, offset in zip(self._operation.inputs, self._offsets, strict=False)
        ]
        answers: dict[Sequence[int], Array] = {}
        self._expected: list[_ExpectedPart] = []
        for tensor, count in enumerate(self._case.counts):
            offset = self._offsets[tensor]
            segments = self._case.collective.expected(count, rank, ranks)
            for start, length, senders, source in segments:
                if senders not in answers:
                    answers[senders] = np.tile(pattern.answer(senders, round_), 2)
                period = self._slice_period(answers[senders], offset + source, length)
                self._expected.append(_ExpectedPart(tensor, start, length, period))
        self._poison_and_fill()

    def _load_constant_inputs(self) -> None:
        """Load inputs that the collective leaves unchanged, however often it runs in place."""
        self._load_round(0)
        is_sum = self._case.collective.reduces and self._case.op in ("sum", "avg")
        constant = np.full(self._pattern.period, 0 if is_sum else 1, self._case.dtype)
        self.note = f"timed on {'zeros' if is_sum else 'ones'}"
        self._input_periods = [constant] * len(self._input_periods)
        self._expected = [part._replace(period=constant) for part in self._expected]
        self._poison_and_fill()

    def _slice_period(self, two_periods: Array, offset: int, length: int) -> Array:
        """Return the period that starts at `offset`, cut to at most `length` elements."""
        phase = offset % self._pattern.period
        return two_periods[phase : phase + min(length, self._pattern.period)]

    def _poison_and_fill(self) -> None:
        """Overwrite the outputs with a value that no answer has, and write the inputs."""
        for output in self._operation.outputs:
            output[:] = self._poison
        for values, period in zip(self._operation.inputs, self._input_periods, strict=True):
            for _, block in _period_blocks(values, period.size):
                block[:] = period[: block.shape[1]]
        self._operation.write()

    def _reset_buffers(self) -> None:
        """Prepare for a step: refill in-place inputs, and poison a sample of the outputs."""
        if self._refills_inputs:
            self._poison_and_fill()
        self._poison_offset += _POISON_SHIFT
        for part, stride in self._parts_to_poison():
            part[int(self._poison_offset[0]) % stride :: stride] = part[-1:] = self._poison

    def _parts_to_poison(self) -> Iterator[tuple[Array, int]]:
        """Yield each part of the outputs with a stride to poison it at, so skipped work shows.

        Poisoning every element would leave the output in the cache, and change the next step's
        time.
        """
        inputs = self._operation.inputs
        for expected in self._expected:
            part = self._output_view(expected)
            if not (self._case.in_place or np.may_share_memory(part, inputs[expected.tensor])):
                yield part, max(1, min(part.size // _MIN_POISONED, _PAGE_BYTES // part.itemsize))

    def _read_and_compare(self) -> None:
        self._operation.read()
        self._compare()

    def _compare(self) -> None:
        """Compare the outputs with the expected values, and record the first mismatch."""
        for expected in self._expected:
            for start, block in _period_blocks(self._output_view(expected), expected.period.size):
                wanted = expected.period[: block.shape[1]]
                right = within_tolerance(block, wanted, self._pattern.tolerance)
                if not right.all():
                    at = int(right.argmin())
                    self._record_mismatch(expected, start + at, block.flat[at])
                    return

    def _add_native_checks(self, before: NativePlan, after: NativePlan) -> None:
        """Add the equivalents of `_reset_buffers` and `_compare` to the plans of the C loop."""
        extension, poison, offset = native.extension, self._poison, self._poison_offset
        for part, stride in self._parts_to_poison():
            before.c(
                extension.poison_elements, part, part.size, part.itemsize, stride, poison, offset
            )
        if self._refills_inputs:
            for values, period in zip(self._operation.inputs, self._input_periods, strict=True):
                before.c(extension.fill_periodic, values, values.nbytes, period, period.nbytes)
        self._add_native_comparison(after, self._operation.block)

    def _add_native_comparison(self, plan: NativePlan, block: Array) -> None:
        parts = rebase_views(
            [*map(self._output_view, self._expected)], self._operation.block, block
        )
        for index, (found, expected) in enumerate(zip(parts, self._expected, strict=True)):
            arrays = (found, found.size, expected.period, expected.period.size, found.itemsize)
            reporting = (self._pattern.tolerance, index + 1, self._mismatch)
            plan.c(native.extension.compare_periodic, *arrays, *reporting)

    def _report_native_mismatch(self) -> None:
        if number := int(self._mismatch[0]):  # 0 for none, or else the part's index plus 1
            found = self._mismatch[2:].view(self._case.dtype)[0]
            self._record_mismatch(self._expected[number - 1], int(self._mismatch[1]), found)

    def _output_view(self, expected: _ExpectedPart) -> Array:
        output = self._operation.outputs[expected.tensor]
        return output[expected.start : expected.start + expected.length]

    def _record_mismatch(self, expected: _ExpectedPart, at: int, found: object) -> None:
        tensor = f" of tensor {expected.tensor}" if len(self._case.counts) > 1 else ""
        wanted = expected.period[at % expected.period.size]
        self._record_error(f"element {expected.start + at}{tensor} is {found}, not {wanted}")

    def _record_error(self, error: str) -> None:
        self.error = self.error or error


def _period_blocks(values: Array, period: int) -> Iterator[tuple[int, Array]]:
    """Yield (offset, view) pairs that cover `values`, with one period or the rest per row."""
    whole = values.size - values.size % period
    for start in range(0, whole, period * _PERIODS_PER_BLOCK):
        end = min(start + period * _PERIODS_PER_BLOCK, whole)
        yield start, values[start:end].reshape(-1, period)
    if whole < values.size:
        yield whole, values[whole:].reshape(1, -1)
