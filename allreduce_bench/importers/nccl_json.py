"""Importing nccl-tests' JSON (`-J`). Its `env`, the job's whole environment, is never read."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from allreduce_bench.importers.command_lines import LoggedCommand
from allreduce_bench.importers.common import NO_ROWS, GivenFacts, ImportedRun, UnusableRun
from allreduce_bench.importers.lines import is_number, is_whole
from allreduce_bench.importers.nccl_ranks import ListedRank, RankList
from allreduce_bench.importers.nccl_rows import NcclRun, collective_of, library_of, to_rows
from allreduce_bench.importers.nccl_table import CPU_TIME, DTYPES, NcclTable, Timing

_START = re.compile(r'\{\s*"(?:version|args|start_time|end_time)"\s*:')
_SIGNATURE = re.compile(r'"nccl_version"|"out_of_place"|"args"\s*:\s*\[\s*"[^"]{0,4096}_perf')
_AFTER_JSON = re.compile(r"^[#{]|\Z", re.MULTILINE)  # No line inside a document starts this way.
_SETTINGS = {"iterations": "iters", "aggregated_iterations": "agg iters"}  # as a table names them
_SETTINGS |= {"validation": "validation", "graph": "graph"}
_TRUE = ("true", True)
_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)


def read(text: str, given: GivenFacts) -> tuple[list[ImportedRun], str]:
    """Return the runs in JSON documents, and the text around them, which may hold other logs."""
    if not _SIGNATURE.search(text):
        return [], text
    # Numbers stay as printed, as a table's do.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, strict=False)
    runs: list[ImportedRun] = []
    around, position = [], 0
    while start := _START.search(text, position):
        around.append(text[position : start.start()])
        try:
            document, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            # Skip the whole document, or other importers would read the environment in it.
            after = _AFTER_JSON.search(text, start.end())
            assert after
            document, position = None, after.start()
        if not _SIGNATURE.search(text, start.start(), position):
            continue  # It is another program's JSON.
        runs.append(replace(ImportedRun.attempt(_read_document, document, given), is_json=True))
    return runs, "".join([*around, text[position:]])


def _read_document(document: dict[str, Any] | None, given: GivenFacts) -> ImportedRun:
    """Convert one JSON document to rows. None stands for one that could not be decoded."""
    if document is None:
        raise UnusableRun("its JSON is cut short or damaged. Import the table that the job printed")
    try:
        path, *arguments = map(str, document["args"])
        command = LoggedCommand(re.split(r"[/\\]", path)[-1], None, arguments)
        if "_perf" in command.program and not collective_of(command.program):
            return ImportedRun.unsupported(command.program)
        run = _parse_run(document, command)
    except _MALFORMED:
        # The error's own text could quote the environment.
        raise UnusableRun(
            "its JSON lacks the args, config or results that nccl-tests writes. "
            "Give the file as it was written"
        ) from None
    return to_rows(run, given)


def _parse_int(value: object) -> int:
    if not is_whole(str(value).strip().removeprefix("-")):
        raise ValueError("a size, count or root is not a whole number")
    return int(str(value))


def _parse_run(document: dict[str, Any], command: LoggedCommand) -> NcclRun:
    footer = document.get("out_of_bounds")
    if footer and (_parse_int(footer["count"]) or footer["okay"] not in _TRUE):
        raise UnusableRun("the run failed: its out_of_bounds is not okay")
    if not footer and (errors := [str(error) for error in document.get("errors", []) if error]):
        raise UnusableRun(f"the run failed: {errors[0]!r}")
    if not document.get("results"):
        raise UnusableRun(NO_ROWS)
    config = document["config"]
    settings = {_SETTINGS[key]: str(_parse_int(config[key])) for key in _SETTINGS if key in config}
    if config.get("blocking_collectives") in _TRUE:
        settings["blocking"] = command.option("-z", "--blocking") or "on"
    table = NcclTable()
    for number, result in enumerate(document["results"], 1):
        try:
            for timing in list(_read_timings(result)):
                table.add(timing, f"result {number}")
        except _MALFORMED:
            table.warn_of_bad_row(f"result {number}", "a figure is missing, or its type is unknown")
    collective, ranks = collective_of(command.program), _read_rank_list(config)
    library = library_of(f"device 0 {one.get('device_info')}" for one in config.get("devices", []))
    return NcclRun(table, ranks, collective, command, settings, bool(footer), library)


def _read_rank_list(config: dict[str, Any]) -> RankList:
    per_process = max(_parse_int(config["nthreads"]) * _parse_int(config["ngpus"]), 1)
    devices = [
        ListedRank(
            _parse_int(one["rank"]) // per_process * per_process,
            _parse_int(one.get("group", 0)),
            str(one.get("hostname") or "") or None,
        )
        for one in config.get("devices", [])
    ]
    return RankList(devices, per_process=per_process, ranks_per_line=per_process)


def _read_timings(result: dict[str, Any]) -> Iterator[Timing]:
    """Yield the out-of-place and in-place timings of one entry of `results`."""
    for key in ("out_of_place", "in_place"):
        figures = result[key]
        if figures is None:
            continue
        if "cpu_time" in figures:
            raise UnusableRun(CPU_TIME)
        wrong = figures.get("nwrong")
        numbers = (figures["time"], figures["bus_bw"], wrong or "0")
        if result["type"] not in DTYPES or not all(map(is_number, numbers)):
            raise ValueError
        steps = result.get(f"{key}_per_iter") or {}
        yield Timing(
            _parse_int(result["size"]),
            _parse_int(result["count"]),
            result["type"],
            str(result["redop"]) or None,
            _parse_int(result["root"]),
            key == "in_place",
            figures["time"],
            figures["bus_bw"],
            wrong or "N/A",
            counts_wrong=True,
            others={"i_min": str(steps.get("min_us")), "i_p99": str(steps.get("p99_us"))},
        )
