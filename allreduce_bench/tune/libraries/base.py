"""What tuning needs to know of a library.

Every setting is an environment variable. None names a file: a rank that cannot read such a file
ignores it in silence, and then runs another algorithm than its peers and corrupts their data.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.tune.choices import Candidate, Plan, Range, everywhere
from allreduce_bench.units import KIB, MIB, format_bytes

MPI_NAMES = {name: name for name in COLLECTIVES if name != "sendrecv"} | {
    "broadcast": "bcast",
    "reduce_scatter": "reduce_scatter_block",
}
ANY_COLLECTIVE = f"(?i:{'|'.join(MPI_NAMES.values())})"  # a pattern for those in variables' names


class Site(NamedTuple):
    version: str  # the library's, after its name
    ranks: int
    hosts: int


class Library(ABC):
    name: ClassVar[str]
    variables: ClassVar[str]  # matches those that tuning it may set

    def __init__(self, site: Site) -> None:
        self.site = site
        self.release = tuple(map(int, re.findall(r"\d+", site.version)[:2]))

    @abstractmethod
    def candidates(self, collective: str) -> list[Candidate]:
        """Return its algorithms, the likeliest first, as the budget may not reach the last."""

    def general_candidates(self, largest_size: int) -> list[Candidate]:
        """Return the settings that act on all collectives, for messages up to this size."""
        return []

    def chooses_by_size(self, collective: str) -> bool:
        return False

    def ruled_sizes(self, collective: str) -> list[Range]:
        """Return the sizes for which the present settings have a rule, if it chooses by size."""
        return []

    @abstractmethod
    def settings(self, plan: Plan) -> dict[str, str]:
        """Return the variables that put a plan over the present settings."""

    def unsafe_variables(self, settings: Mapping[str, str]) -> list[str]:
        """Name those of the settings that are not known to be right for every legal program."""
        return []

    def caveat(self) -> str | None:
        """Return what whoever uses these settings must know."""
        return None


def general(name: str, least_bytes: int, **variables: object) -> Candidate:
    """Make a candidate that sets variables, and changes nothing below `least_bytes`."""
    values = tuple((variable, str(value)) for variable, value in variables.items())
    return Candidate(name, values, least_bytes=least_bytes)


class Mpi(Library):
    """An MPI library, some of whose algorithms are wrong for programs that MPI allows."""

    algorithm_variables: ClassVar[str]  # matches those that choose or shape an algorithm
    SHARED_VARIABLES = r"MALLOC_(TRIM_THRESHOLD|MMAP_MAX)_|UCX_RNDV_THRESH"

    @abstractmethod
    def inside_a_host(self) -> list[Candidate]:
        """Return the general candidates for shared memory."""

    def between_hosts(self) -> list[Candidate]:
        """Return the general candidates for the network."""
        return [general("a UCX eager limit of 256 KiB", 4 * KIB, UCX_RNDV_THRESH=256 * KIB)]

    def is_set(self, variable: str) -> bool:
        return variable in os.environ

    def general_candidates(self, largest_size: int) -> list[Candidate]:
        # glibc maps a large scratch buffer afresh for each call, and every page of it then faults.
        kept = max(4 * largest_size, 64 * MIB)
        found = [
            general(
                f"an allocator that keeps up to {format_bytes(kept)} of freed memory",
                128 * KIB,
                MALLOC_MMAP_MAX_=0,
                MALLOC_TRIM_THRESHOLD_=kept,
            )
        ]
        if self.site.ranks > self.site.hosts:
            found += self.inside_a_host()
        if self.site.hosts > 1:
            found += self.between_hosts()
        # A value that the user or the site has chosen stays: their programs may depend on it.
        return [
            candidate
            for candidate in found
            if candidate.least_bytes <= largest_size
            and not any(map(self.is_set, candidate.variables))
        ]

    def unsafe_variables(self, settings: Mapping[str, str]) -> list[str]:
        safe = {
            setting
            for collective in MPI_NAMES
            for candidate in self.candidates(collective)
            if not candidate.needs_builtin_ops
            for setting in self.settings({collective: everywhere(candidate)}).items()
        }
        return [
            name
            for name, value in settings.items()
            if re.fullmatch(self.algorithm_variables, name) and (name, value) not in safe
        ]
