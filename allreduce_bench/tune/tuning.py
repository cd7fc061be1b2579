"""One run of `tune`: an algorithm for each goal, then the general settings, and then env.sh."""

import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from allreduce_bench.results.findings import Finding
from allreduce_bench.tune import verdicts
from allreduce_bench.tune.choices import (
    Candidate,
    Choice,
    Span,
    everywhere,
    spans_of,
    without_lone_sizes,
)
from allreduce_bench.tune.folder import TuningFolder, present_settings
from allreduce_bench.tune.goals import WHOLE, Goal
from allreduce_bench.tune.launches import Launches
from allreduce_bench.tune.libraries import Library, Mpi
from allreduce_bench.tune.proof import (
    PAIRS,
    OutOfTime,
    Proof,
    Unmeasured,
    plainly_loses,
    prove,
    wins,
)
from allreduce_bench.tune.search import Search
from allreduce_bench.tune.verdicts import MORE_TIME
from allreduce_bench.units import counted

_GENERAL = "the general settings"
_ONLY_BUILTIN_OPS = (
    "These settings are only for programs that reduce with MPI's own operations, and pass the same "
    "datatype on every rank. Other programs get wrong results"
)

Clock = Callable[[], float]  # returns the seconds that are left of a stage's share of the budget


class Tuning:
    def __init__(
        self,
        library: Library,
        launches: Launches,
        folder: TuningFolder,
        findings: list[Finding],
        builtin_ops_only: bool = False,
    ) -> None:
        self._library, self._launches, self._folder = library, launches, folder
        self._findings, self._builtin_ops_only = findings, builtin_ops_only
        self._plan: dict[str, list[Span]] = {}  # the algorithms that are proved
        self._general: dict[str, str] = {}  # the general settings that are proved
        self._has_untried = False
        self._verdicts: list[Finding] = []
        self._inherited = present_settings()  # those that env.sh takes over
        self._present = "the present settings" if self._inherited else "the defaults"

    def run(self, goals: Sequence[Goal], whole: Goal | None) -> None:
        """`whole` is the workload that the goals stand for."""
        self._leave_out_unsafe_settings()
        stages = [(goal.name, partial(self._tune_algorithm, goal)) for goal in goals]
        if general := self._library.general_candidates(max(goal.largest_size for goal in goals)):
            stages.append((_GENERAL, partial(self._tune_general, goals, general)))
        for done, (name, stage) in enumerate(stages):
            share = self._launches.seconds_left() / (len(stages) - done + bool(whole))
            try:
                stage(_countdown(share))
            except (OutOfTime, Unmeasured) as error:
                self._give_up(name, error)
        if whole and self._settings():
            try:
                self._prove_whole(whole)
            except (OutOfTime, Unmeasured) as error:
                self._forget_gains()
                self._give_up(whole.name, error)
        self._conclude()

    def _settings(self) -> dict[str, str]:
        """Return all that is proved so far."""
        return (self._library.settings(self._plan) if self._plan else {}) | self._general

    def _leave_out_unsafe_settings(self) -> None:
        if self._builtin_ops_only:
            return
        if unsafe := self._library.unsafe_variables(self._inherited):
            self._folder.refuse_to_lose(unsafe)
            self._inherited = {n: v for n, v in self._inherited.items() if n not in unsafe}
            self._launches.say(
                f"# This shell sets {', '.join(unsafe)}, which may give wrong results for some "
                "legal MPI programs. Only with --builtin-ops-only is that copied into env.sh"
            )

    def _tune_algorithm(self, goal: Goal, seconds_left: Clock) -> None:
        library, name = self._library, goal.name
        if not (candidates := library.candidates(name)):
            message = f"{library.site.version} has no algorithms to choose from for {name}"
            self._judge(name, Finding("tune", "unknown", message, tolerated=True))
            return
        by_size = not goal.is_whole and library.chooses_by_size(name)

        def settings_of(candidate: Candidate) -> dict[str, str]:
            return library.settings({name: everywhere(candidate)})

        search = Search(
            goal, settings_of, self._launches, seconds_left, by_size, self._builtin_ops_only
        )
        search.run(candidates)
        choice, proof = self._conforming_choice(name, search), None
        self._findings += search.findings
        self._has_untried |= bool(search.untried)
        for is_last in (False, True):
            if not choice:
                break
            spans = self._spans(name, choice, search.sizes, by_size)
            settings = library.settings(self._plan | {name: spans})
            proof = prove(goal, settings, self._launches, self._folder.path, search.patience)
            tried, choice = choice, _proved(proof, choice, by_size)
            has_time = seconds_left() > 2 * PAIRS * search.launch_seconds
            if choice in ({}, tried) or is_last or not has_time:
                self._print(proof, tried, choice)
                break
            self._launches.show(f"{name}: proving again, without the sizes that did not win")
        if choice and proof:
            self._plan[name] = self._spans(name, choice, search.sizes, by_size)
            verdict = verdicts.gain(proof, choice, self._plan[name])
        else:
            is_coarse = not (by_size or goal.is_whole or goal.weights)
            verdict = (
                verdicts.unfinished_search(name, search, len(candidates))
                or (verdicts.too_noisy(proof, tried) if proof else None)
                or verdicts.no_better_algorithm(
                    name, search, self._present, library.name if is_coarse else None
                )
            )
        self._judge(name, verdicts.with_withheld_gain(verdict, search))

    def _conforming_choice(self, collective: str, search: Search) -> Choice:
        """Return the search's choice, after dropping algorithms that get a legal call wrong."""
        passed = set[Candidate]()
        while isinstance(self._library, Mpi) and (new := {*search.choice().values()} - passed):
            candidate = min(new)
            settings = self._library.settings({collective: everywhere(candidate)})
            problem = self._launches.nonconformance(
                collective, settings, self._builtin_ops_only, search.patience
            )
            if problem and self._launches.seconds_left() <= 0:
                raise OutOfTime
            if problem:
                search.drop(candidate, f"fails on a legal call: {problem}")
            else:
                passed.add(candidate)
        return search.choice()

    def _spans(self, name: str, choice: Choice, sizes: Sequence[int], by_size: bool) -> list[Span]:
        if not by_size:
            return everywhere(choice[sizes[0]])
        return spans_of(choice, sizes, self._library.ruled_sizes(name))

    def _tune_general(
        self, goals: Sequence[Goal], candidates: Sequence[Candidate], seconds_left: Clock
    ) -> None:
        """Search on the goal with the largest messages, and prove each winner on every goal."""
        goal, algorithms = max(goals, key=lambda goal: goal.largest_size), self._settings()
        search = Search(
            goal,
            lambda candidate: algorithms | candidate.variables,
            self._launches,
            seconds_left,
            by_size=False,
            builtin_ops_only=self._builtin_ops_only,
            before=algorithms,
        )
        search.run(candidates)
        self._findings += search.findings
        self._has_untried |= bool(search.untried)
        found: list[Finding] = []
        for place, candidate in enumerate(search.ranking()):
            if place and seconds_left() < 2 * PAIRS * len(goals) * search.launch_seconds:
                search.untried.append(candidate)
            elif finding := self._prove_general(goals, candidate, search):
                found.append(finding)
                if finding.value:
                    self._judge(_GENERAL, finding)
        if not self._general:
            message = "no change to the allocator or the transport wins beyond the noise"
            unfinished = verdicts.unfinished_search(_GENERAL, search, len(candidates))
            self._judge(_GENERAL, unfinished or next(iter(found), Finding("tune", "pass", message)))

    def _prove_general(
        self, goals: Sequence[Goal], candidate: Candidate, search: Search
    ) -> Finding | None:
        """Keep the candidate if it speeds up one goal and slows none.

        Return the finding of its gain, or a warning if the proof was too noisy to tell.
        """
        before, least = self._settings(), candidate.least_bytes
        settings, folder = before | candidate.variables, self._folder.path
        patience = search.patience if len(goals) == 1 else None
        proofs = [prove(goal, settings, self._launches, folder, patience, before) for goal in goals]
        costs = any(proof.has_a_loss(least) for proof in proofs)
        winner = next((proof for proof in proofs if proof.has_a_gain(least) and not costs), None)
        affected = {p: {size: candidate for size in p.gains if size >= least} for p in proofs}
        for proof, choice in affected.items():
            self._print(proof, choice, choice if winner else {})
        if winner:
            self._general |= candidate.variables
            return verdicts.gain(winner, affected[winner], everywhere(candidate))
        doubts = (verdicts.too_noisy(proof, choice) for proof, choice in affected.items())
        return next(filter(None, doubts), None)

    def _prove_whole(self, whole: Goal) -> None:
        proof = prove(whole, self._settings(), self._launches, self._folder.path, None)
        choice = {WHOLE: Candidate("all of the above", ())}
        has_won = wins(proof.gains[WHOLE])
        self._print(proof, choice, choice if has_won else {})
        if has_won:
            self._judge(whole.name, verdicts.gain(proof, choice))
            return
        self._forget_gains()
        message = f"the choice did not speed up {whole.name} as a whole"
        if self._has_untried:
            message += ", and the budget left candidates untried"
            self._judge(whole.name, Finding("tune", "unknown", message, remedy=MORE_TIME))
        else:
            doubt = verdicts.too_noisy(proof, choice)
            self._judge(whole.name, doubt or Finding("tune", "pass", message))

    def _forget_gains(self) -> None:
        self._verdicts = [finding for finding in self._verdicts if not finding.value]
        self._plan, self._general = {}, {}

    def _print(self, proof: Proof, tried: Choice, kept: Choice) -> None:
        for line in ["", *proof.lines(tried, kept), ""]:
            self._launches.say(line)

    def _give_up(self, name: str, error: OutOfTime | Unmeasured) -> None:
        if isinstance(error, OutOfTime) or self._launches.seconds_left() <= 0:
            message = f"the budget ran out before the proof for {name} was finished"
            self._judge(name, Finding("tune", "unknown", message, remedy=MORE_TIME))
        elif error.was_tuned:
            message = f"the choice for {name} is dropped, as it failed its proof: {error}"
            self._judge(name, Finding("tune", "unknown", message, remedy="Tune again"))
        else:
            raise error

    def _judge(self, subject: str, finding: Finding) -> None:
        self._verdicts.append(replace(finding, subject=subject))

    def _conclude(self) -> None:
        library, script, say = self._library, self._folder.script, self._launches.say
        self._findings += self._verdicts
        for finding in self._verdicts:
            say(verdicts.closing_line(finding))
        proved = self._settings()
        if not proved and any(finding.fails for finding in self._verdicts):
            say(f"{script} was not written")
            return
        settings = self._inherited | proved
        caveat = _ONLY_BUILTIN_OPS if library.unsafe_variables(settings) else library.caveat()
        if caveat:
            say(f"# {caveat}")
        site = library.site
        place = (
            f"For {site.version} at {counted(site.ranks, 'rank')} on {counted(site.hosts, 'host')}"
        )
        comments = [place, *(found.message for found in self._verdicts), *filter(None, [caveat])]
        self._folder.write_script(settings, comments, self._launches.forwarding_commands(settings))
        if proved:
            say(f"Wrote {script}. To use it, run: source {shlex.quote(str(script))}")
        else:
            say(f"Wrote {script}, which keeps {self._present}")


def _countdown(seconds: float) -> Clock:
    end = time.monotonic() + seconds
    return lambda: end - time.monotonic()


def _proved(proof: Proof, choice: Choice, by_size: bool) -> Choice:
    """Return the part of the choice that its proof bears out."""
    gains = proof.gains
    if not by_size:
        return choice if proof.has_a_gain() and not proof.has_a_loss() else {}
    if any(plainly_loses(gain) for size, gain in gains.items() if size not in choice):
        return {}  # having rules at all has cost something
    return without_lone_sizes({s: c for s, c in choice.items() if wins(gains[s])}, [*gains])
