"""Finding a table's header, in a file that a spreadsheet may have saved."""

import re
from collections.abc import Iterable, Set

SEARCHED_LINES = 100


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def is_header(row: Iterable[str], columns: Set[str]) -> bool:
    return columns <= set(map(column_name, row))


def find_header(text: str, columns: Set[str]) -> tuple[int, str] | None:
    """The index of the first line that names all of `columns`, and its delimiter."""
    for index, line in enumerate(text.split("\n", SEARCHED_LINES)[:SEARCHED_LINES]):
        for delimiter in ",;\t|":
            if is_header(line.replace('"', "").split(delimiter), columns):
                return index, delimiter
    return None
