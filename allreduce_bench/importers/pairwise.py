"""Importing the nccl-tests-cluster scripts' tables of nccl-tests runs between pairs of nodes."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

from ClusterShell.NodeSet import NodeSet, NodeSetException

from allreduce_bench.errors import BadInput
from allreduce_bench.importers.common import GivenFacts, ImportedRun
from allreduce_bench.results.cells import column_name, find_header, parse_float
from allreduce_bench.results.reading import rate_unless_truncated
from allreduce_bench.results.rows import LinkRow, Row

_RATE = "avg_bus_bw_gbs"
_COLUMNS = {"test", "g", "nodes", _RATE}


def read(text: str, given: GivenFacts) -> Iterator[ImportedRun]:
    """Yield a run for each test, number of GPUs and range of sizes. An empty rate is no result."""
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
        lacks_line_end = start + table.line_num == len(lines)
        if not any(cells.values()) or (lacks_line_end and not cells.keys() >= _COLUMNS):
            continue
        test, cell = cells.get("test", "").removesuffix("_perf"), cells.get(_RATE, "")
        if given.collective not in (None, test):
            continue
        try:
            mark = "," if "," in cell and delimiter != "," else "."
            rate = parse_float(cell, mark) if cell else None
            a, b = _expand_nodes(cells.get("nodes") or _nodes_in_file_name(cells.get("file", "")))
        except (ValueError, NodeSetException):
            raise BadInput(
                f"line {start + table.line_num} needs two nodes and a number. Fix or delete it"
            ) from None
        sizes = f"{cells.get('minbytes')}to{cells.get('maxbytes')}" if cells.get("maxbytes") else ""
        by_sizes = runs.setdefault(f"{test}-G{cells.get('g')}", {})
        rows = by_sizes.setdefault(sizes, [])
        if lacks_line_end and list(cells)[-1] == _RATE:
            rate = rate_unless_truncated(rate, rows)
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


def _expand_nodes(text: str) -> list[str]:
    """Return the nodes of an expression such as `n[1,4]`, up to one more than a pair has."""
    # Ranges are checked first, since expanding a typo such as [1-999999999] exhausts memory.
    ranges = " ".join(re.findall(r"\[[^\[\]]*\]", text))
    if any(int(last) - int(first) > 1 for first, last in re.findall(r"(\d+) *- *(\d+)", ranges)):
        raise ValueError
    return list(islice(NodeSet(text), 3))


def _nodes_in_file_name(file: str) -> str:
    match = re.search(r"_G\d+_([^_]+)_([^_]+)\.log$", file)
    return ",".join(match.groups()) if match else ""
