"""Importing what any version of nccl-tests or rccl-tests prints."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from math import prod

from allreduce_bench.importers.command_lines import LoggedCommand, join_continued, parse_command
from allreduce_bench.importers.common import NO_ROWS, GivenFacts, ImportedRun, UnusableRun
from allreduce_bench.importers.lines import WHOLE, first_match, is_whole, normalize, split_before
from allreduce_bench.importers.nccl_ranks import RAN_ALONE, ListedRank, RankList
from allreduce_bench.importers.nccl_rows import NcclRun, collective_of, library_of, to_rows
from allreduce_bench.importers.nccl_table import CPU_TIME, FOOTER, HEADER, ROW, read_table

# Names with `nccl` or `rccl` in them are those of jobs and scripts, never of a test.
_PROGRAM = re.compile(r"\b(?![a-z_]{0,30}[nr]ccl)[a-z_]{1,30}_(?:perf|test)(?:_mpi)?\b")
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
_DEBUG_PREFIX = re.compile(r"\[\d+\] |\[\d{4}-\d\d-\d\d [\d:.]+\] ")
# The lines of a run, in the order that they are printed.
_STAGES = (
    *(re.compile("[nr]ccl-tests version"), _STARTING, _SETTINGS, re.compile("Using devices")),
    *(re.compile(r"\b(?:out-of|in)-place\b.{0,60}$"), HEADER, ROW, FOOTER),
)
_OPENING_STAGES, _ROW_STAGE = 4, _STAGES.index(ROW)


def read(lines: Sequence[str], given: GivenFacts) -> Iterator[ImportedRun]:
    """Yield every run in the log."""
    lines = list(join_continued(map(normalize, _without_debug_lines(lines))))
    for launch in split_before(lines, _parse_test_command):
        for job in _split_jobs(launch):
            if ranks := _ranks_that_ran_alone(job):
                yield ImportedRun([], RAN_ALONE.format(ranks=ranks))
                continue
            for run in _split_runs(job):
                try:
                    yield from _read_run(run, given)
                except UnusableRun as error:
                    # After a clean footer, the failure may be that of a later run, on other hosts.
                    listed = () if first_match(_PASSED, run) else _read_rank_list(run, None).entries
                    hosts = tuple(sorted({rank.host for rank in listed if rank.host}))
                    yield ImportedRun([], str(error), hosts=hosts)


def _parse_test_command(line: str) -> LoggedCommand | None:
    return parse_command(line, _PROGRAM)


def _without_debug_lines(lines: Sequence[str]) -> Iterator[str]:
    """Remove NCCL's debug output, which can start inside a row, joined to the word before it."""
    hosts = {match["host"] for match in map(_RANK.search, map(normalize, lines)) if match}
    for line in lines:
        if debug := _DEBUG.search(line):
            before, _, word = line[: debug.start()].rpartition(" ")
            starts = range(min(len(word), 20))
            host = next((at for at in starts if word[at:] in hosts), None)
            if host is None:
                host = next((at for at in starts if word[at].isalpha()), 0)
            line = f"{before} {word[:host]}"
        yield _DEBUG_PREFIX.sub(" ", line)


def _stage_of(line: str) -> int | None:
    """Return the index of the first pattern in `_STAGES` that the line matches, if any."""
    return next((stage for stage, pattern in enumerate(_STAGES) if pattern.search(line)), None)


def _split_jobs(launch: list[str]) -> Iterator[list[str]]:
    """Split a command's output into stretches whose processes may have printed at once."""
    command = _parse_test_command(launch[0])
    if command and (command.processes or 1) > 1 and _ranks_that_ran_alone(launch):
        yield launch
        return
    job: list[str] = []
    has_ended = False
    for line in launch:
        stage = _stage_of(line)
        if has_ended and stage is not None and stage < _OPENING_STAGES:
            yield job
            job, has_ended = [], False
        job.append(line)
        has_ended = has_ended or stage == _ROW_STAGE or bool(_FAILURE.search(line))
    yield job


def _split_runs(job: list[str]) -> Iterator[list[str]]:
    """Split a job's lines wherever the order of `_STAGES` starts again."""
    run: list[str] = []
    reached, previous = -1, None
    for line in job:
        stage = _stage_of(line)
        if stage is not None:
            is_repeat = stage == reached and (stage >= _ROW_STAGE or line == previous)
            if stage <= reached and not is_repeat:
                yield run
                run = []
            reached, previous = stage, line
        run.append(line)
    yield run


