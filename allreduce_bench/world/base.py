"""The ranks of a job, and the little that they need to agree on things."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal, TypeVar, cast

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from allreduce_bench.host import limits
from allreduce_bench.host.cores import is_oversubscribed, neighbours_of
from allreduce_bench.host.facts import RankFacts
from allreduce_bench.rendezvous.launchers import Launcher
from allreduce_bench.units import format_bytes
from allreduce_bench.world.progress import Progress

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")
Transfer = Callable[[Array, int], object]
_USABLE_MEMORY_FRACTION = 0.9


class World(ABC):
    """Every method that talks is collective: all ranks call it, in the same order."""

    comm: "MPI.Intracomm | None" = None

    def __init__(
        self,
        rank: int,
        size: int,
        launcher: Launcher,
        facts: RankFacts,
        progress: Progress,
        parent: "World | None" = None,
    ) -> None:
        self.rank = rank
        self.size = size
        self.launcher = launcher
        self.progress = progress
        # Only calls that every rank of the job makes can tell the watchdog who is behind.
        self.arrive = progress.beat if parent else progress.arrive
        self.facts = self.allgather(facts)
        self.hosts = [rank_facts.host for rank_facts in self.facts]
        by_host: dict[str, list[int]] = {}
        for member, member_facts in enumerate(self.facts):
            by_host.setdefault(member_facts.host_id, []).append(member)
        self.local_ranks = by_host[facts.host_id]
        self.leaders = [ranks[0] for ranks in by_host.values()]  # each host's first rank
        self.host_count = len(self.leaders)
        self.local_rank = self.local_ranks.index(rank)
        self.local_size = len(self.local_ranks)
        self.oversubscribed = is_oversubscribed(self.facts)
        # By the rank's place in the whole job, or two groups on a host would both take GPU 0.
        self.gpu_index: int = parent.gpu_index if parent else self.local_rank
        # For one of several groups that run at once, all of them together.
        self.job: World = self
        self.job_ranks: Sequence[int] = range(size)
        # By backend, what its libraries and devices turned out to be.
        self.libraries: dict[str, dict[str, str]] = parent.libraries if parent else {}

    @property
    def thread_level(self) -> str | None:
        """MPI's, or None without MPI."""
        return None

    def why_no_mpi(self, what: str) -> str | None:
        if self.comm is not None:
            return None
        launcher = self.launcher
        return f"{what} needs MPI, and `{launcher.name}` starts no MPI world. {launcher.to_get_mpi}"

    def require_mpi(self, what: str) -> "MPI.Intracomm":
        if self.comm is None:
            raise SharedRefusal(self.why_no_mpi(what))
        return self.comm

    @abstractmethod
    def barrier(self) -> None: ...

    def sleeping_barrier(self) -> None:
        """A barrier for long waits, which leaves the core to others."""
        self.barrier()

    @abstractmethod
    def allgather(self, value: T) -> list[T]:
        """Every rank's small, picklable value, in rank order."""

    def split(self, color: int | None) -> "World | None":
        """The world of the ranks that give the same color, or None for a rank that gives None."""
        raise SharedRefusal(self.why_no_mpi("splitting the job"))

    def group(self, color: int) -> "World":
        """Like `split`, for groups that are timed side by side. The job decides for them all."""
        group = self.split(color)
        assert group
        group.job, group.oversubscribed = self, self.oversubscribed
        group.job_ranks = group.allgather(self.rank)
        return group

    def split_by_host(self) -> "tuple[World, World | None]":
        """The world of this rank's host, and on each host's first rank, the world of those."""
        host = self.split(self.local_ranks[0])
        assert host
        return host, self.split(0 if self.local_rank == 0 else None)

    def gather(self, value: T) -> list[T]:
        """Like `allgather`, but ranks other than 0 get an empty list."""
        values = self.allgather(value)
        return [] if self.rank else values

    def broadcast(self, value: T) -> T:
        return self.allgather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    @abstractmethod
    def broadcast_array(self, values: Array) -> None:
        """Overwrite a flat array with rank 0's."""

    def reduce(self, values: Array, op: Literal["max", "sum"]) -> Array:
        """The elementwise maximum or sum over ranks, on every rank."""
        result: Array = getattr(np, op)(self.allgather(values), axis=0)
        return result

    def point_to_point(self, what: str) -> tuple[Transfer, Transfer]:
        """Functions that send a flat array of bytes to a rank, and receive one from it."""
        comm = self.require_mpi(what)
        return comm.Send, comm.Recv

    @abstractmethod
    def close(self) -> None: ...

    def leave(self) -> None:
        """Close the whole job's world, and end the library under it."""
        self.close()

    def abort(self, exit_code: int) -> None:  # noqa: B027
        """End every rank from this one, if the library can. Not all launchers do so."""

    def first_problem(self, problem: str | None) -> str | None:
        """The lowest rank's problem, if any has one, naming the rank unless all share it."""
        problems = self.allgather(problem)
        for rank, found in enumerate(problems):
            if found:
                shared = all(other == found for other in problems)
                where = f"on rank {self.job_ranks[rank]} ({self.hosts[rank]})"
                return found if shared else f"{where}: {found}"
        return None

    def run_or_fail_all(self, action: Callable[[], T]) -> T:
        """Run a step that uses no collective. If it refuses on one rank, it refuses on all."""
        try:
            result = action()
        except BadInput as error:
            raise SharedRefusal(self.first_problem(str(error))) from None
        if problem := self.first_problem(None):
            raise SharedRefusal(problem)
        return result

    def from_first_rank(self, action: Callable[[], T]) -> T:
        """Run a step on rank 0 alone. Every rank gets its result, or its refusal."""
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
        """Where ranks differ, all of their values."""
        return "|".join(sorted(set(self.allgather(value))))

    def require_resolvable(self, hosts: Iterable[str], library: str) -> None:
        """Libraries retry a name that they cannot resolve for ever."""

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
        """Why some host could not give each of its ranks this much more, or None."""
        needed = bytes_per_rank * len(neighbours_of(self.facts, self.rank))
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
    """Raised on every rank at the same point, so the job can end in good order."""
