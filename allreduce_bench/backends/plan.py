"""A step as a fixed list of calls, made once and then run by C, or by Python without it."""

import ctypes
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from mpi4py import MPI

from allreduce_bench import native
from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.buffers import address
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import OPS, Array, divide
from allreduce_bench.frameworks.mpi_library import function_address
from allreduce_bench.world.base import World

_mpi_address = cache(function_address)
_WORD_MASK = (1 << 64) - 1


class Plan:
    """Arguments are captured by address, so the caller keeps the arrays alive."""

    def __init__(self, case: Case) -> None:
        self._op = case.op
        self._kernels = native.extension.kernels(case.dtype.name) if native.AVAILABLE else {}
        self._c_calls: list[list[int]] = []
        self._python_calls: list[Callable[[], object]] = []
        self._table: Array | None = None
        self._status = np.zeros(8, np.int64)  # larger than any MPI_Status

    def c(self, function: int, *arguments: object) -> None:
        words = [_word(argument) for argument in arguments]
        if native.AVAILABLE:
            padding = [0] * (native.extension.MAX_ARGUMENTS - len(words))
            self._c_calls.append([function, *words, *padding])
        else:
            self.python(_bind(function, words))

    def python(self, call: Callable[[], object]) -> None:
        """Only for plans that run without the extension."""
        self._python_calls.append(call)

    def mpi(self, name: str, *arguments: object) -> None:
        self.c(_mpi_address(name), *arguments)

    def mpi_with_status(self, name: str, *arguments: object) -> None:
        self.mpi(name, *arguments, self._status)

    def wait(self, request: Array, asleep: bool = False) -> None:
        if not asleep:
            self.mpi_with_status("MPI_Wait", request)
        elif native.AVAILABLE:
            self.c(native.extension.wait_asleep, _mpi_address("MPI_Test"), request, self._status)
        else:
            done = np.zeros(1, np.intc)
            test = _bind(_mpi_address("MPI_Test"), [*map(address, (request, done, self._status))])
            self.python(partial(_wait_asleep, test, done))

    def combine(self, a: Array, b: Array, out: Array) -> None:
        if native.AVAILABLE:
            self.c(self._kernels[self._op], a, b, out, out.size)
        else:
            self.python(partial(OPS[self._op], a, b, out))

    def copy(self, source: Array, target: Array) -> None:
        if address(source) == address(target):
            return
        if native.AVAILABLE:
            self.c(native.extension.copy_bytes, target, source, target.nbytes)
        else:
            self.python(partial(np.copyto, target, source))

    def average(self, total: Array, ranks: int) -> None:
        """Turn a sum into the mean, if that is the case's op."""
        if self._op != "avg":
            return
        if native.AVAILABLE:
            self.c(self._kernels["divide"], total, total.size, ranks)
        else:
            for start in range(0, total.size, 1 << 18):  # bounds numpy's temporaries
                self.python(partial(divide, total[start : start + (1 << 18)], ranks))

    @property
    def table(self) -> int:
        if self._table is None:
            self._table = np.array(self._c_calls, np.uint64)
        return address(self._table)

    def run(self) -> None:
        if native.AVAILABLE:
            _check(native.extension.run(self.table, len(self._c_calls)))
        for call in self._python_calls:
            call()

    def time(self, barrier: "Plan", repeats: int, steps: int) -> Array:
        seconds = np.empty(steps)
        _check(
            native.extension.time_steps(
                self.table, len(self._c_calls), barrier.table, repeats, steps, address(seconds)
            )
        )
        return seconds


class PlannedOperation(Operation):
    """Subclasses call `replan` once they are set up."""

    loop = "native" if native.AVAILABLE else "python"

    def __init__(self, case: Case, world: World, block: Array | None = None) -> None:
        super().__init__(case, world, block)
        self._barrier = Plan(case)
        self._barrier.mpi("MPI_Barrier", world.comm)

    @abstractmethod
    def build(self, plan: Plan) -> None:
        """Add one step's calls on `inputs` and `outputs`."""

    def replan(self) -> None:
        self._plan = Plan(self.case)
        self.build(self._plan)

    def use_inputs(self, arrays: Sequence[Array]) -> None:
        moved = [*map(address, arrays)] != [*map(address, self.inputs)]
        self.inputs = list(arrays)
        if moved:
            self.replan()

    def run(self) -> None:
        self._plan.run()

    def time(self, steps: int) -> Array:
        if not native.AVAILABLE:
            return super().time(steps)
        self.world.arrive()
        return self._plan.time(self._barrier, self.calls_per_step, steps)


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
        raise MPI.Exception(error)
