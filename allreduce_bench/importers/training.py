"""Importing Horovod's synthetic benchmark, and KungFu's, which adds a RESULT line to it."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from allreduce_bench.importers.command_lines import (
    LoggedCommand,
    join_continued,
    option,
    parse_command,
)
from allreduce_bench.importers.common import GivenFacts, ImportedRun, UnusableRun
from allreduce_bench.importers.kungfu import RESULT, ResultLine, parse_result
from allreduce_bench.importers.lines import WHOLE, remove_tags
from allreduce_bench.importers.prefixes import find_prefix
from allreduce_bench.results.formulas import mean_interval
from allreduce_bench.results.rows import TrainingRow

# A rate is printed with a decimal, so one without it was cut short.
_RATE = rf"{WHOLE}\.[0-9]{{1,20}}"
# The lines of a run, in the order that they are printed.
_LINE_PATTERNS = {
    "model": re.compile(r"\bModel: ([^\s\",;]+)"),
    "batch": re.compile(rf"\bBatch size: ({WHOLE})"),
    "ranks": re.compile(rf"Number of [CG]PUs: ({WHOLE})"),
    "iteration": re.compile(rf"Iter #({WHOLE}): ({_RATE}) img/sec"),
    "summary": re.compile(rf"Img/sec per (\S+): ({_RATE})(?: (?:\+-|±)({_RATE}))?"),
    "total": re.compile(rf"Total img/sec on ({WHOLE}) \S+: ({_RATE})"),
    "result": RESULT,
}
_ORDER = list(_LINE_PATTERNS)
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
class _TrainingRun:
    """The lines of one run, by their kind in `_LINE_PATTERNS`."""

    command_line: str = ""
    lines: dict[str, re.Match[str]] = field(default_factory=dict)
    rates: dict[int, float] = field(default_factory=dict)  # by iteration
    has_kungfu_marks: bool = False

    def can_include(self, kind: str, match: re.Match[str]) -> bool:
        """Return whether this line can belong to the run, given the lines that it already has."""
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

    def is_benchmark_output(self) -> bool:
        """Return False if it has only lines that other programs print too, such as `Model:`."""
        kinds = self.lines.keys()
        return kinds >= {"model", "batch"} or not kinds <= {"model", "batch", "ranks"}

    def value(self, kind: str) -> str | None:
        """Return the first value on the line of this kind, if the run has that line."""
        return self.lines[kind][1] if kind in self.lines else None


def read(raw_lines: Sequence[str], given: GivenFacts) -> Iterator[ImportedRun]:
    """Yield every run. The lines keep their launcher's tags, which can tell the tools apart."""
    return (ImportedRun.attempt(_read_run, run, given) for run in _split_runs(raw_lines))


def _split_runs(raw_lines: Sequence[str]) -> list[_TrainingRun]:
    runs, command_line = [_TrainingRun()], ""
    prefix = find_prefix([*map(remove_tags, raw_lines)])
    for raw in join_continued(raw_lines):
        line = remove_tags(raw)
        line = line[found.end() :] if (found := prefix.match(line)) else line
        if argument := _KUNGFU_ARGUMENT.search(line):
            command_line = argument[2] if argument[1] == "0" else f"{command_line} {argument[2]}"
        elif re.search(r"python|horovodrun|kungfu-run", line) and _parse_script_command(line):
            command_line = line
        elif _KUNGFU_WARMUP.search(line):
            runs[-1].has_kungfu_marks = True
        for kind, pattern in _LINE_PATTERNS.items():
            match = pattern.search(line)
            if not match or (kind == "result" and not _is_img_sec(match)):
                continue
            if (command_line and runs[-1].lines) or not runs[-1].can_include(kind, match):
                runs.append(_TrainingRun())
            run = runs[-1]
            run.command_line, command_line = run.command_line or command_line, ""
            run.lines[kind] = match
            run.has_kungfu_marks = run.has_kungfu_marks or bool(_KUNGFU_TAG.search(raw))
            if kind == "iteration":
                run.rates[int(match[1])] = float(match[2])
    return [run for run in runs if run.is_benchmark_output()]


