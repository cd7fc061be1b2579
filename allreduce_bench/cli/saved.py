"""The flags of the commands that read or import saved results."""

import argparse
import math
import re
from pathlib import Path

from allreduce_bench.cli.options import (
    Parser,
    add_device_memory_option,
    add_finding_options,
    add_link_rate_option,
    add_np_option,
    positive_number,
    whole_number,
)


def plot_parser() -> Parser:
    from allreduce_bench.analysis.report.drawing import METRICS  # This loads matplotlib.

    parser = Parser(
        "allreduce-bench plot",
        "Draw results that allreduce-bench, model-bench or the links command has saved.",
        examples=["sweep.csv -o sweep.png --where backend=mpi"],
        required="-o FILE CSV [CSV ...]",
    )
    _add_csv_arguments(parser)
    add = parser.group("what to draw (a LIST is comma-separated)").add
    add("--metric LIST", f"the y axes for collectives: {', '.join(METRICS)}")
    add("--x size|ranks", "their x axis (default: size)", choices=("size", "ranks"), default="size")
    add(
        "--where --filter COLUMN=LIST",
        "keep only the rows that have one of these values in the column. May be repeated",
        action="append",
        default=[],
    )
    group = parser.group("how to draw it")
    group.add("-o --output FILE", "the .png, .svg or .pdf file to write", required=True, type=Path)
    group.add("--title TEXT", "the title of the picture")
    group.add("--size WxH", "the width and height in inches, such as 7x4", type=_parse_inches)
    add_link_rate_option(group, "It is drawn as a line beside the bus bandwidth")
    return parser


def report_parser() -> Parser:
    parser = Parser(
        "allreduce-bench report",
        "Write the findings, plots and tables of saved results as one self-contained HTML file.",
        examples=["sweep.csv train.csv -o report.html"],
        required="-o FILE.html CSV [CSV ...]",
    )
    _add_csv_arguments(parser)
    group = parser.group("the page")
    group.add("-o --output FILE.html", "the file to write", required=True, type=Path)
    group.add("--title TEXT", "the title of the page", default="allreduce-bench report")
    add_link_rate_option(group, "Links, and all-reduces across hosts, are compared with it")
    _add_cost_model_options(parser)
    return parser


def fit_parser() -> Parser:
    parser = Parser(
        "allreduce-bench fit",
        "Fit a model of latency and bandwidth to saved sweeps. From it, print the best backend for "
        "each size, the best fusion size, and projected times on more ranks.",
        examples=["sweep.csv --model BERT-base --compute-ms 300"],
        required="CSV [CSV ...]",
    )
    _add_csv_arguments(parser)
    _add_cost_model_options(parser)
    return parser


def compare_parser() -> Parser:
    parser = Parser(
        "allreduce-bench compare",
        "Compare the latest results in NEW with those in OLD. Exits with 1 for a regression, a "
        "wrong result, a missing case, a launch that ended early, or a case that looks slower but "
        "has too few launches to judge.",
        examples=["old.csv new.csv --threshold 0.05 --strict"],
        required="OLD NEW",
    )
    parser.add_argument("old", type=Path, metavar="OLD", help="the CSV of the baseline")
    parser.add_argument("new", type=Path, metavar="NEW", help="the CSV of the results to judge")
    add = parser.group("how to judge").add
    add(
        "--threshold SLOWDOWN",
        "the slowdown that counts as a regression, written as 10%%, 10 or 0.1 (default: 10%%)",
        type=_parse_threshold,
        default=0.1,
    )
    add("--strict", "also exit with 1 for any case that could not be judged")
    add("--old-label TEXT", "use only OLD's rows with this label")
    add("--new-label TEXT", "use only NEW's rows with this label")
    parser.group("output").add("--markdown", "print Markdown, for a comment on a pull request")
    add_finding_options(parser)
    return parser


def import_parser() -> Parser:
    parser = Parser(
        "allreduce-bench import",
        "Convert another tool's output, and append it to a CSV for plot, compare and report. It "
        "reads nccl-tests (tables or JSON), rccl-tests, OSU, the Intel MPI Benchmarks, Horovod's "
        "synthetic benchmark, KungFu, and tables of nccl-tests between pairs of nodes.",
        examples=["all_reduce_perf.log --csv vendor.csv --label vendor"],
        required="--csv FILE LOG [LOG ...]",
    )
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="the tool's saved output")
    facts = parser.group("facts that the log may lack")
    add_np_option(facts, "N", "the number of ranks", whole_number(1))
    facts.add("--collective NAME", "the collective that was measured, such as allreduce")
    add = parser.group("output").add
    add("--csv FILE", "append the results to this file", required=True, type=Path)
    add("--label TEXT", "your own name for these runs, saved in each row")
    return parser


def _add_csv_arguments(parser: Parser) -> None:
    parser.add_argument("csv", nargs="+", type=Path, metavar="CSV", help="a file saved with --csv")


def _add_cost_model_options(parser: Parser) -> None:
    group = parser.group("advice and projections")
    add = group.add
    add("--model MODEL", "the model to be trained (default: ResNet50)", default="ResNet50")
    add("--dtype NAME", "the type of its gradients (default: float32)", default="float32")
    add("--link-gb-s GB/S", "assume this bandwidth per host", type=positive_number)
    add("--latency-us US", "assume this latency per hop, in microseconds", type=positive_number)
    add("--compute-ms MS", "a training step's time without communication", type=positive_number)
    add_device_memory_option(group, "80G")


def _parse_inches(text: str) -> tuple[float, ...]:
    match = re.fullmatch(r"(\d{1,2}(?:\.\d+)?)\s*[x,]\s*(\d{1,2}(?:\.\d+)?)", text.strip().lower())
    if not match or not all(2 <= float(side) <= 50 for side in match.groups()):
        raise argparse.ArgumentTypeError(f"give inches from 2 to 50, such as 7x4, not {text!r}")
    return tuple(map(float, match.groups()))


def _parse_threshold(text: str) -> float:
    """Return `10%`, `10` or `0.1` as a fraction, which keeps the text if it had no percent sign."""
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
