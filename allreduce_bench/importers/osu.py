"""Importing the blocking collectives of the OSU micro-benchmarks, on MPI, NCCL or RCCL."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from allreduce_bench.cases.collectives import BARRIER, COLLECTIVES
from allreduce_bench.errors import BadInput
from allreduce_bench.importers.command_lines import LoggedCommand, join_continued, parse_command
from allreduce_bench.importers.common import GivenFacts, ImportedRun, UnusableRun, cut_short_warning
from allreduce_bench.importers.lines import START_OF_OUTPUT, is_whole, normalize
from allreduce_bench.importers.mpi_table import COLLECTIVE_OF_CALL, DTYPES, MpiTable, mpi_row
from allreduce_bench.results.rows import CollectiveRow

_PROGRAM = re.compile(r"osu_\w+")
_TITLE = re.compile(r"\bOSU (?P<library>[A-Za-z_+]+)(?P<device>-\w+)? (?P<test>.{1,80}?) Test\b")
_HEADER = re.compile(r"\bSize (?:(?:Avg )?Latency|Bandwidth|MB/s|Overall)|\bAvg Latency")
_COLUMN = re.compile(r"Transmit Size|Size|Iterations|Validation|Errors|[^ (][^(]{0,30}\(\S*\)|\S+")
_COLUMNS = {"avglatency(us)": "time", "latency(us)": "time", "iterations": "steps"}
_DATATYPE = re.compile(r"\bDatatype: (MPI\w+)")
_ALL_DATATYPES = ("MPI_CHAR", "MPI_INT", "MPI_FLOAT")  # in the order that `-T all` runs them
_FAILURE = re.compile(r"MPI_ABORT|BAD TERMINATION|exited on signal|VALIDATION ERROR")
_CALL_OF_TITLE = {f"{call.capitalize()} Latency": call for call in COLLECTIVE_OF_CALL}
_CALL_OF_TITLE["Broadcast Latency"] = "bcast"
_CALL_OF_TITLE["All-to-All Personalized Exchange Latency"] = "alltoall"
_CALL_OF_TITLE["All-to-Allv Personalized Exchange Latency"] = "alltoallv"


@dataclass
class _OsuRun:
    """The output of one OSU program, collected line by line."""

    command: LoggedCommand | None = None
    title: re.Match[str] | None = None
    lines: list[str] = field(default_factory=list)
    tables: dict[str | None, MpiTable] = field(default_factory=dict)  # by datatype
    datatype: str | None = None
    header: re.Match[str] | None = None

    def add_line(self, raw: str, has_line_end: bool) -> None:
        line = normalize(raw)
        self.lines.append(line)
        if match := _DATATYPE.search(line):
            self.datatype = match[1]
        elif header := _HEADER.search(line):
            self.tables[self.datatype], self.header = _empty_table(header), header
        elif self.title or self.command or self.datatype or self.header:
            if self.datatype not in self.tables:  # some versions print the header above the type
                self.tables[self.datatype] = _empty_table(self.header)
            self.tables[self.datatype].add_line(raw, has_line_end)

    def is_next_test(self, line: str) -> bool:
        """Return whether the line starts another test, whose title is missing."""
        if not self.has_rows(self.datatype):
            return False
        if datatype := _DATATYPE.search(line):
            runs_all = not self.command or self.command.option("-T", "--type") == "all"
            following = dict(pairwise(_ALL_DATATYPES)).get(self.datatype or "")
            return not (runs_all and datatype[1] == following)
        return bool(_HEADER.search(line))

    def has_rows(self, datatype: str | None) -> bool:
        return datatype in self.tables and bool(self.tables[datatype].rows)

    def has_output(self) -> bool:
        """Return whether the program printed a title, a header, a row or a failure."""
        has_failed = self.command and any(map(_FAILURE.search, self.lines))
        has_rows = any(map(self.has_rows, self.tables))
        return bool(self.title or self.header or has_rows or has_failed)


def read(lines: Sequence[str], given: GivenFacts) -> Iterator[ImportedRun]:
    """Yield the run of every OSU program in the log."""
    runs = _split_runs(list(join_continued(lines)))
    has_titles = any(run.title for run in runs)
    for run in runs:
        if has_titles and not (run.title or run.command):
            yield ImportedRun([], "a table has lost its title, `# OSU ... Test`. Restore it")
        else:
            yield ImportedRun.attempt(_read_run, run, given)


def _split_runs(lines: Sequence[str]) -> list[_OsuRun]:
    runs = [_OsuRun()]
    for number, raw in enumerate(lines, 1):
        line, run = normalize(raw), runs[-1]
        if title := _TITLE.search(line):
            if run.lines != [line]:  # Otherwise the same title was printed twice.
                command = None if run.has_output() else run.command
                runs.append(_OsuRun(command, title, [line]))
        elif command := parse_command(line, _PROGRAM):
            runs.append(_OsuRun(command))
        elif START_OF_OUTPUT.search(line):
            runs.append(_OsuRun())
        else:
            if run.is_next_test(line):
                runs.append(_OsuRun())
            runs[-1].add_line(raw, has_line_end=number < len(lines))
    return [run for run in runs if run.has_output()]


def _empty_table(header: re.Match[str] | None) -> MpiTable:
    """Return a table with the header's columns, or with size and time if there is no header."""
    if not header:
        return MpiTable(("size", "time"))
    cells = _COLUMN.findall(header.string[header.start() :])
    names = (name.replace(" ", "").lower() for name in cells)
    return MpiTable([_COLUMNS.get(name, name) for name in names])


