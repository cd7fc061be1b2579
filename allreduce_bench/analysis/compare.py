"""Judging new results against old ones. The launch is the unit. docs/analysis.md has the method."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from allreduce_bench.analysis.campaigns import SavedCampaigns
from allreduce_bench.analysis.completeness import launches_without_rows, short_launches
from allreduce_bench.analysis.gates import left_out, wrong_results
from allreduce_bench.analysis.links.compare import compare_links
from allreduce_bench.analysis.naming import describe, distinct_names
from allreduce_bench.analysis.pairing import (
    VARIANT,
    Pairing,
    disagreements,
    pair,
    without_old_launches,
)
from allreduce_bench.analysis.ratios import (
    SLOWER,
    TOO_FEW,
    TOO_NOISY,
    Ratio,
    add_confidence_intervals,
)
from allreduce_bench.analysis.series import Series, by_launch, group, log_time, measured
from allreduce_bench.results.findings import Finding, Status, Strictness
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import (
    THIS_TOOL,
    BenchmarkRow,
    CollectiveRow,
    ReplayRow,
    TrainingRow,
)
from allreduce_bench.units import counted, format_bytes

ALL_SIZES = "all sizes"
MORE_LAUNCHES = "Measure more launches on each side, with --repeats 7"
_AXES: dict[type[BenchmarkRow], str] = {
    CollectiveRow: "size_bytes",
    TrainingRow: "np",
    ReplayRow: "np",
}
# Between two launches of one program, a single size of a sweep can differ by this much.
_NOISE_OF_ONE_SIZE = 2


@dataclass(kw_only=True)
class Change(Ratio):
    case: str
    size: str
    is_in_mean: bool = False  # whether a line for all sizes includes it


@dataclass
class Comparison:
    """docs/findings.md lists the checks that its findings are of."""

    threshold: float
    old: Results  # the rows that were compared
    new: Results
    strictness: Strictness
    notes: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def status_of(self, change: Change) -> Status:
        verdict, is_beyond = change.verdict, change.ratio > 1 + self.threshold
        if verdict in (TOO_FEW, TOO_NOISY):
            return "unknown"
        if is_beyond:
            return "fail" if verdict == SLOWER else "warn"
        return "pass"

    def looks_slower(self, change: Change) -> bool:
        """Return whether a change that cannot be judged is too large to let through."""
        limit = max(1 + self.threshold, _NOISE_OF_ONE_SIZE if change.is_in_mean else 1)
        return self.status_of(change) == "unknown" and change.ratio > limit

    def add(self, check: str, status: Status, message: str) -> None:
        tolerated = self.strictness.tolerates(optional=False)
        self.findings.append(Finding(check, status, message, subject=message, tolerated=tolerated))


def compare(old: Results, new: Results, threshold: float = 0.1, strict: bool = False) -> Comparison:
    added = without_old_launches(new.rows, old.rows)
    baseline = SavedCampaigns(old, is_baseline=True)
    campaigns = SavedCampaigns(replace(new, rows=added), drops_old_labels=True)
    replaced, abandoned = campaigns.outdated_rows()
    latest, dropped = campaigns.latest(), set(map(id, replaced))
    latest.rows = [row for row in latest.rows if id(row) not in dropped]
    strictness = Strictness.STRICT if strict else Strictness.LENIENT
    comparison = Comparison(threshold, baseline.latest(), latest if added else new, strictness)
    for side, note in (("Old", baseline.note()), ("New", campaigns.note())):
        comparison.notes += [f"{side}: {note}"] if note else []
    if replaced:
        comparison.notes.append(
            f"New: {counted(len(replaced), 'row')} at sizes or with parameters that the latest "
            "campaigns no longer have are left out"
        )
    if added:
        for kind, axis in _AXES.items():
            sides = (comparison.old.rows, latest.rows)
            before, after = (group(measured(rows, kind), axis) for rows in sides)
            _compare_series(comparison, before, after, axis)
            for series in group(measured(abandoned, kind), axis):
                message = f"{describe(series.settings)} was not measured again with the other cases"
                comparison.add("missing", "unknown", message)
        comparison.findings += compare_links(old.rows, added, threshold, strictness)
    else:
        comparison.add(
            "missing",
            "fail",
            "No launch is new, as each is also among the old results. Measure again, or choose "
            "the two sides with --old-label and --new-label",
        )
    for is_mean in (False, True):
        add_confidence_intervals(
            [change for change in comparison.changes if (change.size == ALL_SIZES) == is_mean]
        )
    comparison.findings += wrong_results(
        comparison.new.rows, [*campaigns.earlier_rows(), *replaced]
    )
    comparison.findings += left_out(latest.rows, strictness)
    for launch in short_launches(added, new.environments, latest.rows):
        comparison.add("crash", "fail" if launch.is_certain else "unknown", launch.message)
    fresh = {run: facts for run, facts in new.environments.items() if run not in old.environments}
    for message in launches_without_rows(new.rows, fresh, latest.rows):
        comparison.add("crash", "fail", message)
    for launch in short_launches(old.rows, old.environments, comparison.old.rows):
        if launch.is_certain:
            comparison.add("crash", "warn", f"in the old results, {launch.message}")
    comparison.findings += [_speed(comparison, change, strict) for change in comparison.changes]
    return comparison


def _speed(comparison: Comparison, change: Change, strict: bool) -> Finding:
    status, subject = comparison.status_of(change), f"{change.case} at {change.size}"
    return Finding(
        "speed",
        status,
        f"{subject} takes {change.ratio:.3f} of the old time: {change.verdict}",
        remedy=MORE_LAUNCHES if status == "unknown" else None,
        subject=subject,
        value=change.ratio,
        limit=1 + comparison.threshold,
        limit_is_maximum=True,
        unit="ratio",
        tolerated=not (strict or comparison.looks_slower(change)),
    )


def _compare_series(
    comparison: Comparison, before: list[Series], after: list[Series], axis: str
) -> None:
    pairing = pair(before, after)
    for old in pairing.missing:
        comparison.add("missing", "fail", f"{describe(old.settings)}{_nearest(old, after)}")
    for new in pairing.added:
        comparison.add("added", "unknown", describe(new.settings))
    for (old, new), name in zip(pairing.pairs, _names(pairing), strict=True):
        comparison.changes += _changes(name, old, new, axis)
        if added := [at for at in new.points if at not in old.points]:
            comparison.add("added", "unknown", f"{name} at {_point_names(added, axis)}")
    old_labels = {old.settings["label"] for old in before}
    latest_label = after[-1].settings["label"] if after else None
    for olds, news in pairing.cases:
        present = {at for new in news for at in new.points}
        for old in olds:
            _check_coverage(comparison, old, pairing.paired_with(old), present, axis)
        labels = {new.settings["label"] for new in news}
        if latest_label not in labels | old_labels and not labels & old_labels:
            message = (
                f"{olds[-1].name} has no launch under the latest label, [{latest_label or ''}]"
            )
            comparison.add("missing", "unknown", message)


def _check_coverage(
    comparison: Comparison, old: Series, news: list[Series], present: set[int], axis: str
) -> None:
    """`present` is the points of this case under any new label and parameters."""
    if gone := [at for at in old.points if at not in present]:
        comparison.add("missing", "fail", f"{old.name} at {_point_names(gone, axis)}")
    elif not news:
        comparison.add("baseline", "unknown", old.name)
    # Training's parameters follow its ranks, so one label's points may lie in several series.
    for label in dict.fromkeys(new.settings["label"] for new in news):
        own = {at for new in news if new.settings["label"] == label for at in new.points}
        if elsewhere := [at for at in old.points if at in present - own]:
            is_its_own = label == old.settings["label"]
            name = old.name if is_its_own else f"{old.name}, under [{label or ''}],"
            message = f"{name} at {_point_names(elsewhere, axis)}"
            comparison.add("missing", "fail" if is_its_own else "unknown", message)


def _names(pairing: Pairing) -> list[str]:
    """A name has labels and parameters only where these tell pairs or baselines apart."""
    pairs = pairing.pairs
    plain = distinct_names([{**new.settings, **dict.fromkeys(VARIANT)} for _, new in pairs])
    full = distinct_names([new.settings for _, new in pairs])
    times = Counter(plain)
    with_rivals = {id(old) for olds, _ in pairing.cases if len(olds) > 1 for old in olds}
    names = []
    for (old, new), short, long in zip(pairs, plain, full, strict=True):
        origins = [describe(side.settings, ("source", "label")) for side in (old, new)]
        is_alike = all(old.settings[name] == new.settings[name] for name in VARIANT)
        name = long if times[short] > 1 else f"{origins[1]} {short}".lstrip()
        if id(old) in with_rivals and not is_alike:
            name = f"{old.name} -> {name}"
        elif origins[0] != origins[1]:
            name = f"{origins[0] or '[]'} -> {name}"
        names.append(name)
    return names


def _nearest(old: Series, after: list[Series]) -> str:
    options = [(disagreements(old.settings, new.settings), new.settings) for new in after]
    names, settings = min(options, key=lambda option: len(option[0]), default=([], {}))
    if options and not names:
        return " (several new cases could be this one)"
    if not 0 < len(names) <= 2:
        return ""
    return f" (the nearest new case has {', '.join(f'{name}={settings[name]}' for name in names)})"


def _changes(name: str, old: Series, new: Series, axis: str) -> Iterator[Change]:
    is_imported = {old.settings["source"], new.settings["source"]} != {THIS_TOOL}
    # Other tools print means, and a mean against a median would flatter the median.
    figure = partial(log_time, prefers_mean=is_imported)
    olds, news, sizes = [], [], []
    for at in (at for at in old.points if at in new.points):
        olds.append(by_launch(old.points[at], figure))
        news.append(by_launch(new.points[at], figure))
        sizes.append(_point_names([at], axis))
    overall = []
    if axis == "size_bytes" and len(olds) > 1:
        old_means, new_means = _means_of_whole_launches(olds), _means_of_whole_launches(news)
        if old_means and new_means:
            overall = [Change(old_means, new_means, case=name, size=ALL_SIZES)]
    for before, after, size in zip(olds, news, sizes, strict=True):
        yield Change(
            [*before.values()], [*after.values()], case=name, size=size, is_in_mean=bool(overall)
        )
    yield from overall


def _means_of_whole_launches(points: list[dict[str, float]]) -> list[float]:
    whole = [run_id for run_id in points[0] if all(run_id in point for point in points)]
    return [math.fsum(point[run_id] for point in points) / len(points) for run_id in whole]


def _point_names(points: Sequence[int], axis: str) -> str:
    return ", ".join(format_bytes(at) if axis == "size_bytes" else f"np={at}" for at in points)
