"""Trying a library's candidates for one goal, with more launches for the more promising."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from allreduce_bench.errors import EXIT_FAULT_FOUND
from allreduce_bench.results.findings import Finding
from allreduce_bench.tune.choices import Candidate, Choice, without_lone_sizes
from allreduce_bench.tune.goals import Goal, Times
from allreduce_bench.tune.launches import Launches, Outcome
from allreduce_bench.tune.proof import LEAST_GAIN, MOST_LOSS, PAIRS, Unmeasured
from allreduce_bench.units import format_bytes

_ROUNDS = 3
_FINALISTS = 3
_AS_GOOD = 0.95  # of the best gain, so that rules do not change with every size
_NO_DIFFERENCE = 1.25
# A few launches are noisy, so a candidate goes on though it seems to lose a little more than 10%.
_SLACK_FOR_A_FINAL, _SLACK_FOR_A_PROOF = 0.7, 0.85
_PATIENCE_FACTOR, _PATIENCE_SECONDS = 3, 10  # beyond the present settings' launch, it hangs


class Search:
    """Times candidates beside the settings `before`, which by default are the present ones.

    Those that need `--builtin-ops-only` are timed without it too, but are then never chosen.
    """

    def __init__(
        self,
        goal: Goal,
        settings_of: Callable[[Candidate], Mapping[str, str]],
        launches: Launches,
        seconds_left: Callable[[], float],
        by_size: bool,
        builtin_ops_only: bool,
        before: Mapping[str, str] | None = None,
    ) -> None:
        self._goal, self._settings_of, self._launches = goal, settings_of, launches
        self._seconds_left, self._by_size = seconds_left, by_size
        self._builtin_ops_only, self._before = builtin_ops_only, before or {}
        self._times = defaultdict[Candidate | None, list[Times]](list)  # None: the present settings
        self.findings: list[Finding] = []
        self.untried: list[Candidate] = []
        first = self._run_present()
        self.sizes, self.launch_seconds = sorted(first.times), first.seconds
        self.patience = _PATIENCE_FACTOR * first.seconds + _PATIENCE_SECONDS

    def run(self, candidates: Sequence[Candidate]) -> None:
        proof = 2 * PAIRS * self.launch_seconds
        for candidate in sorted(candidates, key=self._is_withheld):
            if self._seconds_left() >= 0.8 * proof + self.launch_seconds:
                self._try(candidate)
            elif not self._is_withheld(candidate):
                self.untried.append(candidate)
        for _ in range(_ROUNDS - 1):
            finalists = self._finalists()
            if withheld := self.best_withheld():
                finalists.append(withheld)
            if (
                not finalists
                or self._seconds_left() < proof + (len(finalists) + 1) * self.launch_seconds
            ):
                break
            self._run_present()
            for candidate in finalists:
                self._try(candidate)

    def seconds_for(self, candidates: int) -> float:
        """Estimate the seconds to search and confirm."""
        launches = 1 + candidates + (_ROUNDS - 1) * (_FINALISTS + 1) + 2 * PAIRS
        return launches * self.launch_seconds

    def _run_present(self) -> Outcome:
        outcome = self._launches.run(self._goal, self._before)
        if outcome.problem or not outcome.times:
            raise Unmeasured(outcome)
        self._times[None].append(outcome.times)
        self._launches.show(f"{self._goal.name}: timed the present settings")
        return outcome

    def _try(self, candidate: Candidate) -> None:
        # One that is used at every size need only beat the settings before it, not all its rivals.
        medians = [self._medians(one) for one in (None, *(self._tried if self._by_size else ()))]
        best = {size: min(times.get(size, math.inf) for times in medians) for size in self.sizes}
        settings, name = self._settings_of(candidate), f"{self._goal.name}, {candidate.name}"
        outcome = self._launches.run(self._goal, settings, self.patience, best)
        if outcome.problem or not outcome.times:
            is_wrong = outcome.exit_code == EXIT_FAULT_FOUND
            how = "gives a WRONG result" if is_wrong else "does not finish"
            self.drop(candidate, f"{how}: {outcome.problem}")
            return
        self._times[candidate].append(outcome.times)
        gains = self.gains(candidate)
        ends = dict.fromkeys(f"{end(gains.values()):.2f}" for end in (min, max))
        line = f"{name}: {' to '.join(ends)} times as fast"
        if len(gains) < len(self.sizes):
            line += f"; hopeless, so stopped at {format_bytes(max(gains))}"
        self._launches.show(line)

    def drop(self, candidate: Candidate, reason: str) -> None:
        self._times.pop(candidate, None)
        name = f"{self._goal.name}, {candidate.name}"
        message = f"{name} is dropped, as it {reason}"
        self.findings.append(Finding("candidate", "warn", message, subject=name))
        self._launches.show(message)

    def _medians(self, candidate: Candidate | None) -> Times:
        """Return its median time at each size that at least half of its launches reached."""
        launches = self._times[candidate]
        by_size = {size: [one[size] for one in launches if size in one] for size in self.sizes}
        return {
            size: statistics.median(times)
            for size, times in by_size.items()
            if 2 * len(times) >= len(launches)
        }

    def gains(self, candidate: Candidate) -> dict[int, float]:
        present = self._medians(None)
        return {size: present[size] / us for size, us in self._medians(candidate).items()}

    @property
    def _tried(self) -> list[Candidate]:
        """Return the candidates that were timed and may be chosen."""
        return [c for c in self._times if c and not self._is_withheld(c)]

    def _is_withheld(self, candidate: Candidate) -> bool:
        return candidate.needs_builtin_ops and not self._builtin_ops_only

    def best_withheld(self) -> Candidate | None:
        """Return the candidate that would gain most with `--builtin-ops-only`, if any would."""
        allowed = [self.gains(candidate) for candidate in self._tried]
        reached = {s: max([1, *(gains.get(s, 0) for gains in allowed)]) for s in self.sizes}
        lead = {
            candidate: self._added_gain(
                candidate, {s: _NO_DIFFERENCE * g for s, g in reached.items()}
            )
            for candidate in self._times
            if candidate and self._is_withheld(candidate)
        }
        return max((c for c in lead if lead[c]), key=lead.__getitem__, default=None)

    def _added_gain(self, candidate: Candidate, reached: Mapping[int, float]) -> float:
        """Score the candidate's gains beyond those `reached`. Larger sizes count for more."""
        return sum(
            max(0, math.log(gain / reached[size])) * math.log2(size + 2) ** 2
            for size, gain in self._steady_gains(candidate).items()
        )

    def _finalists(self) -> list[Candidate]:
        """Each is the one that adds most to what those before it gain."""
        if not self._by_size:
            return self._ranked(self._tried, _SLACK_FOR_A_FINAL)[:_FINALISTS]
        chosen, reached = list[Candidate](), dict.fromkeys(self.sizes, LEAST_GAIN)

        def adds(candidate: Candidate) -> float:
            return self._added_gain(candidate, reached)

        while len(chosen) < _FINALISTS and (best := max(self._tried, key=adds, default=None)):
            if not adds(best):
                break
            chosen.append(best)
            reached |= {s: max(gain, reached[s]) for s, gain in self._steady_gains(best).items()}
        return chosen

    def _steady_gains(self, candidate: Candidate) -> dict[int, float]:
        """At the sizes where it gains, and is no slower at the next, which a rule may reach to."""
        gains = self.gains(candidate)
        above = dict(zip(self.sizes, [*self.sizes[1:], self.sizes[-1]], strict=True))
        return {s: g for s, g in gains.items() if g >= LEAST_GAIN and gains.get(above[s], 0) >= 1}

    def _overall_gain(self, candidate: Candidate, slack: float) -> float:
        """Of using it at every size; 0 if that would cost too much at one."""
        gains = self.gains(candidate)
        if len(gains) < len(self.sizes):
            return 0
        if self._goal.weights:
            return self._goal.total(self._medians(None)) / self._goal.total(
                self._medians(candidate)
            )
        affected = [gain for size, gain in gains.items() if size >= candidate.least_bytes]
        if not affected or min(affected) < MOST_LOSS * slack or max(affected) < LEAST_GAIN:
            return 0
        return statistics.geometric_mean(affected)

    def _most_tried(self) -> list[Candidate]:
        """One lucky launch must not outrank those that were tried again."""
        most = max((len(self._times[candidate]) for candidate in self._tried), default=0)
        return [c for c in self._tried if len(self._times[c]) >= min(2, most)]

    def choice_by_size(self) -> Choice:
        gains = {candidate: self._steady_gains(candidate) for candidate in self._most_tried()}
        choice, last = dict[int, Candidate](), None
        for size in reversed(self.sizes):
            here = {candidate: found[size] for candidate, found in gains.items() if size in found}
            if here:
                best = max(here, key=here.__getitem__)
                last = last if last and here.get(last, 0) >= _AS_GOOD * here[best] else best
                choice[size] = last
        return without_lone_sizes(choice, self.sizes)

    def best_where_it_gains(self) -> Choice:
        """Return the candidate that gains most, at the sizes where it does, whatever it loses."""
        bar = dict.fromkeys(self.sizes, _NO_DIFFERENCE)
        best = max(self._tried, key=lambda c: self._added_gain(c, bar), default=None)
        if not (best and self._added_gain(best, bar)):
            return {}
        return without_lone_sizes(dict.fromkeys(self._steady_gains(best), best), self.sizes)

    def choice(self) -> Choice:
        if self._by_size:
            return self.choice_by_size()
        ranking = self.ranking()
        return dict.fromkeys(self.sizes, ranking[0]) if ranking else {}

    def ranking(self) -> list[Candidate]:
        """Return the candidates that gain when used at every size, the best first."""
        return self._ranked(self._most_tried(), _SLACK_FOR_A_PROOF)

    def _ranked(self, candidates: Sequence[Candidate], slack: float) -> list[Candidate]:
        gains = {c: self._overall_gain(c, slack) for c in candidates}
        return sorted((c for c in gains if gains[c] > 1), key=gains.__getitem__, reverse=True)

    @property
    def nothing_differs(self) -> bool:
        """Algorithms as unlike as these do, unless the library is not using them."""
        timed = [candidate for candidate in self._times if candidate]
        gains = [gain for candidate in timed for gain in self.gains(candidate).values()]
        are_alike = all(1 / _NO_DIFFERENCE < gain < _NO_DIFFERENCE for gain in gains)
        return len(timed) > 1 and are_alike

    @property
    def has_tried_any(self) -> bool:
        return bool(self._tried)
