"""Finding the fastest of several backends, algorithms or --vary settings, where noise allows."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from allreduce_bench.analysis.naming import distinct_names
from allreduce_bench.analysis.ratios import MIN_LAUNCHES, SLOWER, Ratio, add_confidence_intervals
from allreduce_bench.analysis.series import (
    CASE_FIELDS,
    Series,
    median_of,
    series_along,
    value_by_launch,
    wrong_rows,
)
from allreduce_bench.analysis.summary import TitledTable
from allreduce_bench.results.console import number
from allreduce_bench.results.rows import BenchmarkRow, CollectiveRow, Row, TrainingRow
from allreduce_bench.units import format_bytes

_ValuesBySetting = dict[str, list[float]]  # one time or rate for each launch


class Ranking(NamedTuple):
    """The series that measured one size, fastest first."""

    series: list[Series[CollectiveRow]]
    leads: list[Ratio]  # each other series' time over the first one's

    @property
    def has_clear_winner(self) -> bool:
        return all(lead.verdict == SLOWER for lead in self.leads)


def rank_by_size(candidates: Sequence[Series[CollectiveRow]]) -> dict[int, Ranking]:
    """Rank the series by their median time at each size that any of them measured."""
    rankings = {}
    for size in sorted({size for series in candidates for size in series.points}):
        ranked = [series for series in candidates if size in series.points]
        ranked.sort(key=lambda series: median_of(series.points[size], "time_us"))
        times = (value_by_launch(one.points[size], lambda row: row.time_us) for one in ranked)
        best, *others = ([*map(math.log, by_launch.values())] for by_launch in times)
        rankings[size] = Ranking(ranked, [Ratio(best, other) for other in others])
    add_confidence_intervals([lead for ranking in rankings.values() for lead in ranking.leads])
    return rankings


def drop_wrong_series(
    series: Sequence[Series[CollectiveRow]], rows: Sequence[Row]
) -> list[Series[CollectiveRow]]:
    """Return the series that have no wrong result in `rows`, at any size or under any label."""
    wrong = series_along(wrong_rows(rows, CollectiveRow), "size_bytes")
    wrong_settings = [{**one.settings, "label": None} for one in wrong]
    return [one for one in series if {**one.settings, "label": None} not in wrong_settings]


def best_settings_table(
    rows: Sequence[Row], setting_by_run: Mapping[str, str], names: Sequence[str]
) -> TitledTable:
    """Return each case's median under each --vary setting in `names`, and which is best."""
    varied = [row for row in rows if isinstance(row, BenchmarkRow) and row.run_id in setting_by_run]
    wrong = {setting_by_run[row.run_id] for row in varied if row.status == "wrong"}
    is_training = any(isinstance(row, TrainingRow) for row in varied)
    cases = defaultdict[tuple[tuple[str, object], ...], _ValuesBySetting](lambda: defaultdict(list))
    for row in varied:
        value = getattr(row, "total_img_sec" if is_training else "time_us", None)
        if row.status == "ok" and setting_by_run[row.run_id] not in wrong and value:
            # The varied setting may itself change the fusion.
            fields = [name for name in CASE_FIELDS[type(row)] if name != "fusion"]
            case = tuple((name, getattr(row, name)) for name in fields)
            cases[case][setting_by_run[row.run_id]].append(value)
    winners = [_best_setting(values, is_training) for values in cases.values()]
    add_confidence_intervals([lead for _, leads in winners for lead in leads.values()])
    has_sizes = any(isinstance(row, CollectiveRow) for row in varied)
    titles = distinct_names([{**dict(case), "size_bytes": None, "calls": None} for case in cases])
    lines = []
    for title, (case, values), winner in zip(titles, cases.items(), winners, strict=True):
        size = f" {format_bytes(int(str(dict(case)['size_bytes'])))}" if has_sizes else ""
        medians = (statistics.median(values[name]) if name in values else None for name in names)
        lines.append([title + size, *map(number, medians), _describe_winner(*winner, names)])
    notes = [f"[{place}] is {name}" for place, name in enumerate(names, 1)]
    notes += [f"{name} gave a wrong result, so it is left out" for name in names if name in wrong]
    if any(len(each) < MIN_LAUNCHES for values in cases.values() for each in values.values()):
        notes.append("Launches differ by chance. To tell close settings apart, pass --repeats 5")
    unit = "total img/sec" if is_training else "time in us"
    header = ["case", *(f"[{place}]" for place in range(1, len(names) + 1)), "best"]
    return TitledTable(f"Which setting is best where: the median {unit}", header, lines, notes)


def _best_setting(values: _ValuesBySetting, are_rates: bool) -> tuple[str, dict[str, Ratio]]:
    """Return the fastest setting, and its lead over each of the others."""
    sign = -1 if are_rates else 1
    logs = {name: [sign * math.log(value) for value in own] for name, own in values.items()}
    best = min(logs, key=lambda name: statistics.median(logs[name]))
    return best, {name: Ratio(logs[best], logs[name]) for name in logs if name != best}


def _describe_winner(best: str, leads: Mapping[str, Ratio], names: Sequence[str]) -> str:
    if not leads:
        return f"only {best} was measured"
    close = [f"[{names.index(name) + 1}]" for name, r in leads.items() if r.verdict != SLOWER]
    if close:
        leader = f"[{names.index(best) + 1}]"
        return (
            f"not clear: {leader} seems fastest, but its lead over {' '.join(close)} may be noise"
        )
    return f"{best}, {min(lead.ratio for lead in leads.values()):.2f} times as fast as the next"
