"""Tables of nccl-tests runs between pairs of nodes, as the nccl-tests-cluster scripts write."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

from ClusterShell.NodeSet import NodeSet, NodeSetException

from allreduce_bench.errors import BadInput
from allreduce_bench.importers.common import Given, ImportedRun
from allreduce_bench.results.cells import parse_float
from allreduce_bench.results.cut_short import forget_if_low
from allreduce_bench.results.header import column_name, find_header
from allreduce_bench.results.rows import LinkRow, Row

_RATE = "avg_bus_bw_gbs"
_COLUMNS = {"test", "g", "nodes", _RATE}


def read(text: str, given: Given) -> Iterator[ImportedRun]:
    """One run per test, number of GPUs and range of sizes. An empty cell is no result."""
    header = find_header(text, _COLUMNS)
    if not header:
        return
    start, delimiter = header
    runs: dict[str, dict[str, list[Row]]] = {}
    lines = text.split("\n")
    table = csv.DictReader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    table.fieldnames = [column_name(cell) for cell in table.fieldnames or ()]
    for line in table:
        cells = {name: cell.strip() for name, cell in line.items() if isinstance(cell, str)}
        is_unended = start + table.line_num == len(lines)
        if not any(cells.values()) or (is_unended and not cells.keys() >= _COLUMNS):
            continue
        test, cell = cells.get("test", "").removesuffix("_perf"), cells.get(_RATE, "")
        if given.collective not in (None, test):
            continue
        try:
            mark = "," if "," in cell and delimiter != "," else "."
            rate = parse_float(cell, mark) if cell else None
            a, b = _two_nodes(cells.get("nodes") or _nodes_in_name(cells.get("file", "")))
        except (ValueError, NodeSetException):
            raise BadInput(
                f"line {start + table.line_num} needs two nodes and a number. Fix or delete it"
            ) from None
        sizes = f"{cells.get('minbytes')}to{cells.get('maxbytes')}" if cells.get("maxbytes") else ""
        by_sizes = runs.setdefault(f"{test}-G{cells.get('g')}", {})
        rows = by_sizes.setdefault(sizes, [])
        if is_unended and list(cells)[-1] == _RATE:
            rate = forget_if_low(rate, rows)
        rows += (
            LinkRow(run_id="", src=src, dst=dst, gb_s=rate, backend="nccl")
            for src, dst in ((a, b), (b, a))
        )
    if not runs:
        wanted = f" of {given.collective}. Check --collective" if given.collective else ""
        yield ImportedRun([], f"its table of pairs has no row{wanted}")
    for name, by_sizes in runs.items():
        if len(by_sizes) > 1 and "" in by_sizes:  # tests that failed before they printed a size
            unsized = by_sizes.pop("")
            next(iter(by_sizes.values())).extend(unsized)
        for sizes, rows in by_sizes.items():
            yield ImportedRun(rows, name=f"{name}-{sizes}" if len(by_sizes) > 1 else name)


def _two_nodes(text: str) -> list[str]:
    # Ranges are measured first, since expanding a slip such as [1-999999999] exhausts memory.
    ranges = " ".join(re.findall(r"\[[^\[\]]*\]", text))
    if any(int(last) - int(first) > 1 for first, last in re.findall(r"(\d+) *- *(\d+)", ranges)):
        raise ValueError
    return list(islice(NodeSet(text), 3))


def _nodes_in_name(file: str) -> str:
    match = re.search(r"_G\d+_([^_]+)_([^_]+)\.log$", file)
    return ",".join(match.groups()) if match else ""