def _is_img_sec(result: re.Match[str]) -> bool:
    """Return whether a RESULT is in img/sec. Others have a unit, or words after their number."""
    rest = result.string[result.end("mean") :]
    return not (result["unit"] or re.match(r" ?[A-Za-z%/]", rest))


def _parse_script_command(line: str) -> LoggedCommand | None:
    # Without a flag after it, a script with no arguments would count as merely mentioned.
    return parse_command(f"{line} --end", _PROGRAM)


def _read_run(run: _TrainingRun, given: GivenFacts) -> ImportedRun:
    """Convert a run to its one row, and check that its figures agree."""
    summary, total = run.lines.get("summary"), run.lines.get("total")
    if "result" in run.lines:
        result = parse_result(run.lines["result"])
    elif not summary:
        raise UnusableRun("the run ended before its Img/sec line")
    elif not run.lines.keys() >= {"model", "batch"}:
        raise UnusableRun("the log lacks its `Model:` and `Batch size:` lines. Include them")
    else:
        result = ResultLine(float(summary[2]), float(summary[3]) if summary[3] else None, {})
    if not result.mean:
        raise UnusableRun("its img/sec is printed as 0")
    row = _to_row(run, result, given)
    row.device = ("gpu" if "gpu" in summary[1].lower() else "cpu") if summary else None
    row.img_sec, row.img_sec_1p96sd = result.mean, result.spread
    row.total_img_sec = float(total[2]) if total else result.mean * row.np
    if not math.isclose(row.total_img_sec / row.np, result.mean, abs_tol=0.11):
        raise UnusableRun("its total is not img/sec times ranks. Check that the log is whole")
    row.step_ms = row.batch_size and row.batch_size / result.mean * 1e3
    warnings = []
    if row.strategy == "unknown":
        warnings = ["KungFu's log shows neither RESULT nor its command, so its strategy is unknown"]
    command = _parse_script_command(run.command_line)
    if command and row.np == 1 < (command.processes or 0):
        warnings.append(
            f"its command started {command.processes} processes, but the run had one rank, so each "
            "may have trained alone. Use the launcher of the MPI that the tool was built with"
        )
    return ImportedRun([row], warnings=warnings)


def _only_value(what: str, *values: object) -> str | None:
    """Return the value that the log states, if any. Raise UnusableRun if it states several."""
    stated = list(dict.fromkeys(str(value) for value in values if value is not None))
    if len(stated) > 1:
        raise UnusableRun(f"it gives {what} as {' and '.join(stated)}. Check that the log is whole")
    return stated[0] if stated else None


def _identify_tool(run: _TrainingRun, result: ResultLine, command: LoggedCommand | None) -> str:
    """Return the name of the tool that printed the run, such as `horovod` or `kungfu`."""
    if framework := result.attributes.get("framework"):
        return str(framework).lower()
    if "kf-opt" in result.attributes:
        return "kungfu"
    if command and (named := re.search("horovod|byteps", command.program)):
        return named[0]
    if re.search(r"kungfu-run|--kf-optimizer|kungfu\w*\.py", run.command_line):
        return "kungfu"
    # Only KungFu's scripts name the device so, or print a RESULT with no framework.
    is_kungfu = run.has_kungfu_marks or run.value("summary") == "/gpu:0" or result.attributes
    return "kungfu" if is_kungfu else "horovod"


def _to_row(run: _TrainingRun, result: ResultLine, given: GivenFacts) -> TrainingRow:
    """Return a row with the run's settings and confidence interval, and no rates yet."""
    attributes, command = result.attributes, _parse_script_command(run.command_line)
    flags = command.arguments if command else ()
    ranks = _only_value("its ranks", run.value("ranks"), run.value("total"), attributes.get("np"))
    launched = command.processes if command else None
    workers = given.resolve_ranks(int(ranks) if ranks else launched)
    batch_size = _only_value("its batch size", run.value("batch"), attributes.get("bs"))
    tool = _identify_tool(run, result, command)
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
        model=_only_value("its model", run.value("model"), attributes.get("model")) or "unknown",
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
