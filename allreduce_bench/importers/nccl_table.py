"""Parsing the rows of an nccl-tests table by its header."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from allreduce_bench.importers.common import NO_BYTES, UnusableRun, bad_row_warning
from allreduce_bench.importers.lines import NUMBER, START_OF_OUTPUT, WHOLE, is_number, is_whole

DTYPES = {
    "char": ("int8", 1),
    "int": ("int32", 4),
    "half": ("float16", 2),
    "float": ("float32", 4),
    "double": ("float64", 8),
    "bfloat16": ("bfloat16", 2),
    "bf16": ("bfloat16", 2),
    **{f"{f}{bits}": (f"f8{bits}", 1) for f in ("f8", "fp8_") for bits in ("e4m3", "e5m2")},
    **{f"{u}int{bits}": (f"{u}int{bits}", bits // 8) for u in ("", "u") for bits in (8, 32, 64)},
}
HEADER = re.compile(r"\b(?:size count|bytes N) type\b", re.IGNORECASE)
ROW = re.compile(rf"(?<!\S){WHOLE} {WHOLE} (?:{'|'.join(DTYPES)})\b")
FOOTER = re.compile(r"Out of bounds values|Avg bus bandwidth")
CPU_TIME = "its times are cputime (-C 1), which is only the time to queue a call. Run it without -C"

_ROW_START = re.compile(rf"(?:^|(?<= ))(?={WHOLE} {WHOLE} [A-Za-z])")
_FIGURES = re.compile(rf"(?<!\S)(?:{NUMBER} ){{2}}{NUMBER}(?!\S)")
_TIMESTAMP = re.compile(r" ?\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d")
_CHECK = re.compile(r"N/A|-?(?:nan|inf)\*?|[0-9.]{1,30}(?:e[+-][0-9]{2,3})?\*?", re.IGNORECASE)
_SYNONYMS = {"bytes": "size", "n": "count", "op": "redop", "res": "error", "wrong": "#wrong"}
_DEFAULT_FIGURES = ["time", "algbw", "busbw", "check"] * 2


class Timing(NamedTuple):
    """The in-place or out-of-place half of a row. Figures stay text, to keep their precision."""

    size: int
    elements: int
    dtype: str
    op: str | None
    root: int | None
    in_place: bool | None
    time: str
    busbw: str
    check: str  # N/A, a count of wrong elements, or the largest error
    counts_wrong: bool  # whether `check` is a count
    others: Mapping[str, str]  # the figures by column name


@dataclass
class NcclTable:
    timings: list[Timing] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    units_us: Sequence[float] = (1.0,)  # the units that its times may be in, in µs

    def add(self, timing: Timing, line: str) -> None:
        """Add a timing, or a warning that quotes `line` if its size or time is 0."""
        if not timing.size:
            self.warnings.append(NO_BYTES)
        elif not float(timing.time):
            self.warn_of_bad_row(line, "a time is printed as 0")
        else:
            self.timings.append(timing)

    def warn_of_bad_row(self, line: str, cause: str) -> None:
        self.warnings.append(bad_row_warning(line, cause))


class _TableHeader(NamedTuple):
    settings: list[str]  # the columns before the first time
    figures: list[str]  # the columns from the first time on
    placements: Sequence[bool | None]  # for each time, whether it is in place


def read_table(lines: Sequence[str]) -> NcclTable:
    header = _find_header(lines)
    table = NcclTable(units_us=_possible_time_units(lines))
    for line in _row_lines(lines, header):
        try:
            for timing in _parse_row(line, header):
                table.add(timing, line)
        except ValueError as error:
            table.warn_of_bad_row(line, str(error))
    return table


def _possible_time_units(lines: Sequence[str]) -> Sequence[float]:
    # Before 2019 the header said `bytes`, and times were milliseconds.
    for mark, unit in (("(us)", 1.0), ("(ms)", 1e3), ("bytes N type", 1e3), ("size count", 1.0)):
        if any(mark in line for line in lines):
            return (unit,)
    return (1.0, 1e3)


def _find_header(lines: Sequence[str]) -> _TableHeader | None:
    for line in lines:
        if not (start := HEADER.search(line)):
            continue
        words = line[start.start() :].lower().split()
        names = [_SYNONYMS.get(word, word) for word in words if word != "timestamp"]
        if "cputime" in names:
            raise UnusableRun(CPU_TIME)
        if "time" not in names or names.count("time") != names.count("busbw"):
            continue
        placements: Sequence[bool | None] = (False, True)
        if names.count("time") == 1:
            titles = [line for line in lines if "-place" in line]
            placements = ("out-of-place" not in titles[-1],) if titles else (None,)
        first = names.index("time")
        return _TableHeader(names[:first], names[first:], placements)
    return None


def _strip_hashes(prefix: str) -> str:
    return prefix.strip("# ")


def _row_lines(lines: Sequence[str], header: _TableHeader | None) -> list[str]:
    """Return the lines that look like rows. One that other output broke in two is rejoined."""
    rows: list[str] = []
    is_in_table = False
    for line in lines:
        line = _TIMESTAMP.sub("", line).strip()
        first = line.partition(" ")[0]
        if ROW.search(line):
            is_in_table = True
            rows.append(line)
        elif FOOTER.search(line) or START_OF_OUTPUT.search(line) or HEADER.search(line):
            is_in_table = bool(HEADER.search(line))
        elif is_in_table and (is_number(first) or _FIGURES.search(line)):
            if rows and _continues_row(rows[-1], line, header):
                rows[-1] += f" {line}"
            else:
                rows.append(line)
    return rows


def _continues_row(row: str, line: str, header: _TableHeader | None) -> bool:
    """Return whether `line` can be the rest of `row`."""
    if not ROW.search(row) or _ROW_START.search(line):
        return False
    width = len(header.settings + header.figures) if header else 5 + len(_DEFAULT_FIGURES)
    return len(f"{_strip_hashes(row)} {line}".split()) <= width


def _parse_row(line: str, header: _TableHeader | None) -> Iterator[Timing]:
    """Yield a row's timing for each placement. Raise ValueError if it cannot be read."""
    if not (start := _ROW_START.search(line)):
        raise ValueError("it does not start with a size, a count and a type")
    if _strip_hashes(line[: start.start()]):
        raise ValueError("it has a prefix that the table's header lacks")
    cells = line[start.start() :].split()
    header = header or _assume_header(cells)
    names = list(header.settings)
    # Some generations leave the redop blank for a collective that has none.
    if "redop" in names and not re.match("[A-Za-z]", "".join(cells[names.index("redop") :])):
        names.remove("redop")
    if len(cells) != len(names) + len(header.figures):
        raise ValueError(f"it has {len(cells)} cells, not {len(names) + len(header.figures)}")
    settings = dict(zip(names, cells, strict=False))
    if settings["type"] not in DTYPES:
        raise ValueError(f"the type {settings['type']} is unknown")
    root = settings.get("root")
    if root and not is_whole(root.removeprefix("-")):
        raise ValueError("its root is not a rank")

    by_placement: list[dict[str, str]] = []
    for name, cell in zip(header.figures, cells[len(names) :], strict=True):
        if name == "time":
            by_placement.append({})
        by_placement[-1][name] = cell
    if len(by_placement) != len(header.placements):
        raise ValueError("the header has more than two times")
    checks = [_validated_check(figures) for figures in by_placement]
    for figures, in_place, check in zip(by_placement, header.placements, checks, strict=True):
        yield Timing(
            int(settings["size"]),
            int(settings["count"]),
            settings["type"],
            settings.get("redop"),
            int(root) if root else None,
            in_place,
            figures["time"],
            figures["busbw"],
            check,
            counts_wrong="#wrong" in figures or ("error" not in figures and is_whole(check)),
            others=by_placement[-1] | figures,  # Final columns, such as algo, apply to both.
        )


def _assume_header(cells: Sequence[str]) -> _TableHeader:
    """Return the usual header for a row of these cells, in a table that lost its own."""
    if len(cells) < 3 + len(_DEFAULT_FIGURES):
        raise ValueError("it is cut short, or needs the table's header")
    settings = ["size", "count", "type", "redop"]
    has_op = not cells[3][-1].isdigit()
    if len(cells) > 3 + has_op + len(_DEFAULT_FIGURES):
        settings.append("root")
    return _TableHeader(settings, _DEFAULT_FIGURES, (False, True))


def _validated_check(figures: Mapping[str, str]) -> str:
    """Return one placement's error cell. Raise ValueError if it or a figure is damaged."""
    if not all(is_number(figures.get(name, "")) for name in ("time", "busbw")):
        raise ValueError("its time or busbw is not a number")
    check = next((figures[name] for name in ("#wrong", "error", "check") if name in figures), "N/A")
    is_cut = "error" in figures and is_whole(check) and int(check)  # an error has an exponent
    if is_cut or not _CHECK.fullmatch(check) or check.count(".") > 1 or check[0] == ".":
        raise ValueError(f"its check, {check}, is cut short or not a number")
    return check.upper()
