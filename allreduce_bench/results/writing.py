"""Appending rows to a CSV file, so that no kill and no mistake loses what it holds."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from allreduce_bench.errors import BadInput
from allreduce_bench.results.files import LONGEST_LINE, append_text, check_writable, replace_file
from allreduce_bench.results.header import column_name
from allreduce_bench.results.rows import Row
from allreduce_bench.text import decode, is_utf8, read_lines

# A spreadsheet runs a cell that starts with one of these as a formula, unless it has the guard.
TEXT_GUARD = "'"
GUARDED_STARTS = ("=", "+", "-", "@", "\t", "\r", TEXT_GUARD)


def format_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str):
        # One row is one line, so that a line cut short by a kill harms no other.
        text = " ".join(value.splitlines())
        return TEXT_GUARD + text if text.startswith(GUARDED_STARTS) else text
    return str(value)


class CsvStream:
    """Rows of one type for standard output, after one header."""

    def __init__(self, write: Callable[[str], object], row_type: type[Row]) -> None:
        self._write, self._columns = write, row_type.columns()
        self._header = [self._columns]

    def append(self, rows: Iterable[Row]) -> None:
        self._write(_as_csv(chain(self._header, _cells(rows, self._columns))))
        self._header = []


class CsvFile:
    """A results file of one row type. Making one checks the file, and changes nothing."""

    def __init__(self, path: Path, row_type: type[Row]) -> None:
        self.path = path
        self._row_type = row_type
        self._is_up_to_date = False
        check_writable(path)
        self._columns = self._read_header()

    def append(self, rows: Iterable[Row]) -> None:
        lines = []
        if not self._is_up_to_date:
            self._columns = self._read_header()
            if self._columns:
                self._bring_up_to_date()
            else:
                self._columns = self._row_type.columns()
                lines.append(self._columns)
            self._is_up_to_date = True
        append_text(self.path, _as_csv(chain(lines, _cells(rows, self._columns))))

    def revise(self, rows: Mapping[str, Row]) -> None:
        """Rewrite the saved row of each of these run ids, in its place. Other columns are kept."""
        self.append([])  # This brings the columns and the encoding up to date.
        by_cell = {format_cell(run_id): row.cells() for run_id, row in rows.items()}
        lines = list(csv.reader(read_lines(self.path)))
        for line in lines:
            saved = dict(zip(self._columns, line, strict=False))
            if cells := by_cell.get(saved.get("run_id", "").strip()):
                line[:] = [
                    format_cell(cells[column]) if column in cells else cell
                    for column, cell in zip_longest(self._columns, line, fillvalue="")
                ]
        replace_file(self.path, _as_csv(lines).encode())

    def _read_header(self) -> list[str]:
        """The file's columns, or none for a new file. Any other kind of file is refused."""
        if not self.path.exists() or self.path.stat().st_size == 0:
            return []
        with self.path.open("rb") as file:
            start = io.StringIO(decode(file.read(LONGEST_LINE)))
        header, first = (next(csv.reader([start.readline()]), []) for _ in range(2))
        names = [column_name(cell) for cell in header]
        wanted = self._row_type.SCHEMA
        if "schema" in names and "run_id" in names:
            found = dict(zip(names, first, strict=False)).get("schema") if first else None
            if found == wanted or (not found and set(names) >= set(self._row_type.columns())):
                return names
            problem = f"holds {found or 'other'} rows, not {wanted}"
        else:
            problem = f"does not start with the comma-separated header of {wanted} results"
        raise BadInput(f"{self.path} {problem}, and was left as it is. Write to another file")

    def _bring_up_to_date(self) -> None:
        """Rewrite a file that lacks columns, or that was saved in another encoding than ours."""
        target = self.path.resolve()
        missing = [column for column in self._row_type.columns() if column not in self._columns]
        with target.open("rb") as file:
            if not missing and is_utf8(file):
                return
        rows = csv.reader(read_lines(target))
        header = next(rows)
        # A row that was cut short stays short, so that readers still see that it is.
        widened = (row + [""] * len(missing) if len(row) >= len(header) else row for row in rows)
        replace_file(target, _as_csv(chain([header + missing], widened)).encode())
        self._columns += missing


def _cells(rows: Iterable[Row], columns: Sequence[str]) -> Iterable[list[str]]:
    for row in rows:
        cells = row.cells()
        yield [format_cell(cells.get(column)) for column in columns]


def _as_csv(lines: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()
