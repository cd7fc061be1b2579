"""A table of OSU or the Intel MPI Benchmarks: a header, then a row of numbers for each size."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.importers.common import NO_BYTES, bad_row_warning
from allreduce_bench.importers.lines import NUMBER, is_number, is_whole, normalize
from allreduce_bench.results.formulas import set_mean_time
from allreduce_bench.results.rows import CollectiveRow

# Our collective for each MPI call, by its name in lower case without `MPI_`.
COLLECTIVE_OF_CALL = {name: name for name in COLLECTIVES if name != "broadcast"}
COLLECTIVE_OF_CALL |= {"bcast": "broadcast", "reduce_scatter_block": "reduce_scatter"}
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


@dataclass
class MpiTable:
    """The rows under one header, as cells by column. Every row needs a `time`."""

    columns: Sequence[str]
    sizes_rise: bool = True
    rows: list[dict[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _largest_size: int = -1
    _has_restarted: bool = False

    def add_line(self, raw: str, has_line_end: bool) -> None:
        """Add the line if it is a valid row, and warn if it only looks like one."""
        line = normalize(raw)
        if not _LOOKS_LIKE_A_ROW.search(line):
            return
        # A spreadsheet drops trailing zeros. In padded columns, fewer digits mean a cut line.
        is_padded = re.search("^ |  ", raw) and not re.search(r"\d\"?[,;\t]", raw)
        may_lack_zeros = has_line_end and not is_padded and not line.endswith(".")
        row = dict(zip(self.columns, line.split(), strict=False))
        if problem := self._row_problem(line, row, may_lack_zeros) or self._order_problem(row):
            self.warnings.append(bad_row_warning(line, problem))
        elif row.get("size") == "0":
            self.warnings.append(NO_BYTES)
        elif not float(row["time"]):
            self.warnings.append(bad_row_warning(line, "its time is printed as 0"))
        else:
            if not has_line_end and self.columns[-1] == "steps":
                del row["steps"]  # it may have lost digits
            self.rows.append(row)

    def _row_problem(self, line: str, row: dict[str, str], may_lack_zeros: bool) -> str | None:
        """Return why the row cannot be read, or None if it can."""
        cells = line.split()
        if re.search("time-out|out-of-mem|int-overflow", line):
            return "the tool gave up on that size"
        if "time" not in self.columns:
            return "the table's header is missing or unknown"
        if len(cells) != len(self.columns):
            return f"it has {len(cells)} cells, not {len(self.columns)}"
        whole = (row.get(name, "1") for name in ("size", "steps", "group"))
        if not (is_number(row["time"]) and all(map(is_whole, whole))):
            return "its size, time or count is not a number"
        has_all_digits = may_lack_zeros or re.fullmatch(r"\d+\.\d\d+", cells[-1])
        if self.columns[-1] == "time" and not has_all_digits:
            return "its time is cut short"
        if row.get("validation", "Pass") not in ("Pass", "Fail"):
            return "its validation is neither Pass nor Fail"
        return None

    def _order_problem(self, row: dict[str, str]) -> str | None:
        """Return a problem if the sizes stop rising, as in a later test that lost its title."""
        if not self.sizes_rise:
            return None
        size = int(row.get("size", 0))
        self._has_restarted = self._has_restarted or size < self._largest_size
        if self._has_restarted or (size == self._largest_size and "group" not in row):
            return "its size repeats or starts again, with no title above it"
        self._largest_size = size
        return None


def mpi_row(
    source: str, name: str, ranks: int, status: str, cells: dict[str, str], is_size_per_rank: bool
) -> CollectiveRow:
    """Convert a table's row for the collective `name`, with the columns that both tools share."""
    row = CollectiveRow(
        run_id="",
        source=source,
        backend="mpi",
        np=ranks,
        fusion="none",
        status=status,
        collective=name,
        tensors=1 if COLLECTIVES[name].moves_data else None,
        size_bytes=int(cells.get("size", 0)) * (ranks if is_size_per_rank else 1),
        op="sum" if COLLECTIVES[name].reduces else None,
        skew=1.0 if name == "alltoallv" else None,
        timing="isolated",
        loop="native",
        steps=int(cells.get("steps", 0)) or None,
    )
    set_mean_time(row, float(cells["time"]))
    return row
