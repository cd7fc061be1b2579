"""The search: timing each candidate for one goal once, and the most promising ones again."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean, median

from allreduce_bench.analysis.ratios import Ratio, add_confidence_intervals
from allreduce_bench.errors import EXIT_FAULT_FOUND
from allreduce_bench.results.findings import Finding
from allreduce_bench.tune.choices import Candidate, Choice, drop_isolated_sizes
from allreduce_bench.tune.goals import Goal, Times
from allreduce_bench.tune.proof import LOSS_RATIO, PAIRS, WIN_RATIO
from allreduce_bench.tune.trials import TrialFailed, TrialResult, TrialRunner
from allreduce_bench.units import format_bytes

_ROUNDS = 3
_MAX_FINALISTS = 3
_NEARLY_BEST = 0.95  # Such a share of the best gain is enough, so that rules change less often.
_CLEAR_DIFFERENCE = 1.25
# A few launches are noisy, so a candidate advances though it seems to lose a little more than 10%.
_SLACK_FOR_FINAL, _SLACK_FOR_PROOF = 0.7, 0.85
# A trial has hung if it takes this many times as long as the first one, plus these seconds.
_HANG_FACTOR, _HANG_SECONDS = 3, 10


def estimate_launches(candidates: int, proofs: int) -> int:
    """Return how many launches it takes to search this many candidates and run these proofs."""
    return 1 + candidates + (_ROUNDS - 1) * (_MAX_FINALISTS + 2) + 2 * PAIRS * proofs


@dataclass
class Search:
    """The times of the candidates for one goal. The constructor times the settings `before`.

    Without --builtin-ops-only, the candidates that need it are "withheld": timed, but not chosen.
    """

    goal: Goal
    settings_of: Callable[[Candidate], Mapping[str, str]]
    trials: TrialRunner
    seconds_left: Callable[[], float]  # of this search's share of the budget
    builtin_ops_only: bool
    by_size: bool = False  # whether each size may get a candidate of its own
    before: Mapping[str, str] = field(default_factory=dict)  # added to the present settings

    def __post_init__(self) -> None:
        self._times = defaultdict[Candidate | None, list[Times]](list)  # None: those `before`
        self.findings: list[Finding] = []
        self.allowed: list[Candidate] = []  # all that are not withheld
        self.untried: list[Candidate] = []
        self.rounds_left = _ROUNDS - 1  # in which the finalists are timed again
        self._launched = set[Candidate]()
        first = self._time_present_settings()
        self.sizes, self.launch_seconds = sorted(first.times), first.seconds
        self.time_limit = _HANG_FACTOR * first.seconds + _HANG_SECONDS

    def run(self, candidates: Sequence[Candidate]) -> None:
        """Time the candidates, and then the finalists again, while enough is left for a proof.

        A second call goes on from where the first ran out of time.
        """
        proof_seconds, self.untried = 2 * PAIRS * self.launch_seconds, []
        self.allowed = [candidate for candidate in candidates if not self._is_withheld(candidate)]
        waiting = [candidate for candidate in candidates if candidate not in self._launched]
        for candidate in sorted(waiting, key=self._is_withheld):
            if self.seconds_left() >= 0.8 * proof_seconds + self.launch_seconds:
                self._launched.add(candidate)
                self._time_candidate(candidate)
            elif not self._is_withheld(candidate):
                self.untried.append(candidate)
        while self.rounds_left:
            finalists = [*self._finalists(), *filter(None, [self.best_withheld()])]
            round_seconds = (len(finalists) + 1) * self.launch_seconds
            if not finalists or self.seconds_left() < proof_seconds + round_seconds:
                break
            self.rounds_left -= 1
            self._time_present_settings()
            for candidate in finalists:
                self._time_candidate(candidate)

    def _time_present_settings(self) -> TrialResult:
        result = self.trials.run(self.goal, self.before)
        if result.problem or not result.times:
            raise TrialFailed(result)
        self._times[None].append(result.times)
        self.trials.log_progress(f"{self.goal.name}: timed the present settings")
        return result

    def _time_candidate(self, candidate: Candidate) -> None:
        # One that is used at every size need only beat the settings before it, not all its rivals.
        medians = [self._medians(one) for one in (None, *(self.eligible if self.by_size else ()))]
        best = {size: min(times.get(size, math.inf) for times in medians) for size in self.sizes}
        result = self.trials.run(self.goal, self.settings_of(candidate), self.time_limit, best)
        if result.problem or not result.times:
            is_wrong = result.exit_code == EXIT_FAULT_FOUND
            how = "gives a WRONG result" if is_wrong else "does not finish"
            self.drop(candidate, f"{how}: {result.problem}")
            return
        self._times[candidate].append(result.times)
        gains = self.gains(candidate)
        extremes = dict.fromkeys(f"{end(gains.values()):.2f}" for end in (min, max))
        line = f"{self.goal.name}, {candidate.name}: {' to '.join(extremes)} times as fast"
        if len(gains) < len(self.sizes):
            line += f"; far too slow, so it was stopped at {format_bytes(max(gains))}"
        self.trials.log_progress(line)

    def drop(self, candidate: Candidate, reason: str) -> None:
        """Take a candidate out of the search, with a warning."""
        self._times.pop(candidate, None)
        name = f"{self.goal.name}, {candidate.name}"
        message = f"{name} is dropped, as it {reason}"
        self.findings.append(Finding("candidate", "warn", message, subject=name))
        self.trials.log_progress(message)

    def _medians(self, candidate: Candidate | None) -> Times:
        """Return its median time at each size that at least half of its launches reached."""
        launches = self._times[candidate]
        by_size = {size: [one[size] for one in launches if size in one] for size in self.sizes}
        return {size: median(us) for size, us in by_size.items() if 2 * len(us) >= len(launches)}

    def gains(self, candidate: Candidate) -> dict[int, float]:
        """Return how many times as fast as the present settings it is, at each size."""
        present = self._medians(None)
        return {size: present[size] / us for size, us in self._medians(candidate).items()}

    def _usable_gains(self, candidate: Candidate) -> dict[int, float]:
        """Return its gains of 10% or more, where it is no slower at the next size up either."""
        gains = self.gains(candidate)  # A rule for one size may extend up to the next.
        above = dict(zip(self.sizes, [*self.sizes[1:], self.sizes[-1]], strict=True))
        return {s: g for s, g in gains.items() if g >= WIN_RATIO and gains.get(above[s], 0) >= 1}

    @property
    def eligible(self) -> list[Candidate]:
        """The candidates that were timed and may be chosen."""
        return [c for c in self._times if c and not self._is_withheld(c)]

    def _is_withheld(self, candidate: Candidate) -> bool:
        return candidate.needs_builtin_ops and not self.builtin_ops_only

    def _best_beyond(self, bar: Mapping[int, float], among: list[Candidate]) -> Candidate | None:
        """Return the candidate whose gains exceed `bar` most, if any. Large sizes weigh more."""

        def score(candidate: Candidate) -> float:
            gains = self._usable_gains(candidate).items()
            return sum(max(0, math.log(g / bar[s])) * math.log2(s + 2) ** 2 for s, g in gains)

        return max(filter(score, among), key=score, default=None)

    def best_withheld(self) -> Candidate | None:
        """Return the candidate that would gain most with --builtin-ops-only, if any would."""
        allowed = [self.gains(candidate) for candidate in self.eligible]
        bar = {s: _CLEAR_DIFFERENCE * max([1, *(g.get(s, 0) for g in allowed)]) for s in self.sizes}
        return self._best_beyond(bar, [c for c in self._times if c and self._is_withheld(c)])

    def _finalists(self) -> list[Candidate]:
        """Return the best three, even if they seem slower than a launch that may be a lucky one."""

        def merit(candidate: Candidate) -> tuple[int, float]:
            times = self._medians(candidate)
            return len(times), -self._overall_time(times)

        ranked = [*self._promising(), *sorted(self.eligible, key=merit, reverse=True)]
        return [*dict.fromkeys(ranked)][:_MAX_FINALISTS]

    def _overall_time(self, times: Times) -> float:
        """Return the time of the workload's calls, or else the geometric mean over the sizes."""
        goal = self.goal
        return goal.weighted_time(times) if goal.weights else geometric_mean(times.values())

    def measured_gains(self) -> dict[Candidate, Ratio]:
        """Return each finalist's overall gain, with an interval from its launches' spread."""
        gains = {}
        for candidate in self._retried():
            sides = self._times[candidate], self._times[None]
            sizes = set(self.sizes).intersection(*sides[0])  # A launch may have ended early.
            tuned, before = (
                [math.log(self._overall_time({s: times[s] for s in sizes})) for times in side]
                for side in sides
            )
            gains[candidate] = Ratio(tuned, before)
            add_confidence_intervals([gains[candidate]])
        return gains

    def _promising(self) -> list[Candidate]:
        """Return the candidates that seem to gain. By size, each adds most to those before it."""
        if not self.by_size:
            return self._rank_for_all_sizes(self.eligible, _SLACK_FOR_FINAL)
        chosen, bar = list[Candidate](), dict.fromkeys(self.sizes, WIN_RATIO)
        while len(chosen) < _MAX_FINALISTS and (best := self._best_beyond(bar, self.eligible)):
            chosen.append(best)
            bar |= {size: max(gain, bar[size]) for size, gain in self._usable_gains(best).items()}
        return chosen

    def _retried(self) -> list[Candidate]:
        """Return those timed twice or more, or else all, so that one lucky launch cannot win."""
        return [c for c in self.eligible if len(self._times[c]) > 1] or self.eligible

    def choice(self) -> Choice:
        """Return the best candidate for each size that some candidate speeds up."""
        if not self.by_size:
            return {size: best for best in self.ranking()[:1] for size in self.sizes}
        gains = {candidate: self._usable_gains(candidate) for candidate in self._retried()}
        choice, last = dict[int, Candidate](), None
        for size in reversed(self.sizes):
            if here := {c: found[size] for c, found in gains.items() if size in found}:
                best = max(here, key=here.__getitem__)
                last = last if last and here.get(last, 0) >= _NEARLY_BEST * here[best] else best
                choice[size] = last
        return drop_isolated_sizes(choice, self.sizes)

    def best_ignoring_losses(self) -> Choice:
        """Return the candidate that gains most, at the sizes where it does, whatever it loses."""
        best = self._best_beyond(dict.fromkeys(self.sizes, _CLEAR_DIFFERENCE), self.eligible)
        choice = dict.fromkeys(self._usable_gains(best), best) if best else {}
        return drop_isolated_sizes(choice, self.sizes)

    def ranking(self) -> list[Candidate]:
        """Return the candidates that gain when used at every size, the best first."""
        return self._rank_for_all_sizes(self._retried(), _SLACK_FOR_PROOF)

    def _rank_for_all_sizes(self, candidates: Sequence[Candidate], slack: float) -> list[Candidate]:
        gains = {c: self._overall_gain(c, slack) for c in candidates}
        return sorted((c for c in gains if gains[c] > 1), key=gains.__getitem__, reverse=True)

    def _overall_gain(self, candidate: Candidate, slack: float) -> float:
        """Return the gain from using it at every size, or 0 if it loses too much at some size."""
        gains, weighted_time = self.gains(candidate), self.goal.weighted_time
        if len(gains) < len(self.sizes):
            return 0
        if self.goal.weights:
            return weighted_time(self._medians(None)) / weighted_time(self._medians(candidate))
        affected = [gain for size, gain in gains.items() if size >= candidate.min_bytes]
        if not affected or min(affected) < LOSS_RATIO * slack or max(affected) < WIN_RATIO:
            return 0
        return geometric_mean(affected)

    def had_no_effect(self) -> bool:
        """Return whether no candidate changed the speed, as when the library ignores them all."""
        timed = [candidate for candidate in self._times if candidate]
        gains = [gain for candidate in timed for gain in self.gains(candidate).values()]
        return len(timed) > 1 and all(1 / _CLEAR_DIFFERENCE < g < _CLEAR_DIFFERENCE for g in gains)
