"""The report's summary of the measurements, in plain sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.fastest import drop_wrong_series, rank_by_size
from allreduce_bench.analysis.naming import (
    PATTERN_FIELDS,
    distinct_names,
    distinguishing_suffixes,
    format_settings,
)
from allreduce_bench.analysis.report.layouts import timed_layouts
from allreduce_bench.analysis.series import (
    barrier_series,
    estimate,
    median_of,
    model_series,
    sweep_series,
    training_series,
    worker_count,
)
from allreduce_bench.analysis.summary import fewer_threads_note, scaling_efficiency
from allreduce_bench.results.console import number
from allreduce_bench.results.formulas import MIN_VALUES_FOR_MEDIAN_INTERVAL
from allreduce_bench.results.rows import BenchmarkRow, Row
from allreduce_bench.text import one_line
from allreduce_bench.units import counted, format_bytes, format_time

_MAX_SENTENCES_PER_TOPIC = 12
_SAME_TASK = (
    *("workload", "tensors", "collective", "dtype", "np", "hosts", "fusion", "groups", "group"),
    *PATTERN_FIELDS,
)


def highlights(rows: Sequence[Row], can_repeat: bool = True) -> Iterator[str]:
    """Yield sentences on the sweeps, barriers, models, training runs and layouts, and then caveats.

    `can_repeat` says that the command which measured the rows takes --repeats.
    """
    collectives = (_describe_sweeps, _describe_barriers, _describe_models)
    topics = (*collectives, _describe_training, _describe_layouts, _caveats)
    for sentences in (list(topic(rows)) for topic in topics):
        yield from sentences[:_MAX_SENTENCES_PER_TOPIC]
        if (more := len(sentences) - _MAX_SENTENCES_PER_TOPIC) > 0:
            yield f"And {more} more like these."
    if can_repeat:
        yield from _advise_repeats(rows)


def _describe_sweeps(rows: Sequence[Row]) -> Iterator[str]:
    sweeps = sweep_series(rows)
    stated = ("backend", "collective", "np")
    suffixes = distinguishing_suffixes([series.settings for series in sweeps], stated)
    for series, suffix in zip(sweeps, suffixes, strict=True):
        estimates = {size: estimate(point, "busbw_gb_s") for size, point in series.points.items()}
        if rates := {size: rate.median for size, rate in estimates.items() if rate}:
            smallest, best, row = min(rates), max(rates, key=rates.__getitem__), series.first
            yield (
                f"On {row.np} ranks, {row.collective} over {row.backend}{suffix} "
                f"takes {format_time(median_of(series.points[smallest], 'time_us'))} for "
                f"{format_bytes(smallest)}. Its bus bandwidth peaks at {number(rates[best])} GB/s, "
                f"at {format_bytes(best)}."
            )


def _describe_barriers(rows: Sequence[Row]) -> Iterator[str]:
    for series in barrier_series(rows):
        time = format_time(median_of(series.points[0], "time_us"))
        yield f"{series.name} takes {time} for a barrier on {counted(series.first.np, 'rank')}."


def _describe_models(rows: Sequence[Row]) -> Iterator[str]:
    """Yield the fastest backend for each model's tensors, and its lead over the next."""
    correct = drop_wrong_series(model_series(rows), rows)
    for candidates in group_by(correct, lambda s: format_settings(s.settings, _SAME_TASK)).values():
        short = distinct_names([series.settings for series in candidates], ("backend", "group"))
        names = dict(zip(map(id, candidates), short, strict=True))
        for size, ranking in rank_by_size(candidates).items():
            best, *others = ranking.series
            row, time, lead = best.first, median_of(best.points[size], "time_us"), ""
            if others and ranking.has_clear_winner:
                ratio = median_of(others[0].points[size], "time_us") / time
                lead = f", {ratio:.2f} times as fast as {names[id(others[0])]}"
            elif others:
                lead = f", too close to {names[id(others[0])]} to call"
            packing = "unfused" if row.fusion == "none" else f"fused as {row.fusion}"
            yield (
                f"On {counted(row.np, 'rank')}, {row.collective} of {row.workload}'s {row.dtype} "
                f"tensors, {packing}, takes {format_time(time)} over {names[id(best)]}{lead}."
            )


def _describe_training(rows: Sequence[Row]) -> Iterator[str]:
    """Yield each training series' rate on its most workers, and what limits it if known."""
    runs = training_series(rows)
    suffixes = distinguishing_suffixes([series.settings for series in runs], ("backend", "model"))
    for series, suffix in zip(runs, suffixes, strict=True):
        widest, row = max(series.points.values(), key=worker_count), series.first
        fraction, workers = scaling_efficiency(series, widest), worker_count(widest)
        scaled = f", {fraction:.0%} of ideal scaling from one" if fraction and workers > 1 else ""
        total = median_of(widest, "total_img_sec")
        rate = f"{number(total)} img/sec"
        if length := row.sequence_length:
            rate = f"{number(total)} samples/sec, or {number(total * length)} tokens/sec,"
        where = f"{counted(workers, 'worker')} over {row.backend}{suffix}"
        yield f"{row.model} trains at {rate} on {where}{scaled}."
        if caveat := fewer_threads_note(series, widest):
            yield f"In that run, {caveat}."
        if explained := [row for row in widest if row.compute_ms and row.step_ms]:
            step, compute = (median_of(explained, name) for name in ("step_ms", "compute_ms"))
            yield (
                f"Its step takes {number(step)} ms, and {number(compute)} ms without "
                "communication, so moving gradients and waiting cost "
                f"{max(0, 1 - compute / step):.0%} of it."
            )


def _describe_layouts(rows: Sequence[Row]) -> Iterator[str]:
    """Yield the time of the first layout of each run of `plan`. Only `plan` can name a winner."""
    for title, (first, *others) in timed_layouts(rows).items():
        total = first[-1]
        layout = one_line(f"{total.layout}{', the first in its order,' * bool(others)}")
        yield f"For {title}, {layout} communicates for {format_time(total.time_us or 0)} a step."


def _caveats(rows: Sequence[Row]) -> Iterator[str]:
    """Yield sentences on rows that are unchecked, unmeasured or oversubscribed."""
    benchmarks = [row for row in rows if isinstance(row, BenchmarkRow)]
    statuses, total = Counter(row.status for row in benchmarks), counted(len(benchmarks), "row")
    for status in ("unchecked", "skipped", "unsupported"):
        if count := statuses[status]:
            yield f"{count} of {total} {'is' if count == 1 else 'are'} {status}."
    if count := sum(bool(row.oversubscribed) for row in benchmarks):
        yield f"In {count} of {total}, ranks outnumbered cores, so times include waiting for one."


def _advise_repeats(rows: Sequence[Row]) -> Iterator[str]:
    lacking = [one.has_too_few_launches() for one in sweep_series(rows) + model_series(rows)]
    if any(lacking) or any(one.has_too_few_launches() for one in training_series(rows)):
        yield (
            f"Some cases have fewer than {MIN_VALUES_FOR_MEDIAN_INTERVAL} launches, so no "
            "interval. Launches can differ by 2 times: use --repeats 7 before trusting a small "
            "difference."
        )
