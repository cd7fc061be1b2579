"""What a reader should know first, in plain sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence

from allreduce_bench.analysis.completeness import short_launches
from allreduce_bench.analysis.gates import wrong_result
from allreduce_bench.analysis.naming import describe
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
from allreduce_bench.analysis.slow_links import Verdict, matrices
from allreduce_bench.analysis.winners import contests, without_wrong
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import verdict_of
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import BenchmarkRow, Row
from allreduce_bench.results.uncertainty import MIN_VALUES_FOR_MEDIAN_INTERVAL
from allreduce_bench.units import counted, format_bytes, format_time

_MOST_OF_A_KIND = 12
_SAME_TASK = (
    *("workload", "tensors", "collective", "dtype", "np", "hosts", "fusion", "groups", "group"),
)


def faults(results: Results) -> list[str]:
    rows = results.rows
    benchmark = [row for row in rows if isinstance(row, BenchmarkRow)]
    wrong = dict.fromkeys(wrong_result(row) for row in benchmark if row.status == "wrong")
    lines = _some([f"Wrong result: {case}." for case in wrong])
    short = short_launches(rows, results.environments)
    lines += _some([f"Ended early: {launch.message}." for launch in short if launch.is_certain])
    for run_id, matrix in matrices(rows).items():
        found = (finding for finding in Verdict(matrix).findings() if finding.fails)
        lines += _some([f"{finding}, in run {run_id}." for finding in found])
    return lines


def highlights(rows: Sequence[Row]) -> list[str]:
    kinds = (_sweeps, _barriers, _models, _training, _healthy_links, _caveats)
    return [line for kind in kinds for line in _some(list(kind(rows)))]


def _some(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_OF_A_KIND
    if more > 0:
        return [*lines[:_MOST_OF_A_KIND], f"And {more} more like these."]
    return lines


def _sweeps(rows: Sequence[Row]) -> Iterator[str]:
    for series in sweeps(rows):
        rates = {
            size: e.median for size, p in series.points.items() if (e := estimate(p, "busbw_gb_s"))
        }
        if rates:
            smallest, best = min(rates), max(rates, key=rates.__getitem__)
            yield (
                f"{series.name} takes {format_time(median_of(series.points[smallest], 'time_us'))} "
                f"for {format_bytes(smallest)} on {series.settings['np']} ranks. Its bus bandwidth "
                f"peaks at {number(rates[best])} GB/s, at {format_bytes(best)}."
            )


def _barriers(rows: Sequence[Row]) -> Iterator[str]:
    for series in barriers(rows):
        time = format_time(median_of(series.points[0], "time_us"))
        yield f"{series.name} takes {time} for a barrier on {series.settings['np']} ranks."


def _models(rows: Sequence[Row]) -> Iterator[str]:
    rivals: dict[str, list[Series]] = {}
    for series in without_wrong(model_runs(rows), rows):
        task = describe(series.settings, _SAME_TASK)
        rivals.setdefault(task, []).append(series)
    for task, entrants in rivals.items():
        by_size = contests(entrants)
        for size in sorted({size for series in entrants for size in series.points}):
            contest = by_size.get(size)
            best, *others = (
                contest.ranking if contest else [s for s in entrants if size in s.points]
            )
            time, lead = median_of(best.points[size], "time_us"), ""
            if contest and contest.winner:
                ratio = median_of(others[0].points[size], "time_us") / time
                lead = f", {ratio:.2f} times as fast as {others[0].name}"
            elif contest:
                lead = f", too close to {others[0].name} to call"
            yield f"For {task}, {best.name} takes {format_time(time)}{lead}."


def _training(rows: Sequence[Row]) -> Iterator[str]:
    for series in scaling(rows):
        widest = max(series.points.values(), key=workers_of)
        fraction, workers = efficiency(series, widest), workers_of(widest)
        scaled = f", {fraction:.0%} of ideal scaling from one" if fraction and workers > 1 else ""
        yield (
            f"{series.name} trains {series.settings['model']} at "
            f"{number(median_of(widest, 'total_img_sec'))} img/sec on "
            f"{counted(workers, 'worker')}{scaled}."
        )
        if caveat := fewer_threads(series, widest):
            yield f"In that run, {caveat}."


def _healthy_links(rows: Sequence[Row]) -> Iterator[str]:
    for run_id, matrix in matrices(rows).items():
        if verdict_of(Verdict(matrix).findings()) == "pass":
            yield f"No node or link of the {len(matrix.names)} in run {run_id} is slow."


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
