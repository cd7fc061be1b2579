"""The `plot` command."""

from argparse import Namespace

from allreduce_bench.analysis.report.drawing import METRICS
from allreduce_bench.analysis.report.plots import View, save_plot
from allreduce_bench.commands.saved import latest_campaigns, load, warn
from allreduce_bench.errors import EXIT_OK, BadInput, choose, choose_many
from allreduce_bench.results.files import check_picture
from allreduce_bench.results.rows import BenchmarkRow, LinkRow, Row
from allreduce_bench.results.writing import TEXT_GUARD, format_cell
from allreduce_bench.units import parse_bytes

_MOST_VALUES_SHOWN = 12


def run(args: Namespace) -> int:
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
