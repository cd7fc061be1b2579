"""Holding chosen settings against the present ones, in fresh launches that take turns."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path

from allreduce_bench.analysis.ratios import Ratio, add_confidence_intervals
from allreduce_bench.results.console import aligned, number
from allreduce_bench.tune.choices import Choice
from allreduce_bench.tune.goals import Goal, Times
from allreduce_bench.tune.launches import Launches, Outcome
from allreduce_bench.units import format_bytes

PAIRS = 5
LEAST_GAIN = 1.1  # that is worth a setting
MOST_LOSS = 1 / 1.1
_LARGE_GAIN = 1.5
_FEWEST_PAIRS = 3


class Unmeasured(Exception):
    """A launch gave no times to judge by."""

    def __init__(self, outcome: Outcome, was_tuned: bool = False) -> None:
        super().__init__(outcome.problem or "no case could be measured")
        self.outcome, self.was_tuned = outcome, was_tuned


class OutOfTime(Exception):
    pass


class Proof:
    """A gain is the present settings' time over the tuned ones'."""

    def __init__(self, goal: Goal, present: Sequence[Times], tuned: Sequence[Times]) -> None:
        self.goal, self.pairs = goal, len(tuned)

        def gain(time_of: Callable[[Times], float]) -> Ratio:
            after, before = ([math.log(time_of(t)) for t in side] for side in (tuned, present))
            return Ratio(after, before)

        self.gains = {size: gain(itemgetter(size)) for size in sorted(present[0])}
        add_confidence_intervals(list(self.gains.values()))
        self.overall = None
        if goal.weights:
            self.overall = gain(goal.total)
            add_confidence_intervals([self.overall])

    def has_a_gain(self, least_bytes: int = 0) -> bool:
        """Say whether the settings won as a whole, or at some size from `least_bytes` up."""
        if self.overall:
            return wins(self.overall)
        return any(wins(gain) for size, gain in self.gains.items() if size >= least_bytes)

    def has_a_loss(self, least_bytes: int = 0) -> bool:
        """Say whether any size is 10% slower. Below `least_bytes`, that must exceed the noise."""
        if self.overall:
            return self.overall.ratio < MOST_LOSS
        return any(
            _loses(gain) if size >= least_bytes else plainly_loses(gain)
            for size, gain in self.gains.items()
        )

    def lines(self, choice: Choice, kept: Choice) -> Iterator[str]:
        yield (
            f"# {self.goal.name}: {self.pairs} fresh launches of each, taking turns. The intervals "
            "hold together with 95% confidence"
        )
        rows = []
        for size, gain in self.gains.items():
            setting = choice[size].name if size in choice else "unchanged"
            rows.append(
                [
                    "all" if self.goal.is_whole else format_bytes(size),
                    *(number(math.exp(statistics.fmean(side))) for side in (gain.new, gain.old)),
                    *describe_gain(gain),
                    f"{setting}: dropped" if size in choice and size not in kept else setting,
                ]
            )
        yield from aligned(["size", "before(us)", "tuned(us)", "gain", "interval", "setting"], rows)


def describe_gain(gain: Ratio) -> tuple[str, str]:
    low, high = gain.interval or (0, math.inf)
    return f"{gain.ratio:.2f}", f"{low:.2f} to {high:.2f}"


def wins(gain: Ratio) -> bool:
    return gain.ratio >= LEAST_GAIN and gain.interval is not None and gain.interval[0] > 1


def may_hide_a_gain(gain: Ratio) -> bool:
    """It has not won, but so wide an interval does not show that the present settings are best."""
    return not wins(gain) and (gain.interval is None or gain.interval[1] >= _LARGE_GAIN)


def _loses(gain: Ratio) -> bool:
    """Say whether it is 10% slower both on average and at its best, which noise seldom makes it."""
    return gain.ratio < MOST_LOSS and math.exp(min(gain.new) - min(gain.old)) < MOST_LOSS


def plainly_loses(gain: Ratio) -> bool:
    return gain.ratio < MOST_LOSS and gain.interval is not None and gain.interval[1] < 1


def prove(
    goal: Goal,
    settings: Mapping[str, str],
    launches: Launches,
    folder: Path,
    patience: float | None,
    before: Mapping[str, str] | None = None,
) -> Proof:
    """Compare `settings` with those `before`, which by default are the present ones."""
    times: dict[str, list[Times]] = {"before": [], "tuned": []}
    longest = 0.0  # of the pairs so far
    for pair in range(PAIRS):
        if launches.seconds_left() < 1.2 * longest:
            break
        seconds = 0.0
        for label in list(times)[:: -1 if pair % 2 else 1]:
            is_tuned = label == "tuned"
            given = (settings, patience) if is_tuned else (before or {}, None)
            outcome = launches.run(goal, *given, saved_as=(folder, label))
            expected = (times["before"] or [outcome.times])[0]
            if outcome.problem or not outcome.times or outcome.times.keys() != expected.keys():
                raise Unmeasured(outcome, is_tuned)
            times[label].append(outcome.times)
            seconds += outcome.seconds
        longest = max(longest, seconds)
        launches.show(f"{goal.name}: proof, {pair + 1} of {PAIRS} pairs of launches")
    if len(times["tuned"]) < _FEWEST_PAIRS:
        raise OutOfTime
    return Proof(goal, *times.values())
