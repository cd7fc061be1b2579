"""Appending rows to a CSV file, so that no kill and no mistake loses what it holds."""

import csv
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from allreduce_bench.errors import BadInput
from allreduce_bench.results.header import column_name
from allreduce_bench.results.rows import Row
from allreduce_bench.text import decode, encoding_of

# A spreadsheet runs a cell that starts with one of these as a formula, unless it has the guard.
TEXT_GUARD = "'"
GUARDED_STARTS = ("=", "+", "-", "@", "\t", "\r", TEXT_GUARD)

_LONGEST_LINE = 1 << 16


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


def check_writable(path: Path) -> None:
    """Refuse an output that could not be written, without creating or changing it."""
    try:
        if not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
        elif path.is_file():
            path.open("a").close()
        else:
            raise BadInput(f"cannot write {path}: it is not a regular file. Give a file's name")
    except OSError as error:
        raise BadInput(
            f"cannot write {path}: {error.strerror}. Choose a file in a folder that exists and "
            "that you may write to"
        ) from None


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadInput(f"cannot tell what kind of picture {path} is. End it in .png, .svg or .pdf")
    check_writable(path)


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
        for row in rows:
            cells = row.cells()
            lines.append([format_cell(cells.get(column)) for column in self._columns])
        append_text(self.path, _as_csv(lines))

    def _read_header(self) -> list[str]:
        """The file's columns, or none for a new file. Any other kind of file is refused."""
        if not self.path.exists() or self.path.stat().st_size == 0:
            return []
        with self.path.open("rb") as file:
            start = io.StringIO(decode(file.read(_LONGEST_LINE)))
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
        content = target.read_bytes()
        missing = [column for column in self._row_type.columns() if column not in self._columns]
        if not missing and encoding_of(content) == "utf_8":
            return
        header, *rows = csv.reader(io.StringIO(decode(content)))
        # A row that was cut short stays short, so that readers still see that it is.
        widened = [row + [""] * len(missing) if len(row) >= len(header) else row for row in rows]
        replace_file(target, _as_csv([header + missing, *widened]).encode())
        self._columns += missing


def append_text(path: Path, text: str) -> None:
    """Add whole lines in one write, on a new line even if the file's last was cut short."""
    with path.open("a+b") as file:
        if file.tell():
            file.seek(max(0, file.tell() - _LONGEST_LINE))
            if unended := file.read().rpartition(b"\n")[2]:
                # A quote left open would swallow the lines after it.
                text = '"' * (unended.count(b'"') % 2) + "\n" + text
        file.write(text.encode(errors="replace"))
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, content: bytes) -> None:
    """Write a file atomically: a reader sees the old one or the new one."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _as_csv(lines: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()
