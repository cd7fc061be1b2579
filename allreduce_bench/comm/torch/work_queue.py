"""The queue that orders a group's collectives, whether we run them or Gloo does.

Ranks pair their calls by order alone, so the order must follow from the program and never from
timing. Calls and callbacks run in the order in which they were made or attached, on a thread or in
whoever waits for them first. A call that a callback makes runs at once, in the callback's place.
"""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from torch._C import _distributed_c10d as c10d
from torch._C._autograd import _profiler_enabled

from allreduce_bench.comm.errors import CommunicatorError
from allreduce_bench.comm.torch.work import FINISHED, Action, Work

# Under this switch of torch 2.6 and later, a program may wait on the tensor and not on our Work.
_may_skip_wait = getattr(c10d, "_allow_inflight_collective_as_graph_input", lambda: False)


class WorkQueue:
    def __init__(self, set_in_background: Callable[[bool], None]) -> None:
        self._waiting: deque[Work] = deque()
        self._lock = threading.RLock()  # a future's callback may make a call of its own
        self._wake: SimpleQueue[bool] = SimpleQueue()
        self._set_in_background = set_in_background  # is told when our own thread is the runner
        self._thread: threading.Thread | None = None
        self._runner: int | None = None  # the thread that is in a call, or in a callback
        self._running: Work | None = None
        self._is_in_queued_callback = False
        # Until these have run, a later call must not be submitted to Gloo.
        self._may_call_gloo: set[Work] = set()
        self._is_submitting = False

    def run(self, action: Action) -> c10d.Work:
        """Run the earlier calls and then this one, on the calling thread."""
        if self._runner == threading.get_ident():
            self._check_call_from_callback()
            action()
            return FINISHED
        with self._lock:
            while self._waiting:
                self._run_next()
            action()
        return FINISHED

    def start(self, action: Action, result: object, may_call_gloo: bool = False) -> Work:
        """Queue an async call. `result` is what its Work and futures will give."""
        work = Work(self, action, result)
        if self._runner == threading.get_ident():
            self.run(work.run)
        else:
            self._append(work, may_call_gloo)
        if _may_skip_wait():
            work.wait()
        return work

    def start_on_gloo(self, submit: Callable[[], Action], result: object) -> Work:
        """Queue a call of Gloo's. `submit` starts it, and returns a function that waits for it."""
        if _profiler_enabled() and self._may_call_gloo:
            self.run(lambda: None)  # the profiler would miss a call made from our thread
        if self._runner != threading.get_ident():
            self._is_submitting = True
            try:
                if not self._may_call_gloo:
                    return self.start(submit(), result)
            finally:
                self._is_submitting = False
        return self.start(lambda: submit()(), result, may_call_gloo=True)

    def start_callback(self, callback: Action, deliver: Callable[[object], None]) -> None:
        """Queue a future's callback, and pass what it returns to `deliver`."""

        def action() -> None:
            outer, self._is_in_queued_callback = self._is_in_queued_callback, True
            try:
                outcome = callback()
            finally:
                self._is_in_queued_callback = outer
            deliver(outcome)

        self._append(Work(self, action, None), may_call_gloo=True)

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Run queued calls until `is_done()`, unless another thread is running them."""
        while not is_done() and self._lock.acquire(blocking=False):
            try:
                if is_done() or not self._waiting:
                    return
                self._run_next()
            finally:
                self._lock.release()

    def close(self) -> None:
        self._wake.put(False)

    def _check_call_from_callback(self) -> None:
        """Raise if a callback that we did not queue makes a call while others are waiting."""
        if self._is_in_queued_callback:
            return
        assert self._running
        self._may_call_gloo.add(self._running)
        if self._is_submitting or self._waiting:
            raise CommunicatorError(
                "a callback made a collective call while later calls were waiting, so the ranks "
                "could run them in different orders. Attach the callback with then() to a call's "
                "own future, not to one from collect_all(), or wait for it before the next call"
            )

    def _append(self, work: Work, may_call_gloo: bool) -> None:
        if may_call_gloo:
            self._may_call_gloo.add(work)
        self._waiting.append(work)
        if not self._thread:
            self._thread = threading.Thread(target=self._run_in_background, daemon=True)
            self._thread.start()
        self._wake.put(True)

    def _run_in_background(self) -> None:
        while self._wake.get():
            with self._lock:
                if self._waiting:
                    self._set_in_background(True)
                    self._run_next()
                    self._set_in_background(False)

    def _run_next(self) -> None:
        outer, work = (self._runner, self._running), self._waiting.popleft()
        self._runner, self._running = threading.get_ident(), work
        try:
            work.run()
        finally:
            self._may_call_gloo.discard(work)
            self._runner, self._running = outer
