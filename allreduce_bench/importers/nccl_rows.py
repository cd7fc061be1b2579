"""Converting an nccl-tests run to our rows, whether it was read from a table or from JSON."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allreduce_bench.cases.collectives import ALLTOALLV, COLLECTIVES, Collective
from allreduce_bench.errors import BadInput
from allreduce_bench.importers.command_lines import LoggedCommand
from allreduce_bench.importers.common import GivenFacts, ImportedRun, UnusableRun, cut_short_warning
from allreduce_bench.importers.lines import is_number, is_whole
from allreduce_bench.importers.nccl_ranks import RankCounts, RankList
from allreduce_bench.importers.nccl_table import DTYPES, NcclTable, Timing
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.formulas import set_mean_time
from allreduce_bench.results.rows import CollectiveRow, format_parameters

_BY_PROGRAM = {name.replace("_", ""): name for name, c in COLLECTIVES.items() if c.moves_data}
# An alltoallv's table fits any size, so it is read as one only if the log or the user says so.
_RECOGNIZABLE = [name for name in _BY_PROGRAM.values() if name != ALLTOALLV.name]
# These have printed `sum` in some generations, and nothing in others.
_MAY_PRINT_AN_OP = ("alltoall", "alltoallv", "sendrecv")
_NEVER_IN_PLACE = ("alltoall", "alltoallv", "sendrecv")
# Until 2022 the check was the largest error, of which this much was allowed for each other rank.
_TOLERANCES = {"float32": 1e-5, "float16": 1e-2, "bfloat16": 1e-2, "float64": 1e-12}
_BLOCKING_NOTES = {
    "1": "with -z 1, a wait and a barrier after each call are inside the time",
    "2": "with -z 2, each call is waited for, with no barrier",
    "3": "with -z 3, each call is waited for, and the barrier is outside the time",
    "on": "with -z, a wait after each call, and perhaps a barrier, are inside the time",
}
_AVERAGES = {"0": "rank 0's", "2": "the quickest rank's", "3": "the slowest rank's"}
# Flags that change the speed and that no header prints, each with its default.
_UNPRINTED_FLAGS = {
    ("-R", "--local_register"): "0",
    ("-D", "--device_implementation"): "0",
    ("-V", "--device_cta_count"): "16",
    ("-x", "--cta_policy"): None,
}
# rccl-tests' oldest tables and its JSON differ from nccl-tests' only in their GPUs.
_RCCL = re.compile(
    r"rccl-tests(?:: V| v)ersion|RCCL version|Errors with asterisks"
    r"|\bdevice \d+ (?:\S+ )?(?:AMD|Radeon|Instinct|Vega|gfx\d+)\b"
)


@dataclass(frozen=True)
class NcclRun:
    table: NcclTable
    ranks: RankList
    collective: str | None  # as the log states it
    command: LoggedCommand | None
    settings: Mapping[str, str]  # iters, agg iters, validation, graph, unalign and blocking
    has_footer: bool
    library: str
    mentioned: str | None = None  # a collective that the text around it names


def collective_of(program: str) -> str | None:
    """Return the collective that a program such as `all_reduce_perf` runs, if we have it."""
    stem = program.partition("_perf")[0].partition("_test")[0]
    return _BY_PROGRAM.get(stem.replace("_", ""))


def library_of(lines: Iterable[str]) -> str:
    """Return `rccl` if the lines show rccl-tests or AMD GPUs, and otherwise `nccl`."""
    return "rccl" if any(map(_RCCL.search, lines)) else "nccl"


def to_rows(run: NcclRun, given: GivenFacts) -> ImportedRun:
    """Work out the run's collective, ranks and time unit, and convert its timings to rows."""
    warnings = list(run.table.warnings)
    if not run.table.timings:
        return ImportedRun.from_rows([], warnings)
    names = _possible_collectives(run, given)
    ranks = run.ranks.resolve(given, lambda n: bool(_fitting_hypotheses(run.table, names, n)))
    hypothesis = _choose_hypothesis(run, names, ranks.count)
    if not run.has_footer:
        where = f" on {fold_hosts(ranks.host_names)}" if ranks.host_names else ""
        warnings.append(
            cut_short_warning(f"the {hypothesis.collective.name} run{where}", "its footer")
        )
    rows = (_to_row(run, timing, hypothesis, ranks) for timing in run.table.timings)
    return ImportedRun.from_rows(rows, warnings)


