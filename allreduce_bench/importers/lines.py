"""A log's lines without what launchers, terminals and spreadsheets add to them."""

import re
from collections.abc import Callable, Iterable, Iterator

# A line that ends a table, since it opens the output of some tool.
OPENING = re.compile(
    r"\bOSU\W.{1,80}\WTest|MPI\WBenchmark|\bBenchmarking\W\w|\bnThreads?:?\W\d|test starting:"
    r"|\bsize\W+count\W+type|\bModel: |all reduce \d+ tensors|RESULT: "
)
# No tool's own line is near this long. Cutting the rest bounds the work of every pattern.
_LONGEST_LINE = 8000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_TAG = re.compile(r"\[[^][\s]*\d\] ?<std(?:out|err)>:|\[[^][\s]*::?std(?:out|err)\] ?")
_PREFIX = re.compile(
    r"(?:[ \t]*(?:\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}"  # --timestamp-output
    r"|\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]*Z?\]?"  # container and CI logs
    r"|\[?(?:[A-Z][a-z]{2} [ \d]\d )?\d\d:\d\d:\d\d(?:[.,]\d+)?\]?"  # ts, and CI's times of day
    r"|\d+:(?=[ \t]|$)"  # srun --label
    r"|\[\d+\](?= |$)"  # MPICH's -prepend-rank
    r"|>+(?= |$)))*"  # a quoted mail
)
_ONE_CELL = re.compile(r'"((?:[^"]|"")*)"[,;\t]*')
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d\d?(?:[eE]|\b))")
_OTHER_SEPARATOR = re.compile(r'\d"?(?: +\d|[;\t])')  # than the comma
_SEPARATOR = re.compile(r'[\s;"|]+|(?<![A-Za-z]),|,(?! )')


def lines_of(text: str) -> list[str]:
    """The last is empty unless the text lacks its final line end."""
    return [_COLOUR.sub("", line[:_LONGEST_LINE]) for line in text.split("\n")]


def unmarked(line: str) -> str:
    if cell := _ONE_CELL.fullmatch(line):
        line = cell[1].replace('""', '"')
    line = _TAG.sub("", line).replace("\u00a0", " ")
    return _PREFIX.sub("", line, count=1)


def plain(line: str) -> str:
    """With one space between cells, and points as decimal marks."""
    if _OTHER_SEPARATOR.search(line):
        line = _DECIMAL_COMMA.sub(".", line)
    return " ".join(filter(None, _SEPARATOR.split(line)))


def split_before(lines: Iterable[str], starts: Callable[[str], object]) -> Iterator[list[str]]:
    piece: list[str] = []
    for line in lines:
        if piece and starts(line):
            yield piece
            piece = []
        piece.append(line)
    yield piece


def first_match(pattern: str | re.Pattern[str], lines: Iterable[str]) -> re.Match[str] | None:
    return next(filter(None, map(re.compile(pattern).search, lines)), None)
