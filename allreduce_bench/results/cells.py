"""The header and cells of a CSV file, as we write them and as spreadsheets save them."""

import math
import re
from collections.abc import Iterable, Set

MAX_LINES_TO_HEADER = 100
# A spreadsheet runs a cell that starts with one of these as a formula, unless TEXT_GUARD is first.
TEXT_GUARD = "'"
_GUARDED_STARTS = ("=", "+", "-", "@", "\t", "\r", TEXT_GUARD)
_NUMBER = re.compile(r"([+-]?)([0-9.,]*[0-9][0-9.,]*)([eE][+-]?[0-9]+)?(%?)")
_PLAIN_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]+)?(e[+-][0-9]{2})?")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)[ '\u00a0\u202f\u2019](?=\d{3})")
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_TRUE = {"true", "yes", "1", "wahr", "vrai", "verdadero", "vero", "waar"}
_FALSE = {"false", "no", "0", "falsch", "faux", "falso", "onwaar"}


def column_name(cell: str) -> str:
    """Normalize a header cell to lower case with underscores."""
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def is_header(row: Iterable[str], columns: Set[str]) -> bool:
    return columns <= set(map(column_name, row))


def find_header(text: str, columns: Set[str]) -> tuple[int, str] | None:
    """Return the index of the first line that names all of `columns`, and its delimiter."""
    for index, line in enumerate(text.split("\n", MAX_LINES_TO_HEADER)[:MAX_LINES_TO_HEADER]):
        for delimiter in ",;\t|":
            if is_header(line.replace('"', "").split(delimiter), columns):
                return index, delimiter
    return None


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
        return TEXT_GUARD + text if text.startswith(_GUARDED_STARTS) else text
    return str(value)


def parse_text(cell: str) -> str:
    """Return a text cell without the guard that `format_cell` may have added."""
    is_guarded = cell.startswith(TEXT_GUARD) and cell[1:].startswith(_GUARDED_STARTS)
    return cell[1:] if is_guarded else cell


def parse_bool(cell: str) -> bool:
    if cell.lower() not in _TRUE | _FALSE:
        raise ValueError("is not true or false")
    return cell.lower() in _TRUE


def detect_decimal_mark(cells: Iterable[str], default: str | None) -> str | None:
    """Return the decimal mark in these numbers: `default` if none shows, and None if both do."""
    marks = set()
    for cell in cells:
        match = _NUMBER.fullmatch(_THOUSANDS_SEPARATOR.sub("", cell))
        if match and (mark := _unambiguous_decimal_mark(match[2])):
            marks.add(mark)
    return default if not marks else marks.pop() if len(marks) == 1 else None


def _unambiguous_decimal_mark(digits: str) -> str | None:
    last = max(digits.rfind("."), digits.rfind(","))
    if last < 0 or _AMBIGUOUS.fullmatch(digits) or digits.count(digits[last]) > 1:
        return None
    return digits[last]


def parse_float(cell: str, file_mark: str | None) -> float:
    """Parse a number. `file_mark`, the file's decimal mark, decides what `1,234` means."""
    if file_mark == "." and _PLAIN_NUMBER.fullmatch(cell):
        return float(cell)  # This is several times quicker, and a file may have ten million cells.
    match = _NUMBER.fullmatch(_THOUSANDS_SEPARATOR.sub("", cell))
    if not match:
        raise ValueError("is not a number")
    sign, digits, exponent, percent = match.groups()
    mark = _unambiguous_decimal_mark(digits)
    if _AMBIGUOUS.fullmatch(digits):
        if not file_mark:
            raise ValueError("could have a decimal or a thousands mark; save numbers ungrouped")
        mark = file_mark
    whole, _, fraction = digits.partition(mark) if mark else (digits, "", "")
    if not re.fullmatch(r"[0-9]*|[0-9]{1,3}([.,][0-9]{2,3})*[.,][0-9]{3}", whole):
        raise ValueError("is not a number")
    value = float(f"{sign}{re.sub('[.,]', '', whole) or 0}.{fraction}{exponent or ''}")
    if not math.isfinite(value):
        raise ValueError("is too large")
    return value / 100 if percent else value


def parse_int(cell: str, file_mark: str | None) -> int:
    if "e" in cell.lower() and _NUMBER.fullmatch(cell):
        raise ValueError("has lost digits to scientific notation; format the column as a number")
    value = parse_float(cell, file_mark)
    if value != int(value):
        raise ValueError("is not a whole number")
    return int(value)
