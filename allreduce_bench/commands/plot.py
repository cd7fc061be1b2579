"""The `plot` command."""

from argparse import Namespace

from allreduce_bench.analysis.report.drawing import METRICS
from allreduce_bench.analysis.report.plots import PlotOptions, save_plot
from allreduce_bench.analysis.series import wrong_rows
from allreduce_bench.commands.saved import latest_campaigns, load_results, warn
from allreduce_bench.errors import EXIT_OK, BadInput, choose, choose_many
from allreduce_bench.results.cells import TEXT_GUARD, format_cell
from allreduce_bench.results.files import check_image_path
from allreduce_bench.results.rows import BenchmarkRow, LinkRow, Row
from allreduce_bench.units import counted, parse_bytes

_MAX_VALUES_SHOWN = 12


def run(args: Namespace) -> int:
    """Plot the latest campaigns of the rows that pass --where."""
    check_image_path(args.output)
    metrics = choose_many("metric", args.metric, METRICS) if args.metric else ()
    results = load_results(args.csv)
    for condition in args.where:
        results.rows = _filter_rows(results.rows, condition)
    rows = latest_campaigns(results).rows
    if wrong := wrong_rows(rows, BenchmarkRow):
        warn(f"the plot leaves out {counted(len(wrong), 'row')} with a wrong result")
    if metrics and all(isinstance(row, LinkRow) for row in rows):
        warn("--metric is for collectives. Links are always drawn by their bandwidth")
    width, height = args.size or (PlotOptions.width_inches, None)
    options = PlotOptions(metrics, args.x, args.title, width, height, args.link_rate)
    save_plot(rows, args.output, options, results.rows)
    print(f"Wrote {args.output}")
    return EXIT_OK


def _filter_rows(rows: list[Row], condition: str) -> list[Row]:
    """Return the rows that meet a --where condition. Raise BadInput if there are none."""
    name, equals, listed = condition.partition("=")
    if not equals:
        raise BadInput(f"bad filter {condition!r}. Give COLUMN=VALUE, such as backend=mpi,cpu")
    row_types = {type(row) for row in rows}
    columns = dict.fromkeys(column for row_type in row_types for column in row_type.columns())
    column = choose("column", "size_bytes" if name.strip() == "size" else name, columns)
    wanted = {value.strip().lower() for value in (listed, *listed.split(","))}
    if column == "size_bytes":
        wanted = {str(parse_bytes(value)) for value in listed.split(",")}
    cells = [format_cell(row.cells().get(column)).removeprefix(TEXT_GUARD) for row in rows]
    if kept := [row for row, cell in zip(rows, cells, strict=True) if cell.lower() in wanted]:
        return kept
    present = ", ".join([*dict.fromkeys(filter(None, cells))][:_MAX_VALUES_SHOWN])
    raise BadInput(f"no row has {condition}. Choose from: {present}")