def _rounding_error(printed: str) -> float:
    """Return half a unit of the number's last printed digit."""
    digits, _, exponent = printed.lower().partition("e")
    return 0.5 * 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))


class _Hypothesis(NamedTuple):
    """One way to read a table. The printed bus bandwidth tells whether it is the right one."""

    collective: Collective
    ranks: int
    unit_us: float
    size_is_chunk: bool  # as it was before 2019

    def total_size(self, timing: Timing) -> int:
        return timing.size * (self.ranks if self.size_is_chunk else 1)

    def fits(self, timing: Timing) -> bool:
        """Return whether the timing's size, op, root and busbw agree with this hypothesis."""
        collective = self.collective
        chunks = self.ranks if collective.has_chunks else 1
        is_even = self.total_size(timing) == timing.elements * DTYPES[timing.dtype][1] * chunks
        if not is_even and collective is not ALLTOALLV:  # Its size is the busiest rank's.
            return False
        has_op = timing.op not in (None, "none", "N/A")
        if has_op != collective.reduces and collective.name not in _MAY_PRINT_AN_OP:
            return False
        if collective.has_root != (timing.root is not None and timing.root >= 0):
            return False
        work = self.total_size(timing) * collective.bus_factor(self.ranks) / self.unit_us / 1e3
        time, slack = float(timing.time), _rounding_error(timing.time)
        printed, margin = float(timing.busbw), _rounding_error(timing.busbw) * 1.001
        return work / (time + slack) - margin <= printed <= work / (time - slack) + margin


def _possible_collectives(run: NcclRun, given: GivenFacts) -> list[str]:
    if run.collective:
        return [given.resolve_collective(run.collective)]
    if name := given.collective or run.mentioned:
        return [name]
    checked = {timing.in_place for timing in run.table.timings if timing.check != "N/A"}
    if checked == {False} and any(timing.in_place for timing in run.table.timings):
        return ["alltoall", "sendrecv"]  # Only these skip their in-place check.
    return _RECOGNIZABLE


def _fitting_hypotheses(table: NcclTable, names: Sequence[str], ranks: int) -> list[_Hypothesis]:
    hypotheses = [
        _Hypothesis(collective, ranks, unit, is_chunk)
        for collective in (COLLECTIVES[name] for name in names)
        for unit in table.units_us
        for is_chunk in {False, collective.has_chunks and ranks > 1 and collective is not ALLTOALLV}
        if collective.moves_data
    ]
    return [one for one in hypotheses if all(map(one.fits, table.timings))]


def _choose_hypothesis(run: NcclRun, names: Sequence[str], ranks: int) -> _Hypothesis:
    """Return the one hypothesis that fits the table. Refuse if none does, or several do."""
    fitting = _fitting_hypotheses(run.table, names, ranks)
    if not fitting:
        raise UnusableRun(
            "the printed busbw does not follow from size and time for "
            f"{names[0] if len(names) == 1 else 'any of our collectives'} on {ranks} ranks. "
            + _mismatch_remedy(run, names, ranks)
        )
    possible = list(dict.fromkeys(hypothesis.collective.name for hypothesis in fitting))
    if len(possible) > 1:
        raise BadInput(f"this log could be of {' or '.join(possible)}. Say which with --collective")
    if len(fitting) > 1:
        raise UnusableRun("the log does not show the unit of its times. Include the table's header")
    return fitting[0]


def _mismatch_remedy(run: NcclRun, names: Sequence[str], ranks: int) -> str:
    """Return what to tell the user when no hypothesis fits the table."""
    if others := _fitting_hypotheses(run.table, _RECOGNIZABLE, ranks):
        return f"It does for {others[0].collective.name}: check --collective and the log's title"
    if len(run.table.timings) > 2:
        largest = max(run.table.timings, key=lambda timing: timing.size).size
        alone = (NcclTable([timing], units_us=run.table.units_us) for timing in run.table.timings)
        odd = {one.timings[0].size for one in alone if not _fitting_hypotheses(one, names, ranks)}
        if len(odd) == 1 and largest not in odd:
            return f"Fix or delete the row of {odd.pop()} bytes"
    return "Give the true number with -np, and check that the log is whole"


