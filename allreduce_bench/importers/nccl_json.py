"""What nccl-tests writes with `-J`. Its `env` is the job's whole environment, and is never read."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from allreduce_bench.importers.commands import Command
from allreduce_bench.importers.common import (
    NO_ROWS,
    Given,
    ImportedRun,
    Unusable,
    is_number,
    is_whole,
    not_ours,
    unreadable,
)
from allreduce_bench.importers.nccl_ranks import Device, RankList
from allreduce_bench.importers.nccl_rows import Run, collective_of, library_of, to_rows
from allreduce_bench.importers.nccl_table import CPU_TIME, DTYPES, Table, Timing

_START = re.compile(r'\{\s*"(?:version|args|start_time|end_time)"\s*:')
_SIGNATURE = re.compile(r'"nccl_version"|"out_of_place"|"args"\s*:\s*\[\s*"[^"]{0,4096}_perf')
_AFTER_JSON = re.compile(r"^[#{]|\Z", re.MULTILINE)
_SETTINGS = {
    "iterations": "iters",
    "aggregated_iterations": "agg iters",
    "validation": "validation",
    "graph": "graph",
}
_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)


def read(text: str, given: Given) -> tuple[list[ImportedRun], str]:
    """The runs, and the text around them, which may hold other logs."""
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
            # No line inside a document starts so, which keeps its environment from other readers.
            after = _AFTER_JSON.search(text, start.end())
            assert after
            document, position = None, after.start()
        if not _SIGNATURE.search(text, start.start(), position):
            continue  # another program's
        try:
            runs.append(replace(_read_document(document, given), is_json=True))
        except Unusable as error:
            runs.append(ImportedRun([], str(error)))
    return runs, "".join([*around, text[position:]])


def _read_document(document: dict[str, Any] | None, given: Given) -> ImportedRun:
    if document is None:
        raise Unusable("its JSON is cut short or damaged. Import the table that the job printed")
    try:
        path, *arguments = map(str, document["args"])
        command = Command(re.split(r"[/\\]", path)[-1], None, arguments)
        if "_perf" in command.program and not collective_of(command.program):
            return not_ours(command.program)
        run = _run(document, command)
    except _MALFORMED:
        # The error's own text could quote the environment.
        raise Unusable(
            "its JSON lacks the args, config or results that nccl-tests writes. "
            "Give the file as it was written"
        ) from None
    return to_rows(run, given)


def _whole(value: object) -> int:
    if not is_whole(str(value).strip().removeprefix("-")):
        raise ValueError("a size, count or root is not a whole number")
    return int(str(value))


def _is_true(value: object) -> bool:
    return value in ("true", True)


def _run(document: dict[str, Any], command: Command) -> Run:
    footer = document.get("out_of_bounds")
    if footer and (_whole(footer["count"]) or not _is_true(footer["okay"])):
        raise Unusable("the run failed: its out_of_bounds is not okay")
    if not footer and (errors := [str(error) for error in document.get("errors", []) if error]):
        raise Unusable(f"the run failed: {errors[0]!r}")
    if not document.get("results"):
        raise Unusable(NO_ROWS)
    config = document["config"]
    settings = {ours: str(_whole(config[key])) for key, ours in _SETTINGS.items() if key in config}
    if _is_true(config.get("blocking_collectives")):
        settings["blocking"] = command.option("-z", "--blocking") or "on"
    table = Table()
    for number, result in enumerate(document["results"], 1):
        try:
            for timing in list(_timings(result)):
                table.add(timing, f"result {number}")
        except _MALFORMED:
            cause = "a figure is missing, or its type is unknown"
            table.warnings.append(unreadable(f"result {number}", cause))
    collective = collective_of(command.program)
    library = library_of(f"device 0 {one.get('device_info')}" for one in config.get("devices", []))
    return Run(table, _rank_list(config), collective, command, settings, bool(footer), library)


def _rank_list(config: dict[str, Any]) -> RankList:
    each = max(_whole(config["nthreads"]) * _whole(config["ngpus"]), 1)
    devices = [
        Device(_whole(one["rank"]) // each * each, _whole(one.get("group", 0)), _host(one))
        for one in config.get("devices", [])
    ]
    return RankList(devices, per_process=each, ranks_per_line=each)


def _host(device: dict[str, Any]) -> str | None:
    return str(device.get("hostname") or "") or None


def _timings(result: dict[str, Any]) -> Iterator[Timing]:
    for key in ("out_of_place", "in_place"):
        half = result[key]
        if half is None:
            continue
        if "cpu_time" in half:
            raise Unusable(CPU_TIME)
        wrong = half.get("nwrong")
        figures = (half["time"], half["bus_bw"], wrong or "0")
        if result["type"] not in DTYPES or not all(map(is_number, figures)):
            raise ValueError
        steps = result.get(f"{key}_per_iter") or {}
        yield Timing(
            _whole(result["size"]),
            _whole(result["count"]),
            result["type"],
            str(result["redop"]) or None,
            _whole(result["root"]),
            key == "in_place",
            half["time"],
            half["bus_bw"],
            wrong or "N/A",
            counts_wrong=True,
            others={"i_min": str(steps.get("min_us")), "i_p99": str(steps.get("p99_us"))},
        )
