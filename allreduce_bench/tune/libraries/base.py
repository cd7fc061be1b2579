"""What tuning needs to know of a library."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, NamedTuple

from allreduce_bench.tune.choices import Candidate, Plan, Range

WriteFile = Callable[[str, str], Path]  # takes a name and the content


class Site(NamedTuple):
    version: str  # the library's, after its name
    ranks: int
    hosts: int
    write_file: WriteFile


class Library(ABC):
    name: ClassVar[str]
    variables: ClassVar[str]  # matches those that tuning it may set
    reads_a_file = False

    def __init__(self, site: Site) -> None:
        self.site = site
        self.release = tuple(map(int, re.findall(r"\d+", site.version)[:2]))

    @abstractmethod
    def candidates(self, collective: str) -> list[Candidate]:
        """The likeliest first, as the budget may not reach the last."""

    def chooses_by_size(self, collective: str) -> bool:
        return False

    def ruled_sizes(self, collective: str) -> list[Range]:
        """Those for which the present settings have a rule, if it chooses by size."""
        return []

    @abstractmethod
    def settings(self, plan: Plan) -> dict[str, str]:
        """The variables that put a plan over the present settings. Writes the files they name."""

    def caveat(self, plan: Plan) -> str | None:
        """What whoever uses these settings must know."""
        return None

    def unproved_files(self, by_size: Plan) -> dict[str, str]:
        """By name, what could choose by size if the site had more than it has."""
        return {}
