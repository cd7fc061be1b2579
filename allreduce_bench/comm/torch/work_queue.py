"""The one order of a group's collectives, whether we run them or Gloo does.

Ranks pair their calls by order alone, so the order must follow from the program and never from
timing. Calls and callbacks run in the order in which they were made or attached, on a thread or in
whoever waits for them first. A call that a callback makes runs at once, in the callback's place.
"""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch

from allreduce_bench.comm.errors import CommunicatorError
from allreduce_bench.comm.torch.work import FINISHED, Job, Work

# Under this switch of torch 2.6 and later, a program may wait on the tensor and not on our Work.
_may_skip_wait = getattr(
    torch._C._distributed_c10d, "_allow_inflight_collective_as_graph_input", lambda: False
)


class WorkQueue:
    def __init__(self, on_thread_change: Callable[[bool], None]) -> None:
        self._waiting: deque[Work] = deque()
        self._lock = threading.RLock()  # a future's callback may make a call of its own
        self._wake: SimpleQueue[bool] = SimpleQueue()
        self._set_in_background = on_thread_change
        self._thread: threading.Thread | None = None
        self._runner: int | None = None  # the thread that is in a call, or in a callback
        self._running: Work | None = None
        self._is_in_queued_callback = False
        # Until these have run, a later call must not be handed to Gloo.
        self._may_call_gloo: set[Work] = set()
        self._is_handing_to_gloo = False

    def run(self, job: Job) -> Any:
        if self._runner == threading.get_ident():
            self._admit_call_from_callback()
            job()
            return FINISHED
        with self._lock:
            while self._waiting:
                self._run_next()
            job()
        return FINISHED

    def start(self, job: Job, result: object, may_call_gloo: bool = False) -> Work:
        work = Work(self, job, result)
        if self._runner == threading.get_ident():
            self.run(work.run)
        else:
            self._append(work, may_call_gloo)
        if _may_skip_wait():
            work.wait()
        return work

    def start_on_gloo(self, hand_over: Callable[[], Job], result: object) -> Work:
        """`hand_over` starts the call on Gloo's threads, and returns the job of waiting for it."""
        if torch.autograd._profiler_enabled() and self._may_call_gloo:
            self.run(lambda: None)  # the profiler would miss a call made from our thread
        if self._runner != threading.get_ident():
            self._is_handing_to_gloo = True
            try:
                if not self._may_call_gloo:
                    return self.start(hand_over(), result)
            finally:
                self._is_handing_to_gloo = False
        return self.start(lambda: hand_over()(), result, may_call_gloo=True)

    def start_callback(self, callback: Job, deliver: Callable[[object], None]) -> None:
        def job() -> None:
            outer, self._is_in_queued_callback = self._is_in_queued_callback, True
            try:
                outcome = callback()
            finally:
                self._is_in_queued_callback = outer
            deliver(outcome)

        self._append(Work(self, job, None), may_call_gloo=True)

    def help_until(self, is_done: Callable[[], bool]) -> None:
        """Run what is waiting, unless another thread is doing so."""
        while not is_done() and self._lock.acquire(blocking=False):
            try:
                if is_done() or not self._waiting:
                    return
                self._run_next()
            finally:
                self._lock.release()

    def close(self) -> None:
        self._wake.put(False)

    def _admit_call_from_callback(self) -> None:
        """A callback on a future that is not ours has a known place only if nothing is waiting."""
        if self._is_in_queued_callback:
            return
        assert self._running
        self._may_call_gloo.add(self._running)
        if self._is_handing_to_gloo or self._waiting:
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
            self._thread = threading.Thread(target=self._serve, daemon=True)
            self._thread.start()
        self._wake.put(True)

    def _serve(self) -> None:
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
