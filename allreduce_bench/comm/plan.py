"""A step as a fixed list of calls, made once and then run by C, or by Python without it."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from allreduce_bench import native
from allreduce_bench.cases.dtypes import OPS, Array, divide
from allreduce_bench.comm import wide
from allreduce_bench.comm.calls import kernel_codes
from allreduce_bench.comm.errors import Disagreement
from allreduce_bench.comm.memory import address
from allreduce_bench.frameworks.mpi_library import function_address

mpi_address = cache(function_address)
_WORD_MASK = (1 << 64) - 1
DISAGREED, MAY_OVERFLOW = -2, -3  # as in native.h


class Plan(ABC):
    """Calls run in the order they were added. The caller keeps their arrays alive."""

    def __init__(self) -> None:
        self.status = np.zeros(8, np.int64)  # larger than any MPI_Status
        self.temporaries: list[Array] = []

    @abstractmethod
    def c(self, function: int, *arguments: object) -> None:
        """Add a call of the C function at this address. Arrays are passed by address."""

    def mpi(self, name: str, *arguments: object) -> None:
        self.c(mpi_address(name), *arguments)

    def mpi_with_status(self, name: str, *arguments: object) -> None:
        self.mpi(name, *arguments, self.status)

    def own(self, array: Array) -> Array:
        """Keep an array alive for as long as the plan."""
        self.temporaries.append(array)
        return array

    @abstractmethod
    def combine(self, op: str, a: Array, b: Array, out: Array) -> None: ...

    @abstractmethod
    def require_equal(self, a: Array, b: Array, error: int) -> None:
        """If they differ, the run ends here and raises what `check` does for this error."""

    def find_large_value(self, values: Array, ranks: int, found: Array) -> None:
        limits = wide.large_range(values.dtype, ranks)
        self.c(
            native.extension.find_large_value, values, values.size, values.itemsize, *limits, found
        )

    def widen(self, values: Array, out: Array) -> None:
        dtype, _ = kernel_codes(values.dtype, "avg")
        self.c(native.extension.widen_values, dtype, values, out, values.size)

    def take_means(self, sums: Array, out: Array, ranks: int) -> None:
        dtype, _ = kernel_codes(out.dtype, "avg")
        self.c(native.extension.means_of_wide_sums, dtype, sums, out, out.size, ranks)

    def copy(self, source: Array, target: Array) -> None:
        if address(source) != address(target):
            self._copy(source, target)

    def divide(self, total: Array, divisor: int) -> None:
        if divisor > 1:
            self._divide(total, divisor)

    @abstractmethod
    def _copy(self, source: Array, target: Array) -> None: ...

    @abstractmethod
    def _divide(self, total: Array, divisor: int) -> None: ...

    @abstractmethod
    def run(self) -> None: ...


class NativePlan(Plan):
    """A table that the extension runs and times. It has no place for a Python call."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[list[int]] = []
        self._pointers: list[int] = []  # the places in the flat table that hold an array's address
        self._table = np.empty(0, np.uint64)
        self._packed_as = (0, 0)

    def c(self, function: int, *arguments: object) -> None:
        words = [function, *map(_word, arguments)]
        words += [0] * (native.extension.MAX_ARGUMENTS - len(arguments))
        first = len(self._calls) * len(words) + 1
        self._pointers += [
            place for place, given in enumerate(arguments, first) if isinstance(given, np.ndarray)
        ]
        self._calls.append(words)

    def __len__(self) -> int:
        return len(self._calls)

    def combine(self, op: str, a: Array, b: Array, out: Array) -> None:
        kernel = native.extension.kernel(*kernel_codes(out.dtype, op))
        self.c(native.extension.combine_pair, kernel, a, b, out, out.size)

    def require_equal(self, a: Array, b: Array, error: int) -> None:
        self.c(native.extension.require_equal, a, b, a.nbytes, error)

    def _copy(self, source: Array, target: Array) -> None:
        self.c(native.extension.copy_bytes, target, source, target.nbytes)

    def _divide(self, total: Array, divisor: int) -> None:
        kernel = native.extension.kernel(*kernel_codes(total.dtype, "avg"))
        self.c(native.extension.divide_values, kernel, total, total.size, divisor)

    def run(self) -> None:
        check(native.extension.run(self._packed()))

    def time(self, before: "NativePlan", after: "NativePlan", repeats: int, steps: int) -> Array:
        """Seconds per run, for `steps` steps of `repeats` runs. The other two are not timed."""
        seconds = np.empty(steps)
        plans = (before._packed(), self._packed(), after._packed())
        check(native.extension.time_steps(*plans, repeats, steps, address(seconds)))
        return seconds

    def mover(self, arrays: Sequence[Array]) -> Callable[[Sequence[Array]], None]:
        """A function that points the finished plan at other arrays, in place of these.

        They must not overlap.
        """
        self._packed()
        words, places = self._table.reshape(-1), np.array(self._pointers, np.intp)
        starts = np.array([*map(address, arrays)], np.uint64)
        ends = starts + np.array([array.nbytes for array in arrays], np.uint64)
        rising = np.argsort(starts)
        owners = rising[np.searchsorted(starts[rising], words[places], "right") - 1]
        is_inside = (starts[owners] <= words[places]) & (words[places] < ends[owners])
        places, owners = places[is_inside], owners[is_inside]
        offsets = words[places] - starts[owners]

        def move(others: Sequence[Array]) -> None:
            words[places] = np.array([*map(address, others)], np.uint64)[owners] + offsets

        return move

    def rotate(self, pool: Array) -> None:
        """Finish a plan on the first row of `pool`, so that each run moves it on to the next."""
        self._packed()
        places = np.array(self._pointers, np.uintp)
        pointers = self._table.reshape(-1)[places]
        first = np.uint64(address(pool))
        self._rotating = places[(pointers >= first) & (pointers < first + np.uint64(pool[0].size))]
        how = (self._rotating, self._rotating.size, pool[0].size, address(pool), pool.size)
        self.c(native.extension.rotate_pointers, None, *how)
        table, _ = self._packed()
        self._table[-1, 1] = table  # that call's first argument is the table that holds it

    def repeat(self, other: "NativePlan", times: int) -> None:
        """Add runs of a finished plan."""
        self.c(native.extension.repeat_plan, *other._packed(), times)

    def _packed(self) -> tuple[int, int]:
        if self._packed_as[1] != len(self._calls):
            self._table = np.array(self._calls, np.uint64)
            self._packed_as = (address(self._table), len(self._calls))
        return self._packed_as


