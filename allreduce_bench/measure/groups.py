"""The groups of --split, which all measure at the same time."""

import math
from collections.abc import Iterator

from allreduce_bench.cases.split import Split
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.world import World
from allreduce_bench.world.progress import name_ranks

_MAX_SHOWN = 16


class Groups:
    """The groups of a job, or without a split the job as one group. Creating it is collective."""

    def __init__(self, job: World, split: Split | None) -> None:
        self._job = self.own = job  # `own` is the World of this rank's group
        self._members = [list(range(job.size))]
        # Use rank 0's, as the launcher may not have passed nccl-tests' variables to other hosts.
        self.split = split = job.broadcast(split)
        if not split:
            return
        hosts = [rank.host_id for rank in job.facts]
        self._members = job.run_or_fail_all(lambda: split.groups(hosts))
        if split.variable and len(self._members) == 1:
            self.split = None
            return
        self.own = job.split_into_groups(
            next(i for i, ranks in enumerate(self._members) if job.rank in ranks)
        )

    def __len__(self) -> int:
        return len(self._members)

    @property
    def common_multiple(self) -> int:
        """The least common multiple of the group sizes. Sizes rounded for it suit every group."""
        return math.lcm(*map(len, self._members))

    def rows(self, own: CollectiveRow) -> list[CollectiveRow]:
        """Gather every group's row for one case. Collective."""
        if not self.split:
            return [own]
        by_rank = self._job.allgather(own if self.own.rank == 0 else None)
        rows = [row for ranks in self._members if (row := by_rank[ranks[0]])]
        for index, row in enumerate(rows):
            row.group, row.groups = index, len(rows)
        return rows

    def lines(self) -> Iterator[str]:
        """Yield the lines of the header that describe the groups."""
        if not self.split:
            return
        asked = f" by {self.split.variable}" if self.split.variable else ""
        yield f"split {self.split}{asked}: the groups run at once, and each rate is one group's"
        for index, ranks in enumerate(self._members[:_MAX_SHOWN]):
            yield f"group {index}: {name_ranks(ranks, self._job.hosts)}"
        if len(self) > _MAX_SHOWN:
            yield f"and {len(self) - _MAX_SHOWN} more groups"
