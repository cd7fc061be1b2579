"""What saved rows say of a cluster, for a report that no command has judged them for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from allreduce_bench.analysis.campaigns import SavedCampaigns
from allreduce_bench.analysis.completeness import launches_without_rows, short_launches
from allreduce_bench.analysis.gates import left_out, wrong_results
from allreduce_bench.analysis.history import bad_days, trends
from allreduce_bench.analysis.links.current import CurrentLinks
from allreduce_bench.analysis.links.share import link_share
from allreduce_bench.analysis.links.verdict import LinkVerdict
from allreduce_bench.analysis.series import measured, median_of, scaling, workers_of
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import CollectiveRow, Row
from allreduce_bench.results.timestamps import by_time
from allreduce_bench.units import counted


def findings_of(results: Results, link_gb_s: float | None) -> list[Finding]:
    campaigns = SavedCampaigns(results, drops_old_labels=True)
    rows, earlier = campaigns.latest().rows, campaigns.earlier_rows()
    found = [
        replace(finding, headline=f"Wrong result: {finding.message}")
        for finding in wrong_results(rows, earlier)
    ]
    for launch in short_launches(results.rows, results.environments, rows):
        if launch.is_certain:
            found.append(Finding("crash", "fail", f"Ended early: {launch.message}"))
    for message in launches_without_rows(results.rows, results.environments, rows):
        found.append(Finding("crash", "fail", f"Ended early: {message}"))
    found += [*_links(rows, link_gb_s), *_shares(rows, link_gb_s), *_lost_scaling(rows)]
    found += [*bad_days(trends(results.rows, earlier)), *left_out(rows)]
    if not any(finding.status in ("pass", "fail") for finding in found):
        message = "These results hold no standard to judge their speed against"
        remedy = "Across hosts, give --link-rate, or run `accept`"
        found.append(Finding("speed", "unknown", message, remedy=remedy))
    return found


def _links(rows: Sequence[Row], link_gb_s: float | None) -> Iterator[Finding]:
    current = CurrentLinks(rows)
    yield from current.left_out(link_gb_s=link_gb_s)
    for run in current.runs:
        for found in LinkVerdict(run.matrix(), link_gb_s=link_gb_s).findings():
            where = f" (in {run.kind})" if len(current.runs) > 1 else ""
            headline = f"{found.headline or found.message}{where}"
            yield replace(found, subject=run.kind, headline=headline)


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
