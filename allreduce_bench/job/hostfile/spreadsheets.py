"""Hostfiles that were saved as CSV: quotes, empty cells, a column of slots, a row of headings."""

import re
from collections.abc import Sequence

from allreduce_bench.errors import BadInput

_CELL = re.compile(r'(?:"[^"]*"|\[[^\[\]]*\]|[^,;])+')
# No leading zero, since gpu01,02 means two hosts.
_SETTING = re.compile(r"0|-?[1-9]\d*(\.\d+)?|[\w-]+ ?=.*")
_HEADINGS = re.compile(
    r"(?:(?:host|node)(?:[ _]?name)?s?|name|(?:ip[ _])?address|(?:server|machine|ip)(?=[ ,;]))"
    r"(?:[ ,;]+(?P<others>[^\d=:]+))?",
    re.IGNORECASE,
)
_SLOTS = re.compile(r"(slot|cpu|core|gpu|rank|count|proc|task)s?|processes|np|ppn", re.IGNORECASE)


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
    headings = _HEADINGS.fullmatch(lines[0]) if len(lines) > 1 else None
    if not headings or lines[0] in lines[1:]:  # a host of that name, with a line for each slot
        return False
    if headings["others"] and not _SLOTS.fullmatch(headings["others"]):
        raise BadInput(
            f"the columns {lines[0][:80]!r} are not a host and its slots. Keep only those two"
        )
    return True
