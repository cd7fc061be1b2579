"""The `fit` command."""

from collections.abc import Sequence
from pathlib import Path

from allreduce_bench.analysis.advice import Advice
from allreduce_bench.analysis.cost_model import MIN_SIZES
from allreduce_bench.cli.options import Parser
from allreduce_bench.cli.saved import add_question_options, latest_campaigns, load, question_from
from allreduce_bench.errors import EXIT_OK, BadInput


def main(argv: Sequence[str]) -> int:
    parser = Parser("allreduce-bench fit", "Fit a cost model to saved sweeps, and advise from it.")
    parser.add_argument("csv", nargs="+", type=Path, metavar="CSV")
    add_question_options(parser)
    args = parser.parse_args(argv)
    question = question_from(args)
    tables = Advice(latest_campaigns(load(args.csv)).rows, question).tables()
    if not tables:
        raise BadInput(
            f"a fit needs a sweep of {MIN_SIZES} sizes or more on 2 ranks or more. Measure one "
            "with: python -m allreduce_bench --csv FILE"
        )
    print("\n\n".join("\n".join(table.lines()) for table in tables))
    return EXIT_OK
