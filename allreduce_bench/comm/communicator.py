"""The Communicator, which checks each call and runs it directly in C or through a plan."""

import atexit
import json
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from allreduce_bench import native
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.arguments import (
    BadArgument,
    CheckedCall,
    check_alltoallv,
    check_arguments,
    check_counts,
    check_empty,
    new_result,
    new_rows,
)
from allreduce_bench.comm.calls import MESSAGE_CODES, NATIVE_CODES, Call, describe_disagreement
from allreduce_bench.comm.errors import CommunicatorError, CountsDiffer, Disagreement
from allreduce_bench.comm.host.shared_memory import CannotShare, allocate_shared
from allreduce_bench.comm.host.shm_group import NativeShmGroup
from allreduce_bench.comm.memory import round_up
from allreduce_bench.comm.peers import Peers, peers_of_mpi_comm, peers_of_the_job
from allreduce_bench.comm.placement import find_placement
from allreduce_bench.comm.plan_cache import PlanCache
from allreduce_bench.comm.router import Router
from allreduce_bench.comm.wide import SumMayOverflow
from allreduce_bench.errors import BadInput

if TYPE_CHECKING:
    from mpi4py import MPI
    from numpy.typing import DTypeLike

A = TypeVar("A")
_NAMES = NATIVE_CODES.collectives
_ALLREDUCE, _REDUCE, _REDUCE_SCATTER = map(_NAMES.index, ("allreduce", "reduce", "reduce_scatter"))
_BROADCAST, _ALLGATHER, _ALLTOALL = map(_NAMES.index, ("broadcast", "allgather", "alltoall"))
_ALLTOALLV, _BARRIER, _EMPTY = map(_NAMES.index, ("alltoallv", "barrier", "empty"))
_NOTHING = np.empty(0, np.float16)
_open_communicators: "weakref.WeakSet[Communicator]" = weakref.WeakSet()
_kept_alive: list[object] = []  # buffers that an unfinished message may still write to
if native.AVAILABLE:
    _call_on_arrays = native.extension.call_on_arrays


