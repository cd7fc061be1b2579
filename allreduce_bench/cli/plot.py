"""The `plot` command."""

from collections.abc import Sequence
from pathlib import Path

from allreduce_bench.analysis.plots import save_plot
from allreduce_bench.cli.options import Parser
from allreduce_bench.cli.saved import load, warn
from allreduce_bench.errors import EXIT_OK
from allreduce_bench.results.files import check_picture
from allreduce_bench.results.rows import BenchmarkRow


def main(argv: Sequence[str]) -> int:
    parser = Parser("allreduce-bench plot", "Draw saved results of either benchmark, or of links.")
    parser.add_argument("csv", nargs="+", type=Path, metavar="CSV")
    parser.add_argument("-o", "--output", required=True, type=Path, help=".png, .svg or .pdf")
    args = parser.parse_args(argv)
    check_picture(args.output)
    rows = load(args.csv).rows
    if wrong := sum(isinstance(row, BenchmarkRow) and row.status == "wrong" for row in rows):
        warn(f"{wrong} rows with a wrong result are not drawn")
    save_plot(rows, args.output)
    print(f"Wrote {args.output}")
    return EXIT_OK
