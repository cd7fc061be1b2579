"""What a reader should know first, in plain sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence

from allreduce_bench.analysis.naming import describe, distinct_names, qualifiers
from allreduce_bench.analysis.series import (
    Series,
    barriers,
    efficiency,
    estimate,
    fewer_threads,
    median_of,
    model_runs,
    scaling,
    sweeps,
    workers_of,
)
from allreduce_bench.analysis.winners import contests, without_wrong
from allreduce_bench.results.console import number
from allreduce_bench.results.rows import BenchmarkRow, Row
from allreduce_bench.results.uncertainty import MIN_VALUES_FOR_MEDIAN_INTERVAL
from allreduce_bench.units import counted, format_bytes, format_time

_MOST_OF_A_KIND = 12
_SAME_TASK = (
    *("workload", "tensors", "collective", "dtype", "np", "hosts", "fusion", "groups", "group"),
)


def highlights(rows: Sequence[Row]) -> list[str]:
    kinds = (_sweeps, _barriers, _models, _training, _caveats)
    return [line for kind in kinds for line in _some(list(kind(rows)))]


def _some(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_OF_A_KIND
    if more > 0:
        return [*lines[:_MOST_OF_A_KIND], f"And {more} more like these."]
    return lines


def _sweeps(rows: Sequence[Row]) -> Iterator[str]:
    every = sweeps(rows)
    for series, brackets in zip(every, _qualifiers(every, "collective", "np"), strict=True):
        rates = {
            size: e.median for size, p in series.points.items() if (e := estimate(p, "busbw_gb_s"))
        }
        if rates:
            smallest, best, said = min(rates), max(rates, key=rates.__getitem__), series.settings
            yield (
                f"On {said['np']} ranks, {said['collective']} over {said['backend']}{brackets} "
                f"takes {format_time(median_of(series.points[smallest], 'time_us'))} for "
                f"{format_bytes(smallest)}. Its bus bandwidth peaks at {number(rates[best])} GB/s, "
                f"at {format_bytes(best)}."
            )


def _qualifiers(every: Sequence[Series], *said: str) -> list[str]:
    return qualifiers([series.settings for series in every], ("backend", *said))


def _barriers(rows: Sequence[Row]) -> Iterator[str]:
    for series in barriers(rows):
        time = format_time(median_of(series.points[0], "time_us"))
        yield f"{series.name} takes {time} for a barrier on {series.settings['np']} ranks."


def _models(rows: Sequence[Row]) -> Iterator[str]:
    rivals: dict[str, list[Series]] = {}
    for series in without_wrong(model_runs(rows), rows):
        task = describe(series.settings, _SAME_TASK)
        rivals.setdefault(task, []).append(series)
    for entrants in rivals.values():
        by_size = contests(entrants)
        short = distinct_names([series.settings for series in entrants], ("backend", "group"))
        names = dict(zip(map(id, entrants), short, strict=True))
        for size in sorted({size for series in entrants for size in series.points}):
            contest = by_size.get(size)
            best, *others = (
                contest.ranking if contest else [s for s in entrants if size in s.points]
            )
            time, lead = median_of(best.points[size], "time_us"), ""
            if contest and contest.winner:
                ratio = median_of(others[0].points[size], "time_us") / time
                lead = f", {ratio:.2f} times as fast as {names[id(others[0])]}"
            elif contest:
                lead = f", too close to {names[id(others[0])]} to call"
            said = best.settings
            packing = "unfused" if said["fusion"] == "none" else f"fused as {said['fusion']}"
            yield (
                f"On {said['np']} ranks, {said['collective']} of {said['workload']}'s "
                f"{said['dtype']} tensors, {packing}, takes {format_time(time)} over "
                f"{names[id(best)]}{lead}."
            )


def _training(rows: Sequence[Row]) -> Iterator[str]:
    every = scaling(rows)
    for series, brackets in zip(every, _qualifiers(every, "model"), strict=True):
        widest, said = max(series.points.values(), key=workers_of), series.settings
        fraction, workers = efficiency(series, widest), workers_of(widest)
        scaled = f", {fraction:.0%} of ideal scaling from one" if fraction and workers > 1 else ""
        total = median_of(widest, "total_img_sec")
        rate = f"{number(total)} img/sec"
        if length := said["sequence_length"]:
            rate = f"{number(total)} samples/sec, or {number(total * length)} tokens/sec,"
        yield (
            f"{said['model']} trains at {rate} on {counted(workers, 'worker')} over "
            f"{said['backend']}{brackets}{scaled}."
        )
        if caveat := fewer_threads(series, widest):
            yield f"In that run, {caveat}."
        if explained := [row for row in widest if row.compute_ms and row.step_ms]:
            step, compute = (median_of(explained, name) for name in ("step_ms", "compute_ms"))
            yield (
                f"Its step takes {number(step)} ms, and {number(compute)} ms without "
                "communication, so moving gradients and waiting cost "
                f"{max(0, 1 - compute / step):.0%} of it."
            )


def _caveats(rows: Sequence[Row]) -> Iterator[str]:
    benchmark = [row for row in rows if isinstance(row, BenchmarkRow)]
    statuses = Counter(row.status for row in benchmark)
    for status in ("unchecked", "skipped", "unsupported"):
        if statuses[status]:
            yield f"{statuses[status]} of {len(benchmark)} rows are {status}."
    if crowded := sum(bool(row.oversubscribed) for row in benchmark):
        yield f"{crowded} rows had more ranks than cores, so their times include waiting for one."
    points = [
        p for s in (*sweeps(rows), *model_runs(rows), *scaling(rows)) for p in s.points.values()
    ]
    if any(len({row.run_id for row in point}) < MIN_VALUES_FOR_MEDIAN_INTERVAL for point in points):
        yield (
            f"Some cases have fewer than {MIN_VALUES_FOR_MEDIAN_INTERVAL} launches, so no "
            "interval. Launches can differ by 2 times: use --repeats 7 before trusting a small "
            "difference."
        )
