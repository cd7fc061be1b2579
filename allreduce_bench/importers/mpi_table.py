"""A table of OSU or the Intel MPI Benchmarks: a header, then a row of numbers for each size."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from allreduce_bench.importers.common import (
    NO_BYTES,
    NUMBER,
    is_number,
    is_whole,
    unreadable,
)
from allreduce_bench.importers.lines import plain

DTYPES = {
    "MPI_BYTE": "uint8",
    "MPI_CHAR": "int8",
    "MPI_INT": "int32",
    "MPI_FLOAT": "float32",
    "MPI_DOUBLE": "float64",
    "MPIX_C_FLOAT16": "float16",
    "MPIX_C_BF16": "bfloat16",
}
_LOOKS_LIKE_A_ROW = re.compile(
    rf"^{NUMBER}(?: [\d.-]| nan| inf|$)|^\d+ (?:\d+ )?(?:time-out|out-of-mem|int-overflow)"
    r"|(?<!\S)\d+ \d+\.\d\d(?: [\d.]+| Pass| Fail)*$"
)
_TWO_DECIMALS = re.compile(r"\d+\.\d\d+")


@dataclass
class Table:
    """Takes the lines under a header. `size` and `time` are the columns that every row needs."""

    columns: Sequence[str]
    prefix: str = ""  # what a launcher that we do not know put before each line
    sizes_rise: bool = True
    rows: list[dict[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _largest: int = -1
    _has_restarted: bool = False

    def take(self, raw: str, is_ended: bool) -> None:
        line = plain(raw).removeprefix(self.prefix).strip()
        if not _LOOKS_LIKE_A_ROW.search(line):
            return
        # A spreadsheet or a typist drops last zeros. In padded columns, fewer digits mean a cut.
        is_padded = re.search("^ |  ", raw) and not re.search(r"\d\"?[,;\t]", raw)
        may_be_short = is_ended and not is_padded and not line.endswith(".")
        row = dict(zip(self.columns, line.split(), strict=False))
        if problem := self._problem(line.split(), row, may_be_short) or self._out_of_order(row):
            self.warnings.append(unreadable(line, problem))
        elif row.get("size") == "0":
            self.warnings.append(NO_BYTES)
        elif not float(row["time"]):
            self.warnings.append(unreadable(line, "its time is printed as 0"))
        else:
            if not is_ended and self.columns[-1] == "steps":
                del row["steps"]  # it may have lost digits
            self.rows.append(row)

    def _problem(self, cells: Sequence[str], row: dict[str, str], may_be_short: bool) -> str | None:
        if re.search("time-out|out-of-mem|int-overflow", " ".join(cells)):
            return "the tool gave up on that size"
        if "time" not in self.columns:
            return "the table's header is missing or unknown"
        if len(cells) != len(self.columns):
            return f"it has {len(cells)} cells, not {len(self.columns)}"
        whole = (row.get(name, "1") for name in ("size", "steps", "group"))
        if not (is_number(row["time"]) and all(map(is_whole, whole))):
            return "its size, time or count is not a number"
        if self.columns[-1] == "time" and not (may_be_short or _TWO_DECIMALS.fullmatch(cells[-1])):
            return "its time is cut short"
        if row.get("validation", "Pass") not in ("Pass", "Fail"):
            return "its validation is neither Pass nor Fail"
        return None

    def _out_of_order(self, row: dict[str, str]) -> str | None:
        """Rows that follow a lost title must not pass for more of this test."""
        if not self.sizes_rise:
            return None
        size = int(row.get("size", 0))
        self._has_restarted = self._has_restarted or size < self._largest
        if self._has_restarted or (size == self._largest and "group" not in row):
            return "its size repeats or starts again, with no title above it"
        self._largest = size
        return None
