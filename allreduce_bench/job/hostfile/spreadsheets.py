"""Hostfiles that were saved as tables, with quotes, empty cells, headings or a row of totals."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from allreduce_bench.errors import BadInput
from allreduce_bench.job.hostfile.entries import RANGE, SINFO_HEADINGS

_CELL = re.compile(r'(?:"[^"]*"|\[[^\[\]]*\]|[^,;])+')
# A number or key=value. The number has no leading zero, since gpu01,02 means two hosts.
_SETTING = re.compile(r"0|-?[1-9]\d*(\.\d+)?|[\w-]+ ?=.*")
_HEADINGS = re.compile(
    r"(?P<first>(?:host|node)(?:[ _]?(?:name|list|addr))?s?|name|(?:ip[ _])?address"
    r"|fqdns?|column ?1|servers|machines|(?:server|machine|ip)(?=[ ,;]))"
    r"(?:[ ,;]+(?P<others>[^\d=:]+))?",
    re.IGNORECASE,
)
_HOST_OR_HEADING = ("host", "node", "name", "address", "server", "machine")
_SLOTS_HEADING = re.compile(r"(slot|cpu|core|gpu|rank|count|proc|task)s?|processes|np|ppn", re.I)
_HOST_AND_SLOTS = re.compile(r"(?:\[[^\[\]]*\]|[^\s,\[])+ (\d{1,7})")
_TOTAL = re.compile(r"((grand |sub ?-?)?totals?|sum|average|mean)( ?:)?( [\d.]+)?", re.I)
_MISSING_VALUE = re.compile(
    r"(^|[,;] ?)(nan|na|null|none|nil|tbd|unknown|inf|infinity|true|false)$", re.IGNORECASE
)
_DELETE_IT = "Delete the line or start it with #. If it is a host, write it as: NAME slots=N"


def clean_line(raw_line: str) -> str:
    """Return a line without quotes or empty cells, and with `host,4` rewritten as `host 4`."""
    line = " ".join(raw_line.split()).strip(",; ")
    if not re.search('[,;"]', line):
        return line
    cells = [cell.replace('"', "").strip() for cell in _CELL.findall(line)]
    cells = [cell for cell in cells if cell]
    if len(cells) > 1 and " " not in cells[0] and _SETTING.fullmatch(cells[1]):
        return " ".join(cells)
    return " ".join(line.replace('"', "").split()).strip(",; ")


def has_headings(lines: Sequence[str]) -> bool:
    """Return whether the first line is headings. Refuse it if it could just as well be a host."""
    first, headings = lines[0], _HEADINGS.fullmatch(lines[0])
    if not headings:
        return False
    has_other_columns = headings["others"] and not _SLOTS_HEADING.fullmatch(headings["others"])
    is_ambiguous = first.lower() in _HOST_OR_HEADING
    if len(lines) == 1:  # Headings over an empty table must not become hosts.
        return not (has_other_columns or is_ambiguous)
    if is_ambiguous and first not in lines[1:]:  # If repeated, it is a host with a line per slot.
        raise BadInput(
            f"{first!r} could be a host or a heading. For a host, write: {first} slots=1. "
            "For a heading, delete the line or start it with #"
        )
    if has_other_columns:
        raise BadInput(f"the columns {first[:80]!r} are not just hosts and slots. Delete the rest")
    return not is_ambiguous


def find_misleading_rows(
    lines: Mapping[int, str], raw_lines: Sequence[str], headings: str | None
) -> Iterator[tuple[int, str]]:
    """Yield the number of each line that would be misread as hosts, with its fault and the remedy.

    `lines` are the cleaned lines below any `headings`, and `raw_lines` is the file as it was saved.
    """
    has_slots_heading = bool(headings and _HEADINGS.sub(r"\g<others>", headings))
    if not has_slots_heading and _has_extra_columns(lines.values()):
        yield min(lines), "has a column that is neither hosts nor slots. Delete that column"
    slots = {  # of the lines that were saved as two cells
        number: int(found[1])
        for number, line in lines.items()
        if re.search("[,;]", raw_lines[number - 1]) and (found := _HOST_AND_SLOTS.fullmatch(line))
    }
    # Host names nearly always have a digit, and the labels in a table, in any language, do not.
    labels = {number for number, line in lines.items() if not re.search(r"\d", line.split()[0])}
    has_numbered_hosts, total = bool(slots.keys() - labels), sum(slots.values())
    is_from_sinfo = bool(headings and headings.startswith(SINFO_HEADINGS))
    find_slots = _HOST_AND_SLOTS.search if is_from_sinfo else _HOST_AND_SLOTS.fullmatch
    seen: set[str] = set()
    for index, (number, line) in enumerate(lines.items()):
        lacks_slots = not (re.search("[=:*^]", line) or find_slots(line))
        is_label = has_numbered_hosts and number in labels
        is_sum_of_others = len(slots) > 2 and 2 * slots.get(number, 0) == total
        is_below_title = index == 0 if headings else index == 1 and min(lines) in labels
        is_heading = is_below_title and _HEADINGS.fullmatch(line)
        has_cells = "," in RANGE.sub("", line.split()[0])
        needs_slots = has_slots_heading or (slots and has_cells)
        is_bare_name = has_numbered_hosts and lacks_slots and " " not in line
        if is_from_sinfo and line in seen:
            yield number, "is repeated, as sinfo -N lists a node for each partition. Keep one line"
        elif _TOTAL.fullmatch(line) or (is_label and is_sum_of_others):
            yield number, f"looks like a total, not a host. {_DELETE_IT}"
        elif (is_label and is_bare_name) or (is_heading and [*lines.values()].count(line) == 1):
            yield number, f"looks like a title or heading, not a host. {_DELETE_IT}"
        elif _MISSING_VALUE.search(line) or is_bare_name or (needs_slots and lacks_slots):
            yield number, "is not a host and a whole number of slots. Write it as: NAME slots=N"
        seen.add(line)


def _has_extra_columns(lines: Iterable[str]) -> bool:
    """Return whether each line is a host of one numbered series, and then cells of other kinds."""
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
