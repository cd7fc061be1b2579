"""Checks one collective of the site's own MPI on legal calls that a benchmark never makes.

Which algorithms are safe is known only for the releases that we have tested. So before `tune` keeps
an algorithm, it runs these calls with it: in place, with odd and zero counts, on sub-communicators,
with a non-commutative operation, and with a different datatype on neighbouring ranks.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from mpi4py import MPI

from allreduce_bench.cases.dtypes import Array

# In 8-byte words. The largest spans several segments of a pipelined algorithm.
_COUNTS = (0, 1, 257, 70_001)
_PERIOD = 61  # the inputs repeat, so that a reduction is quick to work out for thousands of ranks


def wrong_calls(world: MPI.Intracomm, collective: str, builtin_ops_only: bool) -> Iterator[str]:
    """Describe each call whose result is wrong on this rank. After one, the ranks may hang."""
    kinds = (False,) if builtin_ops_only else (False, True)
    for apart in range(min(4, world.size)):
        # Even ranks go first in a sub-communicator, so that a host's ranks are not neighbours.
        key = world.rank % 2 * world.size + world.rank if apart else world.rank
        comm = MPI.Intracomm(world.Split(world.rank < apart, key))
        for is_unusual, count, in_place in product(kinds, _COUNTS, (False, True)):
            with ExitStack() as cleanup:
                call = _Call(comm, collective, count, in_place, is_unusual, cleanup)
                if not call.is_right():
                    yield str(call)
        comm.Free()


def _input(rank: int, words: int, start: int = 0) -> Array:
    places = np.arange(start, start + words, dtype=np.uint64) % np.uint64(_PERIOD)
    mixed = (places + np.uint64(rank * _PERIOD + 1)) * np.uint64(0x9E3779B97F4A7C15)
    return mixed >> np.uint64(20) | np.uint64(1 << 32)  # small enough not to overflow in a sum


def _compose(first: Array, second: Array) -> Array:
    """Compose maps x -> ax + b, packed in words. That is associative, but not commutative."""
    (b, a), (d, c) = (words.view(np.uint32).reshape(-1, 2).T for words in (first, second))
    return np.stack([b * c + d, a * c], axis=1).view(np.uint64).ravel()


def _compose_in_mpi(first: Any, second: Any, datatype: MPI.Datatype) -> None:
    result = np.frombuffer(second, np.uint64)
    result[:] = _compose(np.frombuffer(first, np.uint64), result)


class _Call:
    """One call. An unusual one is what `--builtin-ops-only` promises that no program makes."""

    def __init__(
        self,
        comm: MPI.Intracomm,
        collective: str,
        count: int,
        in_place: bool,
        is_unusual: bool,
        cleanup: ExitStack,
    ) -> None:
        self._comm, self._collective, self._cleanup = comm, collective, cleanup
        self._in_place, self._is_unusual = in_place, is_unusual
        self._spread: list[tuple[Array, Array]] = []  # each array, and its copy with gaps
        self._root = comm.size - 1 if in_place else 0
        is_divided = collective not in ("allreduce", "reduce", "broadcast") and count > comm.size
        self._words = count // comm.size if is_divided else count  # in one chunk

    def __str__(self) -> str:
        call = f"{self._collective} of {self._words} words on {self._comm.size} ranks"
        call += ", in place" if self._in_place else ""
        if not self._is_unusual:
            return call
        if "reduce" in self._collective:
            return f"{call}, with a non-commutative operation"
        return f"{call}, with different datatypes on different ranks"

    def is_right(self) -> bool:
        if self._collective == "barrier":
            self._comm.Barrier()
            return True  # it has no result, and can only crash or hang
        found, wanted = self._reduce() if "reduce" in self._collective else self._move()
        for array, spread in self._spread:
            array[:] = spread[::2]
        return np.array_equal(found, wanted)

    def _reduce(self) -> tuple[Array, Array]:
        comm, words = self._comm, self._words
        op = MPI.SUM
        if self._is_unusual:
            op = MPI.Op.Create(_compose_in_mpi, commute=False)
            self._cleanup.callback(op.Free)
        is_scattered = self._collective == "reduce_scatter"
        own = _input(comm.rank, words * (comm.size if is_scattered else 1))
        has_result = self._collective != "reduce" or comm.rank == self._root
        in_place = self._in_place and has_result
        send, result = (MPI.IN_PLACE, own) if in_place else (own, np.zeros(words, np.uint64))
        if is_scattered:
            comm.Reduce_scatter_block(send, result, op)
        elif self._collective == "reduce":
            comm.Reduce(send, result, op, self._root)
        else:
            comm.Allreduce(send, result, op)
        start, kept = comm.rank * words if is_scattered else 0, words if has_result else 0
        inputs = (_input(rank, _PERIOD, start) for rank in range(comm.size))
        period = reduce(_compose if self._is_unusual else np.add, inputs)
        return result[:kept], np.resize(period, kept)

    def _move(self) -> tuple[Array, Array]:
        comm, words, root, name = self._comm, self._words, self._root, self._collective
        rank, ranks = comm.rank, range(comm.size)
        if name == "broadcast":
            wanted = _input(root, words)
            result = wanted.copy() if rank == root else np.zeros_like(wanted)
            comm.Bcast(self._message(result, rank), root)
            return result, wanted
        in_place = self._in_place and (rank == root or name.startswith("all"))
        start = rank * words if name == "alltoall" else 0
        whole = np.concatenate([_input(other, words, start) for other in ranks])
        own = _input(rank, len(whole) if name == "alltoall" else words)
        if name == "scatter":
            result = own.copy() if in_place else np.zeros_like(own)
            receive = MPI.IN_PLACE if in_place else self._message(result, rank)
            comm.Scatter(self._message(whole, rank + 1), receive, root)
            return result, own
        result = np.zeros_like(whole)
        if in_place:
            result[0 if name == "alltoall" else rank * words :][: len(own)] = own
        send = MPI.IN_PLACE if in_place else self._message(own, rank)
        receive = self._message(result, rank + 1)
        if name == "gather":
            comm.Gather(send, receive, root)
            return (result if rank == root else whole), whole
        (comm.Alltoall if name == "alltoall" else comm.Allgather)(send, receive)
        return result, whole

    def _message(self, array: Array, turn: int) -> Any:
        """Describe a chunk, by turns, as so many words, one block of them, or every other word."""
        form = turn % 3 if self._is_unusual and self._words else 0
        if form == 0:
            return [array, self._words, MPI.UINT64_T]
        if form == 1:
            count, datatype = 1, MPI.UINT64_T.Create_contiguous(self._words)
        else:
            count, datatype = self._words, MPI.UINT64_T.Create_resized(0, 2 * array.itemsize)
            self._spread.append((array, np.repeat(array, 2)))
            array = self._spread[-1][1]
        self._cleanup.callback(datatype.Commit().Free)
        return [array, count, datatype]
