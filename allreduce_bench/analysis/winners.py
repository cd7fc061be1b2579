"""Which of several rivals is the fastest, where the launches can tell."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from allreduce_bench.analysis.ratios import SLOWER, Ratio, add_confidence_intervals
from allreduce_bench.analysis.series import Series, by_launch, group, median_of
from allreduce_bench.results.rows import CollectiveRow, Row


class Contest(NamedTuple):
    ranking: list[Series]  # quickest first
    leads: list[Ratio]  # of the first over each of the others

    @property
    def winner(self) -> Series | None:
        is_clear = all(lead.verdict == SLOWER for lead in self.leads)
        return self.ranking[0] if is_clear else None


def contests(rivals: Sequence[Series]) -> dict[int, Contest]:
    """One for each size that two or more measured."""
    found = {}
    for size in sorted({size for series in rivals for size in series.points}):
        entered = [series for series in rivals if size in series.points]
        if len(entered) > 1:
            ranking = sorted(entered, key=lambda series: median_of(series.points[size], "time_us"))
            best, *others = (_log_times(series.points[size]) for series in ranking)
            found[size] = Contest(ranking, [Ratio(best, other) for other in others])
    add_confidence_intervals([lead for contest in found.values() for lead in contest.leads])
    return found


def without_wrong(series: Sequence[Series], rows: Sequence[Row]) -> list[Series]:
    """Those that gave no wrong result at any size, or in any launch."""
    wrong = [row for row in rows if isinstance(row, CollectiveRow) and row.status == "wrong"]
    tainted = [_identity(one.settings) for one in group(wrong, "size_bytes")]
    return [one for one in series if _identity(one.settings) not in tainted]


def _identity(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != "label"}


def _log_times(point: Sequence[CollectiveRow]) -> list[float]:
    return [math.log(time) for time in by_launch(point, lambda row: row.time_us).values()]
