"""The `compare` command."""

import argparse
import math
import re
from collections.abc import Sequence
from pathlib import Path

from allreduce_bench.analysis.compare import MIN_LAUNCHES, TOO_FEW, Change, Comparison, compare
from allreduce_bench.analysis.environment import differences
from allreduce_bench.cli.options import Parser
from allreduce_bench.cli.saved import load
from allreduce_bench.errors import EXIT_FAULT_FOUND, EXIT_OK, BadInput
from allreduce_bench.results.console import aligned
from allreduce_bench.results.rows import BenchmarkRow

_HEADER = ["case", "at", "launches", "time new/old", "95% interval", "verdict"]


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "allreduce-bench compare",
        "Judge new results against old ones. Exit 1 for a regression, a wrong result or a "
        "missing case.",
    )
    parser.add_argument("old", type=Path, metavar="OLD")
    parser.add_argument("new", type=Path, metavar="NEW")
    parser.add_argument(
        "--threshold",
        type=_fraction,
        default=0.1,
        help="the slowdown that fails, as 10%%, 10 or 0.1 (default: 10%%)",
    )
    parser.add_argument("--markdown", action="store_true", help="for a CI comment")
    args = parser.parse_args(argv)
    old, new = load([args.old]), load([args.new])
    for path, results in ((args.old, old), (args.new, new)):
        if not any(isinstance(row, BenchmarkRow) for row in results.rows):
            raise BadInput(f"{path} holds no benchmark rows. For links, use `links --from {path}`")
    comparison = compare(old.rows, new.rows, args.threshold)
    if not (comparison.changes or comparison.failed):
        raise BadInput(f"{args.old} holds no measured case to compare with. Give another baseline")
    lists = {
        "Wrong results": comparison.wrong,
        "Missing from the new results": comparison.missing,
        "Only in the new results": comparison.added,
        "Environment": differences(old, new) or ["no differences recorded"],
    }
    table = [_cells(change, comparison) for change in comparison.changes]
    show = _markdown if args.markdown else _plain
    print("\n".join(show(_conclusion(comparison), table, {k: v for k, v in lists.items() if v})))
    return EXIT_FAULT_FOUND if comparison.failed else EXIT_OK


def _fraction(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"give a percentage such as 10%, not {text!r}")
    return value / 100 if text.endswith("%") or value >= 1 else value


def _cells(change: Change, comparison: Comparison) -> list[str]:
    return [
        change.case,
        change.size,
        f"{len(change.old)} v {len(change.new)}",
        f"{change.ratio:.3f}",
        "{:.3g} to {:.3g}".format(*change.interval) if change.interval else "-",
        f"{change.verdict}: REGRESSION" if comparison.is_regression(change) else change.verdict,
    ]


def _conclusion(comparison: Comparison) -> str:
    limit = f"{comparison.threshold * 100:g}%"
    counts = {
        f"slower by more than {limit}": len(comparison.regressions),
        "wrong": len(comparison.wrong),
        "missing": len(comparison.missing),
    }
    if comparison.failed:
        return "FAILED: " + ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    unjudged = sum(change.verdict == TOO_FEW for change in comparison.changes)
    advice = f"A verdict needs {MIN_LAUNCHES} launches a side, and 7 are better: use --repeats 7"
    if unjudged == len(comparison.changes):
        return f"Too few launches to say. {advice}"
    if unjudged:
        return f"No regression beyond {limit}, but {unjudged} are not judged. {advice}"
    return f"No regression beyond {limit}"


def _plain(conclusion: str, table: list[list[str]], lists: dict[str, list[str]]) -> list[str]:
    lines = aligned(_HEADER, table) if table else []
    for title, items in lists.items():
        lines += ["", f"{title}:", *(f"  {item}" for item in items)]
    return [*lines, "", conclusion]


def _markdown(conclusion: str, table: list[list[str]], lists: dict[str, list[str]]) -> list[str]:
    def text(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&@$])", r"\\\1", cell)

    lines = [f"**{conclusion}**", ""]
    for cells in [_HEADER, ["---"] * len(_HEADER), *table] if table else []:
        lines.append(f"| {' | '.join(map(text, cells))} |")
    for title, items in lists.items():
        lines += ["", f"{title}:", *(f"- {text(item)}" for item in items)]
    return lines
