"""Judging new results against old ones, with launches as samples. See docs/analysis.md."""

from collections import Counter
from dataclasses import dataclass, field, replace

from allreduce_bench.analysis.campaigns import SavedCampaigns
from allreduce_bench.analysis.changes import (
    Change,
    changes_between,
    format_points,
    overlap_changes,
    startup_changes,
)
from allreduce_bench.analysis.completeness import incomplete_launches, launches_without_rows
from allreduce_bench.analysis.host_surveys import compare_hosts, failed_hosts
from allreduce_bench.analysis.links.compare import compare_links
from allreduce_bench.analysis.naming import distinct_names, format_settings
from allreduce_bench.analysis.pairing import (
    VARIANT_FIELDS,
    BenchmarkSeries,
    Pairing,
    differing_settings,
    drop_old_launches,
    pair_series,
)
from allreduce_bench.analysis.ratios import (
    SLOWER,
    TOO_FEW,
    TOO_NOISY,
    add_confidence_intervals,
)
from allreduce_bench.analysis.row_findings import saved_coverage_findings, saved_wrong_results
from allreduce_bench.analysis.series import measured_rows, series_along
from allreduce_bench.results.findings import Finding, Status, Strictness
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import (
    BenchmarkRow,
    CollectiveRow,
    ReplayRow,
    TrainingRow,
)
from allreduce_bench.units import counted

MORE_LAUNCHES = "Measure more launches on each side, with --repeats 7"
_AXES: dict[type[BenchmarkRow], str] = {
    CollectiveRow: "size_bytes",
    TrainingRow: "np",
    ReplayRow: "np",
}
# Between two launches of one program, a single size of a sweep can differ by this factor.
_NOISE_OF_ONE_SIZE = 2


@dataclass
class Comparison:
    """The outcome of `compare`. docs/findings.md lists the checks that its findings belong to."""

    threshold: float
    old: Results  # the rows that were compared
    new: Results
    strictness: Strictness
    notes: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    by_host: list[Change] = field(default_factory=list)  # Only those that fail join `changes`.
    findings: list[Finding] = field(default_factory=list)
    has_new_launches: bool = True

    def status_of(self, change: Change) -> Status:
        """Fail a clear slowdown beyond the threshold, and warn of one within the noise."""
        if change.verdict in (TOO_FEW, TOO_NOISY):
            return "unknown"
        if change.ratio > 1 + self.threshold:
            return "fail" if change.verdict == SLOWER else "warn"
        return "pass"

    def looks_slower(self, change: Change) -> bool:
        """Return whether a change that cannot be judged is too large to let through."""
        is_noisy = change.is_in_sweep_mean or change.is_noisy
        limit = max(1 + self.threshold, _NOISE_OF_ONE_SIZE if is_noisy else 1)
        return self.status_of(change) == "unknown" and change.ratio > limit

    def add_finding(self, check: str, status: Status, message: str) -> None:
        tolerated = self.strictness.tolerates(optional=False)
        self.findings.append(Finding(check, status, message, subject=message, tolerated=tolerated))

    def speed_finding(self, change: Change) -> Finding:
        status, subject = self.status_of(change), f"{change.case} at {change.at}"
        return Finding(
            "speed",
            status,
            f"{subject} takes {change.ratio:.3f} of the old time: {change.verdict}",
            remedy=MORE_LAUNCHES if status == "unknown" else None,
            subject=subject,
            value=change.ratio,
            limit=1 + self.threshold,
            limit_is_maximum=True,
            unit="ratio",
            tolerated=self.strictness.tolerates(optional=False) and not self.looks_slower(change),
        )


def compare(old: Results, new: Results, threshold: float = 0.1, strict: bool = False) -> Comparison:
    """Compare the latest campaigns of two sets of results. `threshold` is a fraction of time."""
    added = replace(new, rows=drop_old_launches(new.rows, old.rows))
    baseline = SavedCampaigns(old, is_baseline=True)
    campaigns = SavedCampaigns(added, drops_old_labels=True)
    replaced, abandoned = campaigns.outdated_rows()
    latest, dropped = campaigns.latest(), set(map(id, replaced))
    latest.rows = [row for row in latest.rows if id(row) not in dropped]
    strictness = Strictness.STRICT if strict else Strictness.LENIENT
    comparison = Comparison(threshold, baseline.latest(), latest if added.rows else new, strictness)
    for side, note in (("Old", baseline.omission_note()), ("New", campaigns.omission_note())):
        comparison.notes += [f"{side}: {note}"] if note else []
    if replaced:
        comparison.notes.append(
            f"New: Left out {counted(len(replaced), 'row')} at sizes or with parameters that the "
            "latest campaigns no longer have"
        )
    if added.rows:
        for row_type, axis in _AXES.items():
            sides = (comparison.old.rows, latest.rows, abandoned)
            before, after, stale = (series_along(measured_rows(s, row_type), axis) for s in sides)
            _compare_series(comparison, before, after, axis)
            for name in (format_settings(series.settings) for series in stale):
                message = f"{name} was not measured again with the other cases"
                comparison.add_finding("missing", "unknown", message)
        for hosts, cause in failed_hosts(added.rows).items():
            comparison.add_finding("missing", "fail", f"{hosts} failed: {cause}")
        comparison.findings += compare_links(old.rows, added.rows, threshold, strictness)
    else:
        message = (
            "No launch is new, as each is also among the old results. Measure again, or choose "
            "the two sides with --old-label and --new-label"
        )
        comparison.add_finding("missing", "fail", message)
        comparison.has_new_launches = False
    for changes in (comparison.changes, comparison.by_host):
        add_confidence_intervals([change for change in changes if change.is_sweep_mean])
        add_confidence_intervals([change for change in changes if not change.is_sweep_mean])
    comparison.changes += [
        change
        for change in comparison.by_host
        if comparison.status_of(change) == "fail" or comparison.looks_slower(change)
    ]
    earlier = [*campaigns.earlier_rows(), *replaced]
    comparison.findings += saved_wrong_results(comparison.new.rows, earlier)
    comparison.findings += saved_coverage_findings(latest.rows, strictness)
    for message, is_certain in incomplete_launches(added, latest.rows):
        comparison.add_finding("crash", "fail" if is_certain else "unknown", message)
    fresh = {run: facts for run, facts in new.environments.items() if run not in old.environments}
    for message in launches_without_rows(replace(new, environments=fresh), latest.rows):
        comparison.add_finding("crash", "fail", message)
    for message, is_certain in incomplete_launches(old, comparison.old.rows):
        if is_certain:
            comparison.add_finding("crash", "warn", f"in the old results, {message}")
    comparison.findings += map(comparison.speed_finding, comparison.changes)
    return comparison


