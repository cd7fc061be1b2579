"""Hostfiles that were saved as CSV: quotes, empty cells, a column of slots, a row of headings."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from allreduce_bench.errors import BadInput
from allreduce_bench.job.hostfile.entries import SINFO_HEADINGS, split_list

_CELL = re.compile(r'(?:"[^"]*"|\[[^\[\]]*\]|[^,;])+')
# No leading zero, since gpu01,02 means two hosts.
_SETTING = re.compile(r"0|-?[1-9]\d*(\.\d+)?|[\w-]+ ?=.*")
_HEADINGS = re.compile(
    r"(?P<first>(?:host|node)(?:[ _]?(?:name|list|addr))?s?|name|(?:ip[ _])?address"
    r"|fqdns?|column ?1|servers|machines|(?:server|machine|ip)(?=[ ,;]))"
    r"(?:[ ,;]+(?P<others>[^\d=:]+))?",
    re.IGNORECASE,
)
_HOST_OR_HEADING = ("host", "node", "name", "address", "server", "machine")
_SLOTS = re.compile(r"(slot|cpu|core|gpu|rank|count|proc|task)s?|processes|np|ppn", re.IGNORECASE)
_COUNTED = re.compile(r"((?:\[[^\[\]]*\]|[^\s,\[])+) (\d{1,7})")
_TOTAL = re.compile(r"((grand |sub ?-?)?totals?|sum|average|mean)( ?:)?( [\d.]+)?", re.IGNORECASE)
_NO_VALUE = re.compile(
    r"(^|[,;] ?)(nan|na|null|none|nil|tbd|unknown|inf|infinity|true|false)$", re.IGNORECASE
)


def plain_line(row: str) -> str:
    """With no quotes or empty cells, and one space between its words."""
    line = " ".join(row.split()).strip(",; ")
    if not re.search('[,;"]', line):
        return line
    cells = [cell.replace('"', "").strip() for cell in _CELL.findall(line)]
    cells = [cell for cell in cells if cell]
    if len(cells) > 1 and " " not in cells[0] and _SETTING.fullmatch(cells[1]):
        return " ".join(cells)
    return " ".join(line.replace('"', "").split()).strip(",; ")


def has_headings(lines: Sequence[str]) -> bool:
    """Return whether the first line is headings. Refuse it if it could as well be a host."""
    first, headings = lines[0], _HEADINGS.fullmatch(lines[0])
    if not headings:
        return False
    if len(lines) == 1:  # Headings over an empty table must not become hosts.
        others = headings["others"]
        return bool(_SLOTS.fullmatch(others)) if others else first.lower() not in _HOST_OR_HEADING
    if first.lower() in _HOST_OR_HEADING:
        if first in lines[1:]:  # a host with a line for each slot
            return False
        raise BadInput(
            f"{first!r} could be a host or a heading. For a host, write: {first} slots=1. "
            "For a heading, delete the line or start it with #"
        )
    if headings["others"] and not _SLOTS.fullmatch(headings["others"]):
        raise BadInput(
            f"the columns {first[:80]!r} are not a host and its slots. Keep only those two"
        )
    return True


def rows_that_are_no_hosts(
    lines: Mapping[int, str], rows: Sequence[str], headings: str | None
) -> Iterator[tuple[int, str]]:
    """Yield the number of each line that may not name hosts, with what it looks like instead.

    `lines` are the plain lines below any `headings`, and `rows` is the whole file as it was saved.
    """
    counts = {
        number: int(found[2])
        for number, line in lines.items()
        if re.search("[,;]", rows[number - 1]) and (found := _COUNTED.fullmatch(line))
    }
    has_slots_heading = bool(headings and _HEADINGS.sub(r"\g<others>", headings))
    # Hosts are nearly always numbered, and the words that label a table's rows are not.
    words = {number for number, line in lines.items() if not re.search(r"\d", line.split()[0])}
    are_numbered, total = bool(counts.keys() - words), sum(counts.values())
    is_from_sinfo = bool(headings and headings.startswith(SINFO_HEADINGS))
    seen: set[str] = set()
    if _has_other_columns(lines.values()):
        yield min(lines), "a row of a table with other columns than hosts and slots"
    for place, (number, line) in enumerate(lines.items()):
        if is_from_sinfo and line in seen:
            yield number, "the same node again, as sinfo -N lists it for each partition"
        seen.add(line)
        is_sum = len(counts) > 2 and 2 * counts.get(number, 0) == total
        is_at_top = place == 0 if headings else place == 1 and min(lines) in words
        is_counted = _COUNTED.search(line) if is_from_sinfo else _COUNTED.fullmatch(line)
        lacks_slots = not (re.search("[=:*^]", line) or is_counted)
        is_name = lacks_slots and " " not in line
        has_cells = bool(split_list(line.partition(" ")[0] + " ")[1:])
        if _TOTAL.fullmatch(line) or (is_sum and are_numbered and number in words):
            yield number, "a total"
        elif (is_name and are_numbered and number in words) or (
            is_at_top and _HEADINGS.fullmatch(line) and [*lines.values()].count(line) == 1
        ):
            yield number, "a heading"
        elif _NO_VALUE.search(line) or (
            lacks_slots
            and (has_slots_heading or (counts and has_cells) or (are_numbered and is_name))
        ):
            yield number, "a row whose slots are not a number"


def _has_other_columns(lines: Iterable[str]) -> bool:
    """Return whether each line is a name of one numbered series, and then cells of other kinds."""
    first_cells: list[str] = []
    other_cells: set[str] = set()
    for line in lines:
        first, *others = (re.sub(r"\d+", "0", cell.strip()) for cell in _CELL.findall(line))
        if not others or re.search(r"[=:*^\[]| \d+$", line):
            return False
        first_cells.append(first)
        other_cells.update(others)
    is_one_series = len(first_cells) > 1 and len(set(first_cells)) == 1
    return is_one_series and first_cells[0] not in other_cells
