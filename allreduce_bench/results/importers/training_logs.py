"""Horovod's synthetic benchmark, and KungFu's, which prints the same lines and a RESULT."""

import re
from collections.abc import Iterator
from typing import Any

from allreduce_bench.errors import BadInput
from allreduce_bench.results.importers.common import NUMBER, Given, ImportedRun, sections, settle
from allreduce_bench.results.importers.kungfu import RESULT, attributes_of
from allreduce_bench.results.rows import TrainingRow
from allreduce_bench.results.uncertainty import mean_interval

_START = re.compile(r"\bModel: \S+\s+(?:.*\n){0,20}?\s*Batch size: ")
_ITERATION = re.compile(rf"Iter #\d+: ({NUMBER}) img/sec")
_SUMMARY = re.compile(rf"Img/sec per (\S+): ({NUMBER})(?: \+-({NUMBER}))?")
_RANKS = re.compile(r"(?:Number of [CG]PUs:|Total img/sec on) (\d+)")
_KUNGFU_STRATEGIES = {
    "sync-sgd": "allreduce",
    "sync-sgd-nccl": "allreduce",
    "sync-sgd-hierarchical-nccl": "allreduce",
    "async-sgd": "pair-averaging",
}


def read(text: str, given: Given) -> Iterator[ImportedRun]:
    runs = [run for _, run in sections(text, _START)]
    # What `grep RESULT` leaves: each line is a run.
    for run in runs or [match[0] for match in RESULT.finditer(text) if not match["unit"]]:
        result = next((match for match in RESULT.finditer(run) if not match["unit"]), None)
        summary = _SUMMARY.search(run)
        if result:
            figures, attributes = (result["mean"], result["spread"]), attributes_of(result)
        elif summary:
            figures, attributes = (summary[2], summary[3]), {}
        else:
            yield ImportedRun([], "the run ended before its Img/sec line")
            continue
        if not float(figures[0]):
            yield ImportedRun([], "its img/sec is printed as 0")
            continue
        row = _row(run, attributes, given)
        row.device = ("gpu" if "gpu" in summary[1].lower() else "cpu") if summary else None
        row.img_sec = float(figures[0])
        row.img_sec_1p96sd = float(figures[1]) if figures[1] else None
        total = re.search(rf"Total img/sec on \d+ \S+: ({NUMBER})", run)
        row.total_img_sec = float(total[1]) if total else row.img_sec * row.np
        row.step_ms = row.batch_size and row.batch_size / row.img_sec * 1e3
        yield ImportedRun([row])
    if not runs and _SUMMARY.search(text) and not RESULT.search(text):
        raise BadInput("the log lacks its `Model:` and `Batch size:` lines. Include them")


def _row(run: str, attributes: dict[str, Any], given: Given) -> TrainingRow:
    def stated(pattern: str | re.Pattern[str], key: str) -> str | None:
        match = re.search(pattern, run)
        return match[1] if match else str(attributes[key]) if key in attributes else None

    ranks, batch_size = stated(_RANKS, "np"), stated(r"Batch size: (\d+)", "bs")
    settle("the number of ranks", "-np", ranks and int(ranks), given.ranks)
    workers = int(ranks or given.ranks or 0)
    optimizer = str(attributes.get("kf-opt", "sync-sgd"))
    rates = [float(rate) for rate in _ITERATION.findall(run)]
    tool = "kungfu" if attributes else "horovod"
    return TrainingRow(
        run_id="",
        source=tool,
        backend=tool,
        np=workers,
        status="unchecked",
        model=stated(r"Model: (\S+)", "model") or "unknown",
        strategy=_KUNGFU_STRATEGIES.get(optimizer, optimizer),
        workers=workers,
        batch_size=int(batch_size) if batch_size else None,
        data="synthetic",
        iters=len(rates) or None,
        img_sec_ci95=mean_interval(rates),
    )
