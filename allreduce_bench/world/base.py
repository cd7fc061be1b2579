"""The ranks of a job, and the few collectives that they need to coordinate."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal, TypeVar, cast

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from allreduce_bench.host import limits
from allreduce_bench.host.cores import is_oversubscribed, ranks_on_same_machine
from allreduce_bench.host.facts import RankFacts
from allreduce_bench.rendezvous.launchers import Launcher
from allreduce_bench.units import format_bytes
from allreduce_bench.world.progress import Progress

if TYPE_CHECKING:
    from mpi4py import MPI
    from torch._C._distributed_c10d import Store

T = TypeVar("T")
SendOrReceive = Callable[[Array, int], object]
_USABLE_MEMORY_FRACTION = 0.9


class World(ABC):
    """A set of ranks. Every method that communicates is collective: all call it, in one order."""

    comm: "MPI.Intracomm | None" = None
    thread_level: str | None = None  # MPI's
    store: "Store | None" = None  # if the ranks joined through torch.distributed

    def __init__(
        self,
        rank: int,
        size: int,
        launcher: Launcher,
        facts: RankFacts,
        progress: Progress,
        parent: "World | None" = None,
    ) -> None:
        self.rank, self.size, self.launcher, self.progress = rank, size, launcher, progress
        # Only calls that every rank of the job makes can tell the watchdog who is behind.
        self.count_arrival = progress.heartbeat if parent else progress.count_arrival
        self.facts = self.allgather(facts)
        self.hosts = [rank_facts.host for rank_facts in self.facts]
        self.hostnames = [rank_facts.hostname for rank_facts in self.facts]  # for connecting
        by_host: dict[str, list[int]] = {}
        for member, member_facts in enumerate(self.facts):
            by_host.setdefault(member_facts.host_id, []).append(member)
        self.local_ranks = by_host[facts.host_id]
        self.leaders = [ranks[0] for ranks in by_host.values()]  # each host's first rank
        self.host_count = len(self.leaders)
        self.local_rank = self.local_ranks.index(rank)
        self.local_size = len(self.local_ranks)
        self.oversubscribed = is_oversubscribed(self.facts)
        # The whole job's local rank, or two groups on a host would both take GPU 0.
        self.gpu_index: int = parent.gpu_index if parent else self.local_rank
        # In one of several groups that run at once: the world that was split, and our ranks in it.
        self.job: World = self
        self.job_ranks: Sequence[int] = range(size)
        # For each backend, the versions and names of its libraries and devices.
        self.libraries: dict[str, dict[str, str]] = parent.libraries if parent else {}

    def why_no_mpi(self, what: str) -> str | None:
        """Return None if there is MPI, or else a message that `what` needs it."""
        if self.comm is not None:
            return None
        name, remedy = self.launcher.name, self.launcher.how_to_get_mpi
        return f"{what} needs MPI, and `{name}` starts no MPI world. {remedy}"

    def require_mpi(self, what: str) -> "MPI.Intracomm":
        """Return the MPI communicator, or raise on every rank that `what` needs one."""
        if self.comm is None:
            raise SharedRefusal(self.why_no_mpi(what))
        return self.comm

    @abstractmethod
    def barrier(self) -> None: ...

    def sleeping_barrier(self) -> None:
        """Wait for all ranks without spinning, so that a long wait leaves the core free."""
        self.barrier()

    @abstractmethod
    def allgather(self, value: T) -> list[T]:
        """Return every rank's small, picklable value, in rank order."""

    def split(self, color: int | None) -> "World | None":
        """Return the world of the ranks that give the same color, or None for a color of None."""
        raise SharedRefusal(self.why_no_mpi("splitting the job"))

    def split_into_groups(self, color: int) -> "World":
        """Split into groups that are timed at once, and that coordinate through their `job`."""
        group = self.split(color)
        assert group
        group.job, group.oversubscribed = self, self.oversubscribed
        group.job_ranks = group.allgather(self.rank)
        return group

    def split_by_host(self) -> "tuple[World, World | None]":
        """Return the world of this rank's host, and that of all leaders if this rank is one."""
        host = self.split(self.local_ranks[0])
        assert host
        return host, self.split(0 if self.local_rank == 0 else None)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        values = self.allgather(value)
        return [] if self.rank else values

    def broadcast(self, value: T) -> T:
        return cast(T, self.allgather(value if self.rank == 0 else None)[0])

    @abstractmethod
    def broadcast_array(self, values: Array) -> None:
        """Overwrite a flat array with rank 0's."""

    def reduce(self, values: Array, op: Literal["max", "sum"]) -> Array:
        """Return the elementwise maximum or sum over ranks, on every rank."""
        result: Array = getattr(np, op)(self.allgather(values), axis=0)
        return result

    def point_to_point(self, what: str) -> tuple[SendOrReceive, SendOrReceive]:
        """Return functions that send a flat byte array to a rank, and receive one from it."""
        comm = self.require_mpi(what)
        return comm.Send, comm.Recv

    @abstractmethod
    def close(self) -> None: ...

    def leave(self) -> None:
        """Close the whole job's world, and shut down the library that it runs on."""
        self.close()

    def abort(self, exit_code: int) -> None:  # noqa: B027
        """End every rank from this one if the library can, as not all launchers would."""

    def first_problem(self, problem: str | None) -> str | None:
        """Return the first problem that any rank gives, with that rank unless all share it."""
        problems = self.allgather(problem)
        for rank, found in enumerate(problems):
            if found:
                shared = all(other == found for other in problems)
                where = f"on rank {self.job_ranks[rank]} ({self.hosts[rank]})"
                return found if shared else f"{where}: {found}"
        return None

    def run_or_fail_all(self, action: Callable[[], T]) -> T:
        """Run an action that uses no collective. If it raises BadInput on any rank, all raise."""
        try:
            result = action()
        except BadInput as error:
            raise SharedRefusal(self.first_problem(str(error))) from None
        if problem := self.first_problem(None):
            raise SharedRefusal(problem)
        return result

    def run_on_rank_0(self, action: Callable[[], T]) -> T:
        """Run an action on rank 0 alone. Every rank returns its result, or raises its BadInput."""
        result, refusal = None, None
        if self.rank == 0:
            try:
                result = action()
            except BadInput as error:
                refusal = str(error)
        self.sleeping_barrier()
        result, refusal = self.broadcast((result, refusal))
        if refusal:
            raise SharedRefusal(refusal)
        return cast(T, result)

    def distinct_values(self, value: str) -> str:
        """Return the different values that the ranks give, joined by `|`."""
        return "|".join(sorted(set(self.allgather(value))))

    def require_resolvable(self, hosts: Iterable[str], library: str) -> None:
        """Check that all ranks resolve these names, as libraries retry a bad one for ever."""

        def resolve() -> None:
            for host in set(hosts) if self.host_count > 1 else ():
                try:
                    socket.getaddrinfo(host, None)
                except OSError:
                    raise BadInput(
                        f"{library} connects by host name, and {host} does not resolve. Add it "
                        "to DNS or /etc/hosts"
                    ) from None

        self.run_or_fail_all(resolve)

    def memory_shortfall(self, bytes_per_rank: int) -> str | None:
        """Return a message if some host cannot give each of its ranks this much more memory."""
        needed = bytes_per_rank * len(ranks_on_same_machine(self.facts, self.rank))
        self.barrier()  # every rank has freed what it held before
        available = limits.available_memory()
        shortfalls = self.allgather(
            f"needs {format_bytes(needed)} of memory on {self.hosts[self.rank]}, which has "
            f"{format_bytes(available)} free"
            if needed > _USABLE_MEMORY_FRACTION * available
            else None
        )
        return next(filter(None, shortfalls), None)


class SharedRefusal(BadInput):
    """A BadInput that every rank raises at the same point, so that the job can end cleanly."""
