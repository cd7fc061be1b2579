"""The values of CSV cells, as we write them and as spreadsheets write them back."""

import math
import re
from collections.abc import Iterable

from allreduce_bench.results.writing import GUARDED_STARTS, TEXT_GUARD

_NUMBER = re.compile(r"([+-]?)([0-9.,]*[0-9][0-9.,]*)([eE][+-]?[0-9]+)?(%?)")
_AS_WE_WRITE = re.compile(r"[0-9]{1,15}(\.[0-9]+)?(e[+-][0-9]{2})?")
_GROUPING = re.compile(r"(?<=\d)[ '\u00a0\u202f\u2019](?=\d{3})")
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_TRUE = {"true", "yes", "1", "wahr", "vrai", "verdadero", "vero", "waar"}
_FALSE = {"false", "no", "0", "falsch", "faux", "falso", "onwaar"}


def parse_text(cell: str) -> str:
    is_guarded = cell.startswith(TEXT_GUARD) and cell[1:].startswith(GUARDED_STARTS)
    return cell[1:] if is_guarded else cell


def parse_bool(cell: str) -> bool:
    if cell.lower() not in _TRUE | _FALSE:
        raise ValueError("is not true or false")
    return cell.lower() in _TRUE


def decimal_mark(cells: Iterable[str], default: str | None) -> str | None:
    """The mark that these numbers show to be decimal. None if they show both."""
    marks = set()
    for cell in cells:
        match = _NUMBER.fullmatch(_GROUPING.sub("", cell))
        if match and (mark := _own_decimal_mark(match[2])):
            marks.add(mark)
    return default if not marks else marks.pop() if len(marks) == 1 else None


def _own_decimal_mark(digits: str) -> str | None:
    last = max(digits.rfind("."), digits.rfind(","))
    if last < 0 or _AMBIGUOUS.fullmatch(digits) or digits.count(digits[last]) > 1:
        return None
    return digits[last]


def parse_float(cell: str, file_mark: str | None) -> float:
    if file_mark == "." and _AS_WE_WRITE.fullmatch(cell):
        return float(cell)  # several times quicker, and a file may have ten million
    match = _NUMBER.fullmatch(_GROUPING.sub("", cell))
    if not match:
        raise ValueError("is not a number")
    sign, digits, exponent, percent = match.groups()
    mark = _own_decimal_mark(digits)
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