def _compare_series(
    comparison: Comparison, before: list[BenchmarkSeries], after: list[BenchmarkSeries], axis: str
) -> None:
    """Add the changes between paired series, and findings for what only one side has."""
    pairing, add = pair_series(before, after), comparison.add_finding
    for old in pairing.missing:
        add("missing", "fail", format_settings(old.settings) + _nearest_case_hint(old, after))
    for new in pairing.added:
        add("added", "unknown", format_settings(new.settings))
    comparison.changes += startup_changes(pairing)
    for (old, new), name in zip(pairing.pairs, _pair_names(pairing), strict=True):
        comparison.changes += changes_between(old, new, name, axis)
        by_host, missing = compare_hosts(old, new, name, axis)
        comparison.by_host += by_host
        for message in missing:
            add("missing", "fail", message)
        comparison.changes += overlap_changes(old, new, name)
        if added := [at for at in new.points if at not in old.points]:
            add("added", "unknown", f"{name} at {format_points(added, axis)}")
    old_labels = {old.first.label for old in before}
    latest_label = after[-1].first.label if after else None
    for olds, news in pairing.cases:
        present = {at for new in news for at in new.points}
        for old in olds:
            paired = [new for baseline, new in pairing.pairs if baseline is old]
            _report_missing_points(comparison, old, paired, present, axis)
        labels = {new.first.label for new in news}
        if latest_label not in labels | old_labels and not labels & old_labels:
            label = f"the latest label, [{latest_label or ''}]"
            add("missing", "unknown", f"{olds[-1].name} has no launch under {label}")


def _report_missing_points(
    comparison: Comparison,
    old: BenchmarkSeries,
    paired: list[BenchmarkSeries],
    present: set[int],  # the points that this case has under any new label and parameters
    axis: str,
) -> None:
    """Report the points of `old` that are gone, or that a label it is paired with lacks."""
    if gone := [at for at in old.points if at not in present]:
        comparison.add_finding("missing", "fail", f"{old.name} at {format_points(gone, axis)}")
    elif not paired:
        comparison.add_finding("baseline", "unknown", old.name)
    # Training's parameters depend on its ranks, so one label's points may lie in several series.
    for label in dict.fromkeys(new.first.label for new in paired):
        own = {at for new in paired if new.first.label == label for at in new.points}
        if elsewhere := [at for at in old.points if at in present - own]:
            is_same_label = label == old.first.label
            name = old.name if is_same_label else f"{old.name}, under [{label or ''}],"
            message = f"{name} at {format_points(elsewhere, axis)}"
            comparison.add_finding("missing", "fail" if is_same_label else "unknown", message)


def _pair_names(pairing: Pairing) -> list[str]:
    """Name each pair, with labels and parameters only where these tell pairs or baselines apart."""
    new_cases = [new.settings for _, new in pairing.pairs]
    short_names = distinct_names([{**case, **dict.fromkeys(VARIANT_FIELDS)} for case in new_cases])
    full_names, uses = distinct_names(new_cases), Counter(short_names)
    with_variants = {id(old) for olds, _ in pairing.cases if len(olds) > 1 for old in olds}
    names = []
    for (old, new), short, full in zip(pairing.pairs, short_names, full_names, strict=True):
        origins = [format_settings(side.settings, ("source", "label")) for side in (old, new)]
        is_same_variant = all(old.settings[name] == new.settings[name] for name in VARIANT_FIELDS)
        name = full if uses[short] > 1 else f"{origins[1]} {short}".lstrip()
        if id(old) in with_variants and not is_same_variant:
            name = f"{old.name} -> {name}"
        elif origins[0] != origins[1]:
            name = f"{origins[0] or '[]'} -> {name}"
        names.append(name)
    return names


def _nearest_case_hint(old: BenchmarkSeries, after: list[BenchmarkSeries]) -> str:
    """Return a remark on how the most similar new case differs, if it is at all close."""
    options = [(differing_settings(old.settings, new.settings), new.settings) for new in after]
    names, settings = min(options, key=lambda option: len(option[0]), default=([], {}))
    if options and not names:
        return " (several new cases could be this one)"
    if not 0 < len(names) <= 2:
        return ""
    return f" (the nearest new case has {', '.join(f'{name}={settings[name]}' for name in names)})"
