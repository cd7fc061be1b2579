"""What a trace communicates, and where a replay's time went, as rows and as lines."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from allreduce_bench.replay.traces import Call, Kind, Trace
from allreduce_bench.results.console import aligned, number
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.rows import ALL_COLLECTIVES, ReplayRow, now
from allreduce_bench.text import one_line
from allreduce_bench.units import counted, format_bytes, format_time

_HEADER = ("collective", "dtype", "group", "calls", "bytes")


def traced_rows(trace: Trace, name: str, run_id: str) -> tuple[dict[Kind, ReplayRow], ReplayRow]:
    """As the trace has them: a row for each kind of call, and their total."""
    calls, sizes = _by_kind(Counter(trace.calls))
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


def _by_kind(times: Mapping[Call, int]) -> tuple[Counter[Kind], Counter[Kind]]:
    """The calls, and their bytes."""
    calls, sizes = Counter[Kind](), Counter[Kind]()
    for call, count in times.items():
        calls[call.kind] += count
        sizes[call.kind] += count * call.size_bytes
    return calls, sizes


def describe_trace(trace: Trace, name: str) -> Iterator[str]:
    ranks = counted(trace.ranks, "rank") if trace.ranks else "an unknown number of ranks"
    steps = counted(trace.steps, "step") if trace.steps else "no steps marked"
    yield one_line(f"# {name}: {trace.format} of one rank in a job of {ranks}; {steps}")
    yield from (one_line(f"# {note}") for note in trace.notes)


def trace_findings(trace: Trace, name: str) -> list[Finding]:
    return [Finding("trace", "warn", f"in {name}, {gap}", subject=name) for gap in trace.gaps]


def traffic_lines(trace: Trace, rows: Mapping[Kind, ReplayRow], total: ReplayRow) -> Iterator[str]:
    """Of a dry run."""
    calls, sizes = _by_kind(trace.in_steps)
    header = [*_HEADER, "traced time"]
    table = [[*_cells(row), _time(row.trace_time_us)] for row in (*rows.values(), total)]
    if steps := trace.steps:
        header += ["calls a step", "size a step"]
        in_steps = [*((calls[kind], sizes[kind]) for kind in rows), (calls.total(), sizes.total())]
        for cells, (count, size) in zip(table, in_steps, strict=True):
            cells += [f"{count / steps:.6g}", format_bytes(size / steps)]
    yield from aligned(header, table)
    if trace.steps and (outside := total.calls - calls.total()):
        yield f"# {counted(outside, 'call')} outside the steps, and not in a step's figures"
    if any(kind.collective in ("allgather", "reduce_scatter") for kind in rows):
        yield "# bytes count all ranks' chunks of an allgather or a reduce_scatter"
    for kind, row in rows.items():
        if kind.collective == "allgather" and kind.group_size:
            chunk = round(row.size_bytes / row.calls / kind.group_size)
            yield f"# one rank's chunk of the mean {kind.dtype} allgather is {chunk:,} B"


def replay_lines(trace: Trace, rows: Sequence[ReplayRow]) -> Iterator[str]:
    """Of one backend. The last row is the total."""
    total = rows[-1]
    yield from aligned(
        [*_HEADER, "time", "share", "GB/s", "traced time", "status"],
        [
            [
                *_cells(row),
                _time(row.time_us),
                f"{row.time_us / total.time_us:.0%}" if row.time_us and total.time_us else "-",
                number(row.size_bytes / row.time_us / 1e3 if row.time_us else None),
                _time(row.trace_time_us),
                row.status + (f": {one_line(row.note)}" if row.note else ""),
            ]
            for row in rows
        ],
    )
    if total.time_us:
        longest = max(rows[:-1], key=lambda row: row.time_us or 0)
        what = " ".join(filter(None, [longest.dtype, longest.collective]))
        steps = trace.steps if trace.in_steps.total() == total.calls and not trace.gaps else None
        each = f", {_time(total.time_us / steps)} a step" if steps else ""
        whole = "what could be read of the trace" if trace.gaps else "the trace"
        yield (
            f"On {total.backend} {whole} takes {_time(total.time_us)}{each}, and "
            f"{(longest.time_us or 0) / total.time_us:.0%} of that is {what}, in calls of "
            f"{format_bytes(longest.size_bytes / longest.calls)} on average."
        )


def _cells(row: ReplayRow) -> list[str]:
    group = str(row.group_size or "-")
    if row.trace_group_size not in (None, row.group_size):
        group += f" (was {row.trace_group_size})"
    return [row.collective, row.dtype or "-", group, str(row.calls), f"{row.size_bytes:,}"]


def _time(microseconds: float | None) -> str:
    return format_time(microseconds) if microseconds else "-"
