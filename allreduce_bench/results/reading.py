"""Reading result files, including those that went through a spreadsheet or a kill."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import MISSING, dataclass, field, fields
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, get_args

from allreduce_bench.cases.collectives import BARRIER, COLLECTIVES
from allreduce_bench.errors import BadInput
from allreduce_bench.results import cells
from allreduce_bench.results.cut_short import forget_if_low
from allreduce_bench.results.header import SEARCHED_LINES, column_name, find_header, is_header
from allreduce_bench.results.metadata import read_metadata
from allreduce_bench.results.rows import (
    ALL_COLLECTIVES,
    MEASURED_STATUSES,
    ROW_TYPES,
    STATUSES,
    BenchmarkRow,
    CollectiveRow,
    LinkRow,
    ReplayRow,
    Row,
    TrainingRow,
)
from allreduce_bench.text import read_lines

_SAMPLED_LINES = 2000
_REMEMBERED_CELLS = 4096  # for each column, so that rows share equal values
_NOT_POSITIVE = "is not above 0; if a spreadsheet rounded it, show more decimals"
_KEY_COLUMNS = {"schema", "run_id"}
_CHOICES = {"status": STATUSES, "collective": tuple(COLLECTIVES)}
_LOWER_CASE = {
    *_CHOICES,
    *("device", "dtype", "op", "timing", "buffers", "fusion", "strategy", "framework", "precision"),
}
_POSITIVE = {
    "np",
    "hosts",
    "workers",
    "groups",
    "time_us",
    "time_mean_us",
    "img_sec",
    "total_img_sec",
}


@dataclass
class Results:
    rows: list[Row] = field(default_factory=list)
    environments: dict[str, dict[str, Any]] = field(default_factory=dict)  # by run id
    warnings: list[str] = field(default_factory=list)


class _Line(NamedTuple):
    number: int
    header: dict[str, int]
    width: int
    cells: list[str]
    is_ended: bool


def read_results(paths: Iterable[Path]) -> Results:
    results = Results()
    for path in paths:
        rows = read_rows(path, read_lines(path), results.warnings)
        if not rows:
            why = f" ({results.warnings[-1]})" if results.warnings else ""
            raise BadInput(f"{path} holds no rows{why}. Measure first, with --csv")
        results.rows += rows
        results.environments |= read_metadata(path, results.warnings)
    return results


def read_rows(
    path: Path, lines: Iterator[str], warnings: list[str], skips_bad_rows: bool = False
) -> list[Row]:
    """Return the rows in these lines of the file at `path`. There may be none."""
    return _Reader(path, lines, warnings, skips_bad_rows).rows()


class _Reader:
    """Holds only its first lines at once, so that memory goes to the rows alone."""

    def __init__(
        self, path: Path, source: Iterator[str], warnings: list[str], skips_bad_rows: bool
    ) -> None:
        self._path = path
        self._warnings = warnings
        self._is_ended = True
        self._skips_bad_rows = skips_bad_rows
        first = list(islice(source, SEARCHED_LINES))
        found = find_header("".join(first), _KEY_COLUMNS)
        if not found:
            raise BadInput(
                f"{path} is not a results file: it has no header with `schema` and `run_id` "
                "columns. Give a file written by --csv; for another tool's log, use `import` first"
            )
        self._start, self._delimiter = found
        self._source = chain(first[self._start :], source)

    def rows(self) -> list[Row]:
        lines = self._lines()
        first = list(islice(lines, _SAMPLED_LINES))
        # Times are in every kind of file, and have fractions.
        times = (
            line.cells[index]
            for line in first
            for name, index in line.header.items()
            if name.endswith(("_us", "_ms", "_s", "_sec")) and index < len(line.cells)
        )
        mark = cells.decimal_mark(times, "." if self._delimiter == "," else None)
        converters = {schema: _converters(kind, mark) for schema, kind in ROW_TYPES.items()}
        # Some programs leave out a line's last empty cells. A kill cuts a line short anywhere.
        short = sum(len(line.cells) < line.width for line in first)
        trims_empty_cells = short > 1 and all(line.cells[-1] for line in first)
        rows: list[Row] = []
        for line in chain(first, lines):
            try:
                row = (
                    self._row(line, converters) if self._is_whole(line, trims_empty_cells) else None
                )
            except BadInput as error:
                if not self._skips_bad_rows:
                    raise
                self._warnings.append(str(error))
                continue
            if row:
                may_be_cut = not line.is_ended and line.header.get("gb_s") == len(line.cells) - 1
                if may_be_cut and isinstance(row, LinkRow):
                    run = [other for other in rows if other.run_id == row.run_id]
                    row.gb_s = forget_if_low(row.gb_s, run)
                rows.append(row)
        return rows

    def _text(self) -> Iterator[str]:
        for text in self._source:
            self._is_ended = text.endswith("\n")
            yield text

    def _lines(self) -> Iterator[_Line]:
        reader = csv.reader(self._text(), delimiter=self._delimiter, skipinitialspace=True)
        header: dict[str, int] = {}
        width = 0
        try:
            for raw in reader:
                number, row = self._start + reader.line_num, [cell.strip() for cell in raw]
                if not any(row):
                    continue
                has_schema = "/" in row[header.get("schema", 0) % len(row)]
                if not has_schema and is_header(row, _KEY_COLUMNS):
                    header, width = self._read_header(row, number), len(row)
                else:
                    yield _Line(number, header, width, row, self._is_ended)
        except csv.Error as error:
            line = self._start + reader.line_num
            raise BadInput(f"{self._path}, line {line}: {error}. Look for a stray quote") from None

    def _read_header(self, row: list[str], number: int) -> dict[str, int]:
        names = [column_name(cell) for cell in row]
        ours = {column for row_type in ROW_TYPES.values() for column in row_type.columns()}
        for name in ours:
            if names.count(name) > 1:
                raise BadInput(
                    f"{self._path}, line {number}: two columns are named {name}. Remove one"
                )
        return {name: index for index, name in enumerate(names) if name in ours}

    def _is_whole(self, line: _Line, trims_empty_cells: bool) -> bool:
        if len(line.cells) < line.width and not (trims_empty_cells and line.is_ended):
            self._warnings.append(f"{self._path}, line {line.number}: skipped, as it is cut short")
            return False
        if not line.is_ended and line.cells[-1]:
            self._warnings.append(
                f"{self._path} has no final line end; its last cell may be cut short"
            )
        return True

    def _row(self, line: _Line, converters: dict[str, list["_Converter"]]) -> Row | None:
        place = f"{self._path}, line {line.number}"
        if any(line.cells[line.width :]):
            raise BadInput(
                f"{place} has more cells than the header. "
                f"Quote cells that hold a {self._delimiter!r}"
            )
        found = line.cells + [""] * (line.width - len(line.cells))
        schema = found[line.header["schema"]].lower()
        if schema not in ROW_TYPES:
            if re.fullmatch(r"\w+/\d+", schema):
                raise BadInput(
                    f"{place}: this release cannot read {schema} rows. Upgrade allreduce-bench"
                )
            self._warnings.append(f"{place}: skipped, as it is not a result row")
            return None
        values = {}
        for name, column, convert, required in converters[schema]:
            index = line.header.get(column)
            if index is not None and found[index]:
                try:
                    values[name] = convert(found[index])
                except ValueError as error:
                    raise BadInput(
                        f"{place}: {column} {found[index][:40]!r} {error}. Correct that cell"
                    ) from None
            elif required:
                raise BadInput(f"{place} has no {column}. Restore that column or cell")
        row = ROW_TYPES[schema](**values)
        may_be_empty = isinstance(row, ReplayRow) or values.get("collective") == BARRIER.name
        if values.get("size_bytes") == 0 and not may_be_empty:
            raise BadInput(f"{place}: size_bytes '0' {_NOT_POSITIVE}. Correct that cell")
        if lacking := _lacking_figure(row):
            raise BadInput(
                f"{place} has no {lacking}, though it was measured. Restore that column or cell"
            )
        return row


def _lacking_figure(row: Row) -> str | None:
    if not isinstance(row, BenchmarkRow) or row.status not in MEASURED_STATUSES:
        return None
    needed = {
        CollectiveRow: ("size_bytes", "time_us"),
        TrainingRow: ("img_sec", "total_img_sec"),
        ReplayRow: ("time_us",) if row.status == "ok" else (),  # a trace may have no times
    }
    return next((name for name in needed[type(row)] if getattr(row, name) is None), None)


class _Converter(NamedTuple):
    name: str
    column: str
    convert: Callable[[str], Any]
    required: bool


def _converters(row_type: type[Row], mark: str | None) -> list[_Converter]:
    def convert(kind: object, name: str, cell: str) -> object:
        if kind is bool:
            return cells.parse_bool(cell)
        if kind is str:
            is_built_in_backend = name == "backend" and ":" not in cell
            text = (
                cell.lower()
                if name in _LOWER_CASE or is_built_in_backend
                else cells.parse_text(cell)
            )
            is_a_total = row_type is ReplayRow and (name, text) == ("collective", ALL_COLLECTIVES)
            if name in _CHOICES and not is_a_total and text not in _CHOICES[name]:
                raise ValueError(f"is not one of {', '.join(_CHOICES[name])}")
            return text
        value = (cells.parse_int if kind is int else cells.parse_float)(cell, mark)
        if (name in _POSITIVE and value <= 0) or (name == "size_bytes" and value < 0):
            raise ValueError(_NOT_POSITIVE)
        return value

    return [
        _Converter(
            column.name,
            column.name.rstrip("_"),
            lru_cache(_REMEMBERED_CELLS)(
                partial(convert, (get_args(column.type) or [column.type])[0], column.name)
            ),
            column.default is MISSING,
        )
        for column in fields(row_type)
    ]
