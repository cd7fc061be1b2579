"""Goals: what `tune` speeds up, which is a collective at some sizes, or a whole workload."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.results.rows import ALL_COLLECTIVES, CollectiveRow, ReplayRow, Row
from allreduce_bench.units import MIB

WHOLE_WORKLOAD = 0  # takes the place of a size for a workload, which has only one time
_MAX_SEARCHED_BYTES = 64 * MIB  # The proof of the whole workload covers larger sizes.

Times = dict[int, float]  # microseconds by size


@dataclass(frozen=True)
class Goal:
    """Something to speed up, and the command that times it."""

    name: str  # the collective, or the workload
    arguments: Sequence[str]
    weights: Mapping[int, int] = field(default_factory=dict)  # a workload's calls, by size
    is_workload: bool = False
    largest_size: int = 0

    def times_in(self, rows: Sequence[Row]) -> Times:
        """Return the time of each size in a trial's rows, or a workload's total time."""
        return {
            WHOLE_WORKLOAD if self.is_workload else row.size_bytes or 0: row.time_us
            for row in rows
            if isinstance(row, CollectiveRow | ReplayRow)
            and row.time_us
            and (isinstance(row, CollectiveRow) or row.collective == ALL_COLLECTIVES)
        }

    def weighted_time(self, times: Times) -> float:
        """Estimate the time of the workload's calls, scaling each from the nearest timed size."""
        total = 0.0
        for size, calls in self.weights.items():
            near = min(times, key=lambda timed: abs(math.log((timed or 1) / (size or 1))))
            total += calls * times[near] * (size or 1) / (near or 1)
        return total


def sweep(collective: str, sizes: Sequence[int], weights: Mapping[int, int] | None = None) -> Goal:
    """Return the goal of speeding up a collective at these sizes."""
    listed = ",".join(map(str, sorted(sizes)))
    arguments = ["tune-probe", "--collective", collective, "--sizes", listed]
    largest = max([*sizes, *(weights or ())]) if COLLECTIVES[collective].moves_data else 0
    return Goal(collective, arguments, weights or {}, largest_size=largest)


def sweeps_covering(calls: Mapping[tuple[str, int], int]) -> list[Goal]:
    """Return a sweep for each collective, over the powers of two that enclose its calls' sizes."""
    by_collective = defaultdict[str, Counter[int]](Counter)
    for (collective, size), count in calls.items():
        by_collective[collective][size] += count
    goals = []
    for collective, sizes in by_collective.items():
        exponents = [math.log2(min(max(4, size), _MAX_SEARCHED_BYTES)) for size in sizes]
        top = math.ceil(max(exponents))
        powers = range(min(math.floor(min(exponents)), top - 1), top + 1)
        goals.append(sweep(collective, [1 << power for power in powers], sizes))
    return sorted(goals, key=lambda goal: sum(s * n for s, n in goal.weights.items()))


def conformance_check(collective: str, builtin_ops_only: bool) -> Goal:
    """Return a goal that has no times, and whose launch makes the calls of conformance.py."""
    flags = ["--builtin-ops-only"] if builtin_ops_only else []
    return Goal(collective, ["tune-check", "--collective", collective, *flags])