class Communicator:
    """Collectives among all ranks of the job, or among those of an mpi4py communicator.

    Every rank makes it, and then makes the same calls in the same order. A call raises when it has
    waited `timeout` seconds for another rank; None sets no limit. A communicator that is left open
    is closed when nothing refers to it, or at exit.
    """

    _is_open = False

    def __init__(
        self, comm: "MPI.Intracomm | Peers | None" = None, timeout: float | None = 1800
    ) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise BadInput(f"bad timeout {timeout!r}. Give seconds above 0, or None for no limit")
        if not isinstance(comm, Peers):
            comm = peers_of_the_job(timeout) if comm is None else peers_of_mpi_comm(comm, timeout)
        placement = find_placement(comm.rank, comm.allgather)
        self.rank: int = placement.rank
        self.size: int = placement.size
        self.local_rank: int = placement.local_rank
        self.local_size: int = len(placement.local_ranks)
        self._router = router = Router(comm, placement)
        self._plans = PlanCache(router)
        self._lock = threading.RLock()
        self._is_in_a_call = self._has_failed = False
        group = None if router.needs_messages else router.shm_group
        # Calls on this group go straight to C, with no plan.
        self._direct_group = group if isinstance(group, NativeShmGroup) else None
        self._is_open, self._close_at_exit = True, partial(_close_if_alive, weakref.ref(self))
        _open_communicators.add(self)
        # This runs before MPI_Finalize, which would block while the others wait for this rank.
        atexit.register(self._close_at_exit)
        self.barrier()  # rank 0 may be serving the store that the others are still reading

    def allreduce(self, array: A, op: str = "sum", out: A | None = None) -> A:
        """Reduce all ranks' arrays elementwise, in place or into `out`."""
        result = array if out is None else out
        self._call(_ALLREDUCE, array, result, op, 0)
        return result

    def reduce(self, array: A, op: str = "sum", root: int = 0, out: A | None = None) -> A | None:
        """Reduce all ranks' arrays onto `root`. The others keep their arrays, and get None."""
        result = array if out is None else out
        self._call(_REDUCE, array, result, op, root)
        return result if self.rank == root else None

    def reduce_scatter(self, array: Array, op: str = "sum", out: Array | None = None) -> Array:
        """Return this rank's chunk of the reduction, in a new array or in `out`."""
        result = new_result("reduce_scatter", array, self.size) if out is None else out
        self._call(_REDUCE_SCATTER, array, result, op, 0)
        return result

    def broadcast(self, array: A, root: int = 0) -> A:
        """Overwrite every rank's array with the root's."""
        self._call(_BROADCAST, array, array, "sum", root)
        return array

    def allgather(self, array: Array, out: Array | None = None) -> Array:
        """Return all ranks' arrays, joined along the first axis, in a new array or in `out`."""
        result = new_result("allgather", array, self.size) if out is None else out
        self._call(_ALLGATHER, array, result, "sum", 0)
        return result

    def alltoall(self, array: A, out: A | None = None) -> A:
        """Send the array's chunk r to rank r, and get that rank's: in place or into `out`."""
        result = array if out is None else out
        self._call(_ALLTOALL, array, result, "sum", 0)
        return result

    def alltoallv(
        self,
        array: Array,
        send_counts: Sequence[int] | Array,
        receive_counts: Sequence[int] | Array | None = None,
        out: Array | None = None,
    ) -> Array:
        """Send the next `send_counts[r]` rows to rank r, and return what all ranks send here.

        If no rank gives `receive_counts`, they are found by exchanging the counts first.
        """
        with self._lock:
            if receive_counts is None:
                receive_counts = self._exchange_counts(send_counts)
            result = new_rows(array, receive_counts, self.size) if out is None else out
            check = partial(check_alltoallv, array, result, send_counts, receive_counts, self.size)
            self._call(_ALLTOALLV, array, result, "sum", 0, check)
        return result

    def _exchange_counts(self, send_counts: object) -> Array:
        try:
            counts = check_counts(send_counts, "send_counts", self.size)
        except BadArgument:
            counts = np.zeros(self.size, np.int64)  # The call itself rejects them.
        return self.alltoall(counts)

    def barrier(self) -> None:
        self._call(_BARRIER, _NOTHING, _NOTHING, "sum", 0)

    def empty(self, shape: int | Sequence[int], dtype: "DTypeLike" = float) -> Array:
        """Return an array in shared memory, on which collectives make fewer copies.

        Every rank must call this, though their shapes and dtypes may differ.
        """

        like = _NOTHING

        def check() -> CheckedCall:
            nonlocal like
            like = check_empty(shape, dtype)
            return CheckedCall(Call("empty"), _NOTHING, _NOTHING)

        with self._lock:
            self._call(_EMPTY, _NOTHING, _NOTHING, "sum", 0, check)
            try:
                memory = allocate_shared(self._gather_values, self._router.placement, like.nbytes)
            except CannotShare as reason:
                raise CannotShare(f"{reason}. Use an ordinary array, or a smaller one") from None
            except BaseException as error:
                self._abandon(error, "gave up its empty")
                raise
        return memory.view(like.dtype).reshape(like.shape)

    def _gather_values(self, value: object) -> list[Any]:
        """Return every rank's value, which JSON must be able to hold."""
        text = json.dumps(value).encode()
        length = round_up(int(self.allreduce(np.array(len(text)), "max")), 64)
        rows = self.allgather(np.frombuffer(text.ljust(length), np.uint8)[None])
        return [json.loads(row.tobytes()) for row in rows]

    def close(self) -> None:
        """Close it on this rank, which need not be collective. A call in another thread raises."""
        if not self._is_open:
            return
        self._mark_closed("the communicator is closed. Make a new one, on every rank")
        if self._is_in_a_call and (window := self._router.monitor.window):
            # That call will return while the other ranks may still be reading its shared arrays.
            window.write_failure(f"rank {self.rank} closed the communicator during a call")
        self._router.leave_window()
        if self._lock.acquire(blocking=False):
            if not (self._is_in_a_call or self._has_failed):
                self._router.close()
            self._lock.release()

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # SystemExit is not a failure. The others reach every rank in the same call, and
        # reporting a failure would interrupt that call on the slower ranks.
        is_ordinary = isinstance(error, SystemExit | Disagreement | BadArgument | CannotShare)
        if error and not is_ordinary and self._lock.acquire(blocking=False):
            self._abandon(error, "left the communicator")
            self._lock.release()
        self.close()

    def _call(
        self,
        collective: int,
        array: object,
        result: object,
        op: str,
        root: int,
        check: Callable[[], CheckedCall] | None = None,
    ) -> None:
        """Run a collective directly in C if possible, or else check it and run a plan.

        A collective with other arguments than these brings its own `check`.
        """
        with self._lock:
            if self._is_in_a_call:
                raise CommunicatorError("a signal handler used the communicator during a call")
            group, status, self._is_in_a_call = self._direct_group, None, True
            try:
                if group and not check:
                    status = _call_on_arrays(group.address, collective, array, result, op, root)
                if status is None:
                    self._check_and_run(_NAMES[collective], array, result, op, root, check)
                elif status and group:
                    raise Disagreement(describe_disagreement(group.signatures, NATIVE_CODES))
            except (Disagreement, BadArgument):
                raise
            except BaseException as error:
                self._abandon(error, f"gave up its {_NAMES[collective]}")
                raise
            finally:
                self._is_in_a_call = False

    def _check_and_run(
        self,
        name: str,
        array: object,
        result: object,
        op: str,
        root: int,
        check: Callable[[], CheckedCall] | None,
    ) -> None:
        self._router.monitor.raise_if_failed()
        try:
            if check:
                checked = check()
            else:
                checked = check_arguments(name, array, result, op, root, self.rank, self.size)
        except BadArgument as error:
            with suppress(Disagreement):  # the other ranks must be told, or they would wait
                self._run_plan(CheckedCall(Call(name, rejection=error.reason), _NOTHING, _NOTHING))
            raise
        self._run_plan(checked)

    def _run_plan(self, checked: CheckedCall, is_wide_mean: bool = False) -> None:
        """Run the call's plan, and then a wide one if its sum may overflow."""
        group, plan = self._direct_group, self._plans.plan_for(checked, is_wide_mean)
        try:
            plan.run()
        except SumMayOverflow:
            self._run_plan(checked, is_wide_mean=True)
        except CountsDiffer:
            raise Disagreement(self._describe_differing_counts(checked)) from None
        except Disagreement:
            signatures = group.signatures if group else self._router.gather_signatures(checked.call)
            encoding = NATIVE_CODES if group else MESSAGE_CODES
            raise Disagreement(describe_disagreement(signatures, encoding)) from None
        except BaseException:
            if self._router.transport:
                _kept_alive.append((plan, checked, self._router))
            raise

    def _describe_differing_counts(self, checked: CheckedCall) -> str:
        """Exchange the counts of an alltoallv, and name the first pair of ranks that disagree."""
        assert checked.counts
        sent, expected = checked.counts.sent.copy(), checked.counts.received
        self._check_and_run("alltoall", sent, sent, "sum", 0, None)
        peer, pairs = int((sent != expected).argmax()), np.empty((self.size, 4), np.int64)
        own = np.array([peer, sent[peer], self.rank, expected[peer]])
        self._check_and_run("allgather", own, pairs, "sum", 0, None)
        sender, size, receiver, wanted = pairs[(pairs[:, 1] != pairs[:, 3]).argmax()].tolist()
        return (
            f"the ranks disagree on the counts of an alltoallv: rank {sender} sends {size:,} bytes "
            f"to rank {receiver}, which expects {wanted:,}. Give all ranks' arrays rows of one "
            "shape, and correct receive_counts or leave it out on all ranks"
        )

    def _abandon(self, error: BaseException, action: str) -> None:
        """Report this rank's error to all ranks, which are now permanently out of step."""
        monitor = self._router.monitor
        if self._has_failed:
            return
        self._has_failed, self._direct_group = True, None
        if type(error) is CommunicatorError:
            monitor.failure = monitor.failure or str(error)
        else:
            cause = ": ".join([type(error).__name__, *str(error).splitlines()[:1]])
            monitor.failure = monitor.failure or f"rank {self.rank} {action} on {cause}"
        self._router.abandon(monitor.failure)

    def _mark_closed(self, reason: str) -> None:
        self._is_open = False
        _open_communicators.discard(self)
        atexit.unregister(self._close_at_exit)
        self._router.monitor.failure, self._direct_group = reason, None


def _close_if_alive(reference: "weakref.ref[Communicator]") -> None:
    if communicator := reference():
        communicator.close()


def _disable_all_in_forked_child() -> None:
    """Close all communicators. A child is not a rank, and its locks would hide the rank's exit."""
    for communicator in [*_open_communicators]:
        communicator._mark_closed("this is a forked child. Make the call from the rank itself")
        communicator._lock, communicator._is_in_a_call = threading.RLock(), False
        communicator._has_failed = True  # so that it reports no failure in the rank's name
        communicator._router.leave_window()


os.register_at_fork(after_in_child=_disable_all_in_forked_child)
