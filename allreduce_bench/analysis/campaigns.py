"""Separating each case's latest campaign from its earlier launches. See docs/analysis.md."""

import statistics
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.level_shifts import last_speed_change
from allreduce_bench.analysis.ratios import MIN_LAUNCHES
from allreduce_bench.analysis.series import CASE_FIELDS, is_measured, log_time
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import (
    SESSION_SECONDS,
    BenchmarkRow,
    CollectiveRow,
    Row,
    parse_timestamp,
)
from allreduce_bench.units import counted

_MIN_PAUSE_SECONDS = 600
_PAUSE_IN_USUAL_INTERVALS = 10
_FAMILY_OF = {
    kind: attrgetter("label", "source", *(name for name in names if name != "size_bytes"))
    for kind, names in CASE_FIELDS.items()
}


class _Point(NamedTuple):
    """A case. Its family is the label, followed by every other setting except the size."""

    family: tuple[object, ...]
    size: int | None
    parameters: str | None
    hosts: str | None  # Each host of an imported test has its own history.


@dataclass(eq=False)
class _LaunchRows:
    """The rows that one launch saved, by case."""

    campaign: str | None
    time: float  # 0 if it is not known
    rows: dict[_Point, list[BenchmarkRow]] = field(default_factory=dict)

    def cases(self) -> set[object]:
        """Return the cases that this launch has, regardless of their parameters."""
        return {(point.family, point.size) for point in self.rows}


class _History(NamedTuple):
    """Points that were measured by exactly the same launches, and those launches in order."""

    points: list[_Point]
    earlier: Sequence[_LaunchRows]
    latest: Sequence[_LaunchRows]


class SavedCampaigns:
    """Saved rows, divided into those of each case's latest campaign and the earlier ones.

    A baseline whose latest campaign is too short to show the noise includes earlier launches.
    With `drops_old_labels`, a label counts only if it was measured in its case's last session.
    """

    def __init__(
        self, results: Results, is_baseline: bool = False, drops_old_labels: bool = False
    ) -> None:
        self._results, self._histories = results, list[_History]()
        by_launches = _points_by_launches(results)
        old_labels = _families_with_old_labels(by_launches) if drops_old_labels else set()
        self._earlier_ids: set[int] = set()  # the ids of the rows that do not count
        for launches, every_point in by_launches.items():
            self._mark_earlier(launches, [p for p in every_point if p.family in old_labels])
            points = [point for point in every_point if point.family not in old_labels]
            if not points:
                continue
            latest = _latest_campaign(launches, points, is_baseline)
            if is_baseline and len(latest) < MIN_LAUNCHES:
                latest = _since_speed_change(launches, points, is_baseline)
            kept = set(latest)
            earlier = [launch for launch in launches if launch not in kept]
            self._histories.append(_History(points, earlier, latest))
            self._mark_earlier(earlier, points)

    def _mark_earlier(self, launches: Sequence[_LaunchRows], points: Sequence[_Point]) -> None:
        """Leave these launches' rows at these points out of `latest`."""
        self._earlier_ids.update(
            id(row) for launch in launches for point in points for row in launch.rows[point]
        )

    def earlier_rows(self) -> list[Row]:
        return [row for row in self._results.rows if id(row) in self._earlier_ids]

    def latest(self) -> Results:
        """Return the rows and the metadata of each case's latest campaign."""
        rows = [row for row in self._results.rows if id(row) not in self._earlier_ids]
        run_ids = {row.run_id for row in rows}
        known = self._results.environments.items()
        environments = {run_id: facts for run_id, facts in known if run_id in run_ids}
        return Results(rows, environments, self._results.warnings)

    def omission_note(self) -> str | None:
        """Return a sentence on what `latest` leaves out, if it leaves out anything."""
        if not self._earlier_ids:
            return None
        launches = {row.run_id for row in self.earlier_rows()}
        return (
            "Only the latest campaign of each case counts, which leaves out "
            f"{counted(len(self._earlier_ids), 'row')} from {len(launches)} of the launches"
        )

    def outdated_rows(self) -> tuple[list[Row], list[Row]]:
        """Return the latest rows of cases that were left out when the others were measured again.

        The first list has the replaced rows, whose family has newer rows at other sizes or with
        other parameters. The second has the abandoned rows, whose family has none.
        """
        repeated = [history for history in self._histories if history.earlier]
        successors = {launch: one.latest[-1] for one in repeated for launch in one.earlier}
        spans = {(one.earlier[-1].time, one.latest[0].time) for one in repeated}
        current: set[object] = set()
        outdated: list[tuple[_Point, Sequence[_LaunchRows]]] = []
        for history in self._histories:
            last = history.latest[-1]
            is_left_out = last in successors and successors[last].cases() <= last.cases()
            is_old = last.time and any(
                before > last.time - SESSION_SECONDS and again > last.time + SESSION_SECONDS
                for before, again in spans
            )
            if is_left_out or is_old:
                outdated += [(point, history.latest) for point in history.points]
            else:
                current.update(point.family for point in history.points)
        replaced: list[Row] = []
        abandoned: list[Row] = []
        for point, launches in outdated:
            rows = replaced if point.family in current else abandoned
            rows += (row for launch in launches for row in launch.rows[point])
        return replaced, abandoned


