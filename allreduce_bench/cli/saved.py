"""What the commands that read saved results share."""

import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from allreduce_bench.cases.dtypes import choose_dtype
from allreduce_bench.cli.options import Parser, positive_number
from allreduce_bench.cli.workload import tensors_of
from allreduce_bench.errors import BadInput
from allreduce_bench.results.older_rows import recover_parameters
from allreduce_bench.results.reading import Results, read_results
from allreduce_bench.results.rows import SampleRow

if TYPE_CHECKING:
    from allreduce_bench.analysis.advice import Question

_MOST_WARNINGS = 10


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def load(paths: Iterable[Path]) -> Results:
    results = read_results(paths)
    for message in results.warnings[:_MOST_WARNINGS]:
        warn(message)
    if len(results.warnings) > _MOST_WARNINGS:
        warn(f"and {len(results.warnings) - _MOST_WARNINGS} more like these")
    if all(isinstance(row, SampleRow) for row in results.rows):
        raise BadInput("this is a --samples file. Give the file written by --csv")
    recover_parameters(results)
    return results


def latest_campaigns(results: Results) -> Results:
    """Return the latest campaign of each case, and say what that leaves out.

    Earlier wrong results stay, so that nothing is advised that has once been wrong.
    """
    from allreduce_bench.analysis.campaigns import Campaigns

    campaigns = Campaigns(results)
    latest = campaigns.latest()
    latest.rows += (
        row for row in campaigns.earlier_rows() if getattr(row, "status", "") == "wrong"
    )
    if note := campaigns.note():
        print(f"# {note}", file=sys.stderr)
        latest.warnings = [f"{note}.", *latest.warnings]
    return latest


def add_question_options(parser: Parser) -> None:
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


def question_from(args: Namespace) -> "Question":
    from allreduce_bench.analysis.advice import Question

    dtype = choose_dtype(args.dtype)
    model = tensors_of(args.model, lambda note: print(f"# {note}", file=sys.stderr))
    return Question(*model, dtype, args.link_gb_s, args.latency_us, args.compute_ms)
