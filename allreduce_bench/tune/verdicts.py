"""The findings with which `tune` ends. One that has a value reports a gain that was proved."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from allreduce_bench.results.findings import Finding
from allreduce_bench.tune.choices import NO_LIMIT, Choice, Span, spans_of
from allreduce_bench.tune.proof import Proof, describe_gain, may_hide_a_gain, wins
from allreduce_bench.tune.search import Search
from allreduce_bench.units import counted, format_bytes, format_clock

MORE_TIME = "Raise --budget, or tune for less"


def closing_line(finding: Finding) -> str:
    mark = "TUNED" if finding.value else "NOT TUNED" if finding.fails else "UNCHANGED"
    return f"{mark}: {finding}"


def gain(proof: Proof, sizes: Iterable[int], spans: Sequence[Span] = ()) -> Finding:
    """Report the largest gain that was proved at one of these sizes, or else the overall one."""
    winners = [size for size in sizes if wins(proof.gains[size])]
    size = max(winners, key=lambda size: proof.gains[size].ratio, default=None)
    best = proof.overall if size is None else proof.gains[size]
    assert best
    ratio, interval = describe_gain(best)
    where = f" at {format_bytes(size)}" if size else ""
    message = f"{proof.goal.name} is {ratio} times as fast{where} ({interval})"
    message += f", with {', '.join(map(_describe_span, spans))}" if spans else ""
    return Finding("tune", "pass", message, value=best.ratio, unit="ratio")


def too_noisy(proof: Proof, choice: Choice) -> Finding | None:
    """Report the largest gain that the proof could neither show nor rule out, if there is one."""
    doubtful = [size for size in choice if may_hide_a_gain(proof.gains[size])]
    if not doubtful:
        return None
    size = max(doubtful, key=lambda size: proof.gains[size].ratio)
    ratio, interval = describe_gain(proof.gains[size])
    where = f" at {format_bytes(size)}" if size else ""
    message = (
        f"too noisy to say for {proof.goal.name}: with {choice[size].name}, it seemed {ratio} "
        f"times as fast{where} ({interval})"
    )
    return Finding("tune", "warn", message, remedy="Tune again on idle hosts")


def unfinished_search(name: str, search: Search, candidates: int) -> Finding | None:
    """Say why a search that found no gain does not show that there is none."""
    if search.untried:
        untried = f"{len(search.untried)} of {counted(candidates, 'candidate')}"
        message = f"the budget left {untried} for {name} untried"
        message += ", and the others gave no gain" if search.has_tried_any else ""
        needed = format_clock(search.seconds_for(candidates))
        return Finding(
            "tune", "unknown", message, remedy=f"{MORE_TIME}: {name} needs about {needed}"
        )
    if not search.has_tried_any:
        return Finding("tune", "unknown", f"every candidate for {name} failed")
    return None


def no_better_algorithm(
    name: str, search: Search, present: str, one_for_all_sizes: str | None
) -> Finding:
    """Report that no algorithm won.

    `one_for_all_sizes` is the library's name if it takes one algorithm for all sizes.
    """
    if search.nothing_differs:
        message = f"no candidate changed the speed of {name}, so they may have been ignored"
        remedy = (
            "Look for settings in --mpi-args, a rules file, or a component such as hcoll or UCC"
        )
        return Finding("tune", "warn", message, remedy=remedy)
    spans = spans_of(search.best_where_it_gains(), search.sizes)
    if spans and one_for_all_sizes:
        return Finding(
            "tune",
            "pass",
            f"no algorithm beats {present} for {name} without a loss at some size",
            remedy=f"{one_for_all_sizes} takes one algorithm for all sizes. The search favoured "
            f"{_describe_span(spans[-1])}: if your program spends its time there, tune with "
            "--sizes, --model or --trace",
        )
    if search.best_withheld():
        return Finding("tune", "pass", f"no safe algorithm beats {present} for {name}")
    return Finding(
        "tune", "pass", f"{present} are already best for {name}: no algorithm wins beyond the noise"
    )


def with_withheld_gain(finding: Finding, search: Search) -> Finding:
    """Add what `--builtin-ops-only` would have gained, by the search's few launches."""
    candidate = search.best_withheld()
    if not candidate:
        return finding
    gains = search.gains(candidate)
    best, worst = max(gains, key=gains.__getitem__), min(gains, key=gains.__getitem__)
    advice = (
        f"In the search, {candidate.name} was {gains[best]:.2f} times as fast at "
        f"{format_bytes(best)}"
    )
    if gains[worst] < 1:
        advice += f" (and {gains[worst]:.2f} times at {format_bytes(worst)})"
    advice += (
        ", but it gives wrong results for some legal MPI programs. If yours reduce only with "
        "MPI's own operations, and pass the same datatype on every rank, add --builtin-ops-only"
    )
    return replace(finding, remedy=". ".join(filter(None, [finding.remedy, advice])))


def _describe_span(span: Span) -> str:
    least, most, name = format_bytes(span.least), format_bytes(span.most), span.candidate.name
    if span.most == NO_LIMIT:
        return f"{name} from {least}" if span.least else name
    return f"{name} from {least} to {most}"