def _test_name(command: LoggedCommand) -> str:
    """Return the program's name without its prefix, such as `bcast` for `osu_nccl_bcast`."""
    return re.sub(r"^osu_(?:[nrx]ccl_)?", "", command.program)


def _read_run(run: _OsuRun, given: GivenFacts) -> ImportedRun:
    """Work out the run's collective and ranks, and convert its tables to rows."""
    title, command = run.title, run.command
    if title:
        program = _CALL_OF_TITLE.get(title["test"])
        if not program or title["library"] not in ("MPI", "NCCL", "RCCL"):
            return ImportedRun.unsupported(title[0] + (f" ({command.program})" if command else ""))
        if command and _test_name(command) != program:
            command = None  # It belongs to a test that printed nothing.
    else:
        program = _test_name(command) if command else None
        if command and program not in COLLECTIVE_OF_CALL:
            return ImportedRun.unsupported(command.program)
    UnusableRun.raise_on_match(run.lines, _FAILURE)
    warnings = [warning for table in run.tables.values() for warning in table.warnings]
    found = [(datatype, row) for datatype, table in run.tables.items() for row in table.rows]
    if not found:
        return ImportedRun.from_rows([], warnings)
    if warnings and not run.header:
        raise UnusableRun("its table has more than sizes and times, and no header. Restore it")
    if "transmitsize" in found[0][1]:
        raise UnusableRun("it sends a derived datatype (-D), so Size is not what moved. Drop -D")
    named = COLLECTIVE_OF_CALL[program] if program else None
    name = given.resolve_collective(named)
    if any((name == BARRIER.name) == ("size" in row) for _, row in found):
        if not named:
            raise BadInput("only a barrier's table has no sizes. Check --collective")
        raise UnusableRun(f"its table is not that of {name}. Restore the table's header")
    ranks = given.resolve_ranks(command.processes if command else None)
    largest = (command.option("-m", "--message-size") or "").rpartition(":")[2] if command else ""
    if is_whole(largest) and 0 < 2 * int(found[-1][1].get("size", 0)) <= int(largest):
        warnings.append(cut_short_warning(f"osu_{program}", f"its last size, {largest}"))
    rows = [_to_row(name, ranks, datatype, cells) for datatype, cells in found]
    for row in rows:
        _set_backend_and_device(row, title, command)
        if program == "reduce_scatter_block":
            row.parameters = "call=MPI_Reduce_scatter_block"
        if command and {"-l", "--in-place"} & set(command.arguments):
            row.in_place = True
    return ImportedRun.from_rows(rows, warnings)


def _to_row(name: str, ranks: int, datatype: str | None, cells: dict[str, str]) -> CollectiveRow:
    # Where chunks are not reduced, OSU's size is what one rank sends to one other.
    is_size_per_rank = COLLECTIVES[name].has_chunks and not COLLECTIVES[name].reduces
    check = cells.get("validation") or cells.get("errors")
    status = "unchecked" if check is None else "ok" if check in ("Pass", "0") else "wrong"
    row = mpi_row("osu", name, ranks, status, cells, is_size_per_rank)
    row.dtype = DTYPES.get(datatype, datatype.lower()) if datatype and "size" in cells else None
    return row


def _set_backend_and_device(
    row: CollectiveRow, title: re.Match[str] | None, command: LoggedCommand | None
) -> None:
    if title:
        row.backend, on_gpu = title["library"].lower(), bool(title["device"])
    else:
        on_gpu = bool(command and command.option("-d", "--accelerator"))
        if command and "ccl_" in command.program:
            row.backend = "rccl" if command.option("-d", "--accelerator") == "rocm" else "nccl"
    row.device = "gpu" if on_gpu or row.backend != "mpi" else "cpu"
    if row.backend != "mpi" and not row.dtype:  # These tests print no dtype, as it is fixed.
        row.dtype = "float32" if row.op else "int8"
