"""KungFu's all-reduce benchmark."""

import json
import re
import statistics
from collections.abc import Iterator
from typing import Any

from allreduce_bench.cases.models import model_tensors
from allreduce_bench.errors import BadInput
from allreduce_bench.results.importers.common import NUMBER, Given, ImportedRun, sections, settle
from allreduce_bench.results.rates import equivalent_gib_s, fill_rates
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import GIB, parse_bytes

RESULT = re.compile(
    rf"RESULT: (?P<mean>{NUMBER})(?: \+-(?P<spread>{NUMBER}))? "
    rf"(?P<unit>\(GiB/s\) )?(?P<json>\{{.*\}})"
)
_START = re.compile(
    r"all reduce (?P<tensors>\d+) tensors of total size: (?P<size>\S+) among (?P<np>\d+) peers, "
    r"using (?P<method>\S+)"
)
_STEP = re.compile(r"(?<!warmup )step \d+, took \S+ equivalent data rate: (\S+?) ?/s")
# KungFu's lists for these equal ours. Its BERT does not.
_SAME_MODELS = ("ResNet50", "VGG16")


def attributes_of(result: re.Match[str]) -> dict[str, Any]:
    try:
        attributes: dict[str, Any] = json.loads(result["json"])
        if any(int(attributes.get(key, 1)) < 1 for key in ("np", "bs")):
            raise ValueError
    except (ValueError, TypeError):
        raise BadInput(f"cannot read the line {result[0]!r}. Fix or delete it") from None
    return attributes


def read(text: str, given: Given) -> Iterator[ImportedRun]:
    runs = [run for _, run in sections(text, _START)]
    for run in runs or [match[0] for match in RESULT.finditer(text) if match["unit"]]:
        result = next((match for match in RESULT.finditer(run) if match["unit"]), None)
        rates = [parse_bytes(rate) / GIB for rate in _STEP.findall(run)]
        if not (result or rates):
            yield ImportedRun([], "the run ended before its first timed step")
            continue
        row = _row(_START.match(run), attributes_of(result) if result else {}, given)
        rate = float(result["mean"]) if result else statistics.fmean(rates)
        if row.np == 1 or not rate:
            yield ImportedRun([], "its rate is 0, which gives no time")
            continue
        row.steps, row.equivalent_mean_gib_s = len(rates) or None, rate
        row.equivalent_1p96sd_gib_s = (
            float(result["spread"]) if result and result["spread"] else None
        )
        # The printed step times have too few digits, so the time comes from the mean rate.
        row.time_us = row.time_mean_us = equivalent_gib_s(row.size_bytes or 0, row.np, 1.0) / rate
        fill_rates(row)
        yield ImportedRun([row])


def _row(start: re.Match[str] | None, attributes: dict[str, Any], given: Given) -> CollectiveRow:
    stated = {**attributes, **(start.groupdict() if start else {})}
    ranks = int(stated["np"]) if "np" in stated else None
    settle("the number of ranks", "-np", ranks, given.ranks)
    model = str(stated.get("model", "tensors"))
    counts = model_tensors(model)[1] if model in _SAME_MODELS else []
    size, tensors = 4 * sum(counts), len(counts)
    if start and abs(parse_bytes(start["size"]) - size) > size / 100:
        size, tensors = parse_bytes(start["size"]), int(start["tensors"])
    if not size:
        raise BadInput(
            f"the size of {model} is unknown. Include the line `all reduce ... total size`"
        )
    return CollectiveRow(
        run_id="",
        source="kungfu",
        backend=str(stated.get("method", "kungfu")).lower(),
        np=ranks or given.ranks or 0,
        fusion="all" if stated.get("fuse") else "none",
        status="unchecked",
        collective="allreduce",
        workload=model,
        tensors=tensors,
        size_bytes=size,
        dtype="float32",
        op="sum",
        loop="python",
        statistic="mean",
    )
