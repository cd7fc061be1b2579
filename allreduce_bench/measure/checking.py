"""Running an operation on known inputs, and comparing every step's result with the answer."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from allreduce_bench import native
from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.buffers import moved
from allreduce_bench.backends.planned import PlannedOperation
from allreduce_bench.cases.collectives import BARRIER, BROADCAST, ROOT, SCATTER
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.plan import NativePlan
from allreduce_bench.measure.patterns import Pattern, within_tolerance

_PERIODS_PER_BLOCK = 32  # bounds numpy's temporaries
_LEAST_SPOILED = 32
_PAGE_BYTES = 4096
_SPOIL_STEP = 389  # as in check.c
_LEAST_DELAY_SECONDS = 0.002
_LONGEST_DELAY_SECONDS = 1.0


class _Expected(NamedTuple):
    """A part of an output, and the period that it must repeat."""

    tensor: int
    start: int
    length: int
    period: Array


class CheckedOperation:
    """Times an operation as it would time itself, and between steps checks the last one."""

    def __init__(self, operation: Operation) -> None:
        self.world, self.calls_per_step = operation.world, operation.calls_per_step
        self.settling_steps = operation.settling_steps
        self.switch_alignment = operation.switch_alignment
        self.error: str | None = None  # this rank's first
        self.note: str | None = None
        self._operation = operation
        self._case = case = operation.case
        self._pattern = Pattern(case, self.world.size)
        # Each tensor takes up the pattern at its own place, so that swapped tensors are caught.
        self._offsets = [0, *accumulate(case.counts)]
        self._poison = self._pattern.poison
        # In place, a step spoils its inputs. Calls back to back must have some that it cannot.
        self._refills = case.in_place and self.calls_per_step == 1
        if case.in_place and not self._refills:
            self._load_fixed_point()
        else:
            self._load_round(0)
        self._phase = np.zeros(1, np.uint64)
        self._mismatch = np.zeros(3, np.uint64)  # native.h's Mismatch
        self._native_timer: Callable[[int], Array] | None = None
        if isinstance(operation, PlannedOperation) and operation.loop == "native":
            self._native_timer = self._make_native_timer(operation)

    def time(self, steps: int) -> Array:
        if not self._native_timer:
            return np.array([self._time_and_check_one() for _ in range(steps)])
        seconds = self._native_timer(steps)
        self._take_native_mismatch()
        return seconds

    def _time_and_check_one(self) -> float:
        self._before_step()
        seconds = float(self._operation.time(1)[0])
        self.world.job.barrier()  # a check must not slow a rank that is still being timed
        self._read_and_compare()
        return seconds

    def _make_native_timer(self, operation: PlannedOperation) -> Callable[[int], Array]:
        return operation.native_timer(self.world.job, self.calls_per_step, self._plan_checks)

    def finish(self, step_seconds: float) -> None:
        """The checks that the timed steps cannot make."""
        if self.world.size > 1 and (self._case.collective is BARRIER or not self._native_timer):
            self._check_that_a_step_waits(step_seconds)
        # Of calls back to back only the last is seen, so as many again are seen one by one.
        rounds = self._pattern.rounds
        calls = rounds - 1 if self.calls_per_step == 1 else max(rounds, self.calls_per_step)
        for call in range(1, calls + 1):
            self._load_round(call % rounds)
            self.world.barrier()
            self._operation.run()
            self._read_and_compare()

    def release(self) -> None:
        """Free what this holds beside the operation."""

    def _check_that_a_step_waits(self, step_seconds: float) -> None:
        """No rank can be done before a rank that it needs has begun. So start one late."""
        world, case = self.world, self._case
        latecomers = [ROOT if case.collective in (BROADCAST, SCATTER) else world.size - 1]
        if case.collective is BARRIER:
            latecomers += [0, world.size // 2]  # this is all that there is to check
        elif step_seconds < 0.01:
            latecomers *= 3
        segments = case.collective.expected(case.largest_count, world.rank, world.size)
        for late in latecomers:
            needs_it = world.rank != late and (
                case.collective is BARRIER or any(late in segment.ranks for segment in segments)
            )
            self._before_step()
            world.barrier()
            start = time.perf_counter()
            world.barrier()
            usual = step_seconds + max(world.allgather(time.perf_counter() - start))
            delay = min(_LEAST_DELAY_SECONDS + 2 * usual, _LONGEST_DELAY_SECONDS)
            start = time.perf_counter()  # before the barrier, so before the late rank's sleep
            world.barrier()
            if world.rank == late:
                time.sleep(delay)
            if case.timing == "pipelined":
                self._operation.run_back_to_back(1)
            else:
                self._operation.run()
            if needs_it and time.perf_counter() - start < 0.9 * delay:
                self._fail(
                    f"a step ended before rank {world.job_ranks[late]} had begun it, so its work "
                    "was skipped or left for later, and its time means nothing"
                )
            self._read_and_compare()

    def _load_round(self, round_: int) -> None:
        rank, ranks, pattern = self.world.rank, self.world.size, self._pattern
        own = np.tile(pattern.input(rank, round_), 2)
        self._input_periods = [
            self._from(own, offset, values.size)
            for values, offset in zip(self._operation.inputs, self._offsets, strict=False)
        ]
        answers: dict[Sequence[int], Array] = {}
        self._expected: list[_Expected] = []
        for tensor, count in enumerate(self._case.counts):
            for start, length, senders, source in self._case.collective.expected(
                count, rank, ranks
            ):
                if senders not in answers:
                    answers[senders] = np.tile(pattern.answer(senders, round_), 2)
                period = self._from(answers[senders], self._offsets[tensor] + source, length)
                self._expected.append(_Expected(tensor, start, length, period))
        self._poison_and_fill()

    def _load_fixed_point(self) -> None:
        """Inputs that every collective leaves as they are, however often it runs in place."""
        self._load_round(0)
        is_sum = self._case.collective.reduces and self._case.op in ("sum", "avg")
        constant = np.full(self._pattern.period, 0 if is_sum else 1, self._case.dtype)
        self.note = f"timed on {'zeros' if is_sum else 'ones'}"
        self._input_periods = [constant] * len(self._input_periods)
        self._expected = [part._replace(period=constant) for part in self._expected]
        self._poison_and_fill()

    def _from(self, two_periods: Array, offset: int, length: int) -> Array:
        phase = offset % self._pattern.period
        return two_periods[phase : phase + min(length, self._pattern.period)]

    def _poison_and_fill(self) -> None:
        for output in self._operation.outputs:
            output[:] = self._poison
        for values, period in zip(self._operation.inputs, self._input_periods, strict=True):
            for _, block in _blocks(values, period.size):
                block[:] = period[: block.shape[1]]
        self._operation.write()

    def _before_step(self) -> None:
        if self._refills:
            self._poison_and_fill()
        self._phase += _SPOIL_STEP
        for part, stride in self._to_spoil():
            part[int(self._phase[0]) % stride :: stride] = part[-1:] = self._poison

    def _to_spoil(self) -> Iterator[tuple[Array, int]]:
        """Outputs, each with a stride at which to spoil it, so that a skipped part shows.

        Spoiling every element would leave the output in the cache, and change the next step's time.
        """
        inputs = self._operation.inputs
        for expected in self._expected:
            part = self._output(expected)
            if not (self._case.in_place or np.may_share_memory(part, inputs[expected.tensor])):
                yield part, max(1, min(part.size // _LEAST_SPOILED, _PAGE_BYTES // part.itemsize))

    def _read_and_compare(self) -> None:
        self._operation.read()
        self._compare()

    def _compare(self) -> None:
        for expected in self._expected:
            for start, block in _blocks(self._output(expected), expected.period.size):
                wanted = expected.period[: block.shape[1]]
                right = within_tolerance(block, wanted, self._pattern.tolerance)
                if not right.all():
                    at = int(right.argmin())
                    self._fail_at(expected, start + at, block.flat[at])
                    return

    def _plan_checks(self, before: NativePlan, after: NativePlan) -> None:
        """`_before_step` and `_compare` for the C loop, in which no Python runs."""
        extension = native.extension
        for part, stride in self._to_spoil():
            before.c(
                extension.spoil, part, part.size, part.itemsize, stride, self._poison, self._phase
            )
        if self._refills:
            for values, period in zip(self._operation.inputs, self._input_periods, strict=True):
                before.c(extension.fill_periodic, values, values.nbytes, period, period.nbytes)
        self._plan_comparison(after, self._operation.block)

    def _plan_comparison(self, plan: NativePlan, block: Array) -> None:
        parts = moved([*map(self._output, self._expected)], self._operation.block, block)
        for index, (found, expected) in enumerate(zip(parts, self._expected, strict=True)):
            arrays = (found, found.size, expected.period, expected.period.size, found.itemsize)
            how = (self._pattern.tolerance, index + 1, self._mismatch)
            plan.c(native.extension.compare_periodic, *arrays, *how)

    def _take_native_mismatch(self) -> None:
        if number := int(self._mismatch[0]):
            found = self._mismatch[2:].view(self._case.dtype)[0]
            self._fail_at(self._expected[number - 1], int(self._mismatch[1]), found)

    def _output(self, expected: _Expected) -> Array:
        output = self._operation.outputs[expected.tensor]
        return output[expected.start : expected.start + expected.length]

    def _fail_at(self, expected: _Expected, at: int, found: object) -> None:
        tensor = f" of tensor {expected.tensor}" if len(self._case.counts) > 1 else ""
        wanted = expected.period[at % expected.period.size]
        self._fail(f"element {expected.start + at}{tensor} is {found}, not {wanted}")

    def _fail(self, error: str) -> None:
        self.error = self.error or error


def _blocks(values: Array, period: int) -> Iterator[tuple[int, Array]]:
    """Views of `values` with a period to a row, each after its place. The last may be short."""
    whole = values.size - values.size % period
    for start in range(0, whole, period * _PERIODS_PER_BLOCK):
        end = min(start + period * _PERIODS_PER_BLOCK, whole)
        yield start, values[start:end].reshape(-1, period)
    if whole < values.size:
        yield whole, values[whole:].reshape(1, -1)
