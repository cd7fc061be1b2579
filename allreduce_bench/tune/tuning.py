"""One run of `tune`: an algorithm for each goal, then the general settings, and then env.sh."""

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
from allreduce_bench.tune.search import Search
from allreduce_bench.tune.trials import OutOfTime, TrialFailed, TrialRunner
from allreduce_bench.tune.verdicts import RAISE_BUDGET
from allreduce_bench.units import counted

_GENERAL = "the general settings"
_BUILTIN_OPS_CAVEAT = (
    "These settings are only for programs that reduce with MPI's own operations, and pass the same "
    "datatype on every rank. Other programs get wrong results"
)


@dataclass
class Tuning:
    """Searches and proves in stages, each with an equal share of what is left of the budget."""

    library: Library
    trials: TrialRunner
    folder: TuningFolder
    findings: list[Finding]  # the command's, to which this adds
    builtin_ops_only: bool = False

    def __post_init__(self) -> None:
        self._rules: dict[str, list[SizeRule]] = {}  # the proved algorithms, by collective
        self._general: dict[str, str] = {}  # the proved general settings
        self._has_untried = False
        self._verdicts: list[Finding] = []
        self._inherited = present_settings()  # env.sh takes these over
        self._present = "the present settings" if self._inherited else "the defaults"

    def run(self, goals: Sequence[Goal], workload: Goal | None) -> None:
        """Tune each goal. If the goals come from a `workload`, keep the result only if it gains."""
        if not self.builtin_ops_only:
            self._leave_out_unsafe_settings()
        stages = [(goal.name, partial(self._tune_algorithm, goal)) for goal in goals]
        if general := self.library.general_candidates(max(goal.largest_size for goal in goals)):
            stages.append((_GENERAL, partial(self._tune_general, goals, general)))
        for done, (name, stage) in enumerate(stages):
            share = self.trials.seconds_left() / (len(stages) - done + bool(workload))
            try:
                stage(_countdown(share))
            except (OutOfTime, TrialFailed) as error:
                self._report_unfinished(name, error)
        if workload and self._proved_settings():
            try:
                self._prove_workload(workload)
            except (OutOfTime, TrialFailed) as error:
                self._discard_gains()
                self._report_unfinished(workload.name, error)
        self._print_verdicts_and_write_script()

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
        search.run(candidates)
        choice, proof = self._conforming_choice(search), None
        self.findings += search.findings
        self._has_untried |= bool(search.untried)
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
            verdict = (
                verdicts.unfinished_search(name, search, len(candidates))
                or (verdicts.too_noisy(proof, tried) if proof else None)
                or verdicts.no_better_algorithm(search, self._present, library.name)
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
        search.run(candidates)
        self.findings += search.findings
        self._has_untried |= bool(search.untried)
        doubt = None
        for place, candidate in enumerate(search.ranking()):
            if place and seconds_left() < 2 * PAIRS * len(goals) * search.launch_seconds:
                search.untried.append(candidate)
            elif warning := self._prove_general(goals, candidate, search):
                doubt = doubt or warning
        if not self._general:
            message = "no change to the allocator or the transport wins beyond the noise"
            unfinished = verdicts.unfinished_search(_GENERAL, search, len(candidates))
            self._add_verdict(_GENERAL, unfinished or doubt or Finding("tune", "pass", message))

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
        if self._has_untried:
            message += ", and the budget left candidates untried"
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