def _ranks_that_ran_alone(lines: list[str]) -> int | None:
    """Return the total number of ranks if each process ran as rank 0, and otherwise None.

    That happens in a build without MPI. The processes' output may then be interleaved.
    """

    def count_rank_zeros(stretch: list[str]) -> int:
        ranks = (match for match in map(_RANK.search, stretch) if match)
        return len({match[0] for match in ranks if match["rank"] == "0"})

    alone, listing = count_rank_zeros(lines), _read_rank_list(lines, _parse_test_command(lines[0]))
    if alone < 2 or any(device.rank >= listing.per_process for device in listing.entries):
        return None
    are_mixed = any(count_rank_zeros(run) > 1 for run in _split_runs(lines))
    stages = [_stage_of(line) for line in lines]
    # Each process printed its own footer, though all had started before the first row.
    overlap = sum("Out of bounds" in line for line in lines) > 1 and not any(
        stage is not None and stage < _OPENING_STAGES
        for stage in stages[stages.index(_ROW_STAGE) if _ROW_STAGE in stages else 0 :]
    )
    if are_mixed or overlap or ((listing.processes or 1) > 1 and not listing.ends_in_dots):
        return alone * listing.per_process
    return None


def _printed_settings(lines: Sequence[str]) -> dict[str, str]:
    line = next(filter(_SETTINGS.search, lines), "")
    settings = dict(_SETTING.findall(line))
    if line := next((line for line in lines if "Blocking Enabled" in line), ""):
        settings["blocking"] = "2" if "no barrier" in line else "3" if "excludes" in line else "1"
    return settings


def _settings_from_flags(command: LoggedCommand | None) -> dict[str, str]:
    """Return settings that older versions do not print, and that a paste may have lost."""
    values = {name: command.option(*flags) or "" for name, flags in _FLAGS.items() if command}
    return {name: value for name, value in values.items() if is_whole(value) and int(value)}


def _read_rank_list(lines: Sequence[str], command: LoggedCommand | None) -> RankList:
    devices, ends_in_dots = [], False
    for line in takewhile(lambda line: not (HEADER.search(line) or ROW.search(line)), lines):
        if match := _RANK.search(line):
            rank = int(match["rank"] or match["device"])
            devices.append(ListedRank(rank, int(match["group"] or 0), match["host"]))
            ends_in_dots = bool(_DOTS.search(line))
        elif devices and _DOTS.search(line) and not re.search("[A-Za-z]{7}", line):
            ends_in_dots = True
    settings = _printed_settings(lines)
    if command and "nGpus" not in settings:  # A paste may have lost that line.
        flags = {
            "nGpus": command.option("-g", "--ngpus"),
            "nThread": command.option("-t", "--nthreads"),
        }
        settings |= {name: value or "1" for name, value in flags.items() if is_whole(value or "1")}
    per_process = prod(int(settings.get(name, 1)) or 1 for name in ("nThread", "nGpus", "nRanks"))
    # The launcher counts the processes of all groups, which does not always give the ranks.
    knows_ranks = "nGpus" in settings and not first_match("NCCL_TESTS_SPLIT", lines)
    processes = command.processes if command and knows_ranks else None
    return RankList(devices, per_process, processes, ends_in_dots)


def _read_run(lines: list[str], given: GivenFacts) -> Iterator[ImportedRun]:
    """Yield the run in these lines, if any. Raise UnusableRun if it, or what follows it, failed."""
    has_table = first_match(HEADER, lines) or first_match(ROW, lines)
    has_begun = first_match(_SETTINGS, lines) or first_match(_STARTING, lines)
    command = _parse_test_command(lines[0]) if lines else None
    if not (has_table or has_begun or (command and first_match(_FAILURE, lines))):
        return
    named = first_match(_STARTING, lines) or first_match(_CONCLUDED, lines)
    program = named[1] if named else command.program if command else ""
    if "_perf" in program and not collective_of(program):
        yield ImportedRun.unsupported(program)
        return
    # A failure after a clean footer is from the clean-up, or a launch that printed nothing else.
    end = next((at for at, line in enumerate(lines) if _PASSED.search(line)), len(lines))
    UnusableRun.raise_on_match(lines[:end], _FAILURE)
    if not has_table:
        raise UnusableRun(NO_ROWS)
    if command and command.option("-C", "--report_cputime") not in (None, "0"):
        raise UnusableRun(CPU_TIME)
    # What follows the table may be the title of the next.
    above = takewhile(lambda line: not ROW.search(line), lines)
    mentioned = {collective_of(name) for line in above for name in _PROGRAM.findall(line)} - {None}
    ranks = _read_rank_list(lines, command)
    is_one_process = command and not command.has_launcher and ranks.per_process > 1
    if is_one_process and not (ranks.entries or given.ranks):  # The printed busbw will confirm it.
        ranks = replace(ranks, processes=1)
    run = NcclRun(
        read_table(lines),
        ranks,
        collective_of(program),
        command,
        _settings_from_flags(command) | _printed_settings(lines),
        has_footer=bool(first_match(FOOTER, lines)),
        library=library_of(lines),
        mentioned=mentioned.pop() if len(mentioned) == 1 else None,
    )
    yield to_rows(run, given)
    UnusableRun.raise_on_match(lines[end:], _FAILURE, "something after a complete run")
