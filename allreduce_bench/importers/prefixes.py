"""Removing what a launcher or a logger puts before each line, and untangling hosts' output.

No list of prefixes is needed. Whatever stands before a tool's own header is a prefix, and so is
anything of the same shape before another line.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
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
# A word of a prefix that may say who printed the line: a name, an address or a task's number.
_HOST_OR_TASK = re.compile(rf"\W*(?!{_DAY_OR_MONTH})([A-Za-z][\w./-]*)\W*|([\d.]+):")
_MAX_PREFIX_LENGTH, _MAX_SHAPES, _MIN_LINES = 300, 50, 2


_Source = tuple[str, ...]  # the words of a prefix that say who printed the line


class _Line(NamedTuple):
    words: list[str] | None  # of its prefix, if it has one
    text: str


class LogPart(NamedTuple):
    """Lines without their prefixes. `host` printed them, if the prefixes tell hosts apart."""

    host: str | None
    lines: list[str]


def split_by_host(lines: Sequence[str]) -> list[LogPart]:
    """Remove the lines' prefixes. If several hosts ran a test, return a part for each."""
    pattern, split = find_prefix(lines), []
    for line in lines:
        found = pattern.match(line)
        words = _TIME_OF_DAY.sub("", found[0]).split() if found else None
        split.append(_Line(words, line[found.end() :] if found else line))
    parts: list[LogPart] = []
    for part in (part for block in _split_at_commands(split) for part in _untangle(block)):
        if parts and not (part.host or parts[-1].host):
            parts[-1].lines.extend(part.lines)
        else:
            parts.append(part)
    for part in parts[:-1]:
        part.lines.append("")  # Only the log's last line can lack its line end.
    return parts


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


def _untangle(block: Sequence[_Line]) -> list[LogPart]:
    """Return a part for each source that ran a tool, with the command that started them all."""
    sources, texts = _sources_of(block), [line.text for line in block]
    lines = [*zip(sources, texts, strict=True)]
    tools = {s for s, text in lines if s and (START_OF_OUTPUT.search(text) or _ROW.match(text))}
    if len(tools) < 2:
        return [LogPart(None, texts)]
    command = [lines.pop(0)[1]] if block[0].words is None and _COMMAND.search(texts[0]) else []
    turns = [source for source, _ in groupby(source for source in sources if source in tools)]
    by_source: dict[_Source, list[str]] = {}
    owner = turns[0]
    for source, text in lines:
        # If the tools ran one after another, a rank that only prints errors or debug lines
        # belongs to the run that is under way.
        if source in tools or len(turns) > len(tools):
            owner = source
        by_source.setdefault(owner, []).append(text)
    by_source[owner] = by_source.pop(owner)  # The log's last line stays last.
    hosts = _host_names(tools)
    return [
        LogPart(hosts.get(source), [*command, *own] if source else own)
        for source, own in by_source.items()
    ]


def _sources_of(block: Sequence[_Line]) -> list[_Source]:
    headers = [line.words for line in block if line.words and _TABLE_START.search(line.text)]
    rows = [line.words for line in block if line.words and _ROW.match(line.text)]

    def names_the_source(place: int) -> bool:
        """A host's name is on its header and its rows alike. A time or a line number is not."""
        on_headers = {tuple(words[place : place + 1]) for words in headers}
        on_rows = {tuple(words[place : place + 1]) for words in rows}
        # A log that `tail` has cut lacks some hosts' headers.
        are_names = all(word and word[0][0].isalpha() for word in on_rows)
        return on_rows <= on_headers or (are_names and not on_rows.isdisjoint(on_headers))

    places = [*filter(names_the_source, range(max(map(len, headers), default=0)))]
    return [tuple(w for at, w in enumerate(line.words or ()) if at in places) for line in block]


def _host_names(sources: Collection[_Source]) -> dict[_Source, str]:
    """Name each source by the first word that looks like a host and differs in all of them."""
    for words in zip(*sources, strict=False):
        found = filter(None, map(_HOST_OR_TASK.fullmatch, words))
        names = [re.sub(r"^(?=\d+$)", "task", match[1] or match[2]) for match in found]
        if len(set(names)) == len(sources):
            return dict(zip(sources, names, strict=True))
    return {}
