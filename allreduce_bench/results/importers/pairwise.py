"""Tables of nccl-tests runs between pairs of nodes, as the nccl-tests-cluster scripts write."""

import csv
import io
from collections.abc import Iterator

from ClusterShell.NodeSet import NodeSet, NodeSetException

from allreduce_bench.errors import BadInput
from allreduce_bench.results.importers.common import Given, ImportedRun
from allreduce_bench.results.rows import LinkRow, Row

_COLUMNS = {"test", "G", "nodes", "avg_bus_bw_GBs"}


def read(text: str, given: Given) -> Iterator[ImportedRun]:
    """One run per test and number of GPUs. An empty cell is a pair that was not measured."""
    if not set(text.partition("\n")[0].split(",")) >= _COLUMNS:
        return
    runs: dict[str, list[Row]] = {}
    table = csv.DictReader(io.StringIO(text), restval="")
    for line in table:
        test = line["test"].removesuffix("_perf")
        if not line["avg_bus_bw_GBs"] or given.collective not in (None, test):
            continue
        try:
            nodes = NodeSet(line["nodes"])
            rate, (a, b) = float(line["avg_bus_bw_GBs"]), nodes
        except (ValueError, NodeSetException):
            raise BadInput(
                f"line {table.line_num} needs two nodes and a number. Mend or delete it"
            ) from None
        runs.setdefault(f"{test}-G{line['G']}", []).extend(
            LinkRow(run_id="", src=src, dst=dst, gb_s=rate) for src, dst in ((a, b), (b, a))
        )
    for name, rows in runs.items():
        yield ImportedRun(rows, name=name)
