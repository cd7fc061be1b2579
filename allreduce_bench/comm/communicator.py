"""The collectives, as callers see them."""

import atexit
import os
import threading
import weakref
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from allreduce_bench import native
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.arguments import Checked, Refusal, check, new_result
from allreduce_bench.comm.calls import COLLECTIVES, Call, describe_disagreement
from allreduce_bench.comm.errors import CommunicatorError, Disagreement
from allreduce_bench.comm.host.native_team import NativeTeam
from allreduce_bench.comm.joining import peers_in, peers_of_the_job
from allreduce_bench.comm.peers import Peers
from allreduce_bench.comm.placement import find_placement
from allreduce_bench.comm.plan_cache import PlanCache
from allreduce_bench.comm.router import Router
from allreduce_bench.comm.watch import CLOSED
from allreduce_bench.comm.wide import SumMayOverflow
from allreduce_bench.errors import BadInput

if TYPE_CHECKING:
    from mpi4py import MPI

A = TypeVar("A")
_BARRIER, _ALLREDUCE, _REDUCE, _REDUCE_SCATTER, _BROADCAST, _ALLGATHER, _ALLTOALL = range(7)
_NOTHING = np.empty(0, np.float16)
_call_on_arrays: Any = native.extension.call_on_arrays if native.AVAILABLE else None
_open: "weakref.WeakSet[Communicator]" = weakref.WeakSet()
_abandoned: list[object] = []  # what an unfinished message may still be written to


