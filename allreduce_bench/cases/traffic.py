"""How much each rank sends to each other in an alltoallv: by a skew, or by a matrix."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np

from allreduce_bench.cases.collectives import CHUNK_ALIGNMENT_BYTES
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from allreduce_bench.text import read_lines
from allreduce_bench.units import MIB, counted

_MAX_FILE_BYTES = 64 * MIB
_MAX_ENTRY_BYTES = 1 << 44
_MIN_ROUNDED_BYTES = 10 * CHUNK_ALIGNMENT_BYTES
_FORM = "Give a line for each rank, with the bytes that it sends to each rank"


@dataclass(frozen=True)
class Skew:
    """Every rank sends `ratio` times as much to rank 0 as to each of the others."""

    ratio: float = 1.0

    def matrix(self, size_bytes: int, ranks: int) -> Array:
        """Return the bytes by [sender, receiver], if each rank sends `size_bytes` in all."""
        row = np.array(self.shares(size_bytes // CHUNK_ALIGNMENT_BYTES, ranks))
        return np.broadcast_to(CHUNK_ALIGNMENT_BYTES * row, (ranks, ranks))

    def shares(self, total: int, ranks: int) -> list[int]:
        """Divide a count among the ranks. The shares of all but rank 0 differ by 1 at most."""
        first = round(total * self.ratio / (self.ratio + ranks - 1))
        each, left = divmod(total - first, max(1, ranks - 1))
        return [first, *(each + (other < left) for other in range(ranks - 1))]

    def smallest_bytes(self, ranks: int) -> float:
        """Return the size from which rounding changes the ratio by no more than a tenth."""
        if self.ratio == 1 or ranks == 1:
            return 0
        return _MIN_ROUNDED_BYTES * (self.ratio + ranks - 1) / min(self.ratio, ranks - 1)


@dataclass(frozen=True)
class TrafficMatrix:
    """The bytes by [sender, receiver]. Two matrices with the same digest are equal."""

    digest: str
    entries: Array = field(compare=False, repr=False)

    @classmethod
    def of(cls, entries: Array) -> "TrafficMatrix":
        entries = np.ascontiguousarray(entries, np.int64)
        return cls(sha256(entries.data).hexdigest()[:12], entries)

    @property
    def size_bytes(self) -> int:
        """The most that any rank sends."""
        return int(self.entries.sum(axis=1).max())

    def matrix(self, size_bytes: int, ranks: int) -> Array:
        """Return the entries, scaled if need be so that no rank sends more than `size_bytes`."""
        if size_bytes == self.size_bytes:
            return self.entries
        units = self.entries * (size_bytes / self.size_bytes) // CHUNK_ALIGNMENT_BYTES
        return np.asarray(units * CHUNK_ALIGNMENT_BYTES, np.int64)

    def smallest_bytes(self, ranks: int) -> float:
        """Return the size from which rounding takes under a tenth of the busiest rank's bytes."""
        scale = self.size_bytes / busiest_rank(self.entries).size_bytes
        return _MIN_ROUNDED_BYTES * (len(self.entries) - 1) * scale


Traffic = Skew | TrafficMatrix


class Busiest(NamedTuple):
    """The rank that sends most to the other ranks, or that receives most from them."""

    rank: int
    verb: str  # `sends` or `receives`
    size_bytes: int  # without its own chunk, which crosses no link
    own_bytes: int
    is_tied: bool  # Another rank sends, or receives, as much.


def busiest_rank(matrix: Array) -> Busiest:
    """Return the busiest rank. Of several, it is the one that also copies most to itself."""
    own = matrix.diagonal()
    totals = np.stack([matrix.sum(axis=0) - own, matrix.sum(axis=1) - own])
    is_busiest = totals == totals.max()
    side, rank = divmod(int(np.where(is_busiest, own, -1).argmax()), len(matrix))
    verb, is_tied = ("receives", "sends")[side], bool(is_busiest[side].sum() > 1)
    return Busiest(rank, verb, int(totals.max()), int(own[rank]), is_tied)


def read_traffic(path: Path, ranks: int) -> TrafficMatrix:
    """Read a square matrix of bytes, whose cells are parted by spaces, commas or semicolons."""
    rows, last, job = list[list[int]](), 0, f"for {counted(ranks, 'rank')}"
    for last, cells in _cells_by_line(path):
        place = f"{path}, line {last}"
        if len(rows) == ranks:
            raise BadInput(f"{place} is one row too many {job}. {_FORM}")
        rows.append([_parse_entry(cell, place) for cell in cells])
        if len(cells) != ranks:
            raise BadInput(f"{place} has {counted(len(cells), 'count')}, {job}. {_FORM}")
    if len(rows) < ranks:
        found = f"ends at line {last}, with {counted(len(rows), 'row')} {job}"
        raise BadInput(f"{path} {found if rows else 'has no counts'}. {_FORM}")
    matrix = TrafficMatrix.of(np.array(rows))
    if not busiest_rank(matrix.entries).size_bytes:
        raise BadInput(f"in {path}, no rank sends anything to another. {_FORM}")
    return matrix


def _cells_by_line(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each line that is neither empty nor a comment."""
    for number, raw in enumerate(read_lines(path, _MAX_FILE_BYTES), 1):
        line = raw.partition("#")[0].strip()
        # In `1,000 2,000` or `1,5;2` the commas are inside the numbers, and must not part them.
        has_words = re.search(r"[^,;\s]\s+[^,;\s]", line)
        delimiter = next((mark for mark in ";\t" if mark in line), " " if has_words else ",")
        cells = [
            cell.strip()
            for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        ]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _parse_entry(cell: str, place: str) -> int:
    if cell.isdecimal() and len(cell) < 13:
        return int(cell)
    try:
        value = Decimal(cell)
    except InvalidOperation:
        value = Decimal("nan")
    if not value.is_finite():
        problem = "is not a number"
    elif re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell):
        problem = "could have a decimal or a thousands mark"
    elif value < 0 or value > _MAX_ENTRY_BYTES:
        problem = "is negative" if value < 0 else "is too large"
    elif value != value.to_integral_value():
        problem = "is not a whole number"
    else:
        return int(value)
    raise BadInput(
        f"{place}: {cell[:40]!r} {problem}. Give plain counts of bytes, with no headings"
    )
