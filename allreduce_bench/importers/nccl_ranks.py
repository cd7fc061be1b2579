"""How many ranks an nccl-tests run had: its list of them may be cut, or hold several groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allreduce_bench.errors import BadInput
from allreduce_bench.importers.common import Given, Unusable, settled_ranks

RAN_ALONE = (
    "every process was rank 0, so each ran alone and no run of {ranks} ranks took place. "
    "Build nccl-tests with MPI=1, and start it with that MPI's launcher"
)


class Device(NamedTuple):
    rank: int
    group: int
    host: str | None


@dataclass(frozen=True)
class Ranks:
    count: int
    hosts: int | None = None
    groups: int | None = None


@dataclass(frozen=True)
class RankList:
    devices: Sequence[Device]
    per_process: int = 1
    processes: int | None = None  # from the launcher's command line
    ends_in_dots: bool = False
    ranks_per_line: int = 1  # JSON lists only the first rank of each process

    def settle(self, given: Given, fits: Callable[[int], bool]) -> Ranks:
        """`fits` tells whether the printed rates follow from a number of ranks."""
        by_rank = {device.rank: device for device in self.devices}
        listed = max(by_rank, default=-self.ranks_per_line) + self.ranks_per_line
        is_complete = len(by_rank) * self.ranks_per_line == listed
        may_be_all = bool(listed) and not listed % self.per_process and not self.ends_in_dots
        if any(device.group != self.devices[0].group for device in self.devices):
            if not (is_complete and may_be_all):
                raise Unusable("it was split into groups, and its list of ranks is cut. Include it")
            return self._first_group(list(by_rank.values()), listed, given)
        count = self._checked(listed, given, fits) if may_be_all else self._claimed(listed, given)
        hosts = {device.host for device in self.devices}
        knows_hosts = is_complete and count == listed and None not in hosts
        return Ranks(count, len(hosts) if knows_hosts else None)

    def _launched(self) -> int | None:
        return self.processes and self.processes * self.per_process

    def _first_group(self, devices: Sequence[Device], listed: int, given: Given) -> Ranks:
        # A split run prints one table: the mean time of all groups, and rates for rank 0's.
        first = [device.host for device in devices if device.group == devices[0].group]
        count = len(first) * self.ranks_per_line
        if given.ranks != listed:
            settled_ranks(count, given)
        return Ranks(count, len(set(first)), len({device.group for device in devices}))

    def _checked(self, listed: int, given: Given, fits: Callable[[int], bool]) -> int:
        """The list looks whole, and only the rates can show that it is not."""
        claimed = given.ranks or self._launched() or listed
        if claimed > listed and not fits(listed) and fits(claimed):
            return claimed
        if claimed > listed == self.per_process and fits(listed) and not fits(claimed):
            raise Unusable(RAN_ALONE.format(ranks=claimed))
        if claimed > listed and fits(listed) and fits(claimed):
            if given.ranks and given.ranks == self._launched():
                return claimed
            raise BadInput(
                f"the log lists only {listed} of the {claimed} ranks that -np gives. If the list "
                "was cut, delete the rest of it; if not, every process that is missing was rank 0 "
                f"of a run of its own, so give -np {listed}"
            )
        return settled_ranks(listed, given)

    def _claimed(self, listed: int, given: Given) -> int:
        if listed and not (given.ranks or self.processes):
            raise BadInput(
                f"the log's list of ranks is cut short after rank {listed - 1}. "
                "Give the number of ranks with -np"
            )
        count = settled_ranks(self._launched(), given)
        if count < listed:
            raise BadInput(f"the log lists rank {listed - 1}, so it had over {count}. Check -np")
        if count % self.per_process:
            raise BadInput(
                f"each process had {self.per_process} GPUs, so the run cannot have had {count} "
                "ranks. Give -np the number of GPUs in all"
            )
        return count
