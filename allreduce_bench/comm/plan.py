"""Plans: fixed lists of calls, built once and then run by the C extension or by Python."""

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
from allreduce_bench.comm.errors import CountsDiffer, Disagreement
from allreduce_bench.comm.memory import address
from allreduce_bench.frameworks.mpi_library import function_address

mpi_address = cache(function_address)
_WORD_MASK = (1 << 64) - 1
_DIVISION_LENGTH = 1 << 18  # elements at a time, which bounds numpy's temporary arrays
_ERROR_MESSAGES = {
    Disagreement: "the ranks made different calls",
    CountsDiffer: "a rank expects another count than its peer sends",
    wide.SumMayOverflow: "a value is too large to be averaged in its own dtype",
}
_ERROR_CODES: dict[type[Exception], int] = {}
if native.AVAILABLE:
    _ERROR_CODES[Disagreement] = native.extension.DISAGREED
    _ERROR_CODES[CountsDiffer] = native.extension.COUNTS_DIFFER
    _ERROR_CODES[wide.SumMayOverflow] = native.extension.MAY_OVERFLOW


ErrorFor = Callable[[int], Exception]  # turns a library's error code into an exception


def _mpi_error(code: int) -> Exception:
    from mpi4py import MPI

    return MPI.Exception(code)


class Plan(ABC):
    """A list of calls, which `run` makes in order. The caller must keep their arrays alive.

    Methods such as `copy` only add a call. Here it is to the extension; PythonPlan uses numpy.
    """

    def __init__(self, error_for: ErrorFor = _mpi_error) -> None:
        self._error_for = error_for
        self.status = np.zeros(8, np.int64)  # larger than any MPI_Status
        self.temporaries: list[Array] = []

    @abstractmethod
    def run(self) -> None: ...

    @abstractmethod
    def c(self, function: int, *arguments: object) -> None:
        """Add a call of the C function at this address. Arrays are passed by address."""

    def mpi(self, name: str, *arguments: object) -> None:
        """Add a call of the MPI function with this name."""
        self.c(mpi_address(name), *arguments)

    def mpi_with_status(self, name: str, *arguments: object) -> None:
        """Add a call of an MPI function whose last argument, left out here, is an MPI_Status."""
        self.mpi(name, *arguments, self.status)

    def keep_alive(self, array: Array) -> Array:
        """Keep an array alive for as long as the plan, and return it."""
        self.temporaries.append(array)
        return array

    def copy(self, source: Array, target: Array) -> None:
        if address(source) != address(target):
            self.c(native.extension.copy_bytes, target, source, target.nbytes)

    def combine(self, op: str, a: Array, b: Array, out: Array) -> None:
        """Add the elementwise reduction of `a` and `b` into `out`."""
        kernel = native.extension.kernel(*kernel_codes(out.dtype, op))
        self.c(native.extension.combine_pair, kernel, a, b, out, out.size)

    def divide(self, total: Array, divisor: int) -> None:
        if divisor > 1:
            kernel = native.extension.kernel(*kernel_codes(total.dtype, "avg"))
            self.c(native.extension.divide_values, kernel, total, total.size, divisor)

    def require_equal(self, a: Array, b: Array, error: type[Exception]) -> None:
        """Add a check that ends the run with `error` if the arrays differ."""
        self.c(native.extension.require_equal, a, b, a.nbytes, _ERROR_CODES[error])

    def find_large_value(self, values: Array, ranks: int, found: Array) -> None:
        """Add a scan that sets `found` to whether a value could make a sum over ranks overflow."""
        arguments = (values, values.size, values.itemsize, *wide.large_range(values.dtype, ranks))
        self.c(native.extension.find_large_value, *arguments, found)

    def widen(self, values: Array, out: Array) -> None:
        """Add the conversion of `values` to their wide form, which wide.py describes."""
        dtype, _ = kernel_codes(values.dtype, "avg")
        self.c(native.extension.widen_values, dtype, values, out, values.size)

    def take_means(self, sums: Array, out: Array, ranks: int) -> None:
        """Add the division of wide sums by `ranks`, and their conversion back into `out`."""
        dtype, _ = kernel_codes(out.dtype, "avg")
        self.c(native.extension.means_of_wide_sums, dtype, sums, out, out.size, ranks)


