"""An NCCL communicator with its stream, and the plans that call it."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from functools import partial
from typing import NamedTuple

from allreduce_bench import native
from allreduce_bench.backends.nccl.library import (
    DATATYPES,
    OPS,
    SYMMETRIC_WINDOW,
    UniqueId,
    load_nccl,
)
from allreduce_bench.backends.nccl.log import flush_log, recording_transport
from allreduce_bench.comm.plan import NativePlan, Plan, PythonPlan, new_plan
from allreduce_bench.devices.driver import Gpu, GpuError, Stream, call_c, function_address
from allreduce_bench.world import World

_NOT_READY = 600
_ABORT_SECONDS = 2.0
# For each kind of --register, the functions that register a buffer and deregister it.
REGISTRATIONS = {
    "local": ("ncclCommRegister", "ncclCommDeregister"),
    "symmetric": ("ncclCommWindowRegister", "ncclCommWindowDeregister"),
}


class Allocation(NamedTuple):
    address: int
    is_registered: bool  # NCCL reports success even where it declines
    deregister: Callable[[], None]
    free: Callable[[], None]


class NcclCommunicator:
    """A communicator over the ranks of `peers`, on this rank's GPU. Creating it is collective."""

    def __init__(self, gpu: Gpu, peers: World) -> None:
        self.gpu, self.nccl = gpu, load_nccl()
        gpu.make_current()
        self.stream = Stream(gpu.driver)
        self.retired: list[Allocation] = []  # out of use, but not yet safe to free
        self._barrier_value = gpu.allocate(4)
        with recording_transport(self.nccl.path, peers) as self.connection:
            self.handle = self._join(peers)
            self.barrier, self._idle = self.new_plan(), self.new_plan()
            self.add_barrier(self.barrier)
            for plan in (self.barrier, self._idle):
                self.add_wait(plan)
            self.run(self.barrier)

    def _join(self, peers: World) -> int:
        unique_id, handle = UniqueId(), c_void_p()
        if peers.rank == 0:
            self.call("ncclGetUniqueId", byref(unique_id))
        unique_id = UniqueId.from_buffer_copy(peers.broadcast(bytes(unique_id)))
        self.call("ncclCommInitRank", byref(handle), peers.size, unique_id, peers.rank)
        return handle.value or 0

    def call(self, function: str, *arguments: object) -> None:
        if result := call_c(self.nccl.library, function, *arguments):
            raise GpuError(f"{function} failed: {self.nccl.describe(result)}")

    def enqueue(self, function: str, *arguments: int) -> None:
        """Call a collective now. Its last two arguments, left out here, are always the same."""
        self.call(function, *arguments, self.handle, self.stream.handle)

    def wait(self) -> None:
        self.run(self._idle)

    def new_plan(self) -> Plan:
        return new_plan(self._error_for)

    def add_call(self, plan: Plan, function: str, *arguments: int) -> None:
        """Add to a plan the call that `enqueue` would make."""
        plan.c(self.nccl.address(function), *arguments, self.handle, self.stream.handle)

    def add_barrier(self, plan: Plan) -> None:
        """Add an all-reduce of one value. It is a sum of floats, which every algorithm has."""
        value = self._barrier_value
        self.add_call(plan, "ncclAllReduce", value, value, 1, DATATYPES["float32"], OPS["sum"])

    def add_launch(self, plan: Plan, graph: int) -> None:
        driver, stream = self.gpu.driver, self.stream.handle
        if isinstance(plan, PythonPlan):
            plan.python(lambda: driver.call(driver.symbols.launch_graph, graph, stream))
        else:
            launch = function_address(driver.library, driver.symbols.launch_graph)
            plan.c(native.extension.launch_graph, launch, graph, stream)

    def add_wait(self, plan: Plan) -> None:
        """Add a wait until the stream is idle, which an error of NCCL or a signal ends early."""
        if isinstance(plan, PythonPlan):
            plan.python(self._wait_in_python)
            return
        driver, extension = self.gpu.driver, native.extension
        stream = (function_address(driver.library, driver.symbols.query_stream), self.stream.handle)
        errors = (self.nccl.address("ncclCommGetAsyncError"), self.handle)
        plan.c(extension.wait_for_stream, *stream, *errors, extension.was_interrupted)

    def _wait_in_python(self) -> None:
        driver, error = self.gpu.driver, c_int()
        query = driver.symbols.query_stream
        while (status := call_c(driver.library, query, self.stream.handle)) == _NOT_READY:
            self.call("ncclCommGetAsyncError", self.handle, byref(error))
            if error.value:
                raise self._error_for(error.value)
            os.sched_yield()
        if status:
            raise GpuError(f"the GPU failed: {driver.describe(status)}")

    def _error_for(self, code: int) -> GpuError:
        if native.AVAILABLE and (status := code - native.extension.DRIVER_ERROR) > 0:
            return GpuError(f"the GPU failed: {self.gpu.driver.describe(status)}")
        return GpuError(f"{self.gpu.vendor.nccl.upper()} failed: {self.nccl.describe(code)}")

    def run(self, plan: Plan) -> None:
        with self._aborting_on_error():
            plan.run()

    def time(self, plan: NativePlan) -> float:
        """Return the seconds that a plan takes, from the end of a barrier on the GPUs."""
        assert isinstance(self.barrier, NativePlan)
        with self._aborting_on_error():
            return float(plan.time(self.barrier, NativePlan(), repeats=1, steps=1)[0])

    @contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        """Abort the communicator if the block fails, or its kernels would spin on the GPU."""
        try:
            yield
        except BaseException:
            # The abort can hang too, and must not keep the error from being shown.
            arguments = (self.nccl.library, "ncclCommAbort", self.handle)
            abort = threading.Thread(target=call_c, args=arguments, daemon=True)
            abort.start()
            abort.join(_ABORT_SECONDS)
            raise

    def allocate(self, size_bytes: int, register: str | None) -> Allocation:
        """Return memory on the GPU, registered in the way that --register names. Collective."""
        if not register:
            plain = self.gpu.allocate(size_bytes)
            return Allocation(plain, False, lambda: None, partial(self.gpu.free, plain))
        memory, registration = c_void_p(), c_void_p()
        register_function, deregister_function = REGISTRATIONS[register]
        flags = [SYMMETRIC_WINDOW] if register == "symmetric" else []
        self.call("ncclMemAlloc", byref(memory), size_bytes)
        self.call(register_function, self.handle, memory, size_bytes, byref(registration), *flags)

        def deregister() -> None:
            if registration:
                self.call(deregister_function, self.handle, registration)

        free = partial(self.call, "ncclMemFree", memory)
        return Allocation(memory.value or 0, bool(registration), deregister, free)

    def release(self, allocation: Allocation, was_in_a_graph: bool) -> None:
        """Deregister memory, and free it now or else when the communicator is closed.

        NCCL registers a graph's buffers by itself, and forgets them only some time after the
        graph is gone. A new buffer at the same address would be taken for the old one.
        """
        allocation.deregister()
        if was_in_a_graph:
            self.retired.append(allocation)
        else:
            allocation.free()

    def close(self) -> None:
        self.call("ncclCommDestroy", self.handle)
        self.stream.close()
        self.gpu.free(self._barrier_value)
        for allocation in self.retired:
            allocation.free()
        flush_log(self.nccl.path)
