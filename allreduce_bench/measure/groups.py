"""A job whose ranks measure in groups, all at the same time."""

import math
from collections.abc import Iterator

from allreduce_bench.cases.split import Split
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.world import World
from allreduce_bench.world.progress import name_ranks

_MOST_SHOWN = 16


class Groups:
    """Without a split, the one group is the job. Making one is collective."""

    def __init__(self, job: World, split: Split | None) -> None:
        self._job = self.own = job
        self._members = [list(range(job.size))]
        # Rank 0's, as a launcher may not have passed nccl-tests' variables on to other hosts.
        self.split = split = job.broadcast(split)
        if not split:
            return
        self._members = job.run_or_fail_all(
            lambda: split.groups([rank.host_id for rank in job.facts])
        )
        if split.variable and len(self._members) == 1:
            self.split = None
            return
        self.own = job.group(next(i for i, ranks in enumerate(self._members) if job.rank in ranks))

    def __len__(self) -> int:
        return len(self._members)

    @property
    def common_multiple(self) -> int:
        """Sizes rounded for this many ranks suit every group."""
        return math.lcm(*map(len, self._members))

    def rows(self, own: CollectiveRow) -> list[CollectiveRow]:
        """Every group's row of one case. Collective."""
        if not self.split:
            return [own]
        by_rank = self._job.allgather(own if self.own.rank == 0 else None)
        rows = [row for ranks in self._members if (row := by_rank[ranks[0]])]
        for index, row in enumerate(rows):
            row.group, row.groups = index, len(rows)
        return rows

    def lines(self) -> Iterator[str]:
        if not self.split:
            return
        asked = f" by {self.split.variable}" if self.split.variable else ""
        yield f"split {self.split}{asked}: the groups run at once, and each rate is one group's"
        for index, ranks in enumerate(self._members[:_MOST_SHOWN]):
            yield f"group {index}: {name_ranks(ranks, self._job.hosts)}"
        if len(self) > _MOST_SHOWN:
            yield f"and {len(self) - _MOST_SHOWN} more groups"
