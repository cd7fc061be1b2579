"""Finding the ranks that make a communicator, and exchanging values before they have one."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from typing import TYPE_CHECKING, TypeVar

from allreduce_bench.comm.errors import CommunicatorError, format_ranks
from allreduce_bench.comm.messages.transport import Transport
from allreduce_bench.comm.placement import Placement
from allreduce_bench.comm.waiting import timeout_message
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.loading import torch_missing
from allreduce_bench.frameworks.mpi_library import load_mpi
from allreduce_bench.rendezvous import stores
from allreduce_bench.rendezvous.gloo import why_gloo_is_unreachable
from allreduce_bench.rendezvous.launchers import Launcher, detect_launcher
from allreduce_bench.rendezvous.mpi import start_launchers_mpi
from allreduce_bench.rendezvous.process import at_rank_exit, poll_until

if TYPE_CHECKING:
    from mpi4py import MPI
    from torch._C._distributed_c10d import Store

T = TypeVar("T")
_communicator_numbers = count()  # all ranks make their communicators in the same order
_master_store = cache(stores.connect_to_master_store)  # kept alive, as rank 0 may be serving it


class Peers(ABC):
    """The ranks that are making a communicator. Every public method is collective."""

    def __init__(self, rank: int, size: int, timeout: float | None = None) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout

    @abstractmethod
    def allgather(self, value: T) -> list[T]:
        """Return every rank's value, which JSON must be able to hold, in rank order."""

    def connect(self, placement: Placement) -> Transport:
        """Return a transport for messages between these ranks: Gloo, unless they have MPI."""
        spans_hosts = placement.host_count > 1
        own = torch_missing() or (why_gloo_is_unreachable() if spans_hosts else None)
        if problem := next(filter(None, self.allgather(own)), None):
            raise BadInput(f"without MPI these ranks need Gloo to reach each other, but {problem}")
        store = self.new_store(spans_hosts)
        from allreduce_bench.comm.messages.gloo import GlooTransport

        return GlooTransport(store, placement)

    def new_store(self, spans_hosts: bool) -> "Store":
        return stores.new_tcp_store(self.rank, spans_hosts, lambda text: self.allgather(text)[0])

    def _raise_if_timed_out(self, late_ranks: Callable[[], list[int]], waited: float) -> None:
        if self.timeout and waited > self.timeout:
            late = format_ranks(ranks) if (ranks := late_ranks()) else "the others"
            awaited = f"{late} to make the communicator"
            raise CommunicatorError(timeout_message(self.rank, self.timeout, awaited))


class SingleRank(Peers):
    def allgather(self, value: T) -> list[T]:
        return [value]


class MpiPeers(Peers):
    def __init__(self, comm: "MPI.Intracomm", timeout: float | None = None) -> None:
        super().__init__(comm.rank, comm.size, timeout)
        self._comm = comm

    def allgather(self, value: T) -> list[T]:
        barrier = self._comm.Ibarrier()  # MPI's own waits have no deadline, and ignore Ctrl-C
        on_wait = partial(self._raise_if_timed_out, lambda: [])  # MPI cannot say who is late
        poll_until(lambda: any(barrier.Test() for _ in range(8)), on_wait)
        return self._comm.allgather(value)

    def connect(self, placement: Placement) -> Transport:
        from allreduce_bench.comm.messages.mpi import MpiTransport

        return MpiTransport(self._comm)


class _StorePeers(Peers):
    """Ranks that exchange values through a key-value store, in which each writes its own keys."""

    _set: Callable[[str, str], None]
    _get_if_set: Callable[[str], str | bytes | None]
    _round = 0

    def allgather(self, value: T) -> list[T]:
        self._round += 1
        self._set(f"{self._round}-{self.rank}", json.dumps(value))
        values: dict[int, T] = {}

        def late_ranks() -> list[int]:
            return sorted(set(range(self.size)) - values.keys())

        def read_new_values() -> bool:
            for rank in late_ranks():
                if text := self._get_if_set(f"{self._round}-{rank}"):
                    values[rank] = json.loads(text)
            return len(values) == self.size

        poll_until(read_new_values, partial(self._raise_if_timed_out, late_ranks))
        return [values[rank] for rank in range(self.size)]


class TorchPeers(_StorePeers):
    """Ranks that meet in a torch.distributed store of their own. Making one is collective."""

    def __init__(self, store: "Store", rank: int, size: int, timeout: float | None) -> None:
        super().__init__(rank, size, timeout)
        prefix = stores.FreshPrefix(store, rank, size)
        self._store = fresh = prefix.agree(partial(self._raise_if_timed_out, prefix.late_ranks))
        self._set = fresh.set
        self._get_if_set = lambda key: fresh.get(key) if fresh.check([key]) else None

    def new_store(self, spans_hosts: bool) -> "Store":
        return stores.with_prefix("messages", self._store)


class HorovodPeers(_StorePeers):
    def __init__(self, scope: str, launcher: Launcher, timeout: float | None) -> None:
        super().__init__(launcher.rank, launcher.size, timeout)
        store = stores.HorovodStore(scope)
        self._set, self._get_if_set = store.set, store.get_if_set


def peers_of_mpi_comm(comm: "MPI.Intracomm", timeout: float | None) -> Peers:
    mpi = sys.modules.get("mpi4py.MPI")
    if not (mpi and isinstance(comm, mpi.Intracomm) and comm):
        raise BadInput(
            f"{comm!r:.60} is not an mpi4py intracommunicator that has this rank. Give one, or "
            "nothing for all ranks of the job"
        )
    return MpiPeers(comm, timeout)


def peers_of_the_job(timeout: float | None) -> Peers:
    """Return all ranks of the job, as its launcher or a library that is running knows them."""
    launcher = detect_launcher()
    name = f"allreduce-bench-communicator-{next(_communicator_numbers)}"
    dist, mpi = sys.modules.get("torch.distributed"), sys.modules.get("mpi4py.MPI")
    if launcher and launcher.transport == "mpi":
        return MpiPeers(_start_mpi_until_exit(launcher), timeout)
    if launcher and launcher.transport == "horovod":
        return HorovodPeers(name, launcher, timeout)
    # These two need no launcher: torch.multiprocessing and MPI_Comm_spawn set no variables.
    if dist and dist.is_available() and dist.is_initialized():
        store = stores.with_prefix(name, dist.distributed_c10d._get_default_store())
        return TorchPeers(store, dist.get_rank(), dist.get_world_size(), timeout)
    if mpi and not launcher and mpi.Is_initialized() and not mpi.Is_finalized():
        return MpiPeers(mpi.COMM_WORLD, timeout)
    if launcher:
        store = stores.with_prefix(name, _master_store(launcher, timeout))
        return TorchPeers(store, launcher.rank, launcher.size, timeout)
    return SingleRank(0, 1)


def _start_mpi_until_exit(launcher: Launcher) -> "MPI.Intracomm":
    """Return COMM_WORLD. If MPI was not running, start it, and finalize it at exit."""
    load_mpi()
    from mpi4py import MPI

    if MPI.Is_finalized():
        raise BadInput("MPI has been finalized, and cannot start again. Finalize it later")

    def finalize() -> None:
        if MPI.Is_initialized() and not MPI.Is_finalized():
            MPI.Finalize()

    if not MPI.Is_initialized():
        # Finalizing waits for all ranks, so after an uncaught exception mpirun is left to end them.
        at_rank_exit(finalize)
    return start_launchers_mpi(launcher, "serialized", prefers_threads=True)[0]
