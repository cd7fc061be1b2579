"""Messages between the ranks' watchdogs, on a communicator of their own."""

import time
from typing import TYPE_CHECKING, Any

from allreduce_bench.cluster.progress import Position, Progress

if TYPE_CHECKING:
    from mpi4py import MPI

_CALL, _ANSWER, _FAILING = range(3)
ANSWER_SECONDS = 3.0
_FAILURE_NEIGHBOURS = 8


class RollCall:
    def __init__(self, comm: "MPI.Intracomm", progress: Progress) -> None:
        self._comm = comm.Dup()
        self._progress = progress
        self._sends: list[MPI.Request] = []  # a request keeps its message alive

    def answer(self) -> list[int]:
        """Answer every call that has come in, and return the callers."""
        callers: list[int] = self._receive(_CALL)
        for caller in callers:
            self._send((self._comm.rank, self._progress.position()), caller, _ANSWER)
        return callers

    def call(self) -> dict[int, Position] | None:
        """The position of every rank that answers; None if a lower rank is calling too."""
        rank, size = self._comm.rank, self._comm.size
        self._receive(_ANSWER)  # late answers to an earlier call
        positions = {rank: self._progress.position()}
        for peer in range(size):
            if peer != rank:
                self._send(rank, peer, _CALL)
        deadline = time.monotonic() + ANSWER_SECONDS + size / 200
        while len(positions) < size and time.monotonic() < deadline:
            if any(caller < rank for caller in self.answer()):
                return None
            positions.update(self._receive(_ANSWER))
            time.sleep(0.01)
        return positions

    def is_first_to_fail(self) -> bool:
        """False if a lower rank is failing too, so that a fault they share is told once."""
        rank = self._comm.rank
        for peer in range(rank + 1, min(rank + 1 + _FAILURE_NEIGHBOURS, self._comm.size)):
            self._send(rank, peer, _FAILING)
        for _ in range(50):
            if self._receive(_FAILING):
                return False
            time.sleep(0.01)
        return True

    def _send(self, message: object, peer: int, tag: int) -> None:
        self._sends.append(self._comm.isend(message, peer, tag))

    def _receive(self, tag: int) -> list[Any]:
        messages = []
        # A probe that finds nothing still moves MPI on, and the next may then find something.
        for _ in range(3):
            while message := self._comm.improbe(tag=tag):
                messages.append(message.recv())
        return messages
