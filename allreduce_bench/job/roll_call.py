"""How the ranks' watchdogs ask each other where they are."""

import json
import shutil
import tempfile
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from allreduce_bench.world import World
from allreduce_bench.world.progress import Position, Progress

if TYPE_CHECKING:
    from mpi4py import MPI

_CALL, _ANSWER, _FAILING = range(3)
ANSWER_SECONDS = 3.0
_FAILURE_NEIGHBOURS = 8


def open_roll_call(world: World) -> "RollCall | None":
    """The best way that this job has, if any. Collective."""
    if world.host_count == 1:
        return LocalRollCall(world.rank, world.size, world.progress, world.broadcast(uuid4().hex))
    return None if world.why_no_mpi("a roll call") else MpiRollCall(world)


class RollCall(ABC):
    works_from_a_thread = True

    def __init__(self, rank: int, size: int, progress: Progress) -> None:
        self.rank, self.size = rank, size
        self._progress = progress

    @abstractmethod
    def _send(self, message: object, peer: int, tag: int) -> None: ...

    @abstractmethod
    def _receive(self, tag: int) -> list[Any]: ...

    def close(self) -> None:  # noqa: B027
        """Remove what the messages left behind."""

    def answer(self) -> list[int]:
        """Answer every call that has come in, and return the callers."""
        callers: list[int] = self._receive(_CALL)
        for caller in callers:
            self._send((self.rank, self._progress.position()), caller, _ANSWER)
        return callers

    def call(self) -> dict[int, Position] | None:
        """The position of every rank that answers; None if a lower rank is calling too."""
        self._receive(_ANSWER)  # late answers to an earlier call
        positions = {self.rank: self._progress.position()}
        for peer in range(self.size):
            if peer != self.rank:
                self._send(self.rank, peer, _CALL)
        deadline = self._progress.clock.now() + ANSWER_SECONDS + self.size / 200
        while len(positions) < self.size and self._progress.clock.now() < deadline:
            if any(caller < self.rank for caller in self.answer()):
                return None
            positions |= {rank: Position(*position) for rank, position in self._receive(_ANSWER)}
            self._progress.clock.sleep(0.01)
        return positions

    def is_first_to_fail(self) -> bool:
        """False if a lower rank is failing too, so that a fault they share is told once."""
        for peer in range(self.rank + 1, min(self.rank + 1 + _FAILURE_NEIGHBOURS, self.size)):
            self._send(self.rank, peer, _FAILING)
        for _ in range(50):
            if self._receive(_FAILING):
                return False
            self._progress.clock.sleep(0.01)
        return True


class MpiRollCall(RollCall):
    """Reaches any host, but a watchdog may use it only at thread level `multiple`."""

    def __init__(self, world: World) -> None:
        super().__init__(world.rank, world.size, world.progress)
        self._comm = world.require_mpi("a roll call").Dup()
        self.works_from_a_thread = all(world.allgather(world.thread_level == "multiple"))
        self._sends: list[MPI.Request] = []  # a request keeps its message alive

    def _send(self, message: object, peer: int, tag: int) -> None:
        self._sends.append(self._comm.isend(message, peer, tag))

    def _receive(self, tag: int) -> list[Any]:
        messages = []
        # A probe that finds nothing still moves MPI on, and the next may then find something.
        for _ in range(3):
            while message := self._comm.improbe(tag=tag):
                messages.append(message.recv())
        return messages


class LocalRollCall(RollCall):
    """For a job on one host: messages are files in a folder that exists only once one is sent."""

    def __init__(self, rank: int, size: int, progress: Progress, secret: str) -> None:
        super().__init__(rank, size, progress)
        self._folder = Path(tempfile.gettempdir(), f"allreduce-bench-{secret}")

    def _send(self, message: object, peer: int, tag: int) -> None:
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            draft = self._folder / f"draft-{self.rank}-{tag}"
            draft.write_text(json.dumps(message))
            draft.rename(self._folder / f"{peer}-{tag}-{self.rank}")

    def _receive(self, tag: int) -> list[Any]:
        messages = []
        with suppress(OSError):
            for path in self._folder.glob(f"{self.rank}-{tag}-*"):
                messages.append(json.loads(path.read_text()))
                path.unlink()
        return messages

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