def _row_status(run: NcclRun, timing: Timing, collective: str, ranks: int) -> str:
    # Old versions print an error for these too, though they neither support them nor count it.
    if timing.check == "N/A" or (timing.in_place and collective in _NEVER_IN_PLACE):
        return "unchecked"
    value, allowed = float(timing.check.rstrip("*")), 0.0
    if not timing.counts_wrong:
        allowed = _TOLERANCES.get(DTYPES[timing.dtype][0], 0.0) * (ranks - 1) * 1.001
        if allowed and run.has_footer and is_number(timing.check):
            allowed += _rounding_error(timing.check)  # the tool passed it, before rounding it up
    # rccl-tests marks an error past its limit with an asterisk.
    if timing.check.endswith("*") or not 0 <= value <= allowed:
        return "wrong"
    return "unchecked" if run.settings.get("validation") == "0" else "ok"


def _to_row(
    run: NcclRun, timing: Timing, hypothesis: _Hypothesis, ranks: RankCounts
) -> CollectiveRow:
    settings = run.settings
    blocking = settings.get("blocking")
    average = run.command and run.command.option("-a", "--average")
    notes = [_BLOCKING_NOTES.get(blocking, _BLOCKING_NOTES["on"])] if blocking else []
    if ranks.groups:
        notes.append(f"{ranks.groups} groups ran at once, and the time is their mean")
    if average in _AVERAGES:
        notes.append(f"with -a {average}, the time is {_AVERAGES[average]} mean")
    defaults = {"agg iters": "1", "graph": "0", "unalign": "0", "blocking": None}
    parameters = {
        name.replace(" ", "_"): settings.get(name)
        for name, default in defaults.items()
        if settings.get(name) != default
    }
    parameters["average"] = average if average in _AVERAGES else None
    parameters["root"] = str(timing.root) if (timing.root or 0) > 0 else None
    for (short, long), default in _UNPRINTED_FLAGS.items():
        value = run.command and run.command.option(short, long)
        if value and is_whole(value) and value != default:
            parameters[long.removeprefix("--")] = value
    algorithm = timing.others.get("algo")
    row = CollectiveRow(
        run_id="",
        source=f"{run.library}-tests",
        backend=run.library,
        device="gpu",
        np=ranks.count,
        hosts=ranks.hosts,
        fusion="none",
        status=_row_status(run, timing, hypothesis.collective.name, ranks.count),
        note="; ".join(notes) or None,
        collective=hypothesis.collective.name,
        algorithm=None if algorithm == "N/A" else algorithm,
        tensors=1,
        size_bytes=hypothesis.total_size(timing),
        dtype=DTYPES[timing.dtype][0],
        op=timing.op if hypothesis.collective.reduces else None,
        in_place=timing.in_place,
        timing="isolated" if blocking else "pipelined",
        loop="native",
        steps=int(settings.get("iters", 0)) or None,
        parameters=format_parameters(parameters),
        groups=ranks.groups,
        host_names=",".join(sorted(ranks.host_names)) or None,
    )
    if hypothesis.collective is ALLTOALLV:  # With a matrix, it prints a count of 0.
        row.traffic = "by-distance" if timing.elements else "matrix"
    set_mean_time(row, float(timing.time) * hypothesis.unit_us)
    if average in _AVERAGES:
        row.time_mean_us = None
    if row.time_us:
        row.time_min_us = _optional_figure(timing, "i_min")
        row.time_p99_us = _optional_figure(timing, "i_p99")
    return row


def _optional_figure(timing: Timing, column: str) -> float | None:
    """Return the number in a column that few tables have, or None if it is missing or 0."""
    cell = timing.others.get(column, "")
    return float(cell) or None if is_number(cell) else None
