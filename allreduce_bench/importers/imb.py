"""Importing the blocking collectives of the Intel MPI Benchmarks, IMB-MPI1."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.importers.command_lines import option
from allreduce_bench.importers.common import GivenFacts, ImportedRun, UnusableRun, cut_short_warning
from allreduce_bench.importers.lines import (
    START_OF_OUTPUT,
    WHOLE,
    first_match,
    is_number,
    normalize,
    split_before,
)
from allreduce_bench.importers.mpi_table import COLLECTIVE_OF_CALL, DTYPES, MpiTable, mpi_row
from allreduce_bench.results.rows import CollectiveRow, Row, format_parameters

_BANNER = re.compile(r"MPI Benchmarks? (?:Suite )?V?(?P<year>\d{1,4})(?P<rest>.{0,60}) part(.*)")
_TITLE = re.compile(r"(?:^|# ?)Benchmarking (?:Multi-)?(\w+)$")
_RANKS = re.compile(rf"processes = (?P<ranks>{WHOLE})|(?P<groups>{WHOLE}) groups of ({WHOLE}) proc")
_HEADER = re.compile(r"(?:Group )?(?:#?bytes )?#?repetitions ")
_COLUMNS = {"bytes": "size", "repetitions": "steps", "t_avg[usec]": "time"}
_FAILURE = re.compile(r"MPI_ABORT|BAD TERMINATION|exited on signal|Fatal error in")


@dataclass(frozen=True)
class _ImbLaunch:
    """The facts that all tables of one IMB launch share."""

    banner: re.Match[str] | None
    arguments: Sequence[str]
    datatypes: dict[bool, str]  # by whether the collective reduces
    sizes_rise: bool  # They need not if the user listed them.
    has_passed: bool
    partial_line: str  # what follows the log's last line end


def read(lines: Sequence[str], given: GivenFacts) -> Iterator[ImportedRun]:
    """Yield the runs of every IMB launch in the log."""
    for output in split_before(lines, lambda line: _BANNER.search(normalize(line))):
        yield from _read_launch(output, given, partial_line=lines[-1])


def _read_launch(output: list[str], given: GivenFacts, partial_line: str) -> Iterator[ImportedRun]:
    """Yield a run for each number of ranks and each repeated table, and then the problems."""
    lines = [normalize(line) for line in output]
    if not (first_match(_BANNER, lines) or first_match(_HEADER, lines)):
        return
    launch = _parse_launch(lines, partial_line)
    by_run: dict[tuple[int, int], list[Row]] = {}  # by ranks, and by how often the case came before
    seen = Counter[tuple[object, ...]]()
    problems = []
    sections = list(_split_tests(output))
    for section in sections:
        run = ImportedRun.attempt(_read_test, section, launch, given)
        repeats: dict[tuple[object, ...], int] = {}
        for row in run.rows:
            assert isinstance(row, CollectiveRow)
            case = (row.collective, row.np, row.group, row.groups, row.parameters)
            repeat = repeats.setdefault(case, seen[case])
            seen[case] = repeat + 1
            by_run.setdefault((row.np, repeat), []).append(row)
        problems.append(ImportedRun([], run.failure, warnings=run.warnings))
    yield from map(ImportedRun, by_run.values())
    yield from problems
    if not sections:
        yield ImportedRun.from_rows([], [])
    elif not first_match("entering MPI_Finalize", lines):
        warning = cut_short_warning("IMB", "`All processes entering MPI_Finalize`")
        yield ImportedRun([], warnings=[warning])


def _parse_launch(lines: Sequence[str], partial_line: str) -> _ImbLaunch:
    above = list(takewhile(lambda line: not _TITLE.search(line), lines))
    start = next((at for at, line in enumerate(above) if "Calling sequence" in line), len(above))
    call = takewhile(lambda line: not re.search("[Mm]essage length", line), above[start + 1 :])
    datatypes = {}
    for line in above:
        if match := re.search(r"MPI_Datatype (for reductions )?: (\w+)", line):
            datatypes[bool(match[1])] = DTYPES.get(match[2], match[2].lower())
    return _ImbLaunch(
        first_match(_BANNER, above),
        [word for line in call for word in line.split() if word != "#"],
        datatypes,
        sizes_rise=not first_match("lengths were user defined", above),
        has_passed=bool(first_match("ALL BENCHMARKS SUCCESSFUL", lines)),
        partial_line=partial_line,
    )


def _split_tests(output: Sequence[str]) -> Iterator[list[str]]:
    """Yield the lines of each table. One that lost its title is not joined to the one above."""
    section: list[str] = []
    has_rows = False
    for raw in output:
        line = normalize(raw)
        is_heading = _RANKS.search(line) or _HEADER.search(line)
        if section and line == normalize(section[-1]) and not has_rows:
            continue
        if section and (START_OF_OUTPUT.search(line) or (has_rows and is_heading)):
            yield section
            section, has_rows = [], False
        if section or is_heading or _TITLE.search(line):
            section.append(raw)
            has_rows = has_rows or bool(re.search(r"\d\.\d", line))
    if section:
        yield section


def _read_table(section: Sequence[str], launch: _ImbLaunch) -> MpiTable:
    table = MpiTable([])
    for raw in section:
        if header := _HEADER.search(line := normalize(raw)):
            names = line[header.start() :].replace("#", "").lower().split()
            columns = [_COLUMNS.get(name, name) for name in names]
            table = MpiTable(columns, launch.sizes_rise)
        else:
            table.add_line(raw, has_line_end=raw != launch.partial_line)
    return table


def _read_test(section: list[str], launch: _ImbLaunch, given: GivenFacts) -> ImportedRun:
    """Convert one titled table, such as Allreduce on 4 processes, to rows."""
    lines = [normalize(line) for line in section]
    title, stated = _TITLE.search(lines[0]), first_match(_RANKS, lines)
    if not title:
        raise UnusableRun("a table has lost its title, `# Benchmarking ...`. Restore it")
    test = title[1]
    if test == "Barrier":
        return ImportedRun([], warnings=["IMB's Barrier was left out, as it has no sizes"])
    if test.lower() not in COLLECTIVE_OF_CALL:
        return ImportedRun.unsupported(f"IMB's {test}")
    UnusableRun.raise_on_match(lines, _FAILURE)
    table = _read_table(section, launch)
    if not table.rows:
        return ImportedRun.from_rows([], table.warnings)
    if "size" not in table.columns:
        raise UnusableRun(f"the table of {test} has no #bytes. Restore its header")
    given.resolve_collective(COLLECTIVE_OF_CALL[test.lower()])
    ranks = int(stated["ranks"] or stated[3]) if stated else None
    # One launch steps through rank counts up to its own, so -np may be above a table's.
    ranks = ranks if ranks and ranks <= (given.ranks or 0) else given.resolve_ranks(ranks)
    groups = int(stated["groups"]) if stated and stated["groups"] else None
    rows = [_to_row(test, ranks, groups, cells, launch) for cells in table.rows]
    return ImportedRun.from_rows(rows, table.warnings)


def _prints_size_per_rank(test: str, banner: re.Match[str] | None) -> bool:
    """Return whether the test's #bytes is one rank's chunk, and not the whole buffer."""
    if test != "Reduce_scatter":
        return COLLECTIVES[COLLECTIVE_OF_CALL[test.lower()]].has_chunks
    if not banner:
        raise UnusableRun(
            "the size of Reduce_scatter depends on IMB's version. Include the banner that names it"
        )
    # It was the whole vector until 2019 Update 1.
    year = int(banner["year"])
    return year > 2019 or (year == 2019 and bool(re.match(r" Update|\.[1-9]", banner["rest"])))


def _is_enabled(value: str) -> bool:
    return value.lower() not in ("0", "off", "no", "disable")


def _to_row(
    test: str, ranks: int, groups: int | None, cells: dict[str, str], launch: _ImbLaunch
) -> CollectiveRow:
    collective, arguments = COLLECTIVES[COLLECTIVE_OF_CALL[test.lower()]], launch.arguments
    # Only a build with -DCHECK prints defects, and with too few digits for 0 alone to be a pass.
    defects, status = cells.get("defects"), "unchecked"
    if defects and (not is_number(defects) or float(defects)):
        status = "wrong"
    elif defects and launch.has_passed:
        status = "ok"
    is_size_per_rank = _prints_size_per_rank(test, launch.banner)
    row = mpi_row("imb", collective.name, ranks, status, cells, is_size_per_rank)
    is_for_gpus = launch.banner and "GPU" in launch.banner[3]
    row.device = "gpu" if is_for_gpus and option(arguments, "-mem_alloc_type") != "cpu" else "cpu"
    row.dtype = launch.datatypes.get(collective.reduces)
    row.group, row.groups = int(cells["group"]) if "group" in cells else None, groups
    if test == "Sendrecv" or not _is_enabled(option(arguments, "-sync") or "on"):
        row.timing = "pipelined"
    shifts_root = collective.has_root and _is_enabled(option(arguments, "-root_shift") or "off")
    parameters = {
        "call": f"MPI_{test}" if test == "Reduce_scatter_block" else None,
        "check": "on" if defects else None,
        "off_cache": option(arguments, "-off_cache"),
        "root_shift": "on" if shifts_root else None,
    }
    row.parameters = format_parameters(parameters)
    return row
