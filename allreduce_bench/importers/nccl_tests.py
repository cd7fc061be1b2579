"""What every generation of nccl-tests and rccl-tests prints: its runs, and the facts of each."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from allreduce_bench.importers.commands import Command, joined, parse_command
from allreduce_bench.importers.common import (
    NO_ROWS,
    WHOLE,
    Given,
    ImportedRun,
    Unusable,
    is_whole,
    not_ours,
    quoted,
    refuse_if_failed,
)
from allreduce_bench.importers.lines import first_match, plain, split_before
from allreduce_bench.importers.nccl_ranks import RAN_ALONE, Device, RankList
from allreduce_bench.importers.nccl_rows import Run, collective_of, library_of, to_rows
from allreduce_bench.importers.nccl_table import CPU_TIME, FOOTER, HEADER, ROW, read_table

# No test has the library in its name, but many a job and script has.
PROGRAM = re.compile(r"\b(?![a-z_]{0,30}[nr]ccl)[a-z_]{1,30}_(?:perf|test)(?:_mpi)?\b")
_STARTING = re.compile(r"test starting: (\S+)")
_CONCLUDED = re.compile(r"test concluded: (\S+)")
_SETTINGS = re.compile(r"\bnThreads?:? \d")
_SETTING = re.compile(
    rf"\b(nThread|nGpus|nRanks|(?:warmup |agg )?iters|validation|graph|unalign)s?:? ({WHOLE})\b"
)
_FLAGS = {
    "blocking": ("-z", "--blocking"),
    "graph": ("-G", "--cudagraph"),
    "agg iters": ("-m", "--agg_iters"),
}
_RANK = re.compile(
    rf"\bRank (?P<rank>{WHOLE})(?: Group (?P<group>{WHOLE}))?(?: Pid \d+)? on (?P<host>\S+) dev"
    rf"|\bDevice (?P<device>{WHOLE}) ->"
)
_DOTS = re.compile(r"(?:\.\.\.|…)[])>]?$")
_FAILURE = re.compile(
    r"Test (?:\w+ )?failure|(?:Cuda|NCCL) failure \S+:\d|Test timeout"
    r"|(?:bounds values|Bitwise mismatches) ?: (?:[1-9]|\d+ FAILED)"
)
_PASSED = re.compile(r"Out of bounds values ?: 0 OK")
_DEBUG = re.compile(r":\d+:\d+ \[\d+\] (?:\S+ ){0,2}NCCL (?:INFO|WARN|TRACE)")
_MARKS = re.compile(r"\[\d+\] |\[\d{4}-\d\d-\d\d [\d:.]+\] ")
# The lines of a run, in the order that they are printed.
_ORDER = (
    *(re.compile("[nr]ccl-tests version"), _STARTING, _SETTINGS, re.compile("Using devices")),
    *(re.compile(r"\b(?:out-of|in)-place\b.{0,60}$"), HEADER, ROW, FOOTER),
)
_OPENINGS, _ROWS = 4, _ORDER.index(ROW)


def read(lines: Sequence[str], given: Given) -> Iterator[ImportedRun]:
    lines = list(joined(map(plain, _without_debug_lines(lines))))
    for launch in split_before(lines, _command):
        for job in _jobs(launch):
            if ranks := _ranks_that_ran_alone(job):
                yield ImportedRun([], RAN_ALONE.format(ranks=ranks))
                continue
            for run in _runs(job):
                try:
                    yield from _read_run(run, given)
                except Unusable as error:
                    yield ImportedRun([], str(error))


def _command(line: str) -> Command | None:
    return parse_command(line, PROGRAM)


def _without_debug_lines(lines: Sequence[str]) -> Iterator[str]:
    """One can land in the middle of a row, with its host joined to the word before it."""
    hosts = {match["host"] for match in map(_RANK.search, map(plain, lines)) if match}
    for line in lines:
        if debug := _DEBUG.search(line):
            before, _, word = line[: debug.start()].rpartition(" ")
            starts = range(min(len(word), 20))
            host = next((at for at in starts if word[at:] in hosts), None)
            if host is None:
                host = next((at for at in starts if word[at].isalpha()), 0)
            line = f"{before} {word[:host]}"
        yield _MARKS.sub(" ", line)


def _stage(line: str) -> int | None:
    return next((stage for stage, pattern in enumerate(_ORDER) if pattern.search(line)), None)


def _jobs(launch: list[str]) -> Iterator[list[str]]:
    """Stretches whose processes may have printed at the same time."""
    command = _command(launch[0])
    if command and (command.processes or 1) > 1 and _ranks_that_ran_alone(launch):
        yield launch
        return
    job: list[str] = []
    has_ended = False
    for line in launch:
        stage = _stage(line)
        if has_ended and stage is not None and stage < _OPENINGS:
            yield job
            job, has_ended = [], False
        job.append(line)
        has_ended = has_ended or stage == _ROWS or bool(_FAILURE.search(line))
    yield job


def _runs(job: list[str]) -> Iterator[list[str]]:
    """A run starts where the order of the lines starts again."""
    run: list[str] = []
    reached, previous = -1, None
    for line in job:
        stage = _stage(line)
        if stage is not None:
            is_repeat = stage == reached and (stage >= _ROWS or line == previous)
            if stage <= reached and not is_repeat:
                yield run
                run = []
            reached, previous = stage, line
        run.append(line)
    yield run


def _ranks_that_ran_alone(lines: list[str]) -> int | None:
    """Without MPI each process is rank 0 of its own run, and their output may be mixed."""

    def firsts(stretch: list[str]) -> int:
        ranks = (match for match in map(_RANK.search, stretch) if match)
        return len({match[0] for match in ranks if match["rank"] == "0"})

    alone, listing = firsts(lines), _rank_list(lines, _command(lines[0]))
    if alone < 2 or any(device.rank >= listing.per_process for device in listing.devices):
        return None
    are_mixed = any(firsts(run) > 1 for run in _runs(lines))
    stages = [_stage(line) for line in lines]
    # Each process printed its own footer, though all had started before the first row.
    overlap = sum("Out of bounds" in line for line in lines) > 1 and not any(
        stage is not None and stage < _OPENINGS
        for stage in stages[stages.index(_ROWS) if _ROWS in stages else 0 :]
    )
    if are_mixed or overlap or ((listing.processes or 1) > 1 and not listing.ends_in_dots):
        return alone * listing.per_process
    return None


def _settings(lines: Sequence[str]) -> dict[str, str]:
    line = next(filter(_SETTINGS.search, lines), "")
    settings = dict(_SETTING.findall(line))
    if line := next((line for line in lines if "Blocking Enabled" in line), ""):
        settings["blocking"] = "2" if "no barrier" in line else "3" if "excludes" in line else "1"
    return settings


def _asked(command: Command | None) -> dict[str, str]:
    """Settings that older generations do not print, and that a paste may have lost."""
    values = {name: command.option(*flags) or "" for name, flags in _FLAGS.items() if command}
    return {name: value for name, value in values.items() if is_whole(value) and int(value)}


def _rank_list(lines: Sequence[str], command: Command | None) -> RankList:
    devices, ends_in_dots = [], False
    for line in takewhile(lambda line: not (HEADER.search(line) or ROW.search(line)), lines):
        if match := _RANK.search(line):
            rank = int(match["rank"] or match["device"])
            devices.append(Device(rank, int(match["group"] or 0), match["host"]))
            ends_in_dots = bool(_DOTS.search(line))
        elif devices and _DOTS.search(line) and not re.search("[A-Za-z]{7}", line):
            ends_in_dots = True
    settings = _settings(lines)
    per_process = 1
    for name in ("nThread", "nGpus", "nRanks"):
        per_process *= int(settings.get(name, 1)) or 1
    # The launcher's count is of processes, and of all groups.
    knows_ranks = "nGpus" in settings and not first_match("NCCL_TESTS_SPLIT", lines)
    processes = command.processes if command and knows_ranks else None
    return RankList(devices, per_process, processes, ends_in_dots)


def _read_run(lines: list[str], given: Given) -> Iterator[ImportedRun]:
    has_table = first_match(HEADER, lines) or first_match(ROW, lines)
    has_begun = first_match(_SETTINGS, lines) or first_match(_STARTING, lines)
    command = _command(lines[0]) if lines else None
    if not (has_table or has_begun or (command and first_match(_FAILURE, lines))):
        return
    named = first_match(_STARTING, lines) or first_match(_CONCLUDED, lines)
    program = named[1] if named else command.program if command else ""
    if "_perf" in program and not collective_of(program):
        yield not_ours(program)
        return
    # A failure after a clean footer is of the clean-up, or of a launch that printed nothing else.
    end = next((at for at, line in enumerate(lines) if _PASSED.search(line)), len(lines))
    refuse_if_failed(lines[:end], _FAILURE)
    if not has_table:
        raise Unusable(NO_ROWS)
    if command and command.option("-C", "--report_cputime") not in (None, "0"):
        raise Unusable(CPU_TIME)
    # What follows the table may be the title of the next.
    above = takewhile(lambda line: not ROW.search(line), lines)
    mentioned = {collective_of(name) for line in above for name in PROGRAM.findall(line)} - {None}
    run = Run(
        read_table(lines),
        _rank_list(lines, command),
        collective_of(program),
        command,
        _asked(command) | _settings(lines),
        has_footer=bool(first_match(FOOTER, lines)),
        library=library_of(lines),
        mentioned=mentioned.pop() if len(mentioned) == 1 else None,
    )
    yield to_rows(run, given)
    if failure := first_match(_FAILURE, lines[end:]):
        raise Unusable(f"what followed a whole run failed: {quoted(failure.string)}")
