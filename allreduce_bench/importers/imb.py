"""The blocking collectives of the Intel MPI Benchmarks, IMB-MPI1."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.importers.commands import option
from allreduce_bench.importers.common import (
    WHOLE,
    Given,
    ImportedRun,
    Unusable,
    cut_short,
    is_number,
    not_ours,
    refuse_if_failed,
    set_mean_time,
    settle,
    settled_ranks,
    with_rows,
)
from allreduce_bench.importers.lines import OPENING, first_match, plain, split_before
from allreduce_bench.importers.mpi_table import DTYPES, Table
from allreduce_bench.results.parameters import format_parameters
from allreduce_bench.results.rows import CollectiveRow, Row

_BANNER = re.compile(r"MPI Benchmarks? (?:Suite )?V?(?P<year>\d{1,4})(?P<rest>.{0,60}) part(.*)")
_TITLE = re.compile(r"(?:^|# ?)Benchmarking (?:Multi-)?(\w+)$")
_RANKS = re.compile(rf"processes = (?P<ranks>{WHOLE})|(?P<groups>{WHOLE}) groups of ({WHOLE}) proc")
_HEADER = re.compile(r"(?:Group )?(?:#?bytes )?#?repetitions ")
_COLUMNS = {"bytes": "size", "repetitions": "steps", "t_avg[usec]": "time"}
_FAILURE = re.compile(r"MPI_ABORT|BAD TERMINATION|exited on signal|Fatal error in")
_TESTS = {
    "Allreduce": "allreduce",
    "Reduce": "reduce",
    "Bcast": "broadcast",
    "Allgather": "allgather",
    "Reduce_scatter": "reduce_scatter",
    "Reduce_scatter_block": "reduce_scatter",
    "Alltoall": "alltoall",
    "Sendrecv": "sendrecv",
    "Gather": "gather",
    "Scatter": "scatter",
}


@dataclass(frozen=True)
class _Launch:
    """What IMB prints above its tables, and below them."""

    banner: re.Match[str] | None
    arguments: Sequence[str]
    datatypes: dict[bool, str]  # by whether the collective reduces
    has_own_sizes: bool
    has_passed: bool


def read(lines: Sequence[str], given: Given) -> Iterator[ImportedRun]:
    for output in split_before(lines, lambda line: _BANNER.search(plain(line))):
        yield from _read_launch(output, given, unended=lines[-1])


def _read_launch(output: list[str], given: Given, unended: str) -> Iterator[ImportedRun]:
    """One run for each number of ranks. `unended` is what follows the log's last line end."""
    lines = [plain(line) for line in output]
    if not (first_match(_BANNER, lines) or first_match(_HEADER, lines)):
        return
    launch = _launch(lines)
    by_ranks: dict[int, list[Row]] = {}
    others = []
    sections = list(_sections(output))
    for section in sections:
        try:
            run = _read_test(section, launch, given, unended)
        except Unusable as error:
            run = ImportedRun([], str(error))
        for row in run.rows:
            assert isinstance(row, CollectiveRow)
            by_ranks.setdefault(row.np, []).append(row)
        others.append(ImportedRun([], run.failure, warnings=run.warnings))
    yield from map(ImportedRun, by_ranks.values())
    yield from others
    if not sections:
        yield with_rows([], [])
    elif not first_match("entering MPI_Finalize", lines):
        yield ImportedRun([], warnings=[cut_short("IMB", "`All processes entering MPI_Finalize`")])


def _launch(lines: Sequence[str]) -> _Launch:
    above = list(takewhile(lambda line: not _TITLE.search(line), lines))
    start = next((at for at, line in enumerate(above) if "Calling sequence" in line), len(above))
    call = takewhile(lambda line: not re.search("[Mm]essage length", line), above[start + 1 :])
    datatypes = {}
    for line in above:
        if match := re.search(r"MPI_Datatype (for reductions )?: (\w+)", line):
            datatypes[bool(match[1])] = DTYPES.get(match[2], match[2].lower())
    return _Launch(
        first_match(_BANNER, above),
        [word for line in call for word in line.split() if word != "#"],
        datatypes,
        has_own_sizes=bool(first_match("lengths were user defined", above)),
        has_passed=bool(first_match("ALL BENCHMARKS SUCCESSFUL", lines)),
    )


