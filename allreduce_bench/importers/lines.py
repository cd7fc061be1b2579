"""Cleaning a log's lines of what launchers, terminals and spreadsheets add, and searching them."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from allreduce_bench.text import one_line

_T = TypeVar("_T")
# These are bounded, so that every match converts to a finite number.
WHOLE = r"[0-9]{1,18}"
NUMBER = rf"{WHOLE}(?:\.[0-9]{{0,20}})?(?:[eE][+-]?[0-9]{{1,2}})?"
# A line that starts some tool's output, and so ends any table above it.
START_OF_OUTPUT = re.compile(
    r"\bOSU\W.{1,80}\WTest|MPI\WBenchmark|\bBenchmarking\W\w|\bnThreads?:?\W\d|test starting:"
    r"|\bsize\W+count\W+type|\bModel: |all reduce \d+ tensors|RESULT: "
)
# No tool's own line is near this long. Cutting the rest bounds the work of every pattern.
_MAX_LINE_LENGTH = 8000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_LAUNCHER_TAG = re.compile(r"\[[^][\s]*\d\] ?<std(?:out|err)>:|\[[^][\s]*::?std(?:out|err)\] ?")
_ONE_CELL = re.compile(r'"((?:[^"]|"")*)"[,;\t]*')
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d\d?(?:[eE]|\b))")
_NON_COMMA_SEPARATOR = re.compile(r'\d"?(?: +\d|[;\t])')
_SEPARATOR = re.compile(r'[\s;"|]+|(?<![A-Za-z]),|,(?! )')


def split_lines(text: str) -> list[str]:
    """Split a log into lines without colour codes. The last is empty if the log has a line end."""
    return [_COLOUR.sub("", line[:_MAX_LINE_LENGTH]) for line in text.split("\n")]


def remove_tags(line: str) -> str:
    """Remove a spreadsheet's quotes around a line, and rank tags, which can be anywhere in it."""
    if cell := _ONE_CELL.fullmatch(line):
        line = cell[1].replace('""', '"')
    return _LAUNCHER_TAG.sub("", line).replace("\u00a0", " ")


def normalize(line: str) -> str:
    """Return the line with one space between cells, and with points as decimal marks."""
    if _NON_COMMA_SEPARATOR.search(line):
        line = _DECIMAL_COMMA.sub(".", line)
    return " ".join(filter(None, _SEPARATOR.split(line)))


def split_before(lines: Iterable[_T], starts: Callable[[_T], object]) -> Iterator[list[_T]]:
    """Yield the lines in pieces, with a new piece at each line for which `starts` is true."""
    piece: list[_T] = []
    for line in lines:
        if piece and starts(line):
            yield piece
            piece = []
        piece.append(line)
    yield piece


def first_match(pattern: str | re.Pattern[str], lines: Iterable[str]) -> re.Match[str] | None:
    return next(filter(None, map(re.compile(pattern).search, lines)), None)


def is_whole(cell: str) -> bool:
    return bool(re.fullmatch(WHOLE, cell))


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(NUMBER, cell))


def quoted(line: str) -> str:
    """Return the start of a line in quotes, for a message."""
    return repr(one_line(line[:200]).strip(" #="))
