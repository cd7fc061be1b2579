"""What saved rows say of a cluster, for a report that no command has judged them for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from allreduce_bench.analysis.completeness import short_launches
from allreduce_bench.analysis.gates import left_out, wrong_result
from allreduce_bench.analysis.history import bad_days, trends
from allreduce_bench.analysis.link_matrix import latest_of_each_kind, matrices
from allreduce_bench.analysis.link_share import link_share
from allreduce_bench.analysis.series import measured, median_of, scaling, workers_of
from allreduce_bench.analysis.slow_links import Verdict
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.host_lists import fold_hosts
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import BenchmarkRow, CollectiveRow, Row
from allreduce_bench.results.timestamps import by_time
from allreduce_bench.units import counted


def findings_of(results: Results, link_gb_s: float | None) -> list[Finding]:
    rows = results.rows
    wrong = (row for row in rows if isinstance(row, BenchmarkRow) and row.status == "wrong")
    found = [
        replace(finding, headline=f"Wrong result: {finding.message}")
        for finding in dict.fromkeys(map(wrong_result, wrong))
    ]
    for launch in short_launches(rows, results.environments):
        if launch.is_certain:
            found.append(Finding("crash", "fail", f"Ended early: {launch.message}"))
    found += [*_links(rows, link_gb_s), *_shares(rows, link_gb_s), *_lost_scaling(rows)]
    found += [*bad_days(trends(rows)), *left_out(rows)]
    if not any(finding.status in ("pass", "fail") for finding in found):
        message = "These results hold no standard to judge their speed against"
        remedy = "Across hosts, give --link-rate, or run `accept`"
        found.append(Finding("speed", "unknown", message, remedy))
    return found


def _links(rows: Sequence[Row], link_gb_s: float | None) -> Iterator[Finding]:
    every = matrices(rows)
    latest = latest_of_each_kind(every)
    for matrix in latest.values():
        known = {name for run in every.values() if run.kind == matrix.kind for name in run.names}
        if absent := known - set(matrix.names):
            message = f"The last run of {matrix.kind} leaves out {fold_hosts(absent)}"
            yield Finding("links", "unknown", message, hosts=tuple(sorted(absent)))
        for found in Verdict(matrix, link_gb_s=link_gb_s).findings():
            where = f" (in {matrix.kind})" if len(latest) > 1 else ""
            headline = f"{found.headline or found.message}{where}"
            yield replace(found, subject=matrix.kind, headline=headline)


def _shares(rows: Sequence[Row], link_gb_s: float | None) -> Iterator[Finding]:
    """By the last launch on each number of ranks and hosts."""
    launches: dict[tuple[int, int], list[CollectiveRow]] = {}
    for row in sorted(measured(rows, CollectiveRow), key=by_time):
        if row.collective == "allreduce" and (row.hosts or 0) > 1 and not row.groups:
            last = launches.setdefault((row.np, row.hosts or 0), [])
            if last and last[0].run_id != row.run_id:
                last.clear()
            last.append(row)
    for last in launches.values() if link_gb_s else ():
        yield link_share(last, link_gb_s or 0, f"{number(link_gb_s)} GB/s")


def _lost_scaling(rows: Sequence[Row]) -> Iterator[Finding]:
    for series in scaling(rows):
        points = [p for p in (series.alone, *series.points.values()) if p]
        rates = {workers_of(point): median_of(point, "total_img_sec") for point in points}
        most, best = max(rates), max(rates, key=rates.__getitem__)
        if best < most:
            message = (
                f"{counted(most, 'worker')} are slower than {best} on {series.settings['model']} "
                f"over {series.settings['backend']}: {number(rates[most])} img/sec in all, against "
                f"{number(rates[best])}"
            )
            yield Finding("scaling", "warn", message)
