"""Tables of nccl-tests runs between pairs of nodes, as the nccl-tests-cluster scripts write."""

import csv
from collections.abc import Iterator

from ClusterShell.NodeSet import NodeSet, NodeSetException

from allreduce_bench.errors import BadInput
from allreduce_bench.results.cells import parse_float
from allreduce_bench.results.header import column_name, find_header
from allreduce_bench.results.importers.common import Given, ImportedRun
from allreduce_bench.results.rows import LinkRow, Row

_COLUMNS = {"test", "g", "nodes", "avg_bus_bw_gbs"}


def read(text: str, given: Given) -> Iterator[ImportedRun]:
    """One run per test and number of GPUs. An empty cell is a pair that was not measured."""
    header = find_header(text, _COLUMNS)
    if not header:
        return
    start, delimiter = header
    runs: dict[str, list[Row]] = {}
    table = csv.DictReader(
        text.split("\n")[start:], restval="", delimiter=delimiter, skipinitialspace=True
    )
    table.fieldnames = [column_name(cell) for cell in table.fieldnames or ()]
    for line in table:
        test, cell = line["test"].strip().removesuffix("_perf"), line["avg_bus_bw_gbs"].strip()
        if not cell or given.collective not in (None, test):
            continue
        try:
            rate = parse_float(cell, "," if "," in cell and delimiter != "," else ".")
            a, b = NodeSet(line["nodes"])
        except (ValueError, NodeSetException):
            raise BadInput(
                f"line {start + table.line_num} needs two nodes and a number. Fix or delete it"
            ) from None
        runs.setdefault(f"{test}-G{line['g'].strip()}", []).extend(
            LinkRow(run_id="", src=src, dst=dst, gb_s=rate) for src, dst in ((a, b), (b, a))
        )
    for name, rows in runs.items():
        yield ImportedRun(rows, name=name)
