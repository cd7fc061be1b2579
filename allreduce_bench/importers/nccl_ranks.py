"""Counting an nccl-tests run's ranks, from a list that may be cut short or hold several groups."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allreduce_bench.errors import BadInput
from allreduce_bench.importers.common import GivenFacts, UnusableRun

RAN_ALONE = (
    "every process was rank 0, so each ran alone and no run of {ranks} ranks took place. "
    "Build nccl-tests with MPI=1, and start it with that MPI's launcher. If each host was meant to "
    "run alone, put the host's name before its lines, as pdsh and srun --label do"
)


class ListedRank(NamedTuple):
    rank: int
    group: int
    host: str | None


@dataclass(frozen=True)
class RankCounts:
    count: int  # of ranks in one group
    hosts: int | None = None
    groups: int | None = None
    host_names: Collection[str] = ()  # if all of them are known


@dataclass(frozen=True)
class RankList:
    """The ranks that a run lists under `Using devices`."""

    entries: Sequence[ListedRank]
    per_process: int = 1  # ranks
    processes: int | None = None  # from the launcher's command line
    ends_in_dots: bool = False
    ranks_per_line: int = 1  # JSON lists only the first rank of each process

    def resolve(self, given: GivenFacts, fits: Callable[[int], bool]) -> RankCounts:
        """Count the ranks, hosts and groups. `fits(n)` tells if n ranks give the printed rates."""
        ranks = {entry.rank for entry in self.entries}
        listed = max(ranks, default=-self.ranks_per_line) + self.ranks_per_line
        has_no_gaps = len(ranks) * self.ranks_per_line == listed
        looks_complete = bool(listed) and not listed % self.per_process and not self.ends_in_dots
        if any(entry.group != self.entries[0].group for entry in self.entries):
            if not (has_no_gaps and looks_complete):
                raise UnusableRun("it ran in groups, and its list of ranks is cut. Include it all")
            return self._count_groups(listed, given)
        if looks_complete:
            count = self._verify_count(listed, given, fits)
        else:
            count = self._count_for_cut_list(listed, given)
        hosts = {entry.host for entry in self.entries}
        knows_hosts = has_no_gaps and count == listed and None not in hosts
        names = {host for host in hosts if host} if knows_hosts else set()
        return RankCounts(count, len(names) or None, host_names=names)

    def _launched_ranks(self) -> int | None:
        return self.processes and self.processes * self.per_process

    def _count_groups(self, listed: int, given: GivenFacts) -> RankCounts:
        entries = list({entry.rank: entry for entry in self.entries}.values())
        # A split run prints one table: the mean time of all groups, and rates for rank 0's group.
        first = [entry.host for entry in entries if entry.group == entries[0].group]
        count = len(first) * self.ranks_per_line
        if given.ranks != listed:
            given.resolve_ranks(count)
        return RankCounts(count, len(set(first)), len({entry.group for entry in entries}))

    def _verify_count(self, listed: int, given: GivenFacts, fits: Callable[[int], bool]) -> int:
        """Return the rank count for a list that looks complete, unless the rates disprove it."""
        claimed = given.ranks or self._launched_ranks() or listed
        if claimed > listed and not fits(listed) and fits(claimed):
            return claimed
        if claimed > listed == self.per_process and fits(listed) and not fits(claimed):
            raise UnusableRun(RAN_ALONE.format(ranks=claimed))
        if claimed > listed and fits(listed) and fits(claimed):
            if given.ranks and given.ranks == self._launched_ranks():
                return claimed
            raise BadInput(
                f"the log lists only {listed} of the {claimed} ranks that -np gives. If the list "
                "was cut, delete the rest of it; if not, every process that is missing was rank 0 "
                f"of a run of its own, so give -np {listed}"
            )
        return given.resolve_ranks(listed)

    def _count_for_cut_list(self, listed: int, given: GivenFacts) -> int:
        """Return the rank count from -np or the launcher, for a list that is cut or missing."""
        if listed and not (given.ranks or self.processes):
            raise BadInput(
                f"the log's list of ranks is cut short after rank {listed - 1}. "
                "Give the number of ranks with -np"
            )
        count = given.resolve_ranks(self._launched_ranks())
        if count < listed:
            raise BadInput(f"the log lists rank {listed - 1}, so {count} is too few. Check -np")
        if count % self.per_process:
            raise BadInput(
                f"each process had {self.per_process} GPUs, so the run cannot have had {count} "
                "ranks. Give -np the number of GPUs in all"
            )
        return count
