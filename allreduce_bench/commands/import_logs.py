"""The `import` command."""

import sys
from argparse import Namespace
from pathlib import Path

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.commands.saved import warn
from allreduce_bench.errors import EXIT_FAULT_FOUND, EXIT_OK, BadInput, choose
from allreduce_bench.importers.common import GivenFacts, ImportedRun
from allreduce_bench.importers.known_runs import KnownRuns
from allreduce_bench.importers.logs import read_log
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.files import STANDARD_OUTPUT
from allreduce_bench.results.reading import read_rows
from allreduce_bench.results.recording import open_csv
from allreduce_bench.results.rows import BenchmarkRow, Row
from allreduce_bench.results.writing import CsvFile
from allreduce_bench.text import read_lines
from allreduce_bench.units import counted

_MAX_CAUSES_SHOWN = 5


def run(args: Namespace) -> int:
    """Append the logs' new runs to the CSV, and return 1 if any run could not be imported."""
    collective = args.collective and choose("collective", args.collective, COLLECTIVES)
    given = GivenFacts(args.np, collective)
    logs: list[list[ImportedRun]] = []
    failures: list[str] = []
    warnings: dict[str, None] = {}  # in order, and each once
    for path in args.logs:
        logs.append([])
        for run in read_log(path, given):
            warnings |= dict.fromkeys(f"{path}: {warning}" for warning in run.warnings)
            if run.failure:
                where = f" on {fold_hosts(run.hosts)}:" if run.hosts else ""
                failures.append(f"{path}:{where} {run.failure}")
            elif run.rows:
                logs[-1].append(run)
    if not any(logs):
        causes = [*dict.fromkeys(failures), *warnings]
        if (more := len(causes) - _MAX_CAUSES_SHOWN) > 0:
            causes[_MAX_CAUSES_SHOWN:] = [f"and {more} more"]
        raise BadInput(f"nothing was imported. {'; '.join(causes)}")
    found = [row for runs in logs for run in runs for row in run.rows]
    kinds = {type(row) for row in found}
    if len(kinds) > 1:
        names = " and ".join(sorted(kind.SCHEMA for kind in kinds))
        raise BadInput(f"the logs hold {names} rows, but a CSV takes one kind. Use two CSVs")
    kind = kinds.pop()
    output = open_csv(args.csv, kind, sys.stdout.write)

    for row in found:
        if isinstance(row, BenchmarkRow):
            row.label = args.label
    known = KnownRuns(row for row in _saved_rows(args.csv) if isinstance(row, kind))
    added = [rows for runs in logs for rows in known.add(runs)]
    rows = [known.revised.pop(row.run_id, row) for of_run in added for row in of_run]
    output.append(rows)
    if known.revised and isinstance(output, CsvFile):
        output.replace_rows(known.revised)
    for warning in warnings:
        warn(warning)
    for failure in failures:
        warn(f"not imported: {failure}")
    runs_added = counted(len({row.run_id for row in rows}), "run")
    summary = f"Imported {counted(len(rows), 'row')} of {runs_added} into {args.csv}"
    if not rows:
        summary = f"Imported nothing new into {args.csv}"
    if [] in added:
        summary += f"; skipped {counted(added.count([]), 'run')} that it already had"
    if known.revised:
        summary += f"; updated the mean of {counted(len(known.revised), 'run')}"
    print(summary, file=sys.stderr if args.csv == STANDARD_OUTPUT else sys.stdout)
    return EXIT_FAULT_FOUND if failures else EXIT_OK


def _saved_rows(path: Path) -> list[Row]:
    """Return the CSV's rows. One that cannot be read is refused, as it may hold these runs."""
    if path == STANDARD_OUTPUT or not path.exists() or not path.stat().st_size:
        return []
    return read_rows(path, read_lines(path), [])
