"""The `compare` command."""

import re
from argparse import Namespace
from collections import Counter
from pathlib import Path

from allreduce_bench.analysis.changes import Change
from allreduce_bench.analysis.compare import MORE_LAUNCHES, Comparison, compare
from allreduce_bench.analysis.environment import environment_differences
from allreduce_bench.analysis.series import is_measured
from allreduce_bench.commands.saved import collecting_findings, load_results
from allreduce_bench.errors import BadInput
from allreduce_bench.results.console import format_table
from allreduce_bench.results.findings import exit_code_of
from allreduce_bench.results.metadata import NO_ROWS
from allreduce_bench.results.reading import Results
from allreduce_bench.results.renaming import rename_hosts
from allreduce_bench.results.rows import BenchmarkRow, LinkRow, Row
from allreduce_bench.text import one_line
from allreduce_bench.units import counted

_HEADER = ["case", "at", "launches", "time new/old", "95% interval", "verdict"]
# The heading under which the findings of each check are listed.
_TITLES = {
    "result": "Wrong results",
    "links": "Links, against their old rates",
    "missing": "Missing from the new results",
    "crash": "Launches that ended early",
    "coverage": "Skipped in the new results",
    "added": "Not judged, with nothing older to compare",
    "baseline": "Old results that were not used, as another label or setting was nearer",
}


class Threshold(float):
    """The fraction that --threshold gives. `typed` keeps a value with no %, which is ambiguous."""

    typed: str | None = None


def run(args: Namespace) -> int:
    """Compare two result files, print the outcome, and return the exit code."""
    with collecting_findings("compare", args) as (findings, say):
        old, new = _load_side(args.old, args.old_label), _load_side(args.new, args.new_label)
        rename_hosts(old, like=new)
        comparison = compare(old, new, args.threshold, args.strict)
        if not any(map(_has_measurement, old.rows)):
            raise BadInput(f"{args.old} holds no measured case. Give another baseline")
        findings += comparison.findings
        lists = {
            title: [found.message for found in findings if found.check == check]
            for check, title in _TITLES.items()
        }
        lists["Earlier launches"] = comparison.notes
        if typed := getattr(args.threshold, "typed", None):
            lists["Threshold"] = [f"{typed} was read as {_percent(args.threshold)}"]
        differences = environment_differences(comparison.old, comparison.new)
        lists["Environment"] = differences or ["no differences recorded"]
        lists = {title: [*map(one_line, items)] for title, items in lists.items() if items}
        table = [_table_row(change, comparison) for change in comparison.changes]
        conclusion = _failure_summary(comparison) or _success_summary(comparison)
        format_lines = _markdown_lines if args.markdown else _text_lines
        say("\n".join(format_lines(conclusion, table, lists)))
    return exit_code_of(findings)


def _load_side(path: Path, label: str | None) -> Results:
    """Read one side of the comparison, and keep only the launches with `label` if it is given."""
    results = load_results([path])
    rows = [row for row in results.rows if isinstance(row, BenchmarkRow | LinkRow)]
    if label is not None:
        results.rows = [row for row in rows if (row.label or "") == label]
        if not results.rows:
            labels = ", ".join(dict.fromkeys(repr(row.label or "") for row in rows))
            raise BadInput(f"{path} has no rows labelled {label!r}. Choose from: {labels}")
        run_ids = {row.run_id for row in results.rows}
        results.environments = {
            run_id: facts
            for run_id, facts in results.environments.items()
            if run_id in run_ids or (facts.get(NO_ROWS) and (facts.get("label") or "") == label)
        }
    return results


def _has_measurement(row: Row) -> bool:
    return is_measured(row) if isinstance(row, BenchmarkRow) else bool(getattr(row, "gb_s", None))


def _percent(fraction: float) -> str:
    return f"{fraction * 100:g}%"


def _table_row(change: Change, comparison: Comparison) -> list[str]:
    is_regression = comparison.status_of(change) == "fail"
    return [
        change.case,
        change.at,
        f"{len(change.old)} v {len(change.new)}",
        f"{change.ratio:.3f}",
        "{:.3g} to {:.3g}".format(*change.interval) if change.interval else "-",
        f"{change.verdict}: REGRESSION" if is_regression else change.verdict,
    ]


def _failure_summary(comparison: Comparison) -> str | None:
    """Return a sentence that counts the findings that fail the command, if any do."""
    limit, failing = _percent(comparison.threshold), [f for f in comparison.findings if f.fails]
    phrases = {
        "speed": ("result", f"slowed by more than {limit}"),
        "result": ("case", "gave a wrong result"),
        "links": ("link check", "failed"),
        "missing": ("result", "went missing"),
        "crash": ("run", "ended early"),
    }
    faults = Counter(phrases[found.check] for found in failing if found.status == "fail")
    clauses = [f"{counted(count, noun)} {what}" for (noun, what), count in faults.items()]
    if not comparison.has_new_launches:
        clauses[0] = "there are no new launches to compare"  # That is the first finding.
    if unjudged := len(failing) - faults.total():
        clauses.append(f"{counted(unjudged, 'result')} could not be judged")
    if slower := sum(map(comparison.looks_slower, comparison.changes)):
        which = "" if slower == unjudged else f"{slower} of them "
        clauses[-1] += f", and {which}seemed over {limit} slower. {MORE_LAUNCHES}"
    return f"FAILED: {'; '.join(clauses)}" if clauses else None


def _success_summary(comparison: Comparison) -> str:
    """Return the conclusion of a comparison that exits with 0, with any doubts that remain."""
    findings = comparison.findings
    speeds = Counter(found.status for found in findings if found.check == "speed")
    if not speeds:
        links = {found.status for found in findings if found.check == "links"}
        if links == {"pass"}:
            return "No link is clearly slower"
        return "Some links could not be judged" if links else "Nothing was judged"
    if speeds["unknown"] == speeds.total():
        has_intervals = all(change.interval for change in comparison.changes)
        reason = "Too noisy" if has_intervals else "Too few launches"
        return f"{reason} to say, so nothing was judged. {MORE_LAUNCHES}"
    doubts = []
    if slower := speeds["warn"]:
        doubts.append(f"{counted(slower, 'result')} seemed that much slower, within the noise")
    if unjudged := sum(found.status == "unknown" for found in findings):
        doubts.append(f"{counted(unjudged, 'result')} could not be judged")
    conclusion = f"No regression beyond {_percent(comparison.threshold)}"
    if doubts:
        conclusion += f", but {', and '.join(doubts)}"
    return f"{conclusion}. {MORE_LAUNCHES}" if speeds["unknown"] else conclusion


def _text_lines(conclusion: str, table: list[list[str]], lists: dict[str, list[str]]) -> list[str]:
    lines = format_table(_HEADER, table) if table else []
    for title, items in lists.items():
        lines += ["", f"{title}:", *(f"  {item}" for item in items)]
    return [*lines, "", conclusion]


def _markdown_lines(
    conclusion: str, table: list[list[str]], lists: dict[str, list[str]]
) -> list[str]:
    def escape(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&@$~#])", r"\\\1", cell)

    lines = [f"**{conclusion}**", ""]
    for cells in [_HEADER, ["---"] * len(_HEADER), *table] if table else []:
        lines.append(f"| {' | '.join(map(escape, cells))} |")
    for title, items in lists.items():
        lines += ["", f"{title}:", *(f"- {escape(item)}" for item in items)]
    return lines
