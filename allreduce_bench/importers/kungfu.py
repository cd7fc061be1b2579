"""Importing KungFu's all-reduce benchmark, and the `RESULT:` line of any of its benchmarks."""

import json
import re
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from allreduce_bench.cases.models import model_tensors
from allreduce_bench.importers.common import GivenFacts, ImportedRun, UnusableRun, cut_short_warning
from allreduce_bench.importers.lines import NUMBER, WHOLE, is_whole, quoted
from allreduce_bench.results.formulas import equivalent_gib_s, set_mean_time
from allreduce_bench.results.rows import CollectiveRow, format_parameters
from allreduce_bench.units import GIB

_BYTES = rf"(?P<number>{NUMBER}) ?(?P<prefix>[KMGT]?)i?B?"
_START = re.compile(
    rf"all reduce (?P<tensors>{WHOLE}) tensors of total size: {_BYTES} among (?P<np>{WHOLE}) "
    r"peers, using (?P<method>[\w+]+)"
)
_STEP = re.compile(
    rf"(?<!warmup )step (?P<step>{WHOLE}), took \S+ equivalent data rate: {_BYTES} ?/s"
)
RESULT = re.compile(
    rf"RESULT: (?P<mean>{NUMBER})(?: (?:\+-|±)(?P<spread>{NUMBER}))?(?P<unit> \(GiB/s\))?"
    r"(?: (?P<json>\{.*\}))?"
)
# KungFu's tensor sizes for these models equal ours. Those of its BERT do not.
_SAME_MODELS = ("ResNet50", "VGG16")


class ResultLine(NamedTuple):
    """A parsed RESULT line: the mean, its ±, and the attributes in its JSON."""

    mean: float
    spread: float | None
    attributes: dict[str, object]

    def parameters(self, in_columns: Collection[str]) -> str | None:
        """Return a `parameters` cell of the attributes with no column, such as the topology."""
        others = {
            re.sub(r"\W", "_", name): json.dumps(value) if isinstance(value, bool) else value
            for name, value in self.attributes.items()
            if name not in in_columns and value != ""
        }
        return format_parameters(others)


def parse_result(match: re.Match[str]) -> ResultLine:
    """Parse a match of RESULT. Raise UnusableRun if its JSON is missing or damaged."""
    try:
        attributes: dict[str, object] = json.loads(match["json"] or "")
        counts = [str(attributes.get(key, 1)) for key in ("np", "bs")]
        if not all(is_whole(count) and int(count) for count in counts):
            raise ValueError
    except (ValueError, RecursionError):
        raise UnusableRun(
            f"the line {quoted(match.string)} is cut short or damaged. Fix or delete it"
        ) from None
    spread = float(match["spread"]) if match["spread"] else None
    return ResultLine(float(match["mean"]), spread, attributes)


@dataclass
class _KungFuRun:
    start: re.Match[str] | None = None
    rates: dict[int, float] = field(default_factory=dict)  # by step
    result: re.Match[str] | None = None


def read(lines: Sequence[str], given: GivenFacts) -> Iterator[ImportedRun]:
    """Yield every run of the benchmark in the log."""
    return (ImportedRun.attempt(_read_run, run, given) for run in _split_runs(lines))


def _parse_size(match: re.Match[str]) -> float:
    return float(match["number"]) * 1024.0 ** ["", *"KMGT"].index(match["prefix"])


def _split_runs(lines: Sequence[str]) -> list[_KungFuRun]:
    runs = [_KungFuRun()]
    for line in lines:
        if start := _START.search(line):
            runs.append(_KungFuRun(start))
        elif step := _STEP.search(line):
            if runs[-1].result or int(step["step"]) < max(runs[-1].rates, default=0):
                runs.append(_KungFuRun())
            runs[-1].rates[int(step["step"])] = _parse_size(step) / GIB
        elif (result := RESULT.search(line)) and result["unit"]:
            if runs[-1].result or not _can_be_same_run(runs[-1].start, result):
                runs.append(_KungFuRun())
            runs[-1].result = result
    return [run for run in runs if run != _KungFuRun()]


def _can_be_same_run(start: re.Match[str] | None, result: re.Match[str]) -> bool:
    """Return False if the lines disagree, as when a run died and the next one's start is lost."""
    try:
        attributes = parse_result(result).attributes
    except UnusableRun:
        return True
    return not start or all(str(attributes.get(k, start[k])) == start[k] for k in ("np", "method"))


def _read_run(run: _KungFuRun, given: GivenFacts) -> ImportedRun:
    """Convert a run to its one row. Without a RESULT line, the rate is the mean of its steps."""
    if not (run.result or run.rates):
        raise UnusableRun("the run ended before its first timed step")
    if not (run.result or run.start):
        raise UnusableRun("the line `all reduce ... total size` is missing. Include it")
    if run.result:
        result, warnings = parse_result(run.result), []
    else:
        result = ResultLine(statistics.fmean(run.rates.values()), None, {})
        warnings = [cut_short_warning("KungFu's benchmark", "its RESULT line")]
    row = _to_row(run.start, result, given)
    if row.np == 1 or not result.mean:
        raise UnusableRun("its rate is 0, which gives no time")
    row.steps, row.equivalent_mean_gib_s = max(run.rates, default=0) or None, result.mean
    row.equivalent_1p96sd_gib_s = result.spread
    # The printed step times have too few digits, so the time comes from the mean rate.
    set_mean_time(row, equivalent_gib_s(row.size_bytes or 0, row.np, 1.0) / result.mean)
    means = [total / count for count, total in enumerate(accumulate(run.rates.values()), 1)]
    return ImportedRun([row], warnings=warnings, running_means=means)


def _to_row(start: re.Match[str] | None, result: ResultLine, given: GivenFacts) -> CollectiveRow:
    """Return a row with the run's settings, and no figures yet."""
    stated = {**result.attributes, **(start.groupdict() if start else {})}
    model = str(stated.get("model", "tensors"))
    counts = model_tensors(model)[1] if model in _SAME_MODELS else []
    size, tensors = 4 * sum(counts), len(counts)
    if start:
        is_subset = not stated.get("fuse") and int(start["tensors"]) != tensors  # by --max-count
        if is_subset or abs(_parse_size(start) - size) > size / 100:
            size, tensors = int(_parse_size(start)), int(start["tensors"])
    if not size or not tensors:
        raise UnusableRun(
            f"the size of {model} is unknown. Include the line `all reduce ... total size`"
        )
    # A single tensor may be the whole model, or all of its tensors fused.
    is_ambiguous = stated.get("fuse") is None and tensors == 1
    return CollectiveRow(
        run_id="",
        source="kungfu",
        backend=str(stated.get("method") or "kungfu").lower(),
        np=given.resolve_ranks(int(str(stated["np"])) if "np" in stated else None),
        fusion=None if is_ambiguous else "all" if stated.get("fuse") else "none",
        status="unchecked",
        collective="allreduce",
        workload=model,
        tensors=tensors,
        size_bytes=size,
        dtype="float32",
        op="sum",
        loop="python",
        parameters=result.parameters(("method", "np", "model", "fuse")),
    )
