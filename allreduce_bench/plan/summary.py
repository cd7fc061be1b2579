"""Plans as rows of `replay/1`, and as lines for the console."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from allreduce_bench.analysis import group_by
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.plan.estimate import Plan, Timings, bytes_of
from allreduce_bench.plan.model import Model
from allreduce_bench.plan.placement import Placement
from allreduce_bench.plan.rules import HIDEABLE_DIMENSIONS, TIED
from allreduce_bench.plan.stage import Step
from allreduce_bench.replay.fitting import Grouping
from allreduce_bench.replay.summary import time_cell
from allreduce_bench.results.console import format_table
from allreduce_bench.results.rows import (
    ALL_COLLECTIVES,
    ReplayRow,
    format_parameters,
    parse_parameters,
)
from allreduce_bench.text import one_line
from allreduce_bench.units import counted, format_bytes, format_time

MAX_LAYOUTS_SHOWN = 20


def plan_rows(
    plan: Plan, timings: Timings, blank: ReplayRow, tflops: float | None
) -> list[ReplayRow]:
    """Return a row for each dimension, group and kind of call, and then one for their total."""
    step = plan.step
    settings = {
        "batch_size": step.batch_size,
        "sequence_length": step.sequence_length,
        "micro_batches": step.micro_batches,
        "dtype": step.dtype,
        "skew": None if step.skew == 1 else f"{step.skew:g}",
        "recompute": "on" if step.recomputes else None,
    }
    parameters = format_parameters({**parse_parameters(blank.parameters), **settings})
    blank = replace(blank, layout=str(plan.layout), trace_steps=1, parameters=parameters)
    rows, by_kind = (
        [],
        group_by(plan.calls, lambda one: (one.dimension, one.grouping, one.call.kind)),
    )
    for (dimension, grouping, kind), calls in (
        *by_kind.items(),
        ((None, None, None), [*plan.calls]),
    ):
        row = replace(blank, collective=ALL_COLLECTIVES, dimension=dimension)
        if kind and grouping:
            row.collective, row.dtype = kind.collective, kind.dtype
            row.group_size, row.group_stride = grouping
        row.calls = sum(plan.calls[one] for one in calls)
        row.size_bytes = sum(plan.calls[one] * one.call.size_bytes for one in calls)
        if reasons := [timings.missing[one.call] for one in calls if one.call in timings.missing]:
            row.status, row.note = "wrong" if timings.wrong else "skipped", reasons[0]
        elif timings.of_call:
            seconds = sum(plan.calls[one] * timings.of_call[one.call].seconds for one in calls)
            row.time_us = row.time_per_step_us = 1e6 * seconds
        rows.append(row)
    total = rows[-1]
    total.memory_bytes, total.bubble = round(plan.memory.total), plan.bubble
    if tflops and total.time_us:
        total.step_low_us, total.step_high_us = (1e6 * s for s in plan.step_time(timings, tflops))
    return rows


def describe_model(model: Model, step: Step) -> str:
    experts = f", each token on {model.experts_per_token} of {model.experts} experts"
    precision = "" if step.dtype == "float32" else " with float32 reductions"
    return one_line(
        f"# {model.name}: {model.parameters:,} parameters in {counted(len(model.layers), 'layer')}"
        f"{experts * bool(model.experts)}; {step.dtype}{precision}"
        f"{'; activation checkpointing' * step.recomputes}"
    )


def plan_lines(
    plan: Plan,
    rows: Sequence[ReplayRow],
    timings: Timings,
    placement: Placement,
    tflops: float | None,
) -> Iterator[str]:
    """Yield the description of one layout: its calls, its groups, its time and its memory."""
    layout, step, total = plan.layout, plan.step, rows[-1]
    batches = f"{step.micro_batches} micro-batch{'es' * (step.micro_batches != 1)}"
    yield (
        f"# {layout}: a step is {counted(layout.replicas, 'replica')} × {batches} × "
        f"{counted(step.batch_size, 'sequence')} × {step.sequence_length:,} = "
        f"{plan.tokens:,} tokens"
    )
    whose = f" of stage {plan.stage}, which communicates most" * (layout.pp > 1)
    yield f"\n# A step's calls on one rank{whose}"
    header = ["dimension", "collective", "dtype", "group", "calls", "bytes", "time"]
    yield from format_table(header, [_call_cells(row) for row in rows])
    if plan.calls:
        yield "\n# The groups"
        header = ["dimension", "groups", "their ranks", "cross hosts", "time a step", "can hide"]
        yield from format_table(header, [*_group_cells(rows[:-1], placement)])
    yield ""
    if total.time_us:
        hideable = plan.hideable_seconds(timings)
        yield (
            f"Communication: {format_time(total.time_us)} a step, of which "
            f"{format_time(1e6 * hideable)} can hide behind compute"
        )
    if layout.pp > 1:
        yield f"Pipeline bubble: {plan.bubble:.1%} of a step"
    if tflops:
        yield f"Compute: {format_time(plan.flops / tflops / 1e6)} a step at {tflops:g} TFLOPS"
    if total.step_low_us:
        yield f"Step: {_time_range(total)}, from full overlap with compute to none"
    uses = zip(("weights and Adam", *plan.memory._fields[1:]), plan.memory, strict=True)
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in uses if size)
    yield f"Memory: about {format_bytes(plan.memory.total)} a rank at its peak ({parts})"


def _call_cells(row: ReplayRow) -> list[str]:
    what = [row.dimension or "all", row.collective if row.dimension else "-", row.dtype or "-"]
    figures = [str(row.group_size or "-"), str(row.calls), f"{row.size_bytes:,}"]
    return [*what, *figures, time_cell(row.time_us)]


def _group_cells(rows: Sequence[ReplayRow], placement: Placement) -> Iterator[list[str]]:
    by_group = group_by(
        rows, lambda r: (r.dimension or "", Grouping(r.group_size or 1, r.group_stride or 1))
    )
    for (dimension, grouping), own in by_group.items():
        groups, hosts = placement.members(grouping), placement.hosts_by_group(grouping)
        crossing = int((hosts > 1).sum())
        crosses = "all" if crossing == len(groups) else f"{crossing} do" if crossing else "none"
        crosses += f" ({hosts.max()} hosts a group)" * bool(crossing)
        ranks = " ".join([*map(_list_ranks, groups[:2]), *["..."] * (len(groups) > 2)])
        if dimension == TIED:
            ranks = "the first stage's with the last's"
        times = [row.time_us for row in own]
        time = time_cell(sum(filter(None, times)) if all(times) else None)
        hides = "yes" if dimension in HIDEABLE_DIMENSIONS else "no"
        yield [dimension, str(len(groups)), ranks, crosses, time, hides]


def _list_ranks(ranks: Array) -> str:
    shown = ranks.tolist() if len(ranks) <= 4 else [ranks[0], ranks[1], "...", ranks[-1]]
    return f"[{', '.join(map(str, shown))}]"


def ranking_table(
    plans: Sequence[Plan], totals: Sequence[ReplayRow], timings: Timings, tflops: float | None
) -> list[str]:
    """Return the lines of a table of layouts, in the order given."""
    header = [
        "layout",
        "micro-batches",
        "memory",
        "bubble",
        "bytes",
        "communication",
        "can hide",
        "compute",
        "step",
    ]
    table = []
    for plan, total in zip(plans[:MAX_LAYOUTS_SHOWN], totals, strict=False):
        hideable = None
        if total.time_us:
            hideable = f"{1e6 * plan.hideable_seconds(timings) / total.time_us:.0%}"
        table.append(
            [
                *(str(plan.layout), str(plan.step.micro_batches), format_bytes(plan.memory.total)),
                *(
                    f"{plan.bubble:.0%}",
                    format_bytes(bytes_of(plan.calls)),
                    time_cell(total.time_us),
                ),
                *(
                    hideable or "-",
                    time_cell(tflops and plan.flops / tflops / 1e6),
                    _time_range(total),
                ),
            ]
        )
    lines = format_table(header, table)
    if (more := len(plans) - MAX_LAYOUTS_SHOWN) > 0:
        lines.append(f"# and {more} more, which --csv saves too")
    return lines


def _time_range(total: ReplayRow) -> str:
    return " to ".join(dict.fromkeys(map(time_cell, (total.step_low_us, total.step_high_us))))
