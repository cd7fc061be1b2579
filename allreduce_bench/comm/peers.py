"""The ranks that are making a communicator, before they have one."""

import json
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, Any

from allreduce_bench.comm.errors import CommunicatorError, ranks_in_words
from allreduce_bench.comm.messages.gloo import GlooTransport
from allreduce_bench.comm.messages.transport import Transport
from allreduce_bench.comm.watch import timed_out
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.torch import load_torch, torch_missing
from allreduce_bench.rendezvous.fresh_store import FreshStore
from allreduce_bench.world.torch import serve_store, why_gloo_is_unreachable

if TYPE_CHECKING:
    from mpi4py import MPI


class Peers(ABC):
    """Every method is collective."""

    def __init__(self, rank: int, size: int, timeout: float | None = None) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout

    @abstractmethod
    def allgather(self, value: Any) -> list[Any]:
        """Every rank's value, which JSON can hold, in rank order."""

    def connect(self, spans_hosts: bool) -> Transport:
        """Over Gloo, unless a subclass has better."""
        own = torch_missing() or (why_gloo_is_unreachable() if spans_hosts else None)
        if problem := next(filter(None, self.allgather(own)), None):
            raise BadInput(f"without MPI these ranks need Gloo to reach each other, but {problem}")
        return GlooTransport(self.new_store(spans_hosts), self.rank, self.size)

    def new_store(self, spans_hosts: bool) -> Any:
        host = self.allgather(socket.gethostname())[0] if spans_hosts else "127.0.0.1"
        return serve_store(host, self.rank, lambda port: self.allgather(port)[0])

    def _wait_until(self, is_over: Callable[[], bool], name_late: Callable[[], str]) -> None:
        start = time.monotonic()
        while not is_over():
            waited = time.monotonic() - start
            if self.timeout and waited > self.timeout:
                awaited = f"{name_late()} to make the communicator"
                raise CommunicatorError(timed_out(self.rank, self.timeout, awaited))
            time.sleep(min(0.05, 0.0002 + waited / 8))


class Alone(Peers):
    def allgather(self, value: Any) -> list[Any]:
        return [value]


class MpiPeers(Peers):
    def __init__(self, comm: "MPI.Intracomm", timeout: float | None = None) -> None:
        super().__init__(comm.rank, comm.size, timeout)
        self._comm = comm

    def allgather(self, value: Any) -> list[Any]:
        arrival = self._comm.Ibarrier()  # MPI's own waits have no deadline, and ignore Ctrl-C
        self._wait_until(lambda: any(arrival.Test() for _ in range(8)), lambda: "the others")
        return self._comm.allgather(value)

    def connect(self, spans_hosts: bool) -> Transport:
        from allreduce_bench.comm.messages.mpi import MpiTransport

        return MpiTransport(self._comm)


class _PeersAtAStore(Peers):
    def __init__(self, rank: int, size: int, timeout: float | None) -> None:
        super().__init__(rank, size, timeout)
        self._rounds = count()

    @abstractmethod
    def _put(self, key: str, text: str) -> None: ...

    @abstractmethod
    def _find(self, key: str) -> str | bytes | None: ...

    def allgather(self, value: Any) -> list[Any]:
        round_ = next(self._rounds)
        self._put(f"{round_}-{self.rank}", json.dumps(value))
        found: dict[int, Any] = {}

        def late() -> list[int]:
            return sorted(set(range(self.size)) - found.keys())

        def has_found_all() -> bool:
            for rank in late():
                if text := self._find(f"{round_}-{rank}"):
                    found[rank] = json.loads(text)
            return len(found) == self.size

        self._wait_until(has_found_all, lambda: ranks_in_words(late()))
        return [found[rank] for rank in range(self.size)]


class TorchPeers(_PeersAtAStore):
    """They meet in a torch.distributed store that is theirs alone. Making one is collective."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float | None) -> None:
        super().__init__(rank, size, timeout)
        fresh = FreshStore(store, rank, size)
        self._wait_until(fresh.is_agreed, lambda: ranks_in_words(fresh.late_ranks()))
        self._store = fresh.store()

    def _put(self, key: str, text: str) -> None:
        self._store.set(key, text)

    def _find(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def new_store(self, spans_hosts: bool) -> Any:
        return load_torch().distributed.PrefixStore("messages", self._store)


class HorovodPeers(_PeersAtAStore):
    """They meet in the store of `horovodrun --gloo`, under a scope that is theirs alone."""

    def __init__(
        self, place: tuple[str, str, str], rank: int, size: int, timeout: float | None
    ) -> None:
        from horovod.runner.http import http_client

        super().__init__(rank, size, timeout)
        self._client, self._place = http_client, place

    def _put(self, key: str, text: str) -> None:
        self._client.put_data_into_kvstore(*self._place, key, text)

    def _find(self, key: str) -> str | None:
        try:
            return str(self._client.read_data_from_kvstore(*self._place, key))
        except RuntimeError:  # also its answer for a key that is not there yet
            return None
