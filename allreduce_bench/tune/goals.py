"""What is tuned for: a collective's sizes, or a workload as a whole."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.results.rows import ALL_COLLECTIVES, CollectiveRow, ReplayRow, Row
from allreduce_bench.units import MIB

WHOLE = 0  # stands for the size of a workload, which is timed as one
_LARGEST_SEARCHED = 64 * MIB  # the proof of the whole workload covers the larger ones

Times = dict[int, float]  # microseconds by size


@dataclass(frozen=True)
class Goal:
    name: str  # the collective, or the workload
    arguments: Sequence[str]  # of the command that times it
    weights: Mapping[int, float] | None = None  # a workload's calls, by size
    is_whole: bool = False
    largest_size: int = 0

    def times_in(self, rows: Sequence[Row]) -> Times:
        return {
            WHOLE if self.is_whole else row.size_bytes or 0: row.time_us
            for row in rows
            if isinstance(row, CollectiveRow | ReplayRow)
            and row.time_us
            and (isinstance(row, CollectiveRow) or row.collective == ALL_COLLECTIVES)
        }

    def total(self, times: Times) -> float:
        """The time of the workload's calls, each scaled from the nearest size that was timed."""
        assert self.weights
        total = 0.0
        for size, calls in self.weights.items():
            near = min(times, key=lambda timed: abs(math.log((timed or 1) / (size or 1))))
            total += calls * times[near] * (size or 1) / (near or 1)
        return total


def sweep(
    collective: str, sizes: Sequence[int], weights: Mapping[int, float] | None = None
) -> Goal:
    listed = ",".join(map(str, sorted(sizes)))
    arguments = ["tune-probe", "--collective", collective, "--sizes", listed]
    largest = max([*sizes, *(weights or ())]) if COLLECTIVES[collective].moves_data else 0
    return Goal(collective, arguments, weights, largest_size=largest)


def sweeps_around(calls: Mapping[tuple[str, int], int]) -> list[Goal]:
    """For calls by collective and size: doubling sizes, from below the least to above the most."""
    by_collective = defaultdict[str, Counter[int]](Counter)
    for (collective, size), count in calls.items():
        by_collective[collective][size] += count
    goals = []
    for collective, sizes in by_collective.items():
        least, most = (
            math.log2(min(max(4, s), _LARGEST_SEARCHED)) for s in (min(sizes), max(sizes))
        )
        powers = range(min(math.floor(least), math.ceil(most) - 1), math.ceil(most) + 1)
        goals.append(sweep(collective, [1 << power for power in powers], sizes))
    return sorted(goals, key=lambda goal: sum(s * n for s, n in (goal.weights or {}).items()))
