"""Which of the settings that `--vary` tried is best, case by case."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from allreduce_bench.analysis.naming import distinct_names
from allreduce_bench.analysis.ratios import MIN_LAUNCHES, SLOWER, Ratio, add_confidence_intervals
from allreduce_bench.analysis.series import CASE_FIELDS
from allreduce_bench.analysis.summary import Table
from allreduce_bench.results.console import number
from allreduce_bench.results.rows import BenchmarkRow, CollectiveRow, Row, TrainingRow
from allreduce_bench.units import format_bytes

Figures = dict[str, list[float]]  # by setting, one for each launch


def best_settings(rows: Sequence[Row], by_run: Mapping[str, str], names: Sequence[str]) -> Table:
    """`by_run` gives each launch's setting, which is one of `names`."""
    ours = [row for row in rows if isinstance(row, BenchmarkRow) and row.run_id in by_run]
    wrong = {by_run[row.run_id] for row in ours if row.status == "wrong"}
    is_training = any(isinstance(row, TrainingRow) for row in ours)
    cases = defaultdict[tuple[tuple[str, object], ...], Figures](lambda: defaultdict(list))
    for row in ours:
        figure = getattr(row, "total_img_sec" if is_training else "time_us", None)
        if row.status == "ok" and by_run[row.run_id] not in wrong and figure:
            # A variable may itself change the fusion.
            fields = [name for name in CASE_FIELDS[type(row)] if name != "fusion"]
            case = tuple((name, getattr(row, name)) for name in fields)
            cases[case][by_run[row.run_id]].append(figure)
    rankings = [_ranking(figures, is_training) for figures in cases.values()]
    add_confidence_intervals([lead for _, leads in rankings for lead in leads.values()])
    has_sizes = any(isinstance(row, CollectiveRow) for row in ours)
    settings = [dict(case) for case in cases]
    titles = distinct_names([{**case, "size_bytes": None, "calls": None} for case in settings])
    lines = [
        [
            f"{title} {format_bytes(int(str(case['size_bytes'])))}" if has_sizes else title,
            *(number(statistics.median(found[name]) if name in found else None) for name in names),
            _verdict(*ranking, names),
        ]
        for title, case, found, ranking in zip(
            titles, settings, cases.values(), rankings, strict=True
        )
    ]
    notes = [f"[{place}] is {name}" for place, name in enumerate(names, 1)]
    notes += [f"{name} gave a wrong result, so it is left out" for name in names if name in wrong]
    if any(len(each) < MIN_LAUNCHES for found in cases.values() for each in found.values()):
        notes.append("Launches differ by chance. To tell close settings apart, pass --repeats 5")
    unit = "total img/sec" if is_training else "time in us"
    header = ["case", *(f"[{place}]" for place in range(1, len(names) + 1)), "best"]
    return Table(f"Which setting is best where: the median {unit}", header, lines, notes)


def _ranking(figures: Figures, is_a_rate: bool) -> tuple[str, dict[str, Ratio]]:
    """The quickest, and its lead over each of the others."""
    sign = -1 if is_a_rate else 1
    logs = {name: [sign * math.log(x) for x in values] for name, values in figures.items()}
    best = min(logs, key=lambda name: statistics.median(logs[name]))
    return best, {name: Ratio(logs[best], logs[name]) for name in logs if name != best}


def _verdict(best: str, leads: Mapping[str, Ratio], names: Sequence[str]) -> str:
    if not leads:
        return f"only {best} was measured"
    close = [f"[{names.index(name) + 1}]" for name, r in leads.items() if r.verdict != SLOWER]
    if close:
        leader = f"[{names.index(best) + 1}]"
        return f"not clear: {leader} leads, but not beyond the noise of {' '.join(close)}"
    return f"{best}, {min(lead.ratio for lead in leads.values()):.2f} times as fast as the next"