class Communicator:
    """Collectives among all ranks of the job, or among those of an mpi4py communicator.

    Every rank makes it, and then makes the same calls in the same order. A call gives up when it
    has waited `timeout` seconds for another rank; with None, never. One that is not closed is
    closed when nothing refers to it, or at exit.
    """

    _is_open = False

    def __init__(
        self, comm: "MPI.Intracomm | Peers | None" = None, timeout: float | None = 1800
    ) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise BadInput(f"bad timeout {timeout!r}. Give seconds above 0, or None for no limit")
        if not isinstance(comm, Peers):
            comm = peers_of_the_job(timeout) if comm is None else peers_in(comm, timeout)
        placement = find_placement(comm)
        self.rank: int = placement.rank
        self.size: int = placement.size
        self.local_rank: int = placement.local_ranks.index(placement.rank)
        self.local_size: int = len(placement.local_ranks)
        self._router = router = Router(comm, placement)
        self._plans = PlanCache(router)
        self._lock = threading.RLock()
        self._is_in_a_call = self._has_failed = False
        is_direct = isinstance(router.team, NativeTeam) and not router.needs_messages
        self._direct: Any = router.team if is_direct else None
        self._is_open, self._close_at_exit = True, partial(_close_if_alive, weakref.ref(self))
        _open.add(self)
        # This runs before MPI is finalized, which would keep the others waiting.
        atexit.register(self._close_at_exit)
        self.barrier()  # rank 0 may be serving the store that the others are still reading

    def allreduce(self, array: A, op: str = "sum", out: A | None = None) -> A:
        """Reduce all ranks' arrays elementwise, in place or into `out`."""
        result = array if out is None else out
        self._call(_ALLREDUCE, array, result, op, 0)
        return result

    def reduce(self, array: A, op: str = "sum", root: int = 0, out: A | None = None) -> A | None:
        """The same, but only on `root`. The other ranks keep their arrays, and get None."""
        result = array if out is None else out
        self._call(_REDUCE, array, result, op, root)
        return result if self.rank == root else None

    def reduce_scatter(self, array: Array, op: str = "sum", out: Array | None = None) -> Array:
        """This rank's chunk of the reduction, in a new array or in `out`."""
        result: Any = new_result("reduce_scatter", array, self.size) if out is None else out
        self._call(_REDUCE_SCATTER, array, result, op, 0)
        return result  # type: ignore[no-any-return]

    def broadcast(self, array: A, root: int = 0) -> A:
        """Overwrite every rank's array with the root's."""
        self._call(_BROADCAST, array, array, "sum", root)
        return array

    def allgather(self, array: Array, out: Array | None = None) -> Array:
        """All ranks' arrays, joined along the first axis, in a new array or in `out`."""
        result: Any = new_result("allgather", array, self.size) if out is None else out
        self._call(_ALLGATHER, array, result, "sum", 0)
        return result  # type: ignore[no-any-return]

    def alltoall(self, array: A, out: A | None = None) -> A:
        """Send the array's chunk r to rank r, and get that rank's: in place or into `out`."""
        result = array if out is None else out
        self._call(_ALLTOALL, array, result, "sum", 0)
        return result

    def barrier(self) -> None:
        self._call(_BARRIER, _NOTHING, _NOTHING, "sum", 0)

    def close(self) -> None:
        """Need not be collective. A call that another thread is waiting in raises."""
        if not self._is_open:
            return
        self._shut(CLOSED)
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
        # An exit is no failure. The other two come to every rank in the same call, which word
        # of a failure would cut short.
        is_ordinary = isinstance(error, SystemExit | Disagreement | Refusal)
        if error and not is_ordinary and self._lock.acquire(blocking=False):
            self._abandon(error, "left the communicator")
            self._lock.release()
        self.close()

    def _call(self, collective: int, array: object, result: object, op: str, root: int) -> None:
        with self._lock:
            if self._is_in_a_call:
                raise CommunicatorError("a signal handler called it in the middle of a call")
            team, outcome, self._is_in_a_call = self._direct, None, True
            try:
                if team:
                    outcome = _call_on_arrays(team.address, collective, array, result, op, root)
                if outcome is None:
                    self._check_and_call(COLLECTIVES[collective], array, result, op, root)
                elif outcome:
                    raise Disagreement(describe_disagreement(team.signatures))
            except (Disagreement, Refusal):
                raise
            except BaseException as error:
                self._abandon(error, f"gave up its {COLLECTIVES[collective]}")
                raise
            finally:
                self._is_in_a_call = False

    def _check_and_call(self, name: str, array: object, result: object, op: str, root: int) -> None:
        self._router.watch.check()
        try:
            checked = check(name, array, result, op, root, self.rank, self.size)
        except Refusal as refusal:
            with suppress(Disagreement):  # the others must hear of it, or they would wait
                self._run(Checked(Call(name, flaw=refusal.flaw), _NOTHING, _NOTHING))
            raise
        self._run(checked)

    def _run(self, checked: Checked, is_wide_mean: bool = False) -> None:
        team, plan = self._direct, self._plans.plan_for(checked, is_wide_mean)
        try:
            plan.run()
        except SumMayOverflow:
            self._run(checked, is_wide_mean=True)
        except Disagreement:
            signatures = team.signatures if team else self._router.signatures_of_all(checked.call)
            raise Disagreement(describe_disagreement(signatures)) from None
        except BaseException:
            if self._router.transport:
                _abandoned.append((plan, checked, self._router))
            raise

    def _abandon(self, error: BaseException, did: str) -> None:
        """The ranks are out of step for good, so this one's failure becomes everyone's."""
        watch = self._router.watch
        if self._has_failed:
            return
        self._has_failed, self._direct = True, None
        if type(error) is CommunicatorError:
            watch.failure = watch.failure or str(error)
        else:
            cause = ": ".join([type(error).__name__, *str(error).splitlines()[:1]])
            watch.failure = watch.failure or f"rank {self.rank} {did} on {cause}"
        self._router.abandon(watch.failure)

    def _shut(self, reason: str) -> None:
        self._is_open = False
        _open.discard(self)
        atexit.unregister(self._close_at_exit)
        self._router.watch.failure, self._direct = reason, None


def _close_if_alive(reference: "weakref.ref[Communicator]") -> None:
    if communicator := reference():
        communicator.close()


def _disown_all() -> None:
    """A forked child is no rank. Its copy of a lock would also hide its parent's end."""
    for communicator in [*_open]:
        communicator._shut("this is a forked child of the rank. Call it from the rank itself")
        communicator._lock, communicator._is_in_a_call = threading.RLock(), False
        communicator._has_failed = True  # so that it never speaks for the rank
        communicator._router.leave_window()


os.register_at_fork(after_in_child=_disown_all)