def _points_by_launches(results: Results) -> dict[tuple[_LaunchRows, ...], list[_Point]]:
    """Group the points by the launches that measured them, with those in order of time."""
    launches: dict[str, _LaunchRows] = {}
    points: dict[_Point, _Point] = {}  # Launches share these objects, as rows may be millions.
    for row in results.rows:
        if not isinstance(row, BenchmarkRow):
            continue
        if row.run_id not in launches:
            facts = results.environments.get(row.run_id, {})
            time = parse_timestamp(row.timestamp) or parse_timestamp(facts.get("timestamp"))
            campaign = str(facts["campaign"]) if facts.get("campaign") else None
            launches[row.run_id] = _LaunchRows(campaign, time.timestamp() if time else 0)
        size, parameters = getattr(row, "size_bytes", None), getattr(row, "parameters", None)
        hosts = row.surveyed_hosts() if isinstance(row, CollectiveRow) else None
        point = _Point(_FAMILY_OF[type(row)](row), size, parameters, hosts)
        launches[row.run_id].rows.setdefault(points.setdefault(point, point), []).append(row)
    of_point: dict[_Point, list[_LaunchRows]] = {}
    for launch in sorted(launches.values(), key=attrgetter("time")):
        for point in launch.rows:
            of_point.setdefault(point, []).append(launch)
    return group_by(of_point, lambda point: tuple(of_point[point]))


def _families_with_old_labels(
    by_launches: dict[tuple[_LaunchRows, ...], list[_Point]],
) -> set[object]:
    """Return the families whose case was measured in a later session, under another label."""
    times = sorted({launch.time for launches in by_launches for launch in launches})
    starts = [after for before, after in pairwise(times) if after - before > SESSION_SECONDS]
    of_family: dict[tuple[object, ...], int] = {}
    of_case: dict[tuple[object, ...], int] = {}
    for launches, points in by_launches.items():
        session = bisect_right(starts, launches[-1].time)
        for family in {point.family for point in points} if launches[-1].time else ():
            of_family[family] = max(session, of_family.get(family, 0))
            of_case[family[1:]] = max(session, of_case.get(family[1:], 0))
    return {family for family, session in of_family.items() if session < of_case[family[1:]]}


def _latest_campaign(
    launches: Sequence[_LaunchRows], points: Sequence[_Point], is_baseline: bool
) -> Sequence[_LaunchRows]:
    """Return the launches with the last one's campaign id, or else infer its campaign."""
    campaign = launches[-1].campaign
    members = [launch for launch in launches if campaign and launch.campaign == campaign]
    if len(members) > 1:
        return members
    # These launches were started one by one, or their campaign is not recorded.
    start = max(_campaign_starts(launches), default=0)
    return _since_speed_change(launches[start:], points, is_baseline)


def _campaign_starts(launches: Sequence[_LaunchRows]) -> Iterator[int]:
    """Yield the index of each launch that follows a recorded campaign or a pause."""
    intervals = [after.time - before.time for before, after in pairwise(launches)]
    usual = statistics.median_low(intervals) if intervals else 0
    pause = min(max(_PAUSE_IN_USUAL_INTERVALS * usual, _MIN_PAUSE_SECONDS), SESSION_SECONDS)
    seen: set[str | None] = set()
    for index, (launch, interval) in enumerate(zip(launches, intervals, strict=False), 1):
        if interval > pause or (launch.campaign and launch.campaign in seen):
            yield index
        seen.add(launch.campaign)


def _since_speed_change(
    launches: Sequence[_LaunchRows], points: Sequence[_Point], is_baseline: bool
) -> Sequence[_LaunchRows]:
    """Return the launches since the speed last changed, and any that gave a wrong result."""
    if len(launches) <= MIN_LAUNCHES:
        return launches
    rows = [[launch.rows[point][0] for point in points] for launch in launches]
    table = np.array([[log_time(r) if is_measured(r) else np.nan for r in own] for own in rows])
    table = table[:, ~np.isnan(table).all(axis=0)]
    complete = np.flatnonzero(~np.isnan(table).any(axis=1))
    level = last_speed_change(table[complete], is_baseline) if table.size else 0
    start = complete[level - 1] + 1 if level else 0
    wrong = [launches[i] for i in range(start) if any(row.status == "wrong" for row in rows[i])]
    return [*wrong, *launches[start:]]
