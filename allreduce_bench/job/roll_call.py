"""The roll call, in which one rank asks all others where they are, to find those that hang."""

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
from typing import TYPE_CHECKING
from uuid import uuid4

from allreduce_bench.frameworks.loading import load_torch
from allreduce_bench.rendezvous.stores import NO_TIMEOUT, master_address
from allreduce_bench.world import World
from allreduce_bench.world.progress import Position, Progress, name_ranks

if TYPE_CHECKING:
    from mpi4py import MPI

_Message = tuple[int, Position]  # the sender's rank and position
_CALL, _ANSWER, _FAILING = range(3)  # tags
ANSWER_SECONDS = 3.0
_NOTIFIED_RANKS = 8  # how many higher ranks a failing rank tells
_STORE_POLL_SECONDS = 0.4


def open_roll_call(world: World) -> "RollCall | None":
    """Return the best kind of roll call for this job, if it can have one. All ranks must call."""
    if world.host_count == 1:
        return LocalRollCall(world.rank, world.size, world.progress, world.broadcast(uuid4().hex))
    if world.launcher.transport == "torch":
        return StoreRollCall(world)
    return None if world.why_no_mpi("a roll call") else MpiRollCall(world)


class RollCall(ABC):
    """The protocol of a roll call. Each subclass sends the messages in its own way."""

    works_from_a_thread = True

    def __init__(self, rank: int, size: int, progress: Progress) -> None:
        self.rank, self.size, self._progress = rank, size, progress
        self.was_called = False  # whether another rank has ever asked this one

    @property
    def outage(self) -> str | None:
        """The reason why no message gets through, if so. A silent rank may then be healthy."""
        return None

    @abstractmethod
    def _send(self, message: _Message, peer: int, tag: int) -> None: ...

    @abstractmethod
    def _receive(self, tag: int) -> list[_Message]:
        """Return the messages with this tag that have arrived, without waiting for any."""

    def close(self) -> None:  # noqa: B027
        """Remove the files or stop the thread that carried the messages."""

    def answer_calls(self) -> list[int]:
        """Send this rank's position to each rank that has asked for it, and return those ranks."""
        callers = [rank for rank, _ in self._receive(_CALL)]
        for caller in callers:
            self.was_called = True
            self._send((self.rank, self._progress.position()), caller, _ANSWER)
        return callers

    def collect_positions(self) -> dict[int, Position] | None:
        """Return the position of each rank that answers, or None if a lower rank is asking too."""
        self._receive(_ANSWER)  # Discard late answers to an earlier call.
        positions = {self.rank: self._progress.position()}
        for peer in range(self.size):
            if peer != self.rank:
                self._send((self.rank, positions[self.rank]), peer, _CALL)
        deadline = self._progress.clock.now() + ANSWER_SECONDS + self.size / 200
        while len(positions) < self.size and self._progress.clock.now() < deadline:
            if any(caller < self.rank for caller in self.answer_calls()):
                return None
            positions |= {rank: Position(*position) for rank, position in self._receive(_ANSWER)}
            self._progress.clock.sleep(0.01)
        return positions

    def is_lowest_failing_rank(self) -> bool:
        """Tell higher ranks that this one is failing, and return False if a lower one is too."""
        for peer in range(self.rank + 1, min(self.rank + 1 + _NOTIFIED_RANKS, self.size)):
            self._send((self.rank, self._progress.position()), peer, _FAILING)
        for _ in range(50):
            if self._receive(_FAILING):
                return False
            self._progress.clock.sleep(0.01)
        return True


class MpiRollCall(RollCall):
    """Sends through MPI, which a watchdog thread may use only at thread level `multiple`."""

    def __init__(self, world: World) -> None:
        super().__init__(world.rank, world.size, world.progress)
        self._comm = world.require_mpi("a roll call").Dup()
        self.works_from_a_thread = all(world.allgather(world.thread_level == "multiple"))
        self._sends: list[MPI.Request] = []  # A request keeps its message's buffer alive.

    def _send(self, message: _Message, peer: int, tag: int) -> None:
        self._sends.append(self._comm.isend(message, peer, tag))

    def _receive(self, tag: int) -> list[_Message]:
        messages = []
        # A probe that finds nothing still drives MPI's progress, so the next may find something.
        for _ in range(3):
            while message := self._comm.improbe(tag=tag):
                messages.append(message.recv())
        return messages


class StoreRollCall(RollCall):
    """Sends through torch's TCPStore. Calls to it can hang, so a separate thread makes them."""

    def __init__(self, world: World) -> None:
        super().__init__(world.rank, world.size, world.progress)
        dist, (host, port) = load_torch().distributed, master_address()
        own_connection = dist.TCPStore(host, int(port), timeout=NO_TIMEOUT)
        self._store = dist.PrefixStore(world.broadcast(uuid4().hex), own_connection)
        self._store_rank = name_ranks([0], world.hosts)
        self._outbox: SimpleQueue[tuple[int, str] | None] = SimpleQueue()
        self._inboxes: list[deque[_Message]] = [deque() for _ in (_CALL, _ANSWER, _FAILING)]
        self._last_contact = time.monotonic()
        self._thread = threading.Thread(target=self._exchange_messages, daemon=True)
        self._thread.start()

    @property
    def outage(self) -> str | None:
        if time.monotonic() - self._last_contact < ANSWER_SECONDS - _STORE_POLL_SECONDS:
            return None
        return (
            f"{self._store_rank} did not answer, and the ranks contact each other through that "
            "host. Look for a stopped process or a hang there, and for a cut link to this host"
        )

    def _send(self, message: _Message, peer: int, tag: int) -> None:
        self._outbox.put((peer, json.dumps([tag, message])))

    def _receive(self, tag: int) -> list[_Message]:
        inbox = self._inboxes[tag]  # The other thread only appends to it.
        return [inbox.popleft() for _ in range(len(inbox))]

    def close(self) -> None:
        self._outbox.put(None)
        self._thread.join(1)

    def _exchange_messages(self) -> None:
        """Copy the outbox to the store, and the store to the inboxes, until `close` is called."""
        store, received = self._store, 0
        with suppress(RuntimeError):  # The store is gone, which `outage` then reports.
            while True:
                with suppress(Empty):
                    if not (outgoing := self._outbox.get(timeout=_STORE_POLL_SECONDS)):
                        return
                    peer, text = outgoing
                    store.set(f"{peer}/{store.add(str(peer), 1)}", text)
                while store.check([f"{self.rank}/{received + 1}"]):
                    received += 1
                    tag, message = json.loads(store.get(f"{self.rank}/{received}"))
                    self._inboxes[tag].append(message)
                self._last_contact = time.monotonic()


class LocalRollCall(RollCall):
    """Sends messages within one host as files, in a folder that the first message creates."""

    def __init__(self, rank: int, size: int, progress: Progress, secret: str) -> None:
        super().__init__(rank, size, progress)
        self._folder = Path(tempfile.gettempdir(), f"allreduce-bench-{secret}")

    def _send(self, message: _Message, peer: int, tag: int) -> None:
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            draft = self._folder / f"draft-{self.rank}-{tag}"
            draft.write_text(json.dumps(message))
            draft.rename(self._folder / f"{peer}-{tag}-{self.rank}")

    def _receive(self, tag: int) -> list[_Message]:
        messages = []
        with suppress(OSError):
            for path in self._folder.glob(f"{self.rank}-{tag}-*"):
                messages.append(json.loads(path.read_text()))
                path.unlink()
        return messages

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
