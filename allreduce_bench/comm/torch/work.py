"""Calls that run in the order they were made, on a thread or in whoever waits for them first."""

import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from allreduce_bench.comm.errors import CommunicatorError

T = TypeVar("T")
# For a call that is not async. A Work of our own would add a quarter to a small call's time.
_nothing_left = torch.futures.Future()
_nothing_left.set_result([])
_FINISHED = torch._C._distributed_c10d._create_work_from_future(_nothing_left)


def untraced(cls: type[T]) -> type[T]:
    """torch's C++ calls these methods from inside compiled code, and Dynamo fails on them."""
    for name, member in [*vars(cls).items()]:
        if callable(member) and hasattr(cls.__mro__[1], name) and not name.startswith("__"):
            setattr(cls, name, torch.compiler.disable(member))
    return cls


@untraced
class Work(dist.Work):  # type: ignore[misc]
    """Not a Work made from a future: the `wait` of those returns as if all were well."""

    def __init__(self, queue: "WorkQueue", job: Callable[[], object], tensors: Any) -> None:
        super().__init__()
        self._queue, self._tensors = queue, tensors
        self._job: Callable[[], object] | None = job
        self._error: BaseException | None = None
        self._triggers: list[Any] = []

    def run(self) -> None:
        assert self._job
        try:
            self._job()
        except BaseException as error:
            self._error = error
        self._job = None
        self._complete_futures()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._job and timeout:
            done = threading.Event()
            self.get_future().add_done_callback(lambda _: done.set())
            if not done.wait(timeout.total_seconds()):
                raise CommunicatorError(f"the call is not done after {timeout.total_seconds():g} s")
        elif self._job:
            self._queue.run_until(self.is_completed)
        if self._error:
            raise self._error
        return True

    def result(self) -> Any:
        if self._error:
            raise self._error
        return self._tensors

    def get_future(self) -> Any:
        """Only an error raised in `then` reaches DDP's C++: a set one would pass for a value."""
        trigger = torch.futures.Future()
        future = trigger.then(lambda _: self.result())
        self._triggers.append(trigger)
        if self.is_completed():
            self._complete_futures()
        return future

    def _complete_futures(self) -> None:
        while True:
            try:
                trigger = self._triggers.pop()  # two threads may be here
            except IndexError:
                return
            trigger.set_result(None)

    def is_completed(self) -> bool:
        return not self._job

    def is_success(self) -> bool:
        return not self._error

    def exception(self) -> BaseException | None:
        return self._error


class WorkQueue:
    def __init__(self, on_thread_change: Callable[[bool], None]) -> None:
        self._waiting: deque[Work] = deque()
        self._lock = threading.RLock()  # a future's callback may make a call of its own
        self._wake: SimpleQueue[bool] = SimpleQueue()
        self._set_in_background = on_thread_change
        self._thread: threading.Thread | None = None
        self._runner: int | None = None  # the thread that is in a call, or in its callbacks

    def run(self, job: Callable[[], object]) -> Any:
        with self._lock:
            while self._waiting:
                self._run_next()
            job()
        return _FINISHED

    def start(self, job: Callable[[], object], tensors: Any) -> Work:
        work = Work(self, job, tensors)
        self._waiting.append(work)
        if self._runner == threading.get_ident():
            self.run_until(work.is_completed)  # a callback may wait for its future, under our lock
            return work
        if not self._thread:
            self._thread = threading.Thread(target=self._serve, daemon=True)
            self._thread.start()
        self._wake.put(True)
        return work

    def run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            with self._lock:  # one at a time, so that a waiter need not sit out later calls
                if not self._waiting:
                    return
                if not is_done():
                    self._run_next()

    def close(self) -> None:
        self._wake.put(False)

    def _serve(self) -> None:
        while self._wake.get():
            with self._lock:
                if self._waiting:
                    self._set_in_background(True)
                    self._run_next()
                    self._set_in_background(False)

    def _run_next(self) -> None:
        outer, self._runner = self._runner, threading.get_ident()
        try:
            self._waiting.popleft().run()
        finally:
            self._runner = outer
