"""Reading result files, including those that a spreadsheet saved or a kill cut short."""

import csv
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import MISSING, dataclass, field, fields
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, get_args

from allreduce_bench.cases.collectives import BARRIER, COLLECTIVES
from allreduce_bench.errors import BadInput
from allreduce_bench.results import cells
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
_CACHED_CELLS = 4096  # for each column, so that rows share equal values
_NOT_POSITIVE = "is not above 0; if a spreadsheet rounded it, show more decimals"
_KEY_COLUMNS = {"schema", "run_id"}
_CHOICES = {"status": STATUSES, "collective": tuple(COLLECTIVES), "pairs": ("all", "sampled")}
_LOWER_CASE = {
    *_CHOICES,
    *("device", "dtype", "op", "timing", "buffers", "fusion", "strategy", "framework", "precision"),
}
_POSITIVE = {
    *("np", "hosts", "workers", "groups"),
    *("time_us", "time_mean_us", "img_sec", "total_img_sec"),
}


@dataclass
class Results:
    """What was read from result files: their rows, their metadata, and any warnings."""

    rows: list[Row] = field(default_factory=list)
    environments: dict[str, dict[str, Any]] = field(default_factory=dict)  # by run id
    warnings: list[str] = field(default_factory=list)


class _CsvLine(NamedTuple):
    number: int
    header: dict[str, int]  # the index of each column of ours
    width: int  # the header's number of cells
    cells: list[str]
    has_line_end: bool


class _CellParser(NamedTuple):
    field_name: str
    column: str
    parse: Callable[[str], Any]
    required: bool


def read_results(paths: Iterable[Path]) -> Results:
    """Read the rows and metadata of these CSV files. Refuse a file with no rows."""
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
    return _RowReader(path, lines, warnings, skips_bad_rows).read()


def rate_unless_truncated(rate: float | None, others: Iterable[Row]) -> float | None:
    """Return a link rate that ends a file with no line end, or None if it may have lost digits.

    Lost digits only lower a rate, so one near the others is kept. A lower one must blame no host.
    """
    rates = [row.gb_s for row in others if isinstance(row, LinkRow) and row.gb_s]
    return rate if rate and rates and rate >= 0.9 * statistics.median(rates) else None


