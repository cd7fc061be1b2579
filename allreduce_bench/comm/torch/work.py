"""What an async call returns: a Work, and its futures."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch._C import _distributed_c10d as c10d

from allreduce_bench.comm.errors import CommunicatorError

if TYPE_CHECKING:
    from allreduce_bench.comm.torch.work_queue import WorkQueue

T = TypeVar("T")
Action = Callable[[], object]
# Every synchronous call returns this. A Work of ours would add a quarter to a small call's time.
_finished_future: torch.futures.Future[object] = torch.futures.Future()
_finished_future.set_result([])
FINISHED: c10d.Work = c10d._create_work_from_future(_finished_future)  # type: ignore[attr-defined]


def hide_from_dynamo(cls: type[T]) -> type[T]:
    """Keep Dynamo, which fails on them, out of the methods that torch's C++ calls."""
    for name, member in [*vars(cls).items()]:
        if callable(member) and hasattr(cls.__mro__[1], name) and not name.startswith("__"):
            setattr(cls, name, torch.compiler.disable(member))  # type: ignore[no-untyped-call]
    return cls


@hide_from_dynamo
class Work(c10d.Work):
    """A queued call. torch's Work from a future would not do: its `wait` does not raise errors."""

    def __init__(self, queue: "WorkQueue", action: Action, result: object) -> None:
        super().__init__()
        self._queue, self._result = queue, result
        self._action: Action | None = action
        self._error: BaseException | None = None
        self._futures: list[Future] = []
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        """Make the call on this thread, keep its error if any, and complete the futures."""
        assert self._action
        try:
            self._action()
        except BaseException as error:
            self._error = error
        self._action = None
        self._unfinished.release()
        self._complete_futures()
        if isinstance(self._error, KeyboardInterrupt):
            raise self._error  # the thread that got it may be waiting for a later call

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not timeout:
            self._queue.run_until(self.is_completed)
        if self._action:
            seconds = timeout.total_seconds() if timeout else -1
            if not self._unfinished.acquire(timeout=seconds):
                raise CommunicatorError(f"the call is not done after {seconds:g} s")
            self._unfinished.release()
        if self._error:
            raise self._error
        return True

    def result(self) -> Any:
        if self._error:
            raise self._error
        return self._result

    def get_future(self) -> "Future":
        future = Future(self._queue)
        self._futures.append(future)
        if self.is_completed():
            self._complete_futures()
        return future

    def _complete_futures(self) -> None:
        while True:
            try:
                future = self._futures.pop()  # two threads may be here
            except IndexError:
                return
            future.set_result(_Failure(self._error) if self._error else self._result)

    def is_completed(self) -> bool:
        return not self._action

    def is_success(self) -> bool:
        return not self._error

    def exception(self) -> BaseException | None:
        return self._error


class Future(torch.futures.Future[Any]):
    """A future whose callbacks join the group's order of calls at the moment they are attached.

    torch runs a callback whenever its future completes. Its collectives would then fall between
    different calls of the main thread on each rank, and unrelated tensors would be summed.
    """

    def __init__(self, queue: "WorkQueue") -> None:
        super().__init__()
        self._queue = queue
        self._set_unwrap_func(_raise_if_failure)

    def then(self, callback: Callable[["Future"], object]) -> "Future":
        chained = Future(self._queue)

        def call() -> object:
            try:
                return callback(self)
            except BaseException as error:
                failure = RuntimeError(f"a callback raised {type(error).__name__}: {error}")
                failure.__cause__ = error
                return _Failure(failure)

        if self.done():
            chained.set_result(call())
        else:
            self._queue.start_callback(call, chained.set_result)
        return chained

    def add_done_callback(self, callback: Callable[[torch.futures.Future[Any]], None]) -> None:
        # Attached to a finished future, it is run at once, and torch logs what it raises.
        self.then(lambda _: torch.futures.Future.add_done_callback(self, callback))


class _Failure:
    """The value of a future that failed, as Python cannot set an error that C++ sees.

    DDP's C++ takes the value for a result. It either pickles it to find the tensors, or quotes it
    in saying that it is not a tensor. Both ways raise, with the error's message.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> NoReturn:
        raise self.error

    def __str__(self) -> str:
        return f"a failed future ({self.error})"


def _raise_if_failure(value: object) -> None:
    if isinstance(value, _Failure):
        raise value.error
