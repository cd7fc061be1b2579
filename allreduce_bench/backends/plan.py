"""A step as a fixed list of calls, made once and then run by C, or by Python without it."""

import ctypes
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from allreduce_bench import native
from allreduce_bench.backends.buffers import address
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import OPS, Array, divide
from allreduce_bench.frameworks.mpi_library import function_address

_mpi_address = cache(function_address)
_WORD_MASK = (1 << 64) - 1


class Plan(ABC):
    """Calls run in the order they were added. The caller keeps their arrays alive."""

    def __init__(self, case: Case) -> None:
        self._op = case.op
        self._status = np.zeros(8, np.int64)  # larger than any MPI_Status

    @abstractmethod
    def c(self, function: int, *arguments: object) -> None:
        """Add a call of the C function at this address. Arrays are passed by address."""

    def mpi(self, name: str, *arguments: object) -> None:
        self.c(_mpi_address(name), *arguments)

    def mpi_with_status(self, name: str, *arguments: object) -> None:
        self.mpi(name, *arguments, self._status)

    def wait(self, request: Array) -> None:
        self.mpi_with_status("MPI_Wait", request)

    @abstractmethod
    def wait_asleep(self, request: Array) -> None: ...

    @abstractmethod
    def combine(self, a: Array, b: Array, out: Array) -> None: ...

    def copy(self, source: Array, target: Array) -> None:
        if address(source) != address(target):
            self._copy(source, target)

    def average(self, total: Array, ranks: int) -> None:
        """Turn a sum into the mean, if that is the case's op."""
        if self._op == "avg":
            self._divide(total, ranks)

    @abstractmethod
    def _copy(self, source: Array, target: Array) -> None: ...

    @abstractmethod
    def _divide(self, total: Array, ranks: int) -> None: ...

    @abstractmethod
    def run(self) -> None: ...


class NativePlan(Plan):
    """A table that the extension runs and times. It has no place for a Python call."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self._kernels = native.extension.kernels(case.dtype.name)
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

    def wait_asleep(self, request: Array) -> None:
        self.c(native.extension.wait_asleep, _mpi_address("MPI_Test"), request, self._status)

    def combine(self, a: Array, b: Array, out: Array) -> None:
        self.c(self._kernels[self._op], a, b, out, out.size)

    def _copy(self, source: Array, target: Array) -> None:
        self.c(native.extension.copy_bytes, target, source, target.nbytes)

    def _divide(self, total: Array, ranks: int) -> None:
        self.c(self._kernels["divide"], total, total.size, ranks)

    def run(self) -> None:
        _check(native.extension.run(self._packed()))

    def time(self, before: "NativePlan", after: "NativePlan", repeats: int, steps: int) -> Array:
        """Seconds per run, for `steps` steps of `repeats` runs. The other two are not timed."""
        seconds = np.empty(steps)
        plans = (before._packed(), self._packed(), after._packed())
        _check(native.extension.time_steps(*plans, repeats, steps, address(seconds)))
        return seconds

    def mover(self, arrays: Sequence[Array]) -> Callable[[Sequence[Array]], None]:
        """A function that points the finished plan at other arrays, in place of these.

        They must be in rising order of address, and not overlap.
        """
        self._packed()
        words, places = self._table.reshape(-1), np.array(self._pointers, np.intp)
        starts = np.array([*map(address, arrays)], np.uint64)
        ends = starts + np.array([array.nbytes for array in arrays], np.uint64)
        owners = np.searchsorted(starts, words[places], "right") - 1
        is_inside = (owners >= 0) & (words[places] < ends[owners])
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
    """Callables over ctypes and numpy, for when the extension is not built."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self._calls: list[Callable[[], object]] = []

    def python(self, call: Callable[[], object]) -> None:
        self._calls.append(call)

    def c(self, function: int, *arguments: object) -> None:
        self.python(_bind(function, [*map(_word, arguments)]))

    def wait_asleep(self, request: Array) -> None:
        done = np.zeros(1, np.intc)
        test = _bind(_mpi_address("MPI_Test"), [*map(address, (request, done, self._status))])
        self.python(partial(_wait_asleep, test, done))

    def combine(self, a: Array, b: Array, out: Array) -> None:
        self.python(partial(OPS[self._op], a, b, out))

    def _copy(self, source: Array, target: Array) -> None:
        self.python(partial(np.copyto, target, source))

    def _divide(self, total: Array, ranks: int) -> None:
        for start in range(0, total.size, 1 << 18):  # bounds numpy's temporaries
            self.python(partial(divide, total[start : start + (1 << 18)], ranks))

    def run(self) -> None:
        for call in self._calls:
            call()


def new_plan(case: Case) -> Plan:
    return NativePlan(case) if native.AVAILABLE else PythonPlan(case)


def _word(argument: Any) -> int:
    if isinstance(argument, np.ndarray):
        return address(argument)
    if isinstance(argument, ctypes.Structure):
        return ctypes.addressof(argument)
    return int(getattr(argument, "handle", argument) or 0) & _WORD_MASK


def _bind(function: int, words: list[int]) -> Callable[[], None]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(words))
    call = partial(prototype(function), *words)
    return lambda: _check(call())


def _wait_asleep(test: Callable[[], None], done: Array) -> None:
    test()
    while not done[0]:
        time.sleep(1e-4)
        test()


def _check(error: int) -> None:
    if error:
        from mpi4py import MPI

        raise MPI.Exception(error)
