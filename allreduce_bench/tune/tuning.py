"""One run of `tune`: an algorithm for each goal, then the general settings, and then env.sh."""

import math
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from allreduce_bench.results.findings import Finding
from allreduce_bench.tune import choices, verdicts
from allreduce_bench.tune.choices import Candidate, Choice, SizeRule, for_all_sizes
from allreduce_bench.tune.folder import TuningFolder, present_settings
from allreduce_bench.tune.goals import WHOLE_WORKLOAD, Goal, conformance_check
from allreduce_bench.tune.libraries.base import Library, Mpi
from allreduce_bench.tune.proof import PAIRS, Proof, is_proved_gain, is_proved_loss, prove
from allreduce_bench.tune.search import Search, estimate_launches
from allreduce_bench.tune.trials import OutOfTime, TrialFailed, TrialRunner
from allreduce_bench.tune.verdicts import RAISE_BUDGET
from allreduce_bench.units import counted

_GENERAL = "the general settings"
_MIN_PART_OF_TIME = 0.01  # A collective that takes less of a workload's time is not tuned.
_BUDGET_MARGIN = 1.2  # for slow candidates, the checks of legal calls, and starting up
_BUILTIN_OPS_CAVEAT = (
    "These settings are only for programs that reduce with MPI's own operations, and pass the same "
    "datatype on every rank. Other programs get wrong results"
)


