"""Appending rows to a CSV file, so that no kill and no mistake loses what it holds."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from allreduce_bench.errors import BadInput
from allreduce_bench.results.cells import column_name, format_cell
from allreduce_bench.results.files import MAX_LINE_BYTES, append_text, check_writable, replace_file
from allreduce_bench.results.rows import Row
from allreduce_bench.text import decode, is_utf8, read_lines


class CsvStream:
    """A writer of rows of one type to a stream such as standard output, after one header."""

    def __init__(self, write: Callable[[str], object], row_type: type[Row]) -> None:
        self._write, self._columns = write, row_type.columns()
        self._header = [self._columns]

    def append(self, rows: Iterable[Row]) -> None:
        self._write(_as_csv(chain(self._header, _format_rows(rows, self._columns))))
        self._header = []


class CsvFile:
    """A results file of one row type. The constructor checks the file, and changes nothing."""

    def __init__(self, path: Path, row_type: type[Row]) -> None:
        self.path = path
        self._row_type = row_type
        self._is_upgraded = False
        check_writable(path)
        self._columns = self._read_header()

    def append(self, rows: Iterable[Row]) -> None:
        lines = []
        if not self._is_upgraded:
            self._columns = self._read_header()
            if self._columns:
                self._upgrade_file()
            else:
                self._columns = self._row_type.columns()
                lines.append(self._columns)
            self._is_upgraded = True
        append_text(self.path, _as_csv(chain(lines, _format_rows(rows, self._columns))))

    def replace_rows(self, rows: Mapping[str, Row]) -> None:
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
        """Return the file's columns, or [] for a new file. Refuse any other kind of file."""
        if not self.path.exists() or self.path.stat().st_size == 0:
            return []
        with self.path.open("rb") as file:
            start = io.StringIO(decode(file.read(MAX_LINE_BYTES)))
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

    def _upgrade_file(self) -> None:
        """Rewrite the file if it lacks some of our columns, or is not valid UTF-8."""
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


def _format_rows(rows: Iterable[Row], columns: Sequence[str]) -> Iterable[list[str]]:
    for row in rows:
        cells = row.cells()
        yield [format_cell(cells.get(column)) for column in columns]


def _as_csv(lines: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()
