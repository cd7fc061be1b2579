"""KungFu's all-reduce benchmark."""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from allreduce_bench.cases.models import model_tensors
from allreduce_bench.importers.common import (
    NUMBER,
    WHOLE,
    Given,
    ImportedRun,
    Unusable,
    cut_short,
    set_mean_time,
    settled_ranks,
)
from allreduce_bench.importers.result_line import RESULT, Result, parse_result
from allreduce_bench.results.rates import equivalent_gib_s
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import GIB

_BYTES = rf"(?P<number>{NUMBER}) ?(?P<prefix>[KMGT]?)i?B?"
_START = re.compile(
    rf"all reduce (?P<tensors>{WHOLE}) tensors of total size: {_BYTES} among (?P<np>{WHOLE}) "
    r"peers, using (?P<method>[\w+]+)"
)
_STEP = re.compile(
    rf"(?<!warmup )step (?P<step>{WHOLE}), took \S+ equivalent data rate: {_BYTES} ?/s"
)
# KungFu's lists for these equal ours. Its BERT does not.
_SAME_MODELS = ("ResNet50", "VGG16")


@dataclass
class _Run:
    start: re.Match[str] | None = None
    rates: dict[int, float] = field(default_factory=dict)  # by step
    result: re.Match[str] | None = None


def read(lines: Sequence[str], given: Given) -> Iterator[ImportedRun]:
    for run in _runs(lines):
        try:
            yield from _read_run(run, given)
        except Unusable as error:
            yield ImportedRun([], str(error))


def _bytes(match: re.Match[str]) -> float:
    return float(match["number"]) * 1024.0 ** ["", *"KMGT"].index(match["prefix"])


def _runs(lines: Sequence[str]) -> list[_Run]:
    runs = [_Run()]
    for line in lines:
        if start := _START.search(line):
            runs.append(_Run(start))
        elif step := _STEP.search(line):
            if runs[-1].result or int(step["step"]) < max(runs[-1].rates, default=0):
                runs.append(_Run())
            runs[-1].rates[int(step["step"])] = _bytes(step) / GIB
        elif (result := RESULT.search(line)) and result["unit"]:
            if runs[-1].result or not _agree(runs[-1].start, result):
                runs.append(_Run())
            runs[-1].result = result
    return [run for run in runs if run != _Run()]


def _agree(start: re.Match[str] | None, result: re.Match[str]) -> bool:
    """Whether they can be of one run. Not if the run before died, and this one's start is lost."""
    try:
        attributes = parse_result(result).attributes
    except Unusable:
        return True
    return not start or all(str(attributes.get(k, start[k])) == start[k] for k in ("np", "method"))


def _read_run(run: _Run, given: Given) -> Iterator[ImportedRun]:
    if not (run.result or run.rates):
        raise Unusable("the run ended before its first timed step")
    if not (run.result or run.start):
        raise Unusable("steps have lost their line `all reduce ... total size`. Include it")
    if run.result:
        result, warnings = parse_result(run.result), []
    else:
        result = Result(statistics.fmean(run.rates.values()), None, {})
        warnings = [cut_short("KungFu's benchmark", "its RESULT line")]
    row = _row(run.start, result, given)
    if row.np == 1 or not result.mean:
        raise Unusable("its rate is 0, which gives no time")
    row.steps, row.equivalent_mean_gib_s = max(run.rates, default=0) or None, result.mean
    row.equivalent_1p96sd_gib_s = result.spread
    # The printed step times have too few digits, so the time comes from the mean rate.
    set_mean_time(row, equivalent_gib_s(row.size_bytes or 0, row.np, 1.0) / result.mean)
    means = [total / count for count, total in enumerate(accumulate(run.rates.values()), 1)]
    yield ImportedRun([row], warnings=warnings, running_means=means)


def _row(start: re.Match[str] | None, result: Result, given: Given) -> CollectiveRow:
    stated = {**result.attributes, **(start.groupdict() if start else {})}
    model = str(stated.get("model", "tensors"))
    counts = model_tensors(model)[1] if model in _SAME_MODELS else []
    size, tensors = 4 * sum(counts), len(counts)
    if start:
        is_cut = not stated.get("fuse") and int(start["tensors"]) != tensors  # by --max-count
        if is_cut or abs(_bytes(start) - size) > size / 100:
            size, tensors = int(_bytes(start)), int(start["tensors"])
    if not size or not tensors:
        raise Unusable(
            f"the size of {model} is unknown. Include the line `all reduce ... total size`"
        )
    return CollectiveRow(
        run_id="",
        source="kungfu",
        backend=str(stated.get("method") or "kungfu").lower(),
        np=settled_ranks(int(stated["np"]) if "np" in stated else None, given),
        fusion=_fusion(stated.get("fuse"), tensors),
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


def _fusion(fuse: object, tensors: int) -> str | None:
    if fuse is None and tensors == 1:
        return None  # one tensor, or all of them fused
    return "all" if fuse else "none"
