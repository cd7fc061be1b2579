"""The `report` command."""

from collections.abc import Sequence
from pathlib import Path

from allreduce_bench.analysis.advice import Advice
from allreduce_bench.analysis.report.findings import findings_of
from allreduce_bench.analysis.report.page import Page
from allreduce_bench.cli.options import Parser, add_link_rate_option
from allreduce_bench.cli.saved import add_question_options, latest_campaigns, load, question_from
from allreduce_bench.errors import EXIT_OK, BadInput
from allreduce_bench.results.files import check_writable, replace_file


def main(argv: Sequence[str]) -> int:
    parser = Parser("allreduce-bench report", "Write one HTML file that needs no network.")
    parser.add_argument("csv", nargs="+", type=Path, metavar="CSV")
    add = parser.add_argument_group("the page").add_argument
    add("-o", "--output", required=True, type=Path, metavar="FILE.html")
    add("--title", default="allreduce-bench report")
    add_link_rate_option(add, "what the links and the all-reduces across hosts are held against")
    add_question_options(parser)
    args = parser.parse_args(argv)
    if args.output.suffix.lower() not in (".html", ".htm"):
        raise BadInput(
            f"the report is HTML, and would overwrite {args.output}. End the name in .html"
        )
    check_writable(args.output)
    question = question_from(args)
    results, sources = load(args.csv), [path.name for path in args.csv]
    findings = findings_of(results, args.link_rate)
    latest = latest_campaigns(results)
    advice = Advice(latest.rows, question).tables()
    page = Page(latest, findings, results.rows, sources, advice, args.link_rate)
    replace_file(args.output, page.html(args.title).encode(errors="replace"))
    print(f"Wrote {args.output}")
    return EXIT_OK
