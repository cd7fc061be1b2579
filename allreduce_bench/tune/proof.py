"""The proof: comparing chosen settings with the present ones, in fresh launches that alternate."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter

from allreduce_bench.analysis.ratios import Ratio, add_confidence_intervals
from allreduce_bench.results.console import format_table, number
from allreduce_bench.tune.choices import Choice
from allreduce_bench.tune.goals import Goal, Times
from allreduce_bench.tune.trials import OutOfTime, TrialFailed, TrialRunner
from allreduce_bench.units import format_bytes

PAIRS, _MIN_PAIRS = 5, 3  # of launches; the budget may cut a proof short
WIN_RATIO = 1.1  # A smaller gain is not worth a setting.
LOSS_RATIO = 1 / 1.1
_LARGE_GAIN = 1.5
_HEADER = ["size", "before(us)", "tuned(us)", "gain", "interval", "setting"]


class Proof:
    """The gain at each size, which is the time before ÷ the tuned time, with its interval.

    If the goal has a workload's weights, `overall` is the gain in its weighted time.
    """

    def __init__(self, goal: Goal, before: Sequence[Times], tuned: Sequence[Times]) -> None:
        self.goal, self.pairs = goal, len(tuned)

        def gain(time_of: Callable[[Times], float]) -> Ratio:
            # A Ratio is new ÷ old, so its `old` holds the tuned times, and its `new` those before.
            old, new = ([math.log(time_of(times)) for times in side] for side in (tuned, before))
            return Ratio(old, new)

        self.gains = {size: gain(itemgetter(size)) for size in sorted(before[0])}
        add_confidence_intervals(list(self.gains.values()))
        self.overall = gain(goal.weighted_time) if goal.weights else None
        if self.overall:
            add_confidence_intervals([self.overall])

    def has_gain(self, min_bytes: int = 0) -> bool:
        """Return whether the settings won overall, or at some size from `min_bytes` up."""
        if self.overall:
            return is_proved_gain(self.overall)
        return any(is_proved_gain(gain) for size, gain in self.gains.items() if size >= min_bytes)

    def has_loss(self, min_bytes: int = 0) -> bool:
        """Return whether any size is 10% slower. Below `min_bytes`, that must exceed the noise."""
        if self.overall:
            return self.overall.ratio < LOSS_RATIO
        return any(
            _is_likely_loss(gain) if size >= min_bytes else is_proved_loss(gain)
            for size, gain in self.gains.items()
        )

    def table(self, tried: Choice, kept: Choice) -> Iterator[str]:
        """Yield the lines of a table of each size's times, gain and setting."""
        yield (
            f"# {self.goal.name}: {self.pairs} fresh launches of each, taking turns. With 95% "
            "confidence, every gain lies in its interval"
        )
        rows = []
        for size, gain in self.gains.items():
            where = "all" if self.goal.is_workload else format_bytes(size)
            means = (number(math.exp(statistics.fmean(side))) for side in (gain.new, gain.old))
            setting = tried[size].name if size in tried else "unchanged"
            setting += ": not kept" if size in tried and size not in kept else ""
            rows.append([where, *means, *format_gain(gain), setting])
        yield from format_table(_HEADER, rows)


def format_gain(gain: Ratio) -> tuple[str, str]:
    """Return the ratio and its interval as text."""
    low, high = gain.interval or (0, math.inf)
    return f"{gain.ratio:.2f}", f"{low:.2f} to {high:.2f}"


def is_proved_gain(gain: Ratio) -> bool:
    return gain.ratio >= WIN_RATIO and gain.interval is not None and gain.interval[0] > 1


def is_proved_loss(gain: Ratio) -> bool:
    return gain.ratio < LOSS_RATIO and gain.interval is not None and gain.interval[1] < 1


def is_inconclusive(gain: Ratio) -> bool:
    """Return whether no gain was proved, but the interval is too wide to rule out a large one."""
    return not is_proved_gain(gain) and (gain.interval is None or gain.interval[1] >= _LARGE_GAIN)


def _is_likely_loss(gain: Ratio) -> bool:
    """Return whether both the mean and the best launch are 10% slower. Noise seldom does that."""
    return gain.ratio < LOSS_RATIO and math.exp(min(gain.new) - min(gain.old)) < LOSS_RATIO


def prove(
    goal: Goal,
    settings: Mapping[str, str],
    trials: TrialRunner,
    time_limit: float | None,
    before: Mapping[str, str] | None = None,
) -> Proof:
    """Compare `settings` with those `before`, or the present ones, which get no `time_limit`."""
    times: dict[str, list[Times]] = {"before": [], "tuned": []}
    longest_pair = 0.0
    for pair in range(PAIRS):
        if trials.seconds_left() < 1.2 * longest_pair:
            break
        seconds = 0.0
        for label in list(times)[:: -1 if pair % 2 else 1]:
            is_tuned = label == "tuned"
            given = (settings, time_limit) if is_tuned else (before or {}, None)
            result = trials.run(goal, *given, label=label)
            expected = (times["before"] or [result.times])[0]
            if result.problem or not result.times or result.times.keys() != expected.keys():
                raise TrialFailed(result, is_tuned)
            times[label].append(result.times)
            seconds += result.seconds
        longest_pair = max(longest_pair, seconds)
        trials.log_progress(f"{goal.name}: proof, {pair + 1} of {PAIRS} pairs of launches")
    if len(times["tuned"]) < _MIN_PAIRS:
        raise OutOfTime
    return Proof(goal, *times.values())
