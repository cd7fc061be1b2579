"""The `plot` command."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from allreduce_bench.analysis.report.drawing import METRICS
from allreduce_bench.analysis.report.plots import View, save_plot
from allreduce_bench.cli.options import Parser, add_link_rate_option
from allreduce_bench.cli.saved import latest_campaigns, load, warn
from allreduce_bench.errors import EXIT_OK, BadInput, choose, choose_many
from allreduce_bench.results.files import check_picture
from allreduce_bench.results.rows import BenchmarkRow, LinkRow, Row
from allreduce_bench.results.writing import TEXT_GUARD, format_cell
from allreduce_bench.units import parse_bytes

_MOST_VALUES_SHOWN = 12


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    check_picture(args.output)
    metrics = choose_many("metric", args.metric, METRICS) if args.metric else ()
    results = load(args.csv)
    for condition in args.where:
        results.rows = _matching(results.rows, condition)
    rows = latest_campaigns(results).rows
    if wrong := sum(isinstance(row, BenchmarkRow) and row.status == "wrong" for row in rows):
        warn(f"{wrong} rows with a wrong result are not drawn")
    if metrics and all(isinstance(row, LinkRow) for row in rows):
        warn("--metric is for collectives. Links are always drawn by their bandwidth")
    width, height = args.size or (View.width_inches, None)
    view = View(metrics, args.x, args.title, width, height, args.link_rate)
    save_plot(rows, args.output, view, results.rows)
    print(f"Wrote {args.output}")
    return EXIT_OK


def _parser() -> Parser:
    parser = Parser("allreduce-bench plot", "Draw saved results of either benchmark, or of links.")
    parser.add_argument("csv", nargs="+", type=Path, metavar="CSV")
    add = parser.add_argument_group("what to draw").add_argument
    add("--metric", metavar="LIST", help=f"for collectives: {', '.join(METRICS)}")
    add("--x", choices=("size", "ranks"), default="size", help="what collectives are drawn against")
    add(
        "--where",
        "--filter",
        action="append",
        default=[],
        metavar="COLUMN=LIST",
        help="only rows with one of these values; may be repeated",
    )
    add = parser.add_argument_group("how to draw it").add_argument
    add("-o", "--output", required=True, type=Path, help=".png, .svg or .pdf")
    add("--title")
    add("--size", type=_inches, metavar="WxH", help="in inches, such as 7x4")
    add_link_rate_option(add, "drawn as a line beside the bus bandwidth")
    return parser


def _inches(text: str) -> tuple[float, ...]:
    match = re.fullmatch(r"(\d{1,2}(?:\.\d+)?)\s*[x,]\s*(\d{1,2}(?:\.\d+)?)", text.strip().lower())
    if not match or not all(2 <= float(side) <= 50 for side in match.groups()):
        raise argparse.ArgumentTypeError(f"give inches from 2 to 50, such as 7x4, not {text!r}")
    return tuple(map(float, match.groups()))


def _matching(rows: list[Row], condition: str) -> list[Row]:
    name, equals, listed = condition.partition("=")
    if not equals:
        raise BadInput(f"bad filter {condition!r}. Give COLUMN=VALUE, such as backend=mpi,cpu")
    columns = dict.fromkeys(
        column for kind in {type(row) for row in rows} for column in kind.columns()
    )
    column = choose("column", "size_bytes" if name.strip() == "size" else name, columns)
    wanted = {value.strip().lower() for value in (listed, *listed.split(","))}
    if column == "size_bytes":
        wanted = {str(parse_bytes(value)) for value in listed.split(",")}
    cells = [format_cell(row.cells().get(column)).removeprefix(TEXT_GUARD) for row in rows]
    if kept := [row for row, cell in zip(rows, cells, strict=True) if cell.lower() in wanted]:
        return kept
    present = ", ".join([*dict.fromkeys(filter(None, cells))][:_MOST_VALUES_SHOWN])
    raise BadInput(f"no row has {condition}. Choose from: {present}")
