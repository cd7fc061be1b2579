"""The `import` command."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.cli.options import Parser, whole_number
from allreduce_bench.cli.saved import warn
from allreduce_bench.errors import EXIT_FAULT_FOUND, EXIT_OK, BadInput, choose
from allreduce_bench.results.files import STANDARD_OUTPUT
from allreduce_bench.results.importers.common import Given
from allreduce_bench.results.importers.logs import read_log
from allreduce_bench.results.reading import read_results
from allreduce_bench.results.recording import open_csv
from allreduce_bench.results.rows import BenchmarkRow, Row

_MOST_CAUSES = 5


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "allreduce-bench import",
        "Append the output of nccl-tests (tables or JSON), rccl-tests, OSU, the Intel MPI\n"
        "Benchmarks, Horovod's synthetic benchmark or KungFu, or a table of nccl-tests between\n"
        "pairs of nodes, to a CSV.",
    )
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="as the tool printed it")
    add = parser.add_argument_group("what the log may not say").add_argument
    add("-np", "--np", type=whole_number(1), help="the number of ranks")
    add("--collective", help="such as allreduce")
    add = parser.add_argument_group("output").add_argument
    add("--csv", required=True, type=Path, metavar="FILE", help="append the rows to this file")
    add("--label", metavar="TEXT", help="your own name for these runs, saved in each row")
    args = parser.parse_args(argv)
    given = Given(args.np, args.collective and choose("collective", args.collective, COLLECTIVES))

    runs: dict[str, list[Row]] = {}
    failures: list[str] = []
    warnings: dict[str, None] = {}  # in order, and each once
    for path in args.logs:
        for run in read_log(path, given):
            warnings |= dict.fromkeys(f"{path}: {warning}" for warning in run.warnings)
            if run.failure:
                failures.append(f"{path}: {run.failure}")
            elif run.rows:
                runs[run.rows[0].run_id] = run.rows
    if not runs:
        raise BadInput(f"nothing was imported. {_first_few([*dict.fromkeys(failures), *warnings])}")
    kinds = {type(rows[0]) for rows in runs.values()}
    if len(kinds) > 1:
        names = " and ".join(sorted(kind.SCHEMA for kind in kinds))
        raise BadInput(f"the logs hold {names} rows, and a CSV takes one kind. Import them apart")
    output = open_csv(args.csv, kinds.pop(), sys.stdout.write)

    present = set()
    with suppress(BadInput):  # a new file, or one with only a header
        present = {row.run_id for row in read_results([args.csv]).rows} & runs.keys()
    rows = [row for run_id, found in runs.items() if run_id not in present for row in found]
    for row in rows:
        if isinstance(row, BenchmarkRow):
            row.label = args.label
    output.append(rows)
    for warning in warnings:
        warn(warning)
    for failure in failures:
        warn(f"not imported: {failure}")
    already = f"; {len(present)} runs were there already" if present else ""
    print(
        f"Imported {len(rows)} rows of {len(runs) - len(present)} runs into {args.csv}{already}",
        file=sys.stderr if args.csv == STANDARD_OUTPUT else sys.stdout,
    )
    return EXIT_FAULT_FOUND if failures else EXIT_OK


def _first_few(causes: Sequence[str]) -> str:
    more = len(causes) - _MOST_CAUSES
    return "; ".join(causes[:_MOST_CAUSES]) + (f"; and {more} more" if more > 0 else "")