@dataclass
class Tuning:
    """Searches and proves in stages, each with a share of what is left of the budget."""

    library: Library
    trials: TrialRunner
    folder: TuningFolder
    findings: list[Finding]  # the command's, to which this adds
    builtin_ops_only: bool = False

    def __post_init__(self) -> None:
        self._rules: dict[str, list[SizeRule]] = {}  # the proved algorithms, by collective
        self._general: dict[str, str] = {}  # the proved general settings
        self._was_cut_short = False
        self._launch_seconds = 0.0  # of the slowest goal so far
        self._verdicts: list[Finding] = []
        self._inherited = present_settings()  # env.sh takes these over
        self._present = "the present settings" if self._inherited else "the defaults"

    def run(self, goals: Sequence[Goal], workload: Goal | None) -> None:
        """Tune each goal. If the goals come from a `workload`, keep the result only if it gains."""
        if not self.builtin_ops_only:
            self._leave_out_unsafe_settings()
        budget, parts = self.trials.seconds_left(), self._parts_of_time(goals, workload)
        goals = [goal for goal in goals if parts.get(goal.name, 1) >= _MIN_PART_OF_TIME]
        goals.sort(key=lambda goal: -parts.get(goal.name, 0))
        stages = [(goal.name, partial(self._tune_algorithm, goal)) for goal in goals]
        launches = [estimate_launches(len(self.library.candidates(g.name)), 1) for g in goals]
        if general := self.library.general_candidates(max(goal.largest_size for goal in goals)):
            stages.append((_GENERAL, partial(self._tune_general, goals, general)))
            launches.append(estimate_launches(len(general), len(general) * len(goals)))
        all_shares = len(stages) + bool(workload)
        for done, (name, stage) in enumerate(stages):
            shares = max(1, parts.get(name, 0) * len(goals))
            try:
                stage(_countdown(self.trials.seconds_left() * shares / (all_shares - done)))
            except (OutOfTime, TrialFailed) as error:
                self._report_unfinished(name, error)
        if workload and self._proved_settings():
            try:
                self._prove_workload(workload)
            except (OutOfTime, TrialFailed) as error:
                self._discard_gains()
                self._report_unfinished(workload.name, error)
        needed = _BUDGET_MARGIN * all_shares * max(launches) * self._launch_seconds
        minutes = math.ceil(max(needed, 2 * budget, 60) / 60)
        self._verdicts = [verdicts.with_budget(finding, minutes) for finding in self._verdicts]
        self._print_verdicts_and_write_script()

    def _parts_of_time(self, goals: Sequence[Goal], workload: Goal | None) -> dict[str, float]:
        """Return the fraction of a workload's time that each collective takes, if that is known."""
        if not workload or len(goals) == 1:
            return {}
        results = [self.trials.run(goal, {}) for goal in goals]
        if any(result.problem or not result.times for result in results):
            return {}  # The goal's own stage reports the problem.
        self._launch_seconds = max(result.seconds for result in results)
        times = {g.name: g.weighted_time(r.times) for g, r in zip(goals, results, strict=True)}
        parts = {name: us / sum(times.values()) for name, us in times.items()}
        why = f"it takes under {_MIN_PART_OF_TIME:.0%} of the time of {workload.name}"
        for name in (name for name in parts if parts[name] < _MIN_PART_OF_TIME):
            self._add_verdict(name, Finding("tune", "pass", f"{name} was not searched, as {why}"))
        return parts

    def _proved_settings(self) -> dict[str, str]:
        return (self.library.settings(self._rules) if self._rules else {}) | self._general

    def _leave_out_unsafe_settings(self) -> None:
        """Keep this shell's settings out of env.sh if they would need --builtin-ops-only."""
        if unsafe := self.library.unsafe_variables(self._inherited):
            self.folder.refuse_if_script_sets(unsafe)
            self._inherited = {n: v for n, v in self._inherited.items() if n not in unsafe}
            self.trials.say(
                f"# This shell sets {', '.join(unsafe)}, which may give wrong results for some "
                "legal MPI programs. That is copied into env.sh only with --builtin-ops-only"
            )

    def _tune_algorithm(self, goal: Goal, seconds_left: Callable[[], float]) -> None:
        """Search the algorithms for one goal, and keep the part of the choice that is proved."""
        library, trials, name = self.library, self.trials, goal.name
        if not (candidates := library.candidates(name)):
            message = f"{library.site.version} has no algorithms to choose from for {name}"
            self._add_verdict(name, Finding("tune", "unknown", message, tolerated=True))
            return
        by_size = not goal.is_workload and library.chooses_by_size(name)
        settings_of = partial(library.settings_for_all_sizes, name)
        search = Search(goal, settings_of, trials, seconds_left, self.builtin_ops_only, by_size)
        self._launch_seconds = max(self._launch_seconds, search.launch_seconds)
        search.run(candidates)
        choice = tried = self._conforming_choice(search)
        proof = None
        self.findings += search.findings
        self._was_cut_short |= bool(search.untried or search.rounds_left)
        for is_last in (False, True):
            if not choice:
                break
            settings = library.settings(self._rules | {name: self._rules_for(choice, search)})
            proof = prove(goal, settings, trials, search.time_limit)
            tried, choice = choice, _proved_part(choice, proof, by_size)
            has_time = seconds_left() > 2 * PAIRS * search.launch_seconds
            if choice in ({}, tried) or is_last or not has_time:
                self._print_proof(proof, tried, choice)
                break
            trials.log_progress(f"{name}: proving again, without the sizes that did not win")
        if choice and proof:
            self._rules[name] = self._rules_for(choice, search)
            verdict = verdicts.proved_gain(proof, choice, self._rules[name])
        else:
            doubt = verdicts.too_noisy(proof, tried) if proof else None
            verdict = (
                verdicts.unfinished_search(name, search, doubt)
                or doubt
                or verdicts.no_better_algorithm(search, self._present, library.name, tried.values())
            )
        self._add_verdict(name, verdicts.with_withheld_gain(verdict, search))

    def _conforming_choice(self, search: Search) -> Choice:
        """Return the search's choice, after dropping algorithms that get a legal call wrong."""
        check, passed = conformance_check(search.goal.name, self.builtin_ops_only), set[Candidate]()
        while isinstance(self.library, Mpi) and (unchecked := {*search.choice().values()} - passed):
            candidate = min(unchecked)
            result = self.trials.run(check, search.settings_of(candidate), search.time_limit)
            if not result.problem:
                passed.add(candidate)
            elif self.trials.seconds_left() <= 0:
                raise OutOfTime
            else:
                search.drop(candidate, f"fails on a legal call: {result.problem}")
        return search.choice()

    def _rules_for(self, choice: Choice, search: Search) -> list[SizeRule]:
        """Return the rules for a choice: by size if the library allows, or else one for all."""
        if not search.by_size:
            return for_all_sizes(choice[search.sizes[0]])
        return choices.rules_for(choice, search.sizes, self.library.ruled_sizes(search.goal.name))

    def _tune_general(
        self, goals: Sequence[Goal], candidates: list[Candidate], seconds_left: Callable[[], float]
    ) -> None:
        """Search on the goal with the largest messages, and prove each winner on every goal."""
        goal, before = max(goals, key=lambda goal: goal.largest_size), self._proved_settings()

        def settings_of(candidate: Candidate) -> dict[str, str]:
            return before | candidate.variables

        search = Search(
            goal, settings_of, self.trials, seconds_left, self.builtin_ops_only, before=before
        )
        self._launch_seconds = max(self._launch_seconds, search.launch_seconds)
        proof_seconds = 2 * PAIRS * len(goals) * search.launch_seconds
        doubts: dict[Candidate, Finding | None] = {}  # for each candidate that has had its proof
        # If nothing wins, the workload gets no proof, and the time that was kept for it is free.
        for countdown in (seconds_left, self.trials.seconds_left):
            search.seconds_left = countdown
            search.run(candidates)
            self.findings += [found for found in search.findings if found not in self.findings]
            for candidate in search.ranking():
                if candidate not in doubts and (not doubts or countdown() >= proof_seconds):
                    doubts[candidate] = self._prove_general(goals, candidate, search)
            if self._proved_settings():
                break
        unproved = len(set(search.ranking()) - set(doubts))
        self._was_cut_short |= bool(search.untried or search.rounds_left or unproved)
        if not self._general:
            doubt = next(filter(None, doubts.values()), None)
            message = "no general setting, of the allocator or the transport, gave a clear gain"
            verdict = (
                verdicts.unfinished_search(_GENERAL, search, doubt, unproved)
                or doubt
                or verdicts.too_noisy_search(search, doubts)
                or Finding("tune", "pass", message)
            )
            self._add_verdict(_GENERAL, verdict)

    def _prove_general(
        self, goals: Sequence[Goal], candidate: Candidate, search: Search
    ) -> Finding | None:
        """Keep it if it speeds up one goal and slows none. Return a warning if noise hid that."""
        before, start = self._proved_settings(), candidate.min_bytes
        settings, limit = before | candidate.variables, search.time_limit if not goals[1:] else None
        proofs = [prove(goal, settings, self.trials, limit, before) for goal in goals]
        has_loss = any(proof.has_loss(start) for proof in proofs)
        winner = next((proof for proof in proofs if proof.has_gain(start) and not has_loss), None)
        affected = {p: {size: candidate for size in p.gains if size >= start} for p in proofs}
        for proof, choice in affected.items():
            self._print_proof(proof, choice, choice if winner else {})
        if not winner:
            return next(filter(None, map(verdicts.too_noisy, affected, affected.values())), None)
        self._general |= candidate.variables
        gain = verdicts.proved_gain(winner, affected[winner], for_all_sizes(candidate))
        self._add_verdict(_GENERAL, gain)
        return None

    def _prove_workload(self, workload: Goal) -> None:
        """Discard all proved settings unless together they speed up the whole workload."""
        proof = prove(workload, self._proved_settings(), self.trials, None)
        choice = {WHOLE_WORKLOAD: Candidate("all of the above", ())}
        has_won = is_proved_gain(proof.gains[WHOLE_WORKLOAD])
        self._print_proof(proof, choice, choice if has_won else {})
        if has_won:
            self._add_verdict(workload.name, verdicts.proved_gain(proof, choice))
            return
        self._discard_gains()
        message = f"the choice did not speed up {workload.name} as a whole"
        verdict = verdicts.too_noisy(proof, choice) or Finding("tune", "pass", message)
        if self._was_cut_short:
            message += ", and the budget cut the search short"
            verdict = Finding("tune", "unknown", message, remedy=RAISE_BUDGET)
        self._add_verdict(workload.name, verdict)

    def _discard_gains(self) -> None:
        self._verdicts = [finding for finding in self._verdicts if not finding.value]
        self._rules, self._general = {}, {}

    def _print_proof(self, proof: Proof, tried: Choice, kept: Choice) -> None:
        for line in ["", *proof.table(tried, kept), ""]:
            self.trials.say(line)

    def _report_unfinished(self, name: str, error: OutOfTime | TrialFailed) -> None:
        """Report a stage that ended early. Raise the error again if the present settings failed."""
        if isinstance(error, OutOfTime) or self.trials.seconds_left() <= 0:
            message = f"the budget ran out before the proof for {name} was finished"
            self._add_verdict(name, Finding("tune", "unknown", message, remedy=RAISE_BUDGET))
        elif error.was_tuned:
            message = f"the choice for {name} is dropped, as it failed its proof: {error}"
            self._add_verdict(name, Finding("tune", "unknown", message, remedy="Tune again"))
        else:
            raise error

    def _add_verdict(self, subject: str, finding: Finding) -> None:
        self._verdicts.append(replace(finding, subject=subject))

    def _print_verdicts_and_write_script(self) -> None:
        library, script, say = self.library, self.folder.script, self.trials.say
        self.findings += self._verdicts
        for finding in self._verdicts:
            say(verdicts.closing_line(finding))
        proved = self._proved_settings()
        if not proved and any(finding.fails for finding in self._verdicts):
            say(f"{script} was not written")
            return
        settings = self._inherited | proved
        caveat = _BUILTIN_OPS_CAVEAT if library.unsafe_variables(settings) else library.caveat
        if caveat:
            say(f"# {caveat}")
        version, ranks, hosts = library.site
        heading = f"For {version} at {counted(ranks, 'rank')} on {counted(hosts, 'host')}"
        comments = [heading, *(found.message for found in self._verdicts), *filter(None, [caveat])]
        forwarding = self.trials.launch_command.forwarding_commands(settings)
        self.folder.write_script(settings, comments, forwarding)
        if proved:
            say(f"Wrote {script}. To use it, run: source {shlex.quote(str(script))}")
        else:
            say(f"Wrote {script}, which keeps {self._present}")


def _countdown(seconds: float) -> Callable[[], float]:
    """Return a function that tells how many of these seconds are left."""
    end = time.monotonic() + seconds
    return lambda: end - time.monotonic()


def _proved_part(choice: Choice, proof: Proof, by_size: bool) -> Choice:
    """Return the part of the choice that its proof confirms."""
    if not by_size:
        return choice if proof.has_gain() and not proof.has_loss() else {}
    if any(is_proved_loss(gain) for size, gain in proof.gains.items() if size not in choice):
        return {}  # Merely having rules has slowed a size that they do not cover.
    winners = {size: one for size, one in choice.items() if is_proved_gain(proof.gains[size])}
    return choices.drop_isolated_sizes(winners, [*proof.gains])