class NativePlan(Plan):
    """A plan held as a table that the extension runs and times. It cannot call Python."""

    def __init__(self, error_for: ErrorFor = _mpi_error) -> None:
        super().__init__(error_for)
        self._calls: list[list[int]] = []
        self._pointers: list[int] = []  # the indices in the flat table that hold an array's address
        self._table = np.empty(0, np.uint64)
        self._packed = (0, 0)

    def __len__(self) -> int:
        return len(self._calls)

    def run(self) -> None:
        _raise_on_error(native.extension.run(*self.table()), self._error_for)

    def c(self, function: int, *arguments: object) -> None:
        words = [function, *map(_machine_word, arguments)]
        words += [0] * (native.extension.MAX_ARGUMENTS - len(arguments))
        first = len(self._calls) * len(words) + 1
        self._pointers += [i for i, a in enumerate(arguments, first) if isinstance(a, np.ndarray)]
        self._calls.append(words)

    def repeat(self, other: "NativePlan", times: int) -> None:
        """Add runs of a finished plan."""
        self.c(native.extension.repeat_plan, *other.table(), times)

    def time(self, before: "NativePlan", after: "NativePlan", repeats: int, steps: int) -> Array:
        """Return the seconds per run in each of `steps` steps of `repeats` runs.

        `before` and `after` run around each step, and are not timed.
        """
        seconds, plans = np.empty(steps), (*before.table(), *self.table(), *after.table())
        arguments = (*plans, repeats, steps, seconds)
        bind(native.extension.time_plan, *arguments, error_for=self._error_for)()
        return seconds

    def make_rebinder(self, arrays: Sequence[Array]) -> Callable[[Sequence[Array]], None]:
        """Return a function that points the finished plan at other arrays instead of these.

        These arrays must not overlap each other.
        """
        self.table()
        words, indices = self._table.reshape(-1), np.array(self._pointers, np.intp)
        starts = np.array([*map(address, arrays)], np.uint64)
        ends = starts + np.array([array.nbytes for array in arrays], np.uint64)
        order = np.argsort(starts)
        owners = order[np.searchsorted(starts[order], words[indices], "right") - 1]
        is_inside = (starts[owners] <= words[indices]) & (words[indices] < ends[owners])
        indices, owners = indices[is_inside], owners[is_inside]
        offsets = words[indices] - starts[owners]

        def rebind(others: Sequence[Array]) -> None:
            words[indices] = np.array([*map(address, others)], np.uint64)[owners] + offsets

        return rebind

    def rotate(self, pool: Array) -> None:
        """Finish a plan built on the first row of `pool`, so that each run uses the next row."""
        self.table()
        indices, first = np.array(self._pointers, np.uintp), np.uint64(address(pool))
        pointers = self._table.reshape(-1)[indices]
        moving = indices[(pointers >= first) & (pointers < first + np.uint64(pool[0].size))]
        arguments = (self.keep_alive(moving), moving.size, pool[0].size, address(pool), pool.size)
        self.c(native.extension.rotate_pointers, None, *arguments)
        table, _ = self.table()
        self._table[-1, 1] = table  # that call's first argument is the table that holds it

    def table(self) -> tuple[int, int]:
        """Build the table if calls have been added, and return its address and its call count."""
        if self._packed[1] != len(self._calls):
            self._table = np.array(self._calls, np.uint64)
            self._packed = (address(self._table), len(self._calls))
        return self._packed


class PythonPlan(Plan):
    """A plan of Python callables, for Gloo and for when the extension is not built."""

    def __init__(self, error_for: ErrorFor = _mpi_error) -> None:
        super().__init__(error_for)
        self._calls: list[Callable[[], object]] = []

    def run(self) -> None:
        with np.errstate(all="ignore"):  # a caller's settings must not stop one rank halfway
            for call in self._calls:
                call()

    def python(self, call: Callable[[], object]) -> None:
        """Add a call of a Python function."""
        self._calls.append(call)

    def c(self, function: int, *arguments: object) -> None:
        self.python(bind(function, *arguments, error_for=self._error_for))

    def copy(self, source: Array, target: Array) -> None:
        if address(source) != address(target):
            self.python(partial(np.copyto, target, source))

    def combine(self, op: str, a: Array, b: Array, out: Array) -> None:
        self.python(partial(OPS[op], a, b, out))

    def divide(self, total: Array, divisor: int) -> None:
        if divisor > 1:
            for start in range(0, total.size, _DIVISION_LENGTH):
                self.python(partial(divide, total[start : start + _DIVISION_LENGTH], divisor))

    def require_equal(self, a: Array, b: Array, error: type[Exception]) -> None:
        def compare() -> None:
            if a.tobytes() != b.tobytes():
                raise error(_ERROR_MESSAGES[error])

        self.python(compare)

    def find_large_value(self, values: Array, ranks: int, found: Array) -> None:
        if native.AVAILABLE:  # it reads the values once, and numpy twice
            super().find_large_value(values, ranks, found)
        else:
            self.python(partial(wide.find_large_value, values, ranks, found))

    def widen(self, values: Array, out: Array) -> None:
        self.python(partial(wide.widen, values, out))

    def take_means(self, sums: Array, out: Array, ranks: int) -> None:
        self.python(partial(wide.take_means, sums, out, ranks))


def new_plan(error_for: ErrorFor = _mpi_error) -> Plan:
    return NativePlan(error_for) if native.AVAILABLE else PythonPlan(error_for)


def bind(function: int, *arguments: object, error_for: ErrorFor = _mpi_error) -> Callable[[], None]:
    """Return a callable that calls the C function at this address, and raises on an error."""
    if native.AVAILABLE:  # ctypes would lose an exception that a wait in the extension raises
        plan = NativePlan(error_for)
        plan.c(function, *arguments)
        return plan.run
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(arguments))
    call = partial(prototype(function), *map(_machine_word, arguments))
    return lambda: _raise_on_error(call(), error_for)


def _machine_word(argument: Any) -> int:
    """Convert an array, a structure, an mpi4py object, an integer or None to a C argument."""
    if isinstance(argument, np.ndarray):
        return address(argument)
    if isinstance(argument, ctypes.Structure):
        return ctypes.addressof(argument)
    return int(getattr(argument, "handle", argument) or 0) & _WORD_MASK


def _raise_on_error(code: int, error_for: ErrorFor) -> None:
    if code:
        for error, own_code in _ERROR_CODES.items():
            if code == own_code:
                raise error(_ERROR_MESSAGES[error])
        raise error_for(code)
