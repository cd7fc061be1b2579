"""Checking one collective of the site's own MPI on legal calls that a benchmark never makes.

Which algorithms are safe is known only for the releases that we have tested. So before `tune` keeps
an algorithm, it runs these calls with it: in place, with odd and zero counts, on sub-communicators,
with a non-commutative operation, and with a different datatype on neighbouring ranks.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from mpi4py import MPI

from allreduce_bench.cases.dtypes import Array

# In 8-byte words. The largest spans several segments of a pipelined algorithm.
_COUNTS = (0, 1, 257, 70_001)
_PERIOD = 61  # Inputs repeat, so that the expected reduction is cheap for thousands of ranks.


def wrong_calls(world: MPI.Intracomm, collective: str, builtin_ops_only: bool) -> Iterator[str]:
    """Yield a description of each call that is wrong on this rank. After one, ranks may hang."""
    unusual_or_not = (False,) if builtin_ops_only else (False, True)
    has_chunks = collective not in ("allreduce", "reduce", "broadcast")
    for split_at in range(min(4, world.size)):
        # Even ranks go first in a sub-communicator, so that a host's ranks are not neighbours.
        key = world.rank % 2 * world.size + world.rank if split_at else world.rank
        comm = MPI.Intracomm(world.Split(world.rank < split_at, key))
        for is_unusual, count, in_place in product(unusual_or_not, _COUNTS, (False, True)):
            words = count // comm.size if has_chunks and count > comm.size else count
            with ExitStack() as cleanup:
                call = _CheckedCall(comm, collective, words, in_place, is_unusual, cleanup)
                if not call.run_and_check():
                    yield str(call)
        comm.Free()


def _input_of(rank: int, words: int, start: int = 0) -> Array:
    """Return `words` of a rank's pseudo-random input, from index `start` on."""
    places = np.arange(start, start + words, dtype=np.uint64) % np.uint64(_PERIOD)
    mixed = (places + np.uint64(rank * _PERIOD + 1)) * np.uint64(0x9E3779B97F4A7C15)
    return mixed >> np.uint64(20) | np.uint64(1 << 32)  # small enough not to overflow in a sum


def _compose(first: Array, second: Array) -> Array:
    """Compose maps x -> ax + b, packed in words. That is associative, but not commutative."""
    (b, a), (d, c) = (words.view(np.uint32).reshape(-1, 2).T for words in (first, second))
    return np.stack([b * c + d, a * c], axis=1).view(np.uint64).ravel()


def _compose_in_mpi(first: Any, second: Any, datatype: MPI.Datatype) -> None:
    """Apply `_compose` as MPI calls a user's operation, with the result in `second`."""
    result = np.frombuffer(second, np.uint64)
    result[:] = _compose(np.frombuffer(first, np.uint64), result)


@dataclass
class _CheckedCall:
    """One call of a collective, which makes its own inputs and checks its result."""

    comm: MPI.Intracomm
    collective: str
    words: int  # in one rank's chunk
    in_place: bool
    is_unusual: bool  # It is a call that --builtin-ops-only promises that no program makes.
    cleanup: ExitStack

    def __post_init__(self) -> None:
        self._strided: list[tuple[Array, Array]] = []  # each array, and its copy with gaps
        self._root = self.comm.size - 1 if self.in_place else 0

    def __str__(self) -> str:
        call = f"{self.collective} of {self.words} words on {self.comm.size} ranks"
        call += ", in place" if self.in_place else ""
        if self.is_unusual and "reduce" in self.collective:
            return f"{call}, with a non-commutative operation"
        return f"{call}, with different datatypes on different ranks" if self.is_unusual else call

    def run_and_check(self) -> bool:
        if self.collective == "barrier":
            self.comm.Barrier()
            return True  # It has no result, and can only crash or hang.
        found, wanted = self._reduce() if "reduce" in self.collective else self._move()
        for array, strided in self._strided:
            array[:] = strided[::2]
        return np.array_equal(found, wanted)

    def _reduce(self) -> tuple[Array, Array]:
        """Run a reduction, and return its result and the expected one."""
        comm, words, op = self.comm, self.words, MPI.SUM
        if self.is_unusual:
            op = MPI.Op.Create(_compose_in_mpi, commute=False)
            self.cleanup.callback(op.Free)
        is_scattered = self.collective == "reduce_scatter"
        own = _input_of(comm.rank, words * (comm.size if is_scattered else 1))
        has_result = self.collective != "reduce" or comm.rank == self._root
        in_place = self.in_place and has_result
        send, result = (MPI.IN_PLACE, own) if in_place else (own, np.zeros(words, np.uint64))
        if is_scattered:
            comm.Reduce_scatter_block(send, result, op)
        elif self.collective == "reduce":
            comm.Reduce(send, result, op, self._root)
        else:
            comm.Allreduce(send, result, op)
        start, kept = comm.rank * words if is_scattered else 0, words if has_result else 0
        inputs = (_input_of(rank, _PERIOD, start) for rank in range(comm.size))
        period = reduce(_compose if self.is_unusual else np.add, inputs)
        return result[:kept], np.resize(period, kept)

    def _move(self) -> tuple[Array, Array]:
        """Run a collective that only moves data, and return its result and the expected one."""
        comm, words, root, name = self.comm, self.words, self._root, self.collective
        rank, ranks = comm.rank, range(comm.size)
        if name == "broadcast":
            wanted = _input_of(root, words)
            result = wanted.copy() if rank == root else np.zeros_like(wanted)
            comm.Bcast(self._buffer_spec(result, rank), root)
            return result, wanted
        in_place = self.in_place and (rank == root or name.startswith("all"))
        start = rank * words if name == "alltoall" else 0
        whole = np.concatenate([_input_of(other, words, start) for other in ranks])
        own = _input_of(rank, len(whole) if name == "alltoall" else words)
        if name == "scatter":
            result = own.copy() if in_place else np.zeros_like(own)
            receive = MPI.IN_PLACE if in_place else self._buffer_spec(result, rank)
            comm.Scatter(self._buffer_spec(whole, rank + 1), receive, root)
            return result, own
        result = np.zeros_like(whole)
        if in_place:
            result[0 if name == "alltoall" else rank * words :][: len(own)] = own
        send = MPI.IN_PLACE if in_place else self._buffer_spec(own, rank)
        receive = self._buffer_spec(result, rank + 1)
        if name == "gather":
            comm.Gather(send, receive, root)
            return (result if rank == root else whole), whole
        (comm.Alltoall if name == "alltoall" else comm.Allgather)(send, receive)
        return result, whole

    def _buffer_spec(self, array: Array, turn: int) -> tuple[Array, int, MPI.Datatype]:
        """Describe a chunk to MPI. By `turn`, unusual calls use words, one block, or a stride."""
        form = turn % 3 if self.is_unusual and self.words else 0
        if form == 0:
            return array, self.words, MPI.UINT64_T
        if form == 1:
            count, datatype = 1, MPI.UINT64_T.Create_contiguous(self.words)
        else:
            count, datatype = self.words, MPI.UINT64_T.Create_resized(0, 2 * array.itemsize)
            self._strided.append((array, np.repeat(array, 2)))
            array = self._strided[-1][1]
        self.cleanup.callback(datatype.Commit().Free)
        return array, count, datatype
