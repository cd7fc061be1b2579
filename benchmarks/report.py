"""Tables, and ratios held against targets: printed, saved as CSV, and put into the manual."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from allreduce_bench.results.console import format_table, number

HERE = Path(__file__).resolve().parent
PUBLISHED = HERE / "peers.csv"
PAGES = [*(HERE.parent / "docs").glob("*.md"), HERE / "README.md"]
# A target has no `column`. A table's cell has no `least` or `most`, and `heading` heads its rows.
COLUMNS = ("section", "processor", "rounds", "heading", "row", "column", "value", "least", "most")
Figure = dict[str, str]


class Report:
    """Of one section."""

    def __init__(self, section: str, processor: str, rounds: int, is_quick: bool) -> None:
        self.is_quick = is_quick
        self.figures: list[Figure] = []
        self._blank = dict.fromkeys(COLUMNS, "")
        self._blank |= {"section": section, "processor": processor, "rounds": str(rounds)}

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
        shown = []
        for name, *values in rows:
            shown.append([name, *map(number, values)])
            for column, value in zip(header[1:], values, strict=True):
                cell = {"heading": header[0], "row": name, "column": column}
                self.figures.append(self._blank | cell | {"value": _saved(value)})
        print("", *format_table(header, shown), "", sep="\n")

    def hold(self, what: str, found: float, least: float = 0, most: float = math.inf) -> None:
        target = self._blank | {
            "row": what,
            "value": _saved(found),
            "least": str(least),
            "most": str(most),
        }
        self.figures.append(target)
        verdict = "MISSED" if is_missed(target) else "met   "
        print(f"{verdict} {what}: {found:.3f} (target {_wanted(target)})", flush=True)


def is_missed(figure: Figure) -> bool:
    return not figure["column"] and not (
        float(figure["least"]) <= float(figure["value"]) <= float(figure["most"])
    )


def read(path: Path) -> list[Figure]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def save(path: Path, figures: Iterable[Figure]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(figures)


def publish(figures: list[Figure], order: Sequence[str]) -> None:
    """Put these in place of their sections' published figures, and make the tables anew."""
    sections = {figure["section"] for figure in figures}
    kept = [figure for figure in read(PUBLISHED) if figure["section"] not in sections]
    published = sorted(kept + figures, key=lambda figure: order.index(figure["section"]))
    save(PUBLISHED, published)
    for page in PAGES:
        page.write_text(with_tables(page.read_text("utf-8"), published), "utf-8")


def with_tables(page: str, figures: list[Figure]) -> str:
    """A table follows each `<!-- peers: NAME -->`: a section's, `targets` or `machines`."""
    special = {"targets": _targets, "machines": _machines}

    def table(marker: re.Match[str]) -> str:
        own = [figure for figure in figures if figure["section"] == marker[1]]
        return f"<!-- peers: {marker[1]} -->\n" + (
            special[marker[1]](figures) if marker[1] in special else _cells(own)
        )

    return re.sub(r"<!-- peers: (\w+) -->\n(?:\|.*\n)*", table, page)


def _cells(figures: list[Figure]) -> str:
    cells = [figure for figure in figures if figure["column"]]
    if not cells:
        return ""
    header = [cells[0]["heading"], *dict.fromkeys(cell["column"] for cell in cells)]
    rows = [
        [name, *(_shown(cell["value"]) for cell in row)]
        for name, row in groupby(cells, lambda cell: cell["row"])
    ]
    return _markdown(header, ["---", *["--:"] * len(header[1:])], rows)


def _targets(figures: list[Figure]) -> str:
    rows, last = [], None
    for target in (figure for figure in figures if not figure["column"]):
        found, section = _shown(target["value"]), target["section"]
        if is_missed(target):
            if not is_missed(target | {"value": found.replace(",", "")}):
                found = target["value"]  # Rounded, it would look met.
            found = f"**{found}, missed**"
        rows.append(
            [f"`{section}`" if section != last else "", target["row"], found, _wanted(target)]
        )
        last = section
    return _markdown(
        ["Section", "Figure", "Measured", "Target"], ["---", "---", "--:", "---"], rows
    )


def _machines(figures: list[Figure]) -> str:
    sections: dict[tuple[str, str], dict[str, None]] = {}
    for figure in figures:
        sections.setdefault((figure["processor"], figure["rounds"]), {})[
            f"`{figure['section']}`"
        ] = None
    rows = [[", ".join(names), *machine] for machine, names in sections.items()]
    return _markdown(["Sections", "Processor", "Rounds"], ["---", "---", "--:"], rows)


def _markdown(
    header: Sequence[str], alignments: Sequence[str], rows: Iterable[Sequence[str]]
) -> str:
    first, *rest = (f"| {' | '.join(row)} |\n" for row in (header, *rows))
    return "".join([first, f"|{'|'.join(alignments)}|\n", *rest])


def _wanted(target: Figure) -> str:
    least, most = float(target["least"]), float(target["most"])
    if most == math.inf:
        return f"{least:g} or more"
    return f"{least:g} to {most:g}" if least else f"{most:g} or less"


def _saved(value: float | None) -> str:
    return "" if value is None else f"{value:.7g}"


def _shown(value: str) -> str:
    """To three digits."""
    return value and f"{float(f'{float(value):.3g}'):,.7g}"
