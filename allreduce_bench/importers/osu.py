"""The blocking collective tests of the OSU micro-benchmarks, on MPI, NCCL or RCCL."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from allreduce_bench.cases.collectives import BARRIER, COLLECTIVES
from allreduce_bench.errors import BadInput
from allreduce_bench.importers.commands import Command, joined, parse_command
from allreduce_bench.importers.common import (
    Given,
    ImportedRun,
    Unusable,
    cut_short,
    is_whole,
    not_ours,
    refuse_if_failed,
    set_mean_time,
    settle,
    settled_ranks,
    with_rows,
)
from allreduce_bench.importers.lines import OPENING, plain
from allreduce_bench.importers.mpi_table import DTYPES, Table
from allreduce_bench.results.rows import CollectiveRow

_PROGRAM = re.compile(r"osu_\w+")
_TITLE = re.compile(r"\bOSU (?P<library>[A-Za-z_+]+)(?P<device>-\w+)? (?P<test>.{1,80}?) Test\b")
_HEADER = re.compile(r"\bSize (?:(?:Avg )?Latency|Bandwidth|MB/s|Overall)|\bAvg Latency")
_COLUMN = re.compile(r"Transmit Size|Size|Iterations|Validation|Errors|[^ (][^(]{0,30}\(\S*\)|\S+")
_COLUMNS = {"avglatency(us)": "time", "latency(us)": "time", "iterations": "steps"}
_DATATYPE = re.compile(r"\bDatatype: (MPI\w+)")
_ALL_DATATYPES = ("MPI_CHAR", "MPI_INT", "MPI_FLOAT")  # in the order that `-T all` runs them
_FAILURE = re.compile(r"MPI_ABORT|BAD TERMINATION|exited on signal|VALIDATION ERROR")
# By title: the end of the program's name, and our collective.
_TESTS = {
    "Allreduce Latency": ("allreduce", "allreduce"),
    "Broadcast Latency": ("bcast", "broadcast"),
    "Reduce Latency": ("reduce", "reduce"),
    "Allgather Latency": ("allgather", "allgather"),
    "Reduce_scatter Latency": ("reduce_scatter", "reduce_scatter"),
    "Reduce_scatter_block Latency": ("reduce_scatter_block", "reduce_scatter"),
    "All-to-All Personalized Exchange Latency": ("alltoall", "alltoall"),
    "Gather Latency": ("gather", "gather"),
    "Scatter Latency": ("scatter", "scatter"),
    "Barrier Latency": ("barrier", "barrier"),
}
_BY_PROGRAM = dict(_TESTS.values())


@dataclass
class _Run:
    command: Command | None = None
    title: re.Match[str] | None = None
    lines: list[str] = field(default_factory=list)
    tables: dict[str | None, Table] = field(default_factory=dict)  # by datatype
    datatype: str | None = None
    header: re.Match[str] | None = None

    def take(self, raw: str, is_ended: bool) -> None:
        line = plain(raw)
        self.lines.append(line)
        if match := _DATATYPE.search(line):
            self.datatype = match[1]
        elif header := _HEADER.search(line):
            self.tables[self.datatype], self.header = _table(header), header
        elif self.title or self.command or self.datatype or self.header:
            if self.datatype not in self.tables:  # some versions print the header above the type
                self.tables[self.datatype] = _table(self.header)
            self.tables[self.datatype].take(raw, is_ended)

    def ends_before(self, line: str) -> bool:
        """Whether the line opens another test, whose title is missing."""
        if not self.has_rows(self.datatype):
            return False
        if datatype := _DATATYPE.search(line):
            runs_all = not self.command or self.command.option("-T", "--type") == "all"
            following = dict(pairwise(_ALL_DATATYPES)).get(self.datatype or "")
            return not (runs_all and datatype[1] == following)
        return bool(_HEADER.search(line))

    def has_rows(self, datatype: str | None) -> bool:
        return datatype in self.tables and bool(self.tables[datatype].rows)

    def has_begun(self) -> bool:
        has_failed = self.command and any(map(_FAILURE.search, self.lines))
        has_rows = any(map(self.has_rows, self.tables))
        return bool(self.title or self.header or has_rows or has_failed)


def read(lines: Sequence[str], given: Given) -> Iterator[ImportedRun]:
    runs = _runs(list(joined(lines)))
    has_titles = any(run.title for run in runs)
    for run in runs:
        try:
            if has_titles and not (run.title or run.command):
                raise Unusable("a table has lost its title, `# OSU ... Test`. Restore it")
            yield _read_run(run, given)
        except Unusable as error:
            yield ImportedRun([], str(error))


def _runs(lines: Sequence[str]) -> list[_Run]:
    runs = [_Run()]
    for number, raw in enumerate(lines, 1):
        line, run = plain(raw), runs[-1]
        if title := _TITLE.search(line):
            if run.lines != [line]:  # else it is only doubled
                command = None if run.has_begun() else run.command
                runs.append(_Run(command, title, [line]))
        elif command := parse_command(line, _PROGRAM):
            runs.append(_Run(command))
        elif OPENING.search(line):
            runs.append(_Run())
        else:
            if run.ends_before(line):
                runs.append(_Run())
            runs[-1].take(raw, is_ended=number < len(lines))
    return [run for run in runs if run.has_begun()]


def _table(header: re.Match[str] | None) -> Table:
    if not header:
        return Table(("size", "time"))
    line, start = header.string, header.start()
    names = (name.replace(" ", "").lower() for name in _COLUMN.findall(line[start:]))
    return Table([_COLUMNS.get(name, name) for name in names], line[:start].strip("# "))


def _program_of(command: Command) -> str:
    return re.sub(r"^osu_(?:[nrx]ccl_)?", "", command.program)


def _read_run(run: _Run, given: Given) -> ImportedRun:
    title, command = run.title, run.command
    if title:
        if title["test"] not in _TESTS or title["library"] not in ("MPI", "NCCL", "RCCL"):
            return not_ours(f"{title[0]} ({command.program})" if command else title[0])
        program: str | None = _TESTS[title["test"]][0]
        if command and _program_of(command) != program:
            command = None  # it is of a test that printed nothing
    else:
        program = _program_of(command) if command else None
        if command and program not in _BY_PROGRAM:
            return not_ours(command.program)
    refuse_if_failed(run.lines, _FAILURE)
    warnings = [warning for table in run.tables.values() for warning in table.warnings]
    found = [(datatype, row) for datatype, table in run.tables.items() for row in table.rows]
    if not found:
        return with_rows([], warnings)
    if warnings and not run.header:
        raise Unusable("its table has more than sizes and times, and no header. Restore it")
    if "transmitsize" in found[0][1]:
        raise Unusable("it sends a derived datatype (-D), so Size is not what moved. Drop -D")
    named = _BY_PROGRAM[program] if program else None
    settle("the collective", "--collective", named, given.collective)
    name = named or given.collective or ""
    if any((name == BARRIER.name) == ("size" in row) for _, row in found):
        if not named:
            raise BadInput("only a barrier's table has no sizes. Check --collective")
        raise Unusable(f"its table is not that of {name}. Restore the table's header")
    ranks = settled_ranks(command.processes if command else None, given)
    largest = (command.option("-m", "--message-size") or "").rpartition(":")[2] if command else ""
    if is_whole(largest) and 0 < 2 * int(found[-1][1].get("size", 0)) <= int(largest):
        warnings.append(cut_short(f"osu_{program}", f"its last size, {largest}"))
    rows = [_row(name, ranks, datatype, cells) for datatype, cells in found]
    for row in rows:
        _set_library(row, title, command)
        if program == "reduce_scatter_block":
            row.parameters = "call=MPI_Reduce_scatter_block"
        if command and {"-l", "--in-place"} & set(command.arguments):
            row.in_place = True
    return with_rows(rows, warnings)


def _row(name: str, ranks: int, datatype: str | None, cells: dict[str, str]) -> CollectiveRow:
    collective = COLLECTIVES[name]
    # OSU's size for these is what one rank sends to one other.
    chunks = ranks if collective.has_chunks and not collective.reduces else 1
    check = cells.get("validation") or cells.get("errors")
    row = CollectiveRow(
        run_id="",
        source="osu",
        backend="mpi",
        np=ranks,
        fusion="none",
        status="unchecked" if check is None else "ok" if check in ("Pass", "0") else "wrong",
        collective=name,
        tensors=1 if collective.moves_data else None,
        size_bytes=int(cells.get("size", 0)) * chunks,
        dtype=DTYPES.get(datatype, datatype.lower()) if datatype and "size" in cells else None,
        op="sum" if collective.reduces else None,
        timing="isolated",
        loop="native",
        steps=int(cells.get("steps", 0)) or None,
    )
    set_mean_time(row, float(cells["time"]))
    return row


def _set_library(row: CollectiveRow, title: re.Match[str] | None, command: Command | None) -> None:
    if title:
        row.backend, on_gpu = title["library"].lower(), bool(title["device"])
    else:
        on_gpu = bool(command and command.option("-d", "--accelerator"))
        if command and "ccl_" in command.program:
            row.backend = "rccl" if command.option("-d", "--accelerator") == "rocm" else "nccl"
    row.device = "gpu" if on_gpu or row.backend != "mpi" else "cpu"
    if row.backend != "mpi" and not row.dtype:  # these tests print none, and have one each
        row.dtype = "float32" if row.op else "int8"
