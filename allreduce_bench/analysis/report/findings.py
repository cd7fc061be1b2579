"""Judging saved results for the `report` command."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from allreduce_bench.analysis.campaigns import SavedCampaigns
from allreduce_bench.analysis.completeness import incomplete_launches, launches_without_rows
from allreduce_bench.analysis.history import find_trends, slow_day_findings
from allreduce_bench.analysis.links.imported import links_of_imported_pairs
from allreduce_bench.analysis.links.saved_runs import SavedLinkRuns
from allreduce_bench.analysis.links.share import link_share_finding
from allreduce_bench.analysis.links.verdict import LinkStandard
from allreduce_bench.analysis.row_findings import saved_coverage_findings, saved_wrong_results
from allreduce_bench.analysis.series import measured_rows, median_of, training_series, worker_count
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import CollectiveRow, Row, unix_time


def report_findings(results: Results, link_gb_s: float | None) -> list[Finding]:
    """Judge the latest campaign of each case, and the trend of each over the days."""
    campaigns = SavedCampaigns(results, drops_old_labels=True)
    rows, earlier = campaigns.latest().rows, campaigns.earlier_rows()
    wrong = saved_wrong_results(rows, earlier)
    findings = [replace(found, headline=f"Wrong result: {found.message}") for found in wrong]
    crashes = [message for message, is_certain in incomplete_launches(results, rows) if is_certain]
    crashes += launches_without_rows(results, rows)
    findings += [Finding("crash", "fail", f"Ended early: {message}") for message in crashes]
    findings += _link_findings(replace(results, rows=rows), link_gb_s)
    # A pair's busbw is that of all its ports, so imported pairs are compared only with each other.
    findings += _link_findings(replace(results, rows=[*links_of_imported_pairs(rows)]), None)
    findings += _link_share_findings(rows, link_gb_s) if link_gb_s else ()
    findings += _negative_scaling_warnings(rows)
    findings += slow_day_findings(find_trends(results.rows, earlier))
    findings += saved_coverage_findings(rows)
    if not any(finding.status in ("pass", "fail") for finding in findings):
        message = "There is nothing to judge the speed of these results by"
        remedy = "Across hosts, give --link-rate, or run `accept`"
        findings.append(Finding("speed", "unknown", message, remedy=remedy))
    return findings


def _link_findings(results: Results, link_gb_s: float | None) -> Iterator[Finding]:
    """Yield the findings on saved links. Headlines name their run's kind if there are several."""
    runs = SavedLinkRuns(results.rows, LinkStandard(link_gb_s=link_gb_s), results.environments)
    yield from runs.judge_earlier()
    for run, _, findings in runs.judge_current():
        where = f" (in {run.kind})" if len(runs.current) > 1 else ""
        for found in findings:
            yield replace(found, headline=f"{found.headline or found.message}{where}")


def _link_share_findings(rows: Sequence[Row], link_gb_s: float) -> Iterator[Finding]:
    """Compare the last all-reduce launch on each number of ranks and hosts with the link rate."""
    launches: dict[tuple[int, int], list[CollectiveRow]] = {}
    for row in sorted(measured_rows(rows, CollectiveRow), key=unix_time):
        if row.collective == "allreduce" and (row.hosts or 0) > 1 and not row.groups:
            last = launches.setdefault((row.np, row.hosts or 0), [])
            if last and last[0].run_id != row.run_id:
                last.clear()
            last.append(row)
    for last in launches.values():
        yield link_share_finding(last, link_gb_s, f"a host can send {number(link_gb_s)} GB/s")


def _negative_scaling_warnings(rows: Sequence[Row]) -> Iterator[Finding]:
    """Warn where training on the most workers is slower in total than on fewer."""
    for series in training_series(rows):
        points = [p for p in (series.single_worker, *series.points.values()) if p]
        rates = {worker_count(point): median_of(point, "total_img_sec") for point in points}
        most, best = max(rates), max(rates, key=rates.__getitem__)
        if best < most:
            yield Finding(
                "scaling",
                "warn",
                f"{most} workers are slower than {best} on {series.first.model} over "
                f"{series.first.backend}: {number(rates[most])} img/sec in all, against "
                f"{number(rates[best])}",
            )
