"""Horovod's synthetic benchmark, and KungFu's, which prints the same lines and a RESULT."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from allreduce_bench.importers.commands import Command, joined, option, parse_command
from allreduce_bench.importers.common import (
    WHOLE,
    Given,
    ImportedRun,
    Unusable,
    settled_ranks,
)
from allreduce_bench.importers.lines import unmarked
from allreduce_bench.importers.result_line import RESULT, Result, parse_result
from allreduce_bench.results.rows import TrainingRow
from allreduce_bench.results.uncertainty import mean_interval

# A rate is printed with a decimal, so one without it was cut short.
_RATE = rf"{WHOLE}\.[0-9]{{1,20}}"
# The lines of a run, in the order that they are printed.
_LINES = {
    "model": re.compile(r"\bModel: ([^\s\",;]+)"),
    "batch": re.compile(rf"\bBatch size: ({WHOLE})"),
    "ranks": re.compile(rf"Number of [CG]PUs: ({WHOLE})"),
    "iteration": re.compile(rf"Iter #({WHOLE}): ({_RATE}) img/sec"),
    "summary": re.compile(rf"Img/sec per (\S+): ({_RATE})(?: (?:\+-|±)({_RATE}))?"),
    "total": re.compile(rf"Total img/sec on ({WHOLE}) \S+: ({_RATE})"),
    "result": RESULT,
}
_ORDER = list(_LINES)
_PROGRAM = re.compile(r"[\w.-]{1,80}\.py")
_KUNGFU_TAG = re.compile(r"::std(?:out|err)\]")
_KUNGFU_WARMUP = re.compile(r"Warmup Step #\d")
_KUNGFU_ARGUMENT = re.compile(r"\[arg\] \[(\d+)\]=(\S*)")  # how kungfu-run echoes its command
# By --kf-optimizer: the strategy, and what moves the bytes.
_KUNGFU_OPTIMIZERS = {
    "sync-sgd": ("allreduce", "kungfu"),
    "sync-sgd-nccl": ("allreduce", "nccl"),
    "sync-sgd-hierarchical-nccl": ("allreduce", "nccl+cpu"),
    "async-sgd": ("pair-averaging", "kungfu"),
    "": ("independent", "kungfu"),
}
_IN_COLUMNS = ("framework", "np", "bs", "model", "xla", "kf-opt", "fuse", "data")


@dataclass
class _Run:
    command_line: str = ""
    lines: dict[str, re.Match[str]] = field(default_factory=dict)
    rates: dict[int, float] = field(default_factory=dict)  # by iteration
    has_kungfu_marks: bool = False

    def takes(self, kind: str, match: re.Match[str]) -> bool:
        """Whether the line can be of this run."""
        if not self.lines:
            return True
        last = list(self.lines)[-1]
        if kind == last == "iteration":
            return int(match[1]) >= max(self.rates)
        if kind == last != "result":
            return match[0] == self.lines[kind][0]
        if kind == "result" and "summary" in self.lines and "result" not in self.lines:
            return abs(float(match["mean"]) - float(self.lines["summary"][2])) < 0.051
        return _ORDER.index(kind) > _ORDER.index(last)

    def has_begun(self) -> bool:
        """Other programs print a model's name, a batch size or a number of GPUs too."""
        kinds = self.lines.keys()
        return kinds >= {"model", "batch"} or not kinds <= {"model", "batch", "ranks"}

    def stated(self, kind: str) -> str | None:
        return self.lines[kind][1] if kind in self.lines else None


def read(marked_lines: Sequence[str], given: Given) -> Iterator[ImportedRun]:
    """Takes lines with their launcher's tags, which may be all that tells the two tools apart."""
    for run in _runs(marked_lines):
        try:
            yield _read_run(run, given)
        except Unusable as error:
            yield ImportedRun([], str(error))


def _runs(marked_lines: Sequence[str]) -> list[_Run]:
    runs, command_line = [_Run()], ""
    for marked in joined(marked_lines):
        line = unmarked(marked)
        if argument := _KUNGFU_ARGUMENT.search(line):
            command_line = argument[2] if argument[1] == "0" else f"{command_line} {argument[2]}"
        elif re.search(r"python|horovodrun|kungfu-run", line) and _command(line):
            command_line = line
        elif _KUNGFU_WARMUP.search(line):
            runs[-1].has_kungfu_marks = True
        for kind, pattern in _LINES.items():
            match = pattern.search(line)
            if not match or (kind == "result" and not _is_img_sec(match)):
                continue
            if (command_line and runs[-1].lines) or not runs[-1].takes(kind, match):
                runs.append(_Run())
            run = runs[-1]
            run.command_line, command_line = run.command_line or command_line, ""
            run.lines[kind] = match
            run.has_kungfu_marks = run.has_kungfu_marks or bool(_KUNGFU_TAG.search(marked))
            if kind == "iteration":
                run.rates[int(match[1])] = float(match[2])
    return [run for run in runs if run.has_begun()]


