"""How the ranks' watchdogs ask each other where they are."""

import json
import shutil
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from allreduce_bench.frameworks.torch import load_torch
from allreduce_bench.world import World
from allreduce_bench.world.progress import Position, Progress, name_ranks
from allreduce_bench.world.torch import PATIENCE, store_address

if TYPE_CHECKING:
    from mpi4py import MPI

_CALL, _ANSWER, _FAILING = range(3)
ANSWER_SECONDS = 3.0
_FAILURE_NEIGHBOURS = 8
_STORE_POLL_SECONDS = 0.4


def open_roll_call(world: World) -> "RollCall | None":
    """The best way that this job has, if any. Collective."""
    if world.host_count == 1:
        return LocalRollCall(world.rank, world.size, world.progress, world.broadcast(uuid4().hex))
    if world.launcher.transport == "torch":
        return StoreRollCall(world)
    return None if world.why_no_mpi("a roll call") else MpiRollCall(world)


class RollCall(ABC):
    works_from_a_thread = True

    def __init__(self, rank: int, size: int, progress: Progress) -> None:
        self.rank, self.size = rank, size
        self.was_called = False
        self._progress = progress

    @property
    def outage(self) -> str | None:
        """Why no message gets through, if none does. Then silence says nothing of a rank."""
        return None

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
            self.was_called = True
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


class StoreRollCall(RollCall):
    """Through torch's key-value store. A call to it can hang, so a thread of ours makes them."""

    def __init__(self, world: World) -> None:
        super().__init__(world.rank, world.size, world.progress)
        dist, (host, port) = load_torch().distributed, store_address()
        own_connection = dist.TCPStore(host, int(port), timeout=PATIENCE)
        self._store = dist.PrefixStore(world.broadcast(uuid4().hex), own_connection)
        self._keeper = name_ranks([0], world.hosts)
        self._outbox: SimpleQueue[tuple[int, str] | None] = SimpleQueue()
        self._inboxes: list[deque[Any]] = [deque() for _ in (_CALL, _ANSWER, _FAILING)]
        self._last_contact = time.monotonic()
        self._carrier = threading.Thread(target=self._carry, daemon=True)
        self._carrier.start()

    @property
    def outage(self) -> str | None:
        if time.monotonic() - self._last_contact < ANSWER_SECONDS - _STORE_POLL_SECONDS:
            return None
        return (
            f"{self._keeper} did not answer, and the ranks ask each other through that host. Look "
            "there for a stopped process or a hung host, and for a cut link between it and this one"
        )

    def _send(self, message: object, peer: int, tag: int) -> None:
        self._outbox.put((peer, json.dumps([tag, message])))

    def _receive(self, tag: int) -> list[Any]:
        inbox, messages = self._inboxes[tag], []
        with suppress(IndexError):
            while True:
                messages.append(inbox.popleft())
        return messages

    def close(self) -> None:
        self._outbox.put(None)
        self._carrier.join(1)

    def _carry(self) -> None:
        store, received = self._store, 0
        with suppress(RuntimeError):  # the store is gone, which shows as an outage
            while True:
                with suppress(Empty):
                    if not (letter := self._outbox.get(timeout=_STORE_POLL_SECONDS)):
                        return
                    peer, text = letter
                    store.set(f"{peer}/{store.add(str(peer), 1)}", text)
                while store.check([f"{self.rank}/{received + 1}"]):
                    received += 1
                    tag, message = json.loads(store.get(f"{self.rank}/{received}"))
                    self._inboxes[tag].append(message)
                self._last_contact = time.monotonic()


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
