"""The findings with which `tune` ends. One that has a value reports a gain that was proved."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from allreduce_bench.analysis.ratios import Ratio
from allreduce_bench.results.findings import Finding
from allreduce_bench.tune.choices import NO_LIMIT, Candidate, Choice, SizeRule, rules_for
from allreduce_bench.tune.proof import Proof, format_gain, is_inconclusive, is_proved_gain
from allreduce_bench.tune.search import Search
from allreduce_bench.units import counted, format_bytes

RAISE_BUDGET = "Raise --budget, or tune for fewer collectives or sizes"


def closing_line(finding: Finding) -> str:
    keyword = "TUNED" if finding.value else "NOT TUNED" if finding.fails else "UNCHANGED"
    return f"{keyword}: {finding}"


def proved_gain(proof: Proof, sizes: Iterable[int], rules: Sequence[SizeRule] = ()) -> Finding:
    """Report the largest gain that was proved at one of these sizes, or else the overall one."""
    winners = [size for size in sizes if is_proved_gain(proof.gains[size])]
    size = max(winners, key=lambda size: proof.gains[size].ratio, default=None)
    best = proof.overall if size is None else proof.gains[size]
    assert best
    message = f"{proof.goal.name} is {_describe_gain(best, size)}"
    message += f", with {', '.join(map(_describe_rule, rules))}" if rules else ""
    return Finding("tune", "pass", message, value=best.ratio, unit="ratio")


def too_noisy(proof: Proof, choice: Choice) -> Finding | None:
    """Report the largest gain that the proof could neither show nor rule out, if there is one."""
    if not (doubtful := [size for size in choice if is_inconclusive(proof.gains[size])]):
        return None
    size = max(doubtful, key=lambda size: proof.gains[size].ratio)
    return _noise_warning(proof.goal.name, choice[size], proof.gains[size], size)


def too_noisy_search(search: Search, had_proof: Container[Candidate]) -> Finding | None:
    """Report a finalist that had no proof, and whose launches cannot rule out a large gain."""
    gains = search.measured_gains()
    if not (doubtful := [c for c in gains if c not in had_proof and is_inconclusive(gains[c])]):
        return None
    best = max(doubtful, key=lambda candidate: gains[candidate].ratio)
    return _noise_warning(search.goal.name, best, gains[best], None)


def _noise_warning(name: str, candidate: Candidate, gain: Ratio, size: int | None) -> Finding:
    seen = f"with {candidate.name}, it seemed {_describe_gain(gain, size)}"
    message = f"too noisy to say for {name}: {seen}"
    return Finding("tune", "warn", message, remedy="Tune again on idle hosts")


def unfinished_search(
    name: str, search: Search, doubt: Finding | None, unproved: int = 0
) -> Finding | None:
    """Report a search that may have missed a gain, with any `doubt` that its proofs left."""
    of_all = f"of {counted(len(search.allowed), 'candidate')} for {name}"
    if search.untried:
        message = f"the budget left {len(search.untried)} {of_all} untried"
    elif not search.eligible:
        return Finding("tune", "unknown", f"every candidate for {name} failed")
    elif unproved:
        message = f"the budget left no time to prove {unproved} {of_all} that seemed faster"
    elif search.rounds_left:
        message = f"the budget left no time to launch the best candidates for {name} three times"
    else:
        return None
    message += f", and it was {doubt.message}" if doubt else ""
    return Finding("tune", "unknown", message, remedy=RAISE_BUDGET)


def with_budget(finding: Finding, minutes: int) -> Finding:
    """Name the budget for the whole run in a remedy that asks for a larger one."""
    advice = f"Run again with --budget {minutes}m, or tune for fewer collectives or sizes"
    return replace(finding, remedy=finding.remedy and finding.remedy.replace(RAISE_BUDGET, advice))


def no_better_algorithm(
    search: Search, present: str, library: str, had_proof: Container[Candidate]
) -> Finding:
    """Report that no algorithm of this library beat the settings that `present` describes."""
    goal, name = search.goal, search.goal.name
    if search.had_no_effect():
        message = f"no candidate changed the speed of {name}, so they may have been ignored"
        places = "--mpi-args, a rules file, or a component such as hcoll or UCC"
        return Finding("tune", "warn", message, remedy=f"Look for settings in {places}")
    rules = rules_for(search.best_ignoring_losses(), search.sizes)
    if rules and not (search.by_size or goal.is_workload or goal.weights):
        message = f"no algorithm beats {present} for {name} without a loss at some size"
        remedy = (
            f"{library} takes one algorithm for all sizes. The search favoured "
            f"{_describe_rule(rules[-1])}: if your program spends its time there, tune with "
            "--sizes, --model or --trace"
        )
        return Finding("tune", "pass", message, remedy=remedy)
    if warning := too_noisy_search(search, had_proof):
        return warning
    if search.best_withheld():
        return Finding("tune", "pass", f"no safe algorithm beats {present} for {name}")
    message = f"{present} are already best for {name}: no algorithm wins beyond the noise"
    return Finding("tune", "pass", message)


def with_withheld_gain(finding: Finding, search: Search) -> Finding:
    """Add to the remedy what --builtin-ops-only would gain, judged by the search's few launches."""
    if not (candidate := search.best_withheld()):
        return finding
    gains = search.gains(candidate)
    best, worst = max(gains, key=gains.__getitem__), min(gains, key=gains.__getitem__)
    loss = f" (and {gains[worst]:.2f} times at {format_bytes(worst)})" if gains[worst] < 1 else ""
    advice = (
        f"In the search, {candidate.name} was {gains[best]:.2f} times as fast at "
        f"{format_bytes(best)}{loss}, but it gives wrong results for some legal MPI programs. If "
        "yours reduce only with MPI's own operations, and pass the same datatype on every rank, "
        "add --builtin-ops-only"
    )
    return replace(finding, remedy=". ".join(filter(None, [finding.remedy, advice])))


def _describe_gain(gain: Ratio, size: int | None) -> str:
    ratio, interval = format_gain(gain)
    return f"{ratio} times as fast{f' at {format_bytes(size)}' if size else ''} ({interval})"


def _describe_rule(rule: SizeRule) -> str:
    name, start = rule.candidate.name, format_bytes(rule.min_bytes)
    if rule.max_bytes == NO_LIMIT:
        return f"{name} from {start}" if rule.min_bytes else name
    return f"{name} from {start} to {format_bytes(rule.max_bytes)}"
