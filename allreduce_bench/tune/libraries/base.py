"""The interface between `tune` and a library, and what all MPI libraries have in common.

Every setting is an environment variable. None names a file: a rank that cannot read such a file
ignores it in silence, and then runs another algorithm than its peers and corrupts their data.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.tune.choices import Candidate, RulesByCollective, for_all_sizes
from allreduce_bench.units import KIB, MIB, format_bytes

MPI_NAMES = {name: name for name in COLLECTIVES if name not in ("sendrecv", "alltoallv")} | {
    "broadcast": "bcast",
    "reduce_scatter": "reduce_scatter_block",
}
ANY_COLLECTIVE = f"(?i:{'|'.join(MPI_NAMES.values())})"  # matches any of them in a variable's name


class Site(NamedTuple):
    """The library and the size of the job that are being tuned."""

    version: str  # with the library's name, as in "Open MPI 4.1.8"
    ranks: int
    hosts: int


class Library(ABC):
    """A communication library, as installed at this site."""

    name: ClassVar[str]
    variable_pattern: ClassVar[str]  # matches the variables that tuning it may set
    caveat: ClassVar[str | None] = None  # what whoever uses its tuned settings must know

    def __init__(self, site: Site) -> None:
        self.site = site
        self.release = tuple(map(int, re.findall(r"\d+", site.version)[:2]))

    @abstractmethod
    def candidates(self, collective: str) -> list[Candidate]:
        """Return its algorithms, the likeliest winner first, as the budget may run out."""

    def general_candidates(self, largest_size: int) -> list[Candidate]:
        """Return the settings that act on all collectives, for messages up to this size."""
        return []

    def chooses_by_size(self, collective: str) -> bool:
        """Return whether its variables can name an algorithm for each range of sizes."""
        return False

    def ruled_sizes(self, collective: str) -> list[tuple[int, int]]:
        """Return the ranges of bytes for which the present settings name an algorithm."""
        return []

    @abstractmethod
    def settings(self, rules: RulesByCollective) -> dict[str, str]:
        """Return the variables that apply these rules on top of the present settings."""

    def settings_for_all_sizes(self, collective: str, candidate: Candidate) -> dict[str, str]:
        return self.settings({collective: for_all_sizes(candidate)})

    def unsafe_variables(self, settings: Mapping[str, str]) -> list[str]:
        """Return those of the variables that are not known to be right for every legal program."""
        return []


def general_setting(name: str, min_bytes: int, **variables: object) -> Candidate:
    """Return a general candidate, which changes nothing for messages below `min_bytes`."""
    values = tuple((variable, str(value)) for variable, value in variables.items())
    return Candidate(name, values, min_bytes=min_bytes)


class Mpi(Library):
    """An MPI library, some of whose algorithms are wrong for programs that MPI allows."""

    algorithm_pattern: ClassVar[str]  # matches the variables that choose or shape an algorithm
    COMMON_PATTERN = r"MALLOC_(TRIM_THRESHOLD|MMAP_MAX)_|UCX_RNDV_THRESH"

    @abstractmethod
    def shared_memory_candidates(self) -> list[Candidate]: ...

    def network_candidates(self) -> list[Candidate]:
        return [general_setting("a UCX eager limit of 256 KiB", 4 * KIB, UCX_RNDV_THRESH=256 * KIB)]

    def is_set_by_user(self, variable: str) -> bool:
        return variable in os.environ

    def general_candidates(self, largest_size: int) -> list[Candidate]:
        # glibc maps a large scratch buffer afresh for each call, and every page of it then faults.
        kept = max(4 * largest_size, 64 * MIB)
        name = f"an allocator that keeps up to {format_bytes(kept)} of freed memory"
        found = [general_setting(name, 128 * KIB, MALLOC_MMAP_MAX_=0, MALLOC_TRIM_THRESHOLD_=kept)]
        if self.site.ranks > self.site.hosts:
            found += self.shared_memory_candidates()
        if self.site.hosts > 1:
            found += self.network_candidates()
        # A value that the user or the site has chosen stays: their programs may depend on it.
        unset = (one for one in found if not any(map(self.is_set_by_user, one.variables)))
        return [candidate for candidate in unset if candidate.min_bytes <= largest_size]

    def unsafe_variables(self, settings: Mapping[str, str]) -> list[str]:
        safe = {
            setting
            for collective in MPI_NAMES
            for candidate in self.candidates(collective)
            if not candidate.needs_builtin_ops
            for setting in self.settings_for_all_sizes(collective, candidate).items()
        }
        return [
            name
            for name, value in settings.items()
            if re.fullmatch(self.algorithm_pattern, name) and (name, value) not in safe
        ]
