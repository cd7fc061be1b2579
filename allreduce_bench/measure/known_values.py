"""Writing known inputs into an operation's buffers, and comparing its outputs with the answer.

The buffers stay where they are. Only one period of each pattern goes to a GPU, once, and only
whether anything differs comes back.
"""

import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from allreduce_bench import native
from allreduce_bench.backends.base import Operation
from allreduce_bench.cases.collectives import ALLREDUCE, ALLTOALL, SENDRECV
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import address
from allreduce_bench.comm.plan import NativePlan
from allreduce_bench.devices.arrays import Integers, as_integers
from allreduce_bench.measure.patterns import Pattern, mismatches

_MIN_POISONED = 32  # elements of each output, before each step
_PAGE_BYTES = 4096
_POISON_SHIFT = 389  # how far the poisoned elements move with each step, as in check.c


class _ExpectedPart(NamedTuple):
    """A part of an output tensor, and one period of the values that it must hold."""

    tensor: int
    start: int
    length: int
    period: Integers

    def of(self, outputs: Sequence[Integers]) -> Integers:
        return outputs[self.tensor][self.start : self.start + self.length]


class _Round(NamedTuple):
    inputs: list[Integers]  # one period for each tensor
    expected: list[_ExpectedPart]


class KnownValues:
    """The inputs that an operation runs on, and its answers. `select` chooses among its rounds."""

    def __init__(self, operation: Operation) -> None:
        self._operation, self._library = operation, operation.array_library
        self._case, self._world = operation.case, operation.world
        self._pattern = Pattern(self._case, self._world.size)
        self.rounds = self._pattern.rounds
        # Each tensor starts at its own offset in the pattern, so that swapped tensors are caught.
        self._offsets = [0, *accumulate(self._case.counts)]
        self._poison = int(as_integers(self._pattern.poison)[0])
        self._poison_offset = np.zeros(1, np.uint64)
        self._mismatch = np.zeros(3, np.uint64)  # native.h's Mismatch
        self._first_rounds = [self._make_round(0), self._make_round(1)]
        self._round = self._first_rounds[0]

    def select(self, round_: int) -> None:
        self._round = self._first_rounds[round_] if round_ < 2 else self._make_round(round_)

    def select_repeatable(self) -> str | None:
        """Select inputs whose answer stays the same however often a call repeats in place.

        Return a note for the row, or None if the usual inputs are such.
        """
        case, rank = self._case, self._world.rank
        accumulates = case.collective.reduces and case.op not in ("min", "max")
        if not (accumulates or case.collective in (ALLTOALL, SENDRECV)):
            return None
        is_sum = case.collective.reduces and case.op in ("sum", "avg")
        constant = self._upload_twice(np.full(self._pattern.period, int(not is_sum), case.dtype))
        own, can_cancel = constant, self._world.size > 1 and case.dtype.kind != "u"
        if case.collective is ALLREDUCE and case.op == "sum" and can_cancel and rank < 2:
            # Two ranks' terms cancel in the first call, so a step that makes none is still caught.
            terms = self._pattern.input(0, 0)
            own = self._upload_twice(-terms if rank else terms)
        expected = self._first_rounds[0].expected
        self._round = _Round(
            self._input_periods(own),
            [part._replace(period=self._period(constant, 0, part.length)) for part in expected],
        )
        return f"timed on {'zeros' if is_sum else 'ones'}"

    def _make_round(self, round_: int) -> _Round:
        rank, ranks, pattern = self._world.rank, self._world.size, self._pattern
        answers: dict[Sequence[int], Integers] = {}
        expected = []
        for tensor, count in enumerate(self._case.counts):
            segments = self._case.expected(count, rank, ranks)
            for start, length, senders, source in segments:
                if senders not in answers:
                    answers[senders] = self._upload_twice(pattern.answer(senders, round_))
                period = self._period(answers[senders], self._offsets[tensor] + source, length)
                expected.append(_ExpectedPart(tensor, start, length, period))
        own = self._upload_twice(pattern.input(rank, round_))
        return _Round(self._input_periods(own), expected)

    def _upload_twice(self, period: Array) -> Integers:
        return self._library.upload(np.tile(period, 2))

    def _period(self, two_periods: Integers, offset: int, length: int) -> Integers:
        """Return the period that starts at `offset`, cut to at most `length` elements."""
        phase = offset % self._pattern.period
        return two_periods[phase : phase + min(length, self._pattern.period)]

    def _input_periods(self, two_periods: Integers) -> list[Integers]:
        places = zip(self._offsets, self._operation.inputs, strict=False)
        return [self._period(two_periods, offset, values.size) for offset, values in places]

    def fill(self) -> None:
        """Overwrite the outputs with a value that no answer has, and write the inputs."""
        operation, view = self._operation, self._library.view
        for output in operation.outputs:
            view(output)[:] = self._poison
        for values, period in zip(operation.inputs, self._round.inputs, strict=True):
            for _, block in self._period_blocks(view(values), len(period)):
                block[:] = period[: block.shape[1]]
        self._library.wait()
        operation.write()

    def poison_sample(self) -> None:
        """Overwrite a sample of the outputs, a different one each time, so skipped work shows."""
        self._poison_offset += _POISON_SHIFT
        for part, stride in self._parts_to_poison():
            part[int(self._poison_offset[0]) % stride :: stride] = self._poison
            part[len(part) - 1 :] = self._poison
        self._library.wait()

    def _parts_to_poison(self) -> Iterator[tuple[Integers, int]]:
        """Yield each part of the outputs, with a stride to poison it at.

        Poisoning every element would leave the output in the cache, and change the next step's
        time.
        """
        inputs, outputs = self._operation.inputs, self._operation.outputs
        views = [*map(self._library.view, outputs)]
        per_page = _PAGE_BYTES // self._case.dtype.itemsize
        for part in self._round.expected:
            is_the_input = address(outputs[part.tensor]) == address(inputs[part.tensor])
            if self._case.in_place or not is_the_input:  # In place, the inputs are filled after.
                yield part.of(views), max(1, min(part.length // _MIN_POISONED, per_page))

    def find_mismatch(self, outputs: Sequence[Array]) -> str | None:
        """Compare all of `outputs` with the answer, and describe the first wrong element."""
        views = [*map(self._library.view, outputs)]
        blocks = [
            (part, start, block)
            for part in self._round.expected
            for start, block in self._period_blocks(part.of(views), len(part.period))
        ]

        def compare(part: _ExpectedPart, block: Integers) -> Integers:
            return mismatches(block, part.period[: block.shape[1]], self._pattern.tolerance)

        are_wrong = [compare(part, block).any() for part, _, block in blocks]
        if not (blocks and reduce(operator.or_, are_wrong)):
            return None
        part, start, block = blocks[[*map(bool, are_wrong)].index(True)]
        at = start + int(self._library.download(compare(part, block)).argmax())
        return self._describe(part, at, self._library.download(part.of(views)[at : at + 1]))

    def _describe(self, part: _ExpectedPart, at: int, found: Array) -> str:
        tensor = f" of tensor {part.tensor}" if len(self._case.counts) > 1 else ""
        answer = self._library.download(part.period).view(self._case.dtype)
        values = f"{found.view(self._case.dtype)[0]}, not {answer[at % answer.size]}"
        return f"element {part.start + at}{tensor} is {values}"

    def _period_blocks(self, values: Integers, period: int) -> Iterator[tuple[int, Integers]]:
        """Yield (offset, view) pairs that cover `values`, with one period or the rest per row."""
        if not period:  # In an alltoallv, a rank may send nothing.
            return
        whole = len(values) - len(values) % period
        length = self._library.max_elements // period * period
        for start in range(0, whole, length):
            yield start, values[start : min(start + length, whole)].reshape(-1, period)
        if whole < len(values):
            yield whole, values[whole:].reshape(1, -1)

    def add_native_poison(self, plan: NativePlan) -> None:
        """Add the equivalent of `poison_sample` to a plan. The buffers must be on the host."""
        for part, stride in self._parts_to_poison():
            arguments = (part.size, part.itemsize, stride, self._pattern.poison)
            plan.c(native.extension.poison_elements, part, *arguments, self._poison_offset)

    def add_native_fill(self, plan: NativePlan) -> None:
        for values, period in zip(self._operation.inputs, self._round.inputs, strict=True):
            plan.c(native.extension.fill_periodic, values, values.nbytes, period, period.nbytes)

    def add_native_comparison(self, plan: NativePlan, outputs: Sequence[Array]) -> None:
        """Add the equivalent of `find_mismatch` to a plan. `native_mismatch` has its outcome."""
        for number, part in enumerate(self._round.expected, 1):
            found = part.of(outputs)
            arrays = (found, found.size, part.period, part.period.size, found.itemsize)
            reporting = (self._pattern.tolerance, number, self._mismatch)
            plan.c(native.extension.compare_periodic, *arrays, *reporting)

    def native_mismatch(self) -> str | None:
        number, at = map(int, self._mismatch[:2])  # The parts are numbered from 1, and 0 is none.
        if not number:
            return None
        return self._describe(self._round.expected[number - 1], at, self._mismatch[2:])
