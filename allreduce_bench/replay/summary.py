"""Summaries of a trace and of its replay, as CSV rows and as tables for the console."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from allreduce_bench.replay.traces.calls import CallKind, Trace, TracedCall
from allreduce_bench.results.console import format_table, number
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.rows import ALL_COLLECTIVES, ReplayRow, now
from allreduce_bench.text import one_line
from allreduce_bench.units import counted, format_bytes, format_time

_HEADER = ("collective", "dtype", "group", "calls", "bytes")

RowsByKind = Mapping[CallKind, ReplayRow]


def traced_rows(trace: Trace, name: str, run_id: str) -> tuple[RowsByKind, ReplayRow]:
    """Return a row for each kind of call and one for their total, with the traced times."""
    calls, sizes = _calls_and_bytes(Counter(trace.calls))
    total = ReplayRow(
        run_id=run_id,
        timestamp=now(),
        backend="trace",
        np=trace.ranks or 1,
        status="unchecked",
        note="; ".join([*trace.gaps, *([] if trace.ranks else ["its ranks are unknown"])]) or None,
        trace=name,
        collective=ALL_COLLECTIVES,
        calls=len(trace.calls),
        size_bytes=sizes.total(),
        time_us=trace.total_us or None,
        trace_time_us=trace.total_us or None,
        trace_steps=trace.steps,
    )
    rows = {
        kind: replace(
            total,
            collective=kind.collective,
            dtype=kind.dtype,
            group_size=kind.group_size,
            trace_group_size=kind.group_size,
            calls=calls[kind],
            size_bytes=size,
            time_us=trace.time_us.get(kind) or None,
            trace_time_us=trace.time_us.get(kind) or None,
        )
        for kind, size in sizes.most_common()
    }
    return rows, total


def _calls_and_bytes(counts: Counter[TracedCall]) -> tuple[Counter[CallKind], Counter[CallKind]]:
    calls, sizes = Counter[CallKind](), Counter[CallKind]()
    for call, count in counts.items():
        calls[call.kind] += count
        sizes[call.kind] += count * call.size_bytes
    return calls, sizes


def describe_trace(trace: Trace, name: str) -> Iterator[str]:
    ranks = counted(trace.ranks, "rank") if trace.ranks else "an unknown number of ranks"
    steps = counted(trace.steps, "step") if trace.steps else "no steps marked"
    yield one_line(f"# {name}: {trace.format} of one rank in a job of {ranks}; {steps}")
    yield from (one_line(f"# {note}") for note in trace.notes)


def gap_warnings(trace: Trace, name: str) -> list[Finding]:
    """Return a warning for each thing that is missing from the trace."""
    return [Finding("trace", "warn", f"in {name}, {gap}", subject=name) for gap in trace.gaps]


def dry_run_table(trace: Trace, rows: RowsByKind, total: ReplayRow) -> Iterator[str]:
    """Yield the lines of a table of the trace's calls, and notes on how to read it."""
    calls, sizes = _calls_and_bytes(trace.in_steps)
    header = [*_HEADER, "traced time"]
    table = [[*_first_cells(row), time_cell(row.trace_time_us)] for row in (*rows.values(), total)]
    if steps := trace.steps:
        header += ["calls a step", "size a step"]
        in_steps = [*((calls[kind], sizes[kind]) for kind in rows), (calls.total(), sizes.total())]
        for cells, (count, size) in zip(table, in_steps, strict=True):
            cells += [f"{count / steps:.6g}", format_bytes(size / steps)]
    yield from format_table(header, table)
    if trace.steps and (outside := total.calls - calls.total()):
        yield f"# {counted(outside, 'call')} outside the steps, and not in the figures per step"
    if any(kind.collective in ("allgather", "reduce_scatter") for kind in rows):
        yield "# bytes count all ranks' chunks of an allgather or a reduce_scatter"
    for kind, row in rows.items():
        if kind.collective == "allgather" and kind.group_size:
            chunk = round(row.size_bytes / row.calls / kind.group_size)
            yield f"# each rank contributes {chunk:,} B to the average {kind.dtype} allgather"


def replay_table(trace: Trace, rows: Sequence[ReplayRow]) -> Iterator[str]:
    """Yield the lines of one backend's table, and a summary. The last row is the total."""
    total, table = rows[-1], []
    for row in rows:
        share = f"{row.time_us / total.time_us:.0%}" if row.time_us and total.time_us else "-"
        rate = number(row.size_bytes / row.time_us / 1e3 if row.time_us else None)
        status = row.status + (f": {one_line(row.note)}" if row.note else "")
        measured = [time_cell(row.time_us), time_cell(row.time_per_step_us), share, rate]
        table.append([*_first_cells(row), *measured, time_cell(row.trace_time_us), status])
    header = [*_HEADER, "time", "time a step", "share", "GB/s", "traced time", "status"]
    yield from format_table(header, table)
    if total.time_us:
        longest = max(rows[:-1], key=lambda row: row.time_us or 0)
        what = " ".join(filter(None, [longest.dtype, longest.collective]))
        each = f", {time_cell(total.time_per_step_us)} a step" * bool(total.time_per_step_us)
        whole = "the readable part of the trace" if trace.gaps else "the trace"
        yield (
            f"On {total.backend}, {whole} takes {time_cell(total.time_us)}{each}, and "
            f"{(longest.time_us or 0) / total.time_us:.0%} of that is {what}, in calls of "
            f"{format_bytes(longest.size_bytes / longest.calls)} on average."
        )


def _first_cells(row: ReplayRow) -> list[str]:
    """Return the cells under `_HEADER`, with which both tables start."""
    group = str(row.group_size or "-")
    if row.trace_group_size not in (None, row.group_size):
        group += f" (was {row.trace_group_size})"
    return [row.collective, row.dtype or "-", group, str(row.calls), f"{row.size_bytes:,}"]


def time_cell(microseconds: float | None) -> str:
    return format_time(microseconds) if microseconds else "-"
