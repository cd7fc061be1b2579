"""The ranks of a job, and the little that they need to agree on things."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from allreduce_bench.host import limits as host
from allreduce_bench.host.facts import RankFacts, is_oversubscribed
from allreduce_bench.units import format_bytes
from allreduce_bench.world.progress import Progress

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")
_USABLE_MEMORY_SHARE = 0.9


class World(ABC):
    """Every method is collective: all ranks call it, in the same order."""

    comm: "MPI.Intracomm | None" = None

    def __init__(
        self, rank: int, size: int, facts: RankFacts, progress: Progress, whole_job: bool = True
    ) -> None:
        self.rank = rank
        self.size = size
        self.progress = progress
        # Only calls that every rank of the job makes can tell the watchdog who is behind.
        self.arrive = progress.arrive if whole_job else progress.beat
        self.facts = self.allgather(facts)
        self.hosts = [rank_facts.host for rank_facts in self.facts]
        self.host_count = len(set(self.hosts))
        self.local_rank = self.hosts[:rank].count(facts.host)
        self.local_size = self.hosts.count(facts.host)
        self.oversubscribed = is_oversubscribed(self.facts)

    @abstractmethod
    def barrier(self) -> None: ...

    def sleeping_barrier(self) -> None:
        """A barrier for long waits, which leaves the core to others."""
        self.barrier()

    @abstractmethod
    def allgather(self, value: T) -> list[T]:
        """Every rank's small, picklable value, in rank order."""

    @abstractmethod
    def split(self, color: int | None) -> "World | None":
        """The world of the ranks that give the same color, or None for a rank that gives None."""

    def gather(self, value: T) -> list[T]:
        """Like `allgather`, but only rank 0 is sure to get the values."""
        return self.allgather(value)

    def broadcast(self, value: T) -> T:
        return self.allgather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    @abstractmethod
    def broadcast_array(self, values: Array) -> None:
        """Overwrite a flat array with rank 0's."""

    def reduce(self, values: Array, op: Literal["max", "sum"]) -> Array:
        """The elementwise maximum or sum over ranks, on every rank."""
        result: Array = getattr(np, op)(self.allgather(values), axis=0)
        return result

    @abstractmethod
    def close(self) -> None: ...

    def first_problem(self, problem: str | None) -> str | None:
        """The lowest rank's problem, if any has one, naming the rank unless all share it."""
        problems = self.allgather(problem)
        for rank, found in enumerate(problems):
            if found:
                shared = all(other == found for other in problems)
                return found if shared else f"on rank {rank} ({self.hosts[rank]}): {found}"
        return None

    def together(self, action: Callable[[], T]) -> T:
        """Run a step that uses no collective. If it refuses on one rank, it refuses on all."""
        try:
            result = action()
        except BadInput as error:
            raise SharedRefusal(self.first_problem(str(error))) from None
        if problem := self.first_problem(None):
            raise SharedRefusal(problem)
        return result

    def memory_shortfall(self, bytes_per_rank: int) -> str | None:
        """Why some host could not give each of its ranks this much more, or None."""
        machine = self.facts[self.rank].machine
        needed = bytes_per_rank * sum(facts.machine == machine for facts in self.facts)
        self.barrier()  # every rank has freed what it held before
        available = host.available_memory()
        shortfalls = self.allgather(
            f"needs {format_bytes(needed)} of memory on {self.hosts[self.rank]}, which has "
            f"{format_bytes(available)} free"
            if needed > _USABLE_MEMORY_SHARE * available
            else None
        )
        return next(filter(None, shortfalls), None)


class SharedRefusal(BadInput):
    """Raised on every rank at the same point, so the job can end in good order."""