def _is_img_sec(result: re.Match[str]) -> bool:
    """Other results have a unit, or words after their number."""
    rest = result.string[result.end("mean") :]
    return not (result["unit"] or re.match(r" ?[A-Za-z%/]", rest))


def _command(line: str) -> Command | None:
    # The flag marks a script that has no arguments as run, and not merely named.
    return parse_command(f"{line} --end", _PROGRAM)


def _read_run(run: _Run, given: Given) -> ImportedRun:
    summary, total = run.lines.get("summary"), run.lines.get("total")
    if "result" in run.lines:
        result = parse_result(run.lines["result"])
    elif not summary:
        raise Unusable("the run ended before its Img/sec line")
    elif not run.lines.keys() >= {"model", "batch"}:
        raise Unusable("the log lacks its `Model:` and `Batch size:` lines. Include them")
    else:
        result = Result(float(summary[2]), float(summary[3]) if summary[3] else None, {})
    if not result.mean:
        raise Unusable("its img/sec is printed as 0")
    row = _row(run, result, given)
    row.device = ("gpu" if "gpu" in summary[1].lower() else "cpu") if summary else None
    row.img_sec, row.img_sec_1p96sd = result.mean, result.spread
    row.total_img_sec = float(total[2]) if total else result.mean * row.np
    if not math.isclose(row.total_img_sec / row.np, result.mean, abs_tol=0.11):
        raise Unusable("its total is not its img/sec times its ranks. Check that the log is whole")
    row.step_ms = row.batch_size and row.batch_size / result.mean * 1e3
    warnings = []
    if row.strategy == "unknown":
        warnings = ["KungFu's log shows neither RESULT nor its command, so its strategy is unknown"]
    command = _command(run.command_line)
    if command and row.np == 1 < (command.processes or 0):
        warnings.append(
            f"its command started {command.processes} processes, but the run had one rank, so each "
            "may have trained alone. Use the launcher of the MPI that the tool was built with"
        )
    return ImportedRun([row], warnings=warnings)


def _agreed(what: str, *values: object) -> str | None:
    stated = list(dict.fromkeys(str(value) for value in values if value is not None))
    if len(stated) > 1:
        raise Unusable(f"it gives {what} as {' and '.join(stated)}. Check that the log is whole")
    return stated[0] if stated else None


def _tool(run: _Run, result: Result, command: Command | None) -> str:
    if framework := result.attributes.get("framework"):
        return str(framework).lower()
    if "kf-opt" in result.attributes:
        return "kungfu"
    if command and (named := re.search("horovod|byteps", command.program)):
        return named[0]
    if re.search(r"kungfu-run|--kf-optimizer|kungfu\w*\.py", run.command_line):
        return "kungfu"
    # Only KungFu's scripts name the device so, or print a RESULT with no framework.
    is_kungfu = run.has_kungfu_marks or run.stated("summary") == "/gpu:0" or result.attributes
    return "kungfu" if is_kungfu else "horovod"


def _row(run: _Run, result: Result, given: Given) -> TrainingRow:
    attributes, command = result.attributes, _command(run.command_line)
    flags = command.arguments if command else ()
    ranks = _agreed("its ranks", run.stated("ranks"), run.stated("total"), attributes.get("np"))
    launched = command.processes if command else None
    workers = settled_ranks(int(ranks) if ranks else launched, given)
    batch_size = _agreed("its batch size", run.stated("batch"), attributes.get("bs"))
    tool = _tool(run, result, command)
    strategy, backend = "allreduce", tool
    if tool == "kungfu":
        asked = command and (command.option("--kf-optimizer") or "sync-sgd")
        optimizer = str(attributes.get("kf-opt", asked or "unknown") or "")
        strategy, backend = _KUNGFU_OPTIMIZERS.get(optimizer, (optimizer, tool))
    elif "--use-adasum" in flags:
        strategy = "adasum"
    fuse = attributes.get("fuse", "--fuse" in flags or None)
    is_on_disk = attributes.get("data") == "disk" or option(flags, "--data-dir")
    return TrainingRow(
        run_id="",
        source=tool,
        backend=backend,
        np=workers,
        fusion=None if fuse is None else "all" if fuse else "none",
        status="unchecked",
        model=_agreed("its model", run.stated("model"), attributes.get("model")) or "unknown",
        strategy=strategy,
        optimizer=option(flags, "--optimizer"),
        workers=workers,
        batch_size=int(batch_size or 0) or None,
        compression="fp16" if "--fp16-allreduce" in flags else None,
        execution="xla" if attributes.get("xla") or "--xla" in flags else None,
        data="disk" if is_on_disk else "synthetic",
        iters=len(run.rates) or None,
        img_sec_ci95=mean_interval(list(run.rates.values())),
        parameters=result.parameters(_IN_COLUMNS),
    )