def _sections(output: Sequence[str]) -> Iterator[list[str]]:
    """The lines of each table. One that lost its title does not pass for more of the last."""
    section: list[str] = []
    has_rows = False
    for raw in output:
        line = plain(raw)
        is_heading = _RANKS.search(line) or _HEADER.search(line)
        if section and line == plain(section[-1]) and not has_rows:
            continue
        if section and (OPENING.search(line) or (has_rows and is_heading)):
            yield section
            section, has_rows = [], False
        if section or is_heading or _TITLE.search(line):
            section.append(raw)
            has_rows = has_rows or bool(re.search(r"\d\.\d", line))
    if section:
        yield section


def _table(section: Sequence[str], launch: _Launch, unended: str) -> Table:
    table = Table([])
    for raw in section:
        if header := _HEADER.search(line := plain(raw)):
            names = line[header.start() :].replace("#", "").lower().split()
            columns = [_COLUMNS.get(name, name) for name in names]
            table = Table(columns, line[: header.start()].strip("# "), not launch.has_own_sizes)
        else:
            table.take(raw, is_ended=raw != unended)
    return table


def _read_test(section: list[str], launch: _Launch, given: Given, unended: str) -> ImportedRun:
    lines = [plain(line) for line in section]
    title, stated = _TITLE.search(lines[0]), first_match(_RANKS, lines)
    if not title:
        raise Unusable("a table has lost its title, `# Benchmarking ...`. Restore it")
    test = title[1]
    if test == "Barrier":
        return ImportedRun([], warnings=["IMB's Barrier was left out, as it has no sizes"])
    if test not in _TESTS:
        return not_ours(f"IMB's {test}")
    refuse_if_failed(lines, _FAILURE)
    table = _table(section, launch, unended)
    if not table.rows:
        return with_rows([], table.warnings)
    if "size" not in table.columns:
        raise Unusable(f"the table of {test} has no #bytes. Restore its header")
    settle("the collective", "--collective", _TESTS[test], given.collective)
    ranks = int(stated["ranks"] or stated[3]) if stated else None
    # One launch steps through rank counts up to its own, so -np may be above a table's.
    ranks = ranks if ranks and ranks <= (given.ranks or 0) else settled_ranks(ranks, given)
    groups = int(stated["groups"]) if stated and stated["groups"] else None
    rows = [_row(test, ranks, groups, cells, launch) for cells in table.rows]
    return with_rows(rows, table.warnings)


def _size_is_a_chunk(test: str, banner: re.Match[str] | None) -> bool:
    if test != "Reduce_scatter":
        return COLLECTIVES[_TESTS[test]].has_chunks
    if not banner:
        raise Unusable(
            "the size of Reduce_scatter depends on IMB's version. Include the banner that names it"
        )
    # It was the whole vector until 2019 Update 1.
    year = int(banner["year"])
    return year > 2019 or (year == 2019 and bool(re.match(r" Update|\.[1-9]", banner["rest"])))


def _is_on(value: str) -> bool:
    return value.lower() not in ("0", "off", "no", "disable")


def _row(
    test: str, ranks: int, groups: int | None, cells: dict[str, str], launch: _Launch
) -> CollectiveRow:
    collective, arguments = COLLECTIVES[_TESTS[test]], launch.arguments
    # Only a build with -DCHECK prints defects, and with too few digits for 0 alone to be a pass.
    defects, status = cells.get("defects"), "unchecked"
    if defects and (not is_number(defects) or float(defects)):
        status = "wrong"
    elif defects and launch.has_passed:
        status = "ok"
    is_synced = _is_on(option(arguments, "-sync") or "on")
    shifts_root = collective.has_root and _is_on(option(arguments, "-root_shift") or "off")
    is_for_gpus = launch.banner and "GPU" in launch.banner[3]
    row = CollectiveRow(
        run_id="",
        source="imb",
        backend="mpi",
        device="gpu" if is_for_gpus and option(arguments, "-mem_alloc_type") != "cpu" else "cpu",
        np=ranks,
        fusion="none",
        status=status,
        collective=collective.name,
        tensors=1,
        size_bytes=int(cells["size"]) * (ranks if _size_is_a_chunk(test, launch.banner) else 1),
        dtype=launch.datatypes.get(collective.reduces),
        op="sum" if collective.reduces else None,
        timing="isolated" if is_synced and test != "Sendrecv" else "pipelined",
        loop="native",
        steps=int(cells["steps"]) or None,
        parameters=format_parameters(
            {
                "call": f"MPI_{test}" if test == "Reduce_scatter_block" else None,
                "check": "on" if defects else None,
                "off_cache": option(arguments, "-off_cache"),
                "root_shift": "on" if shifts_root else None,
            }
        ),
        group=int(cells["group"]) if "group" in cells else None,
        groups=groups,
    )
    set_mean_time(row, float(cells["time"]))
    return row
