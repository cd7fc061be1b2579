"""The flags of the commands that read or import saved results."""

import argparse
import math
import re
from pathlib import Path

from allreduce_bench.cli.options import (
    Parser,
    add_finding_options,
    add_link_rate_option,
    positive_number,
    whole_number,
)


def plot() -> Parser:
    from allreduce_bench.analysis.report.drawing import METRICS  # This loads matplotlib.

    parser = Parser(
        "allreduce-bench plot",
        "Draw saved results of either benchmark, or of links.",
        examples=["sweep.csv -o sweep.png --where backend=mpi"],
        required="-o FILE CSV [CSV ...]",
    )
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


def report() -> Parser:
    parser = Parser(
        "allreduce-bench report",
        "Write one HTML file that needs no network.",
        examples=["sweep.csv train.csv -o report.html"],
        required="-o FILE.html CSV [CSV ...]",
    )
    parser.add_argument("csv", nargs="+", type=Path, metavar="CSV")
    add = parser.add_argument_group("the page").add_argument
    add("-o", "--output", required=True, type=Path, metavar="FILE.html")
    add("--title", default="allreduce-bench report")
    add_link_rate_option(add, "what the links and the all-reduces across hosts are held against")
    _add_cost_model_options(parser)
    return parser


def fit() -> Parser:
    parser = Parser(
        "allreduce-bench fit",
        "Fit a cost model to saved sweeps, and advise from it.",
        examples=["sweep.csv --model BERT-base --compute-ms 300"],
        required="CSV [CSV ...]",
    )
    parser.add_argument("csv", nargs="+", type=Path, metavar="CSV")
    _add_cost_model_options(parser)
    return parser


def compare() -> Parser:
    parser = Parser(
        "allreduce-bench compare",
        "Judge the latest campaign of new results against old ones. Exit 1 for a regression, a\n"
        "wrong result, a missing case, a launch that ended early, or a case that looks slower\n"
        "and has too few launches to judge.",
        examples=["old.csv new.csv --threshold 0.05 --strict"],
        required="OLD NEW",
    )
    add = parser.add_argument
    add("old", type=Path, metavar="OLD")
    add("new", type=Path, metavar="NEW")
    add = parser.add_argument_group("how to judge").add_argument
    add(
        "--threshold",
        type=_threshold,
        default=0.1,
        help="the slowdown that fails, as 10%%, 10 or 0.1 (default: 10%%)",
    )
    add("--strict", action="store_true", help="also exit 1 for a case that could not be judged")
    add("--old-label", metavar="TEXT", help="take only OLD's rows with this label")
    add("--new-label", metavar="TEXT", help="take only NEW's rows with this label")
    add = parser.add_argument_group("output").add_argument
    add("--markdown", action="store_true", help="for a CI comment")
    add_finding_options(parser)
    return parser


def import_logs() -> Parser:
    parser = Parser(
        "allreduce-bench import",
        "Append the output of nccl-tests (tables or JSON), rccl-tests, OSU, the Intel MPI\n"
        "Benchmarks, Horovod's synthetic benchmark or KungFu, or a table of nccl-tests between\n"
        "pairs of nodes, to a CSV.",
        examples=["all_reduce_perf.log --csv vendor.csv --label vendor"],
        required="--csv FILE LOG [LOG ...]",
    )
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="as the tool printed it")
    add = parser.add_argument_group("what the log may not say").add_argument
    add("-np", "--np", type=whole_number(1), help="the number of ranks")
    add("--collective", help="such as allreduce")
    add = parser.add_argument_group("output").add_argument
    add("--csv", required=True, type=Path, metavar="FILE", help="append the rows to this file")
    add("--label", metavar="TEXT", help="your own name for these runs, saved in each row")
    return parser


def _add_cost_model_options(parser: Parser) -> None:
    add = parser.add_argument_group("for the cost model").add_argument
    add("--model", default="ResNet50", help="whose gradients to advise on (default: ResNet50)")
    add("--dtype", default="float32", help="of the gradients (default: float32)")
    add("--link-gb-s", type=positive_number, metavar="GB/S", help="project with this rate per host")
    add("--latency-us", type=positive_number, metavar="US", help="project with this time per hop")
    add(
        "--compute-ms",
        type=positive_number,
        metavar="MS",
        help="a training step, less communication",
    )


def _inches(text: str) -> tuple[float, ...]:
    match = re.fullmatch(r"(\d{1,2}(?:\.\d+)?)\s*[x,]\s*(\d{1,2}(?:\.\d+)?)", text.strip().lower())
    if not match or not all(2 <= float(side) <= 50 for side in match.groups()):
        raise argparse.ArgumentTypeError(f"give inches from 2 to 50, such as 7x4, not {text!r}")
    return tuple(map(float, match.groups()))


def _threshold(text: str) -> float:
    from allreduce_bench.commands.compare import Threshold

    is_percentage = text.strip().endswith("%")
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"give a percentage such as 10%, not {text!r}")
    threshold = Threshold(value / 100 if is_percentage or value >= 1 else value)
    threshold.typed = None if is_percentage else text
    return threshold