class PythonPlan(Plan):
    """Callables over ctypes and numpy: for Gloo, and for when the extension is not built."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Callable[[], object]] = []

    def python(self, call: Callable[[], object]) -> None:
        self._calls.append(call)

    def c(self, function: int, *arguments: object) -> None:
        if native.AVAILABLE:  # ctypes would not pass on what a wait in the extension raises
            alone = NativePlan()
            alone.c(function, *arguments)
            self.python(alone.run)
        else:
            self.python(bind(function, *arguments))

    def combine(self, op: str, a: Array, b: Array, out: Array) -> None:
        self.python(partial(OPS[op], a, b, out))

    def require_equal(self, a: Array, b: Array, error: int) -> None:
        self.python(lambda: check(0 if a.tobytes() == b.tobytes() else error))

    def find_large_value(self, values: Array, ranks: int, found: Array) -> None:
        if native.AVAILABLE:  # it reads the values once, and numpy twice
            super().find_large_value(values, ranks, found)
        else:
            self.python(partial(wide.find_large_value, values, ranks, found))

    def widen(self, values: Array, out: Array) -> None:
        self.python(partial(wide.widen, values, out))

    def take_means(self, sums: Array, out: Array, ranks: int) -> None:
        self.python(partial(wide.take_means, sums, out, ranks))

    def _copy(self, source: Array, target: Array) -> None:
        self.python(partial(np.copyto, target, source))

    def _divide(self, total: Array, divisor: int) -> None:
        for start in range(0, total.size, 1 << 18):  # bounds numpy's temporaries
            self.python(partial(divide, total[start : start + (1 << 18)], divisor))

    def run(self) -> None:
        with np.errstate(all="ignore"):  # a caller's settings must not stop one rank halfway
            for call in self._calls:
                call()


def new_plan() -> Plan:
    return NativePlan() if native.AVAILABLE else PythonPlan()


def _word(argument: Any) -> int:
    if isinstance(argument, np.ndarray):
        return address(argument)
    if isinstance(argument, ctypes.Structure):
        return ctypes.addressof(argument)
    return int(getattr(argument, "handle", argument) or 0) & _WORD_MASK


def bind(function: int, *arguments: object) -> Callable[[], None]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(arguments))
    call = partial(prototype(function), *map(_word, arguments))
    return lambda: check(call())


def check(error: int) -> None:
    if error == DISAGREED:
        raise Disagreement("the ranks made different calls")
    if error == MAY_OVERFLOW:
        raise wide.SumMayOverflow("a value is too large to be averaged in its own dtype")
    if error:
        from mpi4py import MPI

        raise MPI.Exception(error)
