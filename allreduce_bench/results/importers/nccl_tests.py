"""The tables of every generation of nccl-tests."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from allreduce_bench.cases.collectives import COLLECTIVES, Collective
from allreduce_bench.errors import BadInput
from allreduce_bench.results.importers.common import NUMBER, Given, ImportedRun, settle
from allreduce_bench.results.rates import fill_rates
from allreduce_bench.results.rows import CollectiveRow, Row

_DTYPES = {
    "char": ("int8", 1),
    "int": ("int32", 4),
    "half": ("float16", 2),
    "float": ("float32", 4),
    "double": ("float64", 8),
    "bfloat16": ("bfloat16", 2),
    **{name: (name, 1) for name in ("f8e4m3", "f8e5m2")},
    **{f"{u}int{bits}": (f"{u}int{bits}", bits // 8) for u in ("", "u") for bits in (8, 32, 64)},
}
_FIGURES = rf"\s+({NUMBER})\s+({NUMBER})\s+({NUMBER})\s+(N/A|{NUMBER})"
_ROW_START = rf"[#\s]*(\d+)\s+(\d+)\s+({'|'.join(_DTYPES)})\b"
_ROW = re.compile(
    rf"{_ROW_START}(?:\s+([a-z]+|N/A))?(?:\s+(-?\d+))??{_FIGURES}{_FIGURES}(?:\s+\d{{4}}-.*)?\s*"
)
_PROGRAM = re.compile(r"\b([a-z_]+)_(?:perf|test)\b")
_RANK = re.compile(r"^[#\s]*(?:Rank\s+(\d+)\s.*?\bon\s+(\S+)|Device\s+(\d+) ->)", re.MULTILINE)
_GROUP = re.compile(r"^[#\s]*Rank\s+\d+\s+Group\s+(\d+)\s.*?\bon\s+(\S+)", re.MULTILINE)
_FAILURE = re.compile(r".*(?:Test (?:NCCL |CUDA )?failure|Test timeout|bounds values.*FAILED).*")
_NOISE = r":\d+:\d+ \[\d+\] (?:\S+ )?NCCL (?:INFO|WARN|TRACE).*\n"
# The lines that open a run, in the order they are printed.
_OPENINGS = ("nccl-tests version", "test starting", "nThread ", "Using devices", "out-of-place")


class _Timing(NamedTuple):
    size: int
    elements: int
    dtype: str
    op: str | None
    root: int | None
    in_place: bool
    time: str
    algbw: str
    busbw: str
    check: str


def read(text: str, given: Given) -> Iterator[ImportedRun]:
    for run in _split_runs(_without_noise(text)):
        timings = list(_timings(run))
        if failure := _FAILURE.search(run):
            yield ImportedRun([], f"the run failed: {failure[0].strip(' #')}")
        elif timings:
            yield ImportedRun(_Run(run, timings, given).rows())
        elif "nThread " in run:
            yield ImportedRun([], "the run ended before it printed a row")


def _without_noise(text: str) -> str:
    """Debug lines can land in the middle of a row, joined to the word before them."""
    hosts = set(re.findall(rf"^([\w.-]+){_NOISE}", text, re.MULTILINE))
    hosts |= {host for _, host, _ in _RANK.findall(text) if host}
    if not hosts:
        return text
    names = "|".join(map(re.escape, sorted(hosts, key=len, reverse=True)))
    return re.sub(f"(?:{names}){_NOISE}", "", text)


def _split_runs(text: str) -> list[str]:
    runs: list[list[str]] = [[]]
    stage = -1
    for line in text.split("\n"):
        opening = next((i for i, words in enumerate(_OPENINGS) if words in line), None)
        is_command = _PROGRAM.search(line) and " -" in line and stage == len(_OPENINGS)
        if is_command or (opening is not None and opening <= stage):
            runs.append([])
            stage = -1
        runs[-1].append(line)
        if opening is not None:
            stage = opening
        elif _ROW.fullmatch(line):
            stage = len(_OPENINGS)
    return ["\n".join(lines) for lines in runs]


def _timings(run: str) -> Iterator[_Timing]:
    lines = run.rstrip().split("\n")
    for line in lines:
        if match := _ROW.fullmatch(line):
            size, count, dtype, op, root, *figures = match.groups()
            settings = (int(size), int(count), dtype, op, None if root is None else int(root))
            for in_place, part in ((False, figures[:4]), (True, figures[4:])):
                if int(size) and float(part[0]):
                    yield _Timing(*settings, in_place, *part)
        elif re.match(_ROW_START, line) and line is not lines[-1] and not _FAILURE.search(run):
            raise BadInput(f"cannot read the row {' '.join(line.split())!r}. Fix or delete it")


def _half_unit(printed: str) -> float:
    digits, _, exponent = printed.lower().partition("e")
    return 0.5 * 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))


@dataclass
class _Reading:
    """One way to read a table. The printed bus bandwidth tells whether it is the right one."""

    collective: Collective
    ranks: int
    unit_us: float
    size_is_chunk: bool

    def size(self, timing: _Timing) -> int:
        return timing.size * (self.ranks if self.size_is_chunk else 1)

    def fits(self, timing: _Timing) -> bool:
        collective, name = self.collective, self.collective.name
        chunks = self.ranks if collective.has_chunks else 1
        if self.size(timing) != timing.elements * _DTYPES[timing.dtype][1] * chunks:
            return False
        if not collective.moves_data:
            return False
        if collective.reduces and timing.op in (None, "none", "N/A"):
            return False
        if name in ("allgather", "broadcast", "gather", "scatter") and timing.op not in (
            None,
            "none",
        ):
            return False
        if collective.has_root != (timing.root is not None and timing.root >= 0):
            return False
        work = self.size(timing) * collective.bus_factor(self.ranks) / self.unit_us / 1e3
        time, slack = float(timing.time), _half_unit(timing.time)
        printed, margin = float(timing.busbw), _half_unit(timing.busbw) * 1.001
        return work / (time + slack) - margin <= printed <= work / (time - slack) + margin


class _Run:
    def __init__(self, text: str, timings: list[_Timing], given: Given) -> None:
        self._text, self._timings, self._given = text, timings, given
        devices = _RANK.findall(text)
        ranks = max((int(rank or device) + 1 for rank, _, device in devices), default=None)
        settle("the number of ranks", "-np", ranks, given.ranks)
        self._ranks = ranks or given.ranks or 0
        self._hosts = len({host for _, host, _ in devices}) if len(devices) == ranks else None
        # A split run prints one table: the mean time of all groups, and rates for rank 0's.
        groups: dict[str, list[str]] = {}
        for group, host in _GROUP.findall(text):
            groups.setdefault(group, []).append(host)
        self._groups = len(groups) if len(groups) > 1 else None
        if self._groups:
            first = next(iter(groups.values()))
            self._ranks, self._hosts = len(first), len(set(first))

    def rows(self) -> list[Row]:
        reading = self._reading()
        steps = re.search(r"warmup iters: \d+ iters: (\d+)", self._text)
        rows: list[Row] = []
        for timing in self._timings:
            is_checked = timing.check != "N/A" and "validation: 0" not in self._text
            is_wrong = is_checked and timing.check.isdecimal() and int(timing.check) > 0
            time_us = None if is_wrong else float(timing.time) * reading.unit_us
            row = CollectiveRow(
                run_id="",
                source="nccl-tests",
                backend="nccl",
                device="gpu",
                np=self._ranks,
                hosts=self._hosts,
                fusion="none",
                status="wrong" if is_wrong else "ok" if is_checked else "unchecked",
                collective=reading.collective.name,
                tensors=1,
                size_bytes=reading.size(timing),
                dtype=_DTYPES[timing.dtype][0],
                op=timing.op if reading.collective.reduces else None,
                in_place=timing.in_place,
                timing="pipelined",
                loop="native",
                steps=int(steps[1]) if steps else None,
                time_us=time_us,
                statistic="mean",
                time_mean_us=time_us,
                groups=self._groups,
            )
            fill_rates(row)
            rows.append(row)
        return rows

    def _reading(self) -> _Reading:
        names = self._possible_collectives()
        # Before 2019 the header said `bytes`, times were milliseconds, and a size could be a chunk.
        is_old = re.search(r"\bbytes\s+N\s+type", self._text)
        units = [1e3] if is_old else [1.0] if "(us)" in self._text else [1.0, 1e3]
        readings = [
            _Reading(COLLECTIVES[name], self._ranks, unit, is_chunk)
            for name in names
            for unit in units
            for is_chunk in {False, COLLECTIVES[name].has_chunks and self._ranks > 1}
        ]
        fitting = [reading for reading in readings if all(map(reading.fits, self._timings))]
        if not fitting:
            raise BadInput(
                f"the printed busbw does not follow from size and time for {' or '.join(names)} "
                f"on {self._ranks} ranks. Check -np and --collective, and that the log is whole"
            )
        possible = list(dict.fromkeys(reading.collective.name for reading in fitting))
        if len(possible) > 1:
            raise BadInput(
                f"this log could be of {' or '.join(possible)}. Say which with --collective"
            )
        if len(fitting) > 1:
            raise BadInput(
                "the log does not show the unit of its times. Include the table's header"
            )
        return fitting[0]

    def _possible_collectives(self) -> list[str]:
        by_program = {name.replace("_", ""): name for name in COLLECTIVES}
        programs = [name.replace("_", "") for name in _PROGRAM.findall(self._text)]
        named = {by_program[program] for program in programs if program in by_program}
        if started := re.search(r"test starting: (\w+)_perf", self._text):
            name = by_program.get(started[1].replace("_", ""))
            if not name:
                raise BadInput(
                    f"{started[1]} is not one of our collectives. Cut that run from the log"
                )
            settle("the collective", "--collective", name, self._given.collective)
            named = {name}
        if self._given.collective:
            return [self._given.collective]
        return list(
            named if len(named) == 1 else (n for n, c in COLLECTIVES.items() if c.moves_data)
        )
