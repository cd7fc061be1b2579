"""Removing what a launcher or a logger puts before each line, and untangling hosts' output.

No list of prefixes is needed. Whatever stands before a tool's own header is a prefix, and so is
anything of the same shape before another line.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from allreduce_bench.importers.lines import START_OF_OUTPUT, split_before
from allreduce_bench.importers.nccl_table import DTYPES

_TABLE_START = re.compile(
    r"\b(?:size\W+count|bytes\W+N)\W+type\b|\bSize\W+(?:Avg\W+)?Latency|\bBenchmarking\W\w"
)
_HEADER = re.compile(rf"{_TABLE_START.pattern}|\bOSU\W.{{1,80}}\WTest|\bModel: |\bIter #0")
_NCCL_ROW = re.compile(rf"(?<!\S)\d{{1,18}}\s+\d{{1,18}}\s+(?:{'|'.join(DTYPES)})\b")
_ROW = re.compile(r"\s*\d+\s+\d")
_COMMAND = re.compile(r"_perf\b|\bosu_|\bIMB-")
_WORD_WITH_DIGIT = r"(?=[^\W\d]{0,80}\d)\w{1,80}\b"
_DAY_OR_MONTH = r"[A-Z][a-z]{2}\b"
_TOKEN = re.compile(rf"({_WORD_WITH_DIGIT})|({_DAY_OR_MONTH})|\w+|\S")
_TIME_OF_DAY = re.compile(r"\d\d:\d\d:\d\d")
_MAX_PREFIX_LENGTH, _MAX_SHAPES, _MIN_LINES = 300, 50, 2


class _Line(NamedTuple):
    words: list[str] | None  # of its prefix, if it has one
    text: str


def remove_prefixes(lines: Sequence[str]) -> list[str]:
    """Return the lines without prefixes. If hosts printed at once, each one's come together."""
    pattern, split = find_prefix(lines), []
    for line in lines:
        found = pattern.match(line)
        words = _TIME_OF_DAY.sub("", found[0]).split() if found else None
        split.append(_Line(words, line[found.end() :] if found else line))
    return [text for block in _split_at_commands(split) for text in _untangle(block)]


def find_prefix(lines: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern that matches each kind of prefix that the log has."""
    counts = Counter[str]()
    for anchor in (_HEADER, _NCCL_ROW):  # A row will do in a table that has lost its header.
        found = filter(None, map(anchor.search, lines))
        counts = counts or Counter(_shape_of(one.string[: one.start()]) for one in found)
    shapes = (shape for shape, _ in counts.most_common(_MAX_SHAPES) if shape)
    common = (s for s in shapes if sum(map(bool, map(re.compile(s).match, lines))) >= _MIN_LINES)
    return re.compile("|".join(sorted(common, key=len, reverse=True)) or "(?!)")


def _shape_of(before_anchor: str) -> str:
    """Return a pattern for prefixes like this, whatever their numbers and dates, or ''."""
    prefix, hash_mark, _ = before_anchor.rpartition("#")
    prefix = prefix if hash_mark else before_anchor
    if not prefix.strip("# \t") or len(prefix.rstrip()) > _MAX_PREFIX_LENGTH:
        return ""
    tokens = (
        _WORD_WITH_DIGIT if token[1] else _DAY_OR_MONTH if token[2] else re.escape(token[0])
        for token in _TOKEN.finditer(prefix)
    )
    return "".join(rf"\s*{token}" for token in tokens) + r"(?!\S)" * prefix[-1].isspace()


def _split_at_commands(lines: Sequence[_Line]) -> Iterator[list[_Line]]:
    """Split before each line that has no prefix, and either runs a tool or is a tool's own."""

    def starts(line: _Line) -> object:
        return line.words is None and (
            _COMMAND.search(line.text) or START_OF_OUTPUT.search(line.text)
        )

    return split_before(lines, starts)


def _untangle(block: Sequence[_Line]) -> list[str]:
    """Group the lines by who printed them, if several printed tables at once."""
    headers = [line.words for line in block if line.words and _TABLE_START.search(line.text)]
    rows = [line.words for line in block if line.words and _ROW.match(line.text)]

    def names_the_source(place: int) -> bool:
        """A host's name is on its header and its rows alike. A time or a line number is not."""
        on_headers = {tuple(words[place : place + 1]) for words in headers}
        return all(tuple(words[place : place + 1]) in on_headers for words in rows)

    places = [*filter(names_the_source, range(max(map(len, headers), default=0)))]
    sources = [tuple(w for at, w in enumerate(line.words or ()) if at in places) for line in block]
    by_source: dict[tuple[str, ...], list[str]] = {}
    for source, line in zip(sources, block, strict=True):
        by_source.setdefault(source, []).append(line.text)
    # A rank that only prints errors or debug lines belongs to the run that another prints.
    tools = {s for s, texts in by_source.items() if s and any(map(START_OF_OUTPUT.search, texts))}
    if len([*groupby(source for source in sources if source in tools)]) == len(tools):
        return [line.text for line in block]
    unprefixed = by_source.pop((), [])
    command = (
        [unprefixed.pop(0)] if block[0].words is None and _COMMAND.search(block[0].text) else []
    )
    if sources[-1]:  # The log's last line may be unfinished, so it stays last.
        by_source[sources[-1]] = by_source.pop(sources[-1])
    untangled = [text for texts in by_source.values() for text in (*command, *texts)]
    return [*unprefixed, *untangled] if sources[-1] else [*untangled, *unprefixed]
