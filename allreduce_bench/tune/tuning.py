"""One run of `tune`: for each goal a search and a proof, and then the verdict."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import replace

from allreduce_bench.errors import BadInput
from allreduce_bench.results.files import replace_file
from allreduce_bench.results.findings import Finding
from allreduce_bench.tune.choices import (
    NO_LIMIT,
    Candidate,
    Choice,
    Span,
    everywhere,
    spans_of,
    without_lone_sizes,
)
from allreduce_bench.tune.folder import Folder, present_settings
from allreduce_bench.tune.goals import WHOLE, Goal
from allreduce_bench.tune.launches import Launches
from allreduce_bench.tune.libraries import Library
from allreduce_bench.tune.proof import (
    MOST_LOSS,
    PAIRS,
    OutOfTime,
    Proof,
    Unmeasured,
    describe_gain,
    may_hide_a_gain,
    plainly_loses,
    prove,
    wins,
)
from allreduce_bench.tune.search import Search
from allreduce_bench.units import counted, format_bytes, format_clock

MORE_TIME = "Raise --budget, or tune for less"


class Tuning:
    def __init__(
        self, library: Library, launches: Launches, folder: Folder, findings: list[Finding]
    ) -> None:
        self._library, self._launches, self._folder = library, launches, folder
        self._findings = findings
        self._plan: dict[str, list[Span]] = {}  # what is proved
        self._by_size: dict[str, list[Span]] = {}  # what a library that chose by size could gain
        self._has_untried = False
        self._verdicts: dict[str, Finding] = {}
        self._present = "the present settings" if present_settings() else "the defaults"

    def run(self, goals: Sequence[Goal], whole: Goal | None) -> None:
        """`whole` is the workload that the goals stand for."""
        self._require_a_shared_folder()
        for done, goal in enumerate(goals):
            end = time.monotonic() + self._launches.seconds_left() / (
                len(goals) - done + bool(whole)
            )
            try:
                self._tune(goal, end)
            except (OutOfTime, Unmeasured) as error:
                self._give_up(goal, error)
        if whole and self._plan:
            try:
                self._prove_whole(whole)
            except (OutOfTime, Unmeasured) as error:
                self._forget_gains()
                self._give_up(whole, error)
        self._conclude()

    def _require_a_shared_folder(self) -> None:
        """Ranks that read different rules would hang, or worse."""
        library, folder = self._library, self._folder
        if library.reads_a_file and library.site.hosts > 1:
            mark = folder.write_file("mark.txt", str(time.time()))
            if not self._launches.all_can_read(mark):
                raise BadInput(
                    f"not every host can read {folder.path}, and {library.name} reads its rules "
                    "on each. Put --out on a disk that they share"
                )

    def _tune(self, goal: Goal, end: float) -> None:
        library, name = self._library, goal.name
        if not (candidates := library.candidates(name)):
            message = f"{library.site.version} has no algorithms to choose from for {name}"
            self._judge(goal, Finding("tune", "unknown", message, tolerated=True))
            return
        by_size = not goal.is_whole and library.chooses_by_size(name)

        def settings_of(candidate: Candidate) -> dict[str, str]:
            return library.settings({name: everywhere(candidate)})

        search = Search(goal, settings_of, self._launches, lambda: end - time.monotonic(), by_size)
        search.run(candidates)
        self._findings += search.findings
        self._has_untried |= bool(search.untried)
        self._by_size[name] = spans_of(search.choice_by_size(), search.sizes)
        choice, proof = search.choice(), None
        for is_last in (False, True):
            if not choice:
                break
            spans = self._spans(name, choice, search.sizes, by_size)
            settings = library.settings(self._plan | {name: spans})
            proof = prove(goal, settings, self._launches, self._folder.path, search.patience)
            tried, choice = choice, self._proved(proof, choice, by_size)
            has_time = end - time.monotonic() > 2 * PAIRS * search.launch_seconds
            if choice in ({}, tried) or is_last or not has_time:
                self._print(proof, tried, choice)
                break
            self._launches.show(f"{name}: proving again, without the sizes that did not win")
        if choice and proof:
            self._plan[name] = self._spans(name, choice, search.sizes, by_size)
            self._judge(goal, self._gain(proof, choice))
        elif proof and not search.untried and (doubt := _too_noisy(proof, tried)):
            self._judge(goal, doubt)
        else:
            self._judge(goal, self._no_gain(goal, search, len(candidates), by_size))

    def _spans(self, name: str, choice: Choice, sizes: Sequence[int], by_size: bool) -> list[Span]:
        if not by_size:
            return everywhere(choice[sizes[0]])
        return spans_of(choice, sizes, self._library.ruled_sizes(name))

    def _proved(self, proof: Proof, choice: Choice, by_size: bool) -> Choice:
        gains = proof.gains
        if by_size:
            if any(plainly_loses(gain) for size, gain in gains.items() if size not in choice):
                return {}  # having rules at all has cost something
            return without_lone_sizes({s: c for s, c in choice.items() if wins(gains[s])}, [*gains])
        if proof.overall:
            return choice if wins(proof.overall) else {}
        costs_little = all(gain.ratio >= MOST_LOSS for gain in gains.values())
        return choice if costs_little and any(map(wins, gains.values())) else {}

    def _prove_whole(self, whole: Goal) -> None:
        settings = self._library.settings(self._plan)
        proof = prove(whole, settings, self._launches, self._folder.path, None)
        choice = {WHOLE: Candidate("all of the above", ())}
        has_won = wins(proof.gains[WHOLE])
        self._print(proof, choice, choice if has_won else {})
        if has_won:
            self._judge(whole, self._gain(proof, choice))
            return
        self._forget_gains()
        message = f"the choice did not speed up {whole.name} as a whole"
        if self._has_untried:
            message += ", and the budget left candidates untried"
            self._judge(whole, Finding("tune", "unknown", message, MORE_TIME))
        else:
            self._judge(whole, _too_noisy(proof, choice) or Finding("tune", "pass", message))

    def _forget_gains(self) -> None:
        self._verdicts = {k: found for k, found in self._verdicts.items() if k not in self._plan}
        self._plan = {}

    def _print(self, proof: Proof, tried: Choice, kept: Choice) -> None:
        for line in ["", *proof.lines(tried, kept), ""]:
            self._launches.say(line)

    def _gain(self, proof: Proof, choice: Choice) -> Finding:
        size = max(
            (s for s in choice if wins(proof.gains[s])),
            key=lambda s: proof.gains[s].ratio,
            default=None,
        )
        gain = proof.overall if size is None else proof.gains[size]
        assert gain
        ratio, interval = describe_gain(gain)
        where = f" at {format_bytes(size)}" if size else ""
        rules = ", ".join(map(_describe_span, self._plan.get(proof.goal.name, ())))
        message = f"{proof.goal.name} is {ratio} times as fast{where} ({interval})"
        message += f", with {rules}" if rules else ""
        return Finding("tune", "pass", message, value=gain.ratio, unit="ratio")

    def _no_gain(self, goal: Goal, search: Search, candidates: int, by_size: bool) -> Finding:
        name = goal.name
        if search.untried:
            untried = f"{len(search.untried)} of {counted(candidates, 'candidate')}"
            message = f"the budget left {untried} for {name} untried"
            message += ", and the others gave no gain" if search.has_tried_any else ""
            needed = format_clock(search.seconds_for(candidates))
            return Finding("tune", "unknown", message, f"{MORE_TIME}: {name} needs about {needed}")
        if not search.has_tried_any:
            return Finding("tune", "unknown", f"every candidate for {name} failed")
        if search.nothing_differs:
            message = f"no candidate changed the speed of {name}, so they may have been ignored"
            remedy = "Look for settings in --mpi-args, or another component such as hcoll or UCC"
            return Finding("tune", "warn", message, remedy)
        message = f"{self._present} are already best for {name}: nothing wins beyond the noise"
        if self._by_size[name] and not (by_size or goal.is_whole or goal.weights):
            hint = _describe_span(self._by_size[name][-1])
            remedy = (
                f"{self._library.name} takes one algorithm for all sizes. The search favoured "
                f"{hint}: if your program uses only those, tune with --sizes, --model or --trace"
            )
            return Finding("tune", "pass", message, remedy)
        return Finding("tune", "pass", message)

    def _give_up(self, goal: Goal, error: OutOfTime | Unmeasured) -> None:
        if isinstance(error, OutOfTime) or self._launches.seconds_left() <= 0:
            message = f"the budget ran out before anything was proved for {goal.name}"
            self._judge(goal, Finding("tune", "unknown", message, MORE_TIME))
        elif error.was_tuned:
            message = f"the choice for {goal.name} is dropped, as it failed its proof: {error}"
            self._judge(goal, Finding("tune", "unknown", message, "Tune again"))
        else:
            raise error

    def _judge(self, goal: Goal, finding: Finding) -> None:
        self._verdicts[goal.name] = replace(finding, subject=goal.name)

    def _conclude(self) -> None:
        library, folder, say = self._library, self._folder, self._launches.say
        verdicts = list(self._verdicts.values())
        self._findings += verdicts
        for finding in verdicts:
            mark = "TUNED" if finding.value else "NOT TUNED" if finding.fails else "UNCHANGED"
            say(f"{mark}: {finding}")
        if caveat := library.caveat(self._plan):
            say(f"# {caveat}")
        if not self._plan and any(finding.fails for finding in verdicts):
            say(f"{folder.script} was not written")
            return
        for name, content in library.unproved_files(self._by_size).items():
            replace_file(folder.path / name, content.encode())
            say(f"Wrote {folder.path / name}, which is not proved")
        site = library.site
        place = (
            f"For {site.version} at {counted(site.ranks, 'rank')} on {counted(site.hosts, 'host')}"
        )
        comments = [place, *(found.message for found in verdicts), *filter(None, [caveat])]
        folder.write_script(library.settings(self._plan) if self._plan else {}, comments)
        use = f"To use it, run: source {shlex.quote(str(folder.script))}"
        say(
            f"Wrote {folder.script}. {use}"
            if self._plan
            else f"Wrote {folder.script}, which keeps {self._present}"
        )


def _too_noisy(proof: Proof, tried: Choice) -> Finding | None:
    for size in tried:
        gain = proof.gains[size]
        if may_hide_a_gain(gain):
            ratio, interval = describe_gain(gain)
            message = f"too noisy to say for {proof.goal.name}: a gain of {ratio} ({interval})"
            return Finding("tune", "warn", message, "Tune again on idle hosts")
    return None


def _describe_span(span: Span) -> str:
    least, most, name = format_bytes(span.least), format_bytes(span.most), span.candidate.name
    if span.most == NO_LIMIT:
        return f"{name} from {least}" if span.least else name
    return f"{name} from {least} to {most}"
