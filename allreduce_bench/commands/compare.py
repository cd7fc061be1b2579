"""The `compare` command."""

import re
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from allreduce_bench.analysis.compare import MORE_LAUNCHES, Change, Comparison, compare
from allreduce_bench.analysis.environment import differences
from allreduce_bench.analysis.series import is_measured
from allreduce_bench.commands.saved import judging, load
from allreduce_bench.errors import BadInput
from allreduce_bench.results.console import aligned
from allreduce_bench.results.findings import exit_code_of
from allreduce_bench.results.metadata import NO_ROWS
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import BenchmarkRow, LinkRow, Row
from allreduce_bench.text import one_line

_HEADER = ["case", "at", "launches", "time new/old", "95% interval", "verdict"]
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
    """Remembers how a number with no % was typed, since that can be read two ways."""

    typed: str | None = None


class _Page(NamedTuple):
    conclusion: str
    table: list[list[str]]
    lists: dict[str, list[str]]


def run(args: Namespace) -> int:
    with judging("compare", args) as (findings, say):
        old, new = _load(args.old, args.old_label), _load(args.new, args.new_label)
        comparison = compare(old, new, args.threshold, args.strict)
        if not any(map(_is_measured, old.rows)):
            raise BadInput(
                f"{args.old} holds no measured case to compare with. Give another baseline"
            )
        findings += comparison.findings
        lists = {
            title: [found.message for found in findings if found.check == check]
            for check, title in _TITLES.items()
        }
        lists["Earlier launches"] = comparison.notes
        if typed := getattr(args.threshold, "typed", None):
            lists["Threshold"] = [f"{typed} was read as {_percent(args.threshold)}"]
        lists["Environment"] = differences(comparison.old, comparison.new) or [
            "no differences recorded"
        ]
        page = _Page(
            _conclusion(comparison),
            [_cells(change, comparison) for change in comparison.changes],
            {title: [*map(one_line, items)] for title, items in lists.items() if items},
        )
        say("\n".join(_markdown(page) if args.markdown else _plain(page)))
    return exit_code_of(findings)


def _load(path: Path, label: str | None) -> Results:
    results = load([path])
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


def _is_measured(row: Row) -> bool:
    return is_measured(row) if isinstance(row, BenchmarkRow) else bool(getattr(row, "gb_s", None))


def _percent(fraction: float) -> str:
    return f"{fraction * 100:g}%"


def _cells(change: Change, comparison: Comparison) -> list[str]:
    is_regression = comparison.status_of(change) == "fail"
    return [
        change.case,
        change.size,
        f"{len(change.old)} v {len(change.new)}",
        f"{change.ratio:.3f}",
        "{:.3g} to {:.3g}".format(*change.interval) if change.interval else "-",
        f"{change.verdict}: REGRESSION" if is_regression else change.verdict,
    ]


def _conclusion(comparison: Comparison) -> str:
    findings, limit = comparison.findings, _percent(comparison.threshold)
    faults = {"speed": f"slower by more than {limit}", "result": "wrong", "crash": "ended early"}
    faults["links"] = "slower among the links"
    failures = Counter(
        faults.get(found.check, found.check) if found.status == "fail" else "not judged"
        for found in findings
        if found.fails
    )
    if failures:
        conclusion = "FAILED: " + ", ".join(f"{count} {kind}" for kind, count in failures.items())
        if slower := sum(map(comparison.looks_slower, comparison.changes)):
            conclusion += f". {slower} could not be judged, and seemed over {limit} slower"
            return f"{conclusion}. {MORE_LAUNCHES}"
        return conclusion
    speeds = Counter(found.status for found in findings if found.check == "speed")
    if not speeds:
        links = {found.status for found in findings if found.check == "links"}
        return (
            "No link is plainly slower"
            if links == {"pass"}
            else "Not all was judged"
            if links
            else "Nothing was judged"
        )
    if speeds["unknown"] == speeds.total():
        has_intervals = all(change.interval for change in comparison.changes)
        reason = "Too noisy" if has_intervals else "Too few launches"
        return f"{reason} to say, so nothing was judged. {MORE_LAUNCHES}"
    doubts = []
    if speeds["warn"]:
        doubts.append(f"{speeds['warn']} seemed that much slower, within the noise")
    if unjudged := sum(found.status == "unknown" for found in findings):
        doubts.append(f"{unjudged} could not be judged")
    conclusion = f"No regression beyond {limit}"
    if doubts:
        conclusion += f", but {', and '.join(doubts)}"
    return f"{conclusion}. {MORE_LAUNCHES}" if speeds["unknown"] else conclusion


def _plain(page: _Page) -> list[str]:
    lines = aligned(_HEADER, page.table) if page.table else []
    for title, items in page.lists.items():
        lines += ["", f"{title}:", *(f"  {item}" for item in items)]
    return [*lines, "", page.conclusion]


def _markdown(page: _Page) -> list[str]:
    def text(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&@$~#])", r"\\\1", cell)

    lines = [f"**{page.conclusion}**", ""]
    for cells in [_HEADER, ["---"] * len(_HEADER), *page.table] if page.table else []:
        lines.append(f"| {' | '.join(map(text, cells))} |")
    for title, items in page.lists.items():
        lines += ["", f"{title}:", *(f"- {text(item)}" for item in items)]
    return lines