class _RowReader:
    """A parser of one CSV file. It buffers only the first lines, to leave memory for the rows."""

    def __init__(
        self, path: Path, source: Iterator[str], warnings: list[str], skips_bad_rows: bool
    ) -> None:
        self._path, self._warnings, self._skips_bad_rows = path, warnings, skips_bad_rows
        self._has_line_end = True
        first = list(islice(source, cells.MAX_LINES_TO_HEADER))
        found = cells.find_header("".join(first), _KEY_COLUMNS)
        if not found:
            raise BadInput(
                f"{path} is not a results file: it has no header with `schema` and `run_id` "
                "columns. Give a file written by --csv; for another tool's log, use `import` first"
            )
        self._start, self._delimiter = found
        self._source = chain(first[self._start :], source)

    def read(self) -> list[Row]:
        lines = self._data_lines()
        first = list(islice(lines, _SAMPLED_LINES))
        # Times show the decimal mark, since every kind of file has them and they have fractions.
        times = (
            line.cells[index]
            for line in first
            for name, index in line.header.items()
            if name.endswith(("_us", "_ms", "_s", "_sec")) and index < len(line.cells)
        )
        mark = cells.detect_decimal_mark(times, "." if self._delimiter == "," else None)
        parsers = {schema: _cell_parsers(kind, mark) for schema, kind in ROW_TYPES.items()}
        # Some programs leave out a line's last empty cells. A kill cuts a line short anywhere.
        short = sum(len(line.cells) < line.width for line in first)
        trims_empty_cells = short > 1 and all(line.cells[-1] for line in first)
        rows: list[Row] = []
        for line in chain(first, lines):
            try:
                if not self._check_complete(line, trims_empty_cells):
                    continue
                row = self._parse_row(line, parsers)
            except BadInput as error:
                if not self._skips_bad_rows:
                    raise
                self._warnings.append(str(error))
                continue
            if row:
                ends_in_rate = line.header.get("gb_s") == len(line.cells) - 1
                if ends_in_rate and not line.has_line_end and isinstance(row, LinkRow):
                    run = [other for other in rows if other.run_id == row.run_id]
                    row.gb_s = rate_unless_truncated(row.gb_s, run)
                rows.append(row)
        return rows

    def _track_line_ends(self) -> Iterator[str]:
        """Yield the file's lines, and record whether the latest one has a line end."""
        for text in self._source:
            self._has_line_end = text.endswith("\n")
            yield text

    def _data_lines(self) -> Iterator[_CsvLine]:
        """Yield each line that is neither blank nor a header, with the last header above it."""
        texts = self._track_line_ends()
        reader = csv.reader(texts, delimiter=self._delimiter, skipinitialspace=True)
        header: dict[str, int] = {}
        width = 0
        try:
            for raw in reader:
                number, row = self._start + reader.line_num, [cell.strip() for cell in raw]
                if not any(row):
                    continue
                has_schema = "/" in row[header.get("schema", 0) % len(row)]
                if not has_schema and cells.is_header(row, _KEY_COLUMNS):
                    header, width = self._column_indices(row, number), len(row)
                else:
                    yield _CsvLine(number, header, width, row, self._has_line_end)
        except csv.Error as error:
            line = self._start + reader.line_num
            raise BadInput(f"{self._path}, line {line}: {error}. Look for a stray quote") from None

    def _column_indices(self, row: list[str], number: int) -> dict[str, int]:
        names = [cells.column_name(cell) for cell in row]
        ours = {column for row_type in ROW_TYPES.values() for column in row_type.columns()}
        for name in ours:
            if names.count(name) > 1:
                raise BadInput(
                    f"{self._path}, line {number}: two columns are named {name}. Remove one"
                )
        return {name: index for index, name in enumerate(names) if name in ours}

    def _check_complete(self, line: _CsvLine, trims_empty_cells: bool) -> bool:
        """Return whether the line has all its cells, and warn if it is or may be cut short."""
        if len(line.cells) < line.width and not (trims_empty_cells and line.has_line_end):
            self._warnings.append(f"{self._path}, line {line.number}: skipped, as it is cut short")
            return False
        if not line.has_line_end and line.cells[-1]:
            self._warnings.append(
                f"{self._path} has no final line end; its last cell may be cut short"
            )
        return True

    def _parse_row(self, line: _CsvLine, parsers: dict[str, list[_CellParser]]) -> Row | None:
        """Return the line's row, or None with a warning if it is no result. Refuse a bad cell."""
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
        for name, column, parse, required in parsers[schema]:
            index = line.header.get(column)
            if index is not None and found[index]:
                try:
                    values[name] = parse(found[index])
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
        if missing := _missing_measurement(row):
            raise BadInput(
                f"{place} has no {missing}, though it was measured. Restore that column or cell"
            )
        return row


def _missing_measurement(row: Row) -> str | None:
    """Return the name of a column that a measured row must have and this one lacks, if any."""
    if not isinstance(row, BenchmarkRow) or row.status not in MEASURED_STATUSES:
        return None
    needed = {
        CollectiveRow: ("size_bytes", "time_us"),
        TrainingRow: ("img_sec", "total_img_sec"),
        ReplayRow: ("time_us",) if row.status == "ok" else (),  # a trace may have no times
    }
    return next((name for name in needed[type(row)] if getattr(row, name) is None), None)


def _cell_parsers(row_type: type[Row], mark: str | None) -> list[_CellParser]:
    """Return a parser for each field of a row type. `mark` is the file's decimal mark."""

    def parse(kind: object, name: str, cell: str) -> object:
        if kind is bool:
            return cells.parse_bool(cell)
        if kind is str:
            is_keyword = name in _LOWER_CASE or (name == "backend" and ":" not in cell)
            text = cell.lower() if is_keyword else cells.parse_text(cell)
            is_a_total = row_type is ReplayRow and (name, text) == ("collective", ALL_COLLECTIVES)
            if name in _CHOICES and not is_a_total and text not in _CHOICES[name]:
                raise ValueError(f"is not one of {', '.join(_CHOICES[name])}")
            return text
        value = (cells.parse_int if kind is int else cells.parse_float)(cell, mark)
        if (name in _POSITIVE and value <= 0) or (name == "size_bytes" and value < 0):
            raise ValueError(_NOT_POSITIVE)
        return value

    parsers = []
    for one, column in zip(fields(row_type), row_type.columns()[1:], strict=True):
        kind = (get_args(one.type) or [one.type])[0]
        cached = lru_cache(_CACHED_CELLS)(partial(parse, kind, one.name))
        parsers.append(_CellParser(one.name, column, cached, one.default is MISSING))
    return parsers
