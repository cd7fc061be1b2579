"""Recognizing a run that a CSV already holds.

A run's id is a digest of its rows, so it changes when the log grows, when the run is read from its
JSON, and when a release reads more from a log. Runs are therefore recognized by their figures.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from allreduce_bench.importers.common import ImportedRun
from allreduce_bench.results.rows import THIS_TOOL, CollectiveRow, LinkRow, Row, TrainingRow

_FILE_PRECISION = 1e-5  # a CSV keeps six digits
# Two readings of one run may differ in whether they know these, but not in their values.
_SETTINGS = ("dtype", "op", "in_place", "parameters", "batch_size")


@dataclass(eq=False)
class _Known:
    rows: list[Row] = field(default_factory=list)
    running_means: Sequence[float] = ()


class _Match(NamedTuple):
    known: _Known
    places: set[int]  # of the known rows that the log repeats
    lacking: list[Row]


class KnownRuns:
    def __init__(self, saved: Iterable[Row]) -> None:
        self.revised: dict[str, Row] = {}  # by run id, for runs of one row whose mean has moved on
        self._by_id: defaultdict[str, _Known] = defaultdict(_Known)
        self._by_any_row: defaultdict[object, list[_Known]] = defaultdict(list)
        self._by_last_row: defaultdict[object, list[_Known]] = defaultdict(list)
        for row in saved:
            if getattr(row, "source", None) != THIS_TOOL:
                self._by_id[row.run_id].rows.append(row)
        for known in self._by_id.values():
            self._index(known, known.rows)

    def add(self, runs: Sequence[ImportedRun]) -> list[list[Row]]:
        """Return, for each run of one log, the rows that were not known.

        Rows that complete a known run get its id and label. Equal runs within one log are
        separate launches, unless one is the table and the other the JSON.
        """
        used: defaultdict[tuple[_Known, bool], set[int]] = defaultdict(set)
        added: list[list[Row]] = []
        for run in runs:
            matches = (_match(run, one, used[one, run.is_json]) for one in self._candidates(run))
            best = max(filter(None, matches), key=lambda match: len(match.places), default=None)
            if best:
                known, first = best.known, best.known.rows[0]
                identity = {"run_id": first.run_id, "label": getattr(first, "label", None)}
                rows = [replace(row, **identity) for row in best.lacking]  # type: ignore[arg-type]
                used[known, run.is_json] |= best.places
                if _is_running_mean(first, run.running_means) and _goes_on(run.rows[0], first):
                    revised = replace(run.rows[0], **identity)  # type: ignore[arg-type]
                    known.rows[0] = self.revised[first.run_id] = revised
                    known.running_means = run.running_means
            else:
                known = self._by_id[run.rows[0].run_id]
                known.running_means = run.running_means
                rows = [] if known.rows else run.rows  # saved rows may have been edited
            used[known, run.is_json].update(range(len(known.rows), len(known.rows) + len(rows)))
            known.rows += rows
            self._index(known, rows)
            added.append(rows)
        return added

    def _index(self, known: _Known, rows: Sequence[Row]) -> None:
        keys = _search_keys(rows)
        for key in keys:
            self._by_any_row[key].append(known)
        if keys:
            self._by_last_row[keys[-1]].append(known)

    def _candidates(self, run: ImportedRun) -> list[_Known]:
        """Return the known runs that may hold this run's last row, or whose last it may hold."""
        if same_id := self._by_id.get(run.rows[0].run_id):
            return [same_id]
        found: list[_Known] = []
        for shift in (0, -1, 1):
            keys = _search_keys(run.rows, shift)
            found += self._by_any_row.get(keys[-1], ()) if keys else ()
            for key in keys:
                found += self._by_last_row.get(key, ())
        return list(dict.fromkeys(found))


def _search_keys(rows: Sequence[Row], shift: int = 0) -> list[object]:
    """Return a key for each row, with those of the rows that have a figure last.

    Rounding a figure moves its key by no more than a shift of 1.
    """
    keys: list[object] = []
    for row in sorted(rows, key=_has_figure):
        figure = _figure(row)
        if isinstance(row, CollectiveRow) and row.source == "kungfu":
            keys.append(row.source)  # its figure changes as its log grows
        else:
            keys.append((_case(row), None if figure is None else int(figure) + shift))
    return keys


def _match(run: ImportedRun, known: _Known, used: set[int]) -> _Match | None:
    """Match two runs if one has all the figures of the other. Rows in `used` are taken."""
    unused = [place for place in range(len(known.rows)) if place not in used]
    if not unused:
        return None
    ours, theirs = run.rows[0], known.rows[unused[0]]
    if _is_running_mean(theirs, run.running_means) or _is_running_mean(ours, known.running_means):
        return _Match(known, {unused[0]}, [])
    # A log grows at its end, but a table of pairs may grow anywhere.
    if not (isinstance(ours, LinkRow) or _is_same_row(ours, theirs)):
        return None
    free: defaultdict[tuple[object, ...], list[int]] = defaultdict(list)
    for place in unused:
        free[_case(known.rows[place])].append(place)
    found = _Match(known, set(), [])
    figures: set[tuple[bool, bool]] = set()  # whether a row has one, and whether it had
    for row in run.rows:
        places = free[_case(row)]
        alike = [place for place in places if _is_same_row(row, known.rows[place])]
        # A row that an earlier import corrected is there twice, with a figure and without.
        exact = [place for place in alike if _has_figure(known.rows[place]) == _has_figure(row)]
        same = next(iter(exact or alike), None)
        if same is None:
            found.lacking.append(row)
            continue
        places.remove(same)
        found.places.add(same)
        has_figure, had_figure = _has_figure(row), _has_figure(known.rows[same])
        figures.add((has_figure, had_figure))
        # A pair's rate that was cut off, or a result that was not known to be wrong, is news.
        is_news = has_figure if isinstance(row, LinkRow) else not has_figure
        if has_figure != had_figure and is_news:
            found.lacking.append(row)
    has_all = len(found.places) in (len(run.rows), len(unused))
    is_sure = (True, True) in figures or figures == {(False, False)}
    return found if has_all and is_sure else None


def _case(row: Row) -> tuple[object, ...]:
    """Return what a row is of, in the columns that every release reads alike."""
    if isinstance(row, LinkRow):
        return (*row.run_id.split("-")[:2], row.src, row.dst)  # the id starts with test and GPUs
    if isinstance(row, TrainingRow):
        return (row.model, row.np)
    assert isinstance(row, CollectiveRow)
    return (row.collective, row.size_bytes, row.np * (row.groups or 1))


def _figure(row: Row) -> float | None:
    figures = (getattr(row, name, None) for name in ("time_us", "img_sec", "gb_s"))
    return next((figure for figure in figures if figure is not None), None)


def _has_figure(row: Row) -> bool:
    return _figure(row) is not None


def _is_same_row(a: Row, b: Row) -> bool:
    first, second = _figure(a), _figure(b)
    return (
        (first is None or second is None or _is_same_figure(a, first, second))
        and _case(a) == _case(b)
        and all(x == y for x, y in _known_to_both(a, b, *_SETTINGS))
        and all(_is_same_figure(a, x, y) for x, y in _known_to_both(a, b, "img_sec_1p96sd"))
        and all(_is_equal(x, y) for x, y in _known_to_both(a, b, "img_sec_ci95"))
    )


def _known_to_both(a: Row, b: Row, *columns: str) -> list[tuple[Any, Any]]:
    pairs = ((getattr(a, column, None), getattr(b, column, None)) for column in columns)
    return [pair for pair in pairs if None not in pair]


def _is_same_figure(row: Row, a: float, b: float) -> bool:
    """Allow for a tool that gives one figure twice, rounded in one place and not in the other."""
    if _is_equal(a, b):
        return True
    if abs(a - b) > 1 + a * _FILE_PRECISION:
        return False
    return any(
        rounded == round(rounded, decimals)
        and abs(rounded - exact) <= 0.5 * 10**-decimals + exact * _FILE_PRECISION
        for rounded, exact in ((a, b), (b, a))
        for decimals in _printed_decimals(row, exact)
    )


def _printed_decimals(row: Row, figure: float) -> tuple[int, ...]:
    if isinstance(row, TrainingRow):
        return (1,)  # KungFu's RESULT line has more
    if getattr(row, "source", "").endswith("ccl-tests"):
        # Recent tables print what fits in seven characters, and earlier ones a digit less.
        return (2,) if figure < 100 else (1, 2) if figure < 10_000 else (0, 1)
    return ()


def _is_running_mean(row: Row, means: Sequence[float]) -> bool:
    """Return whether this row is of KungFu's benchmark, imported part of the way through."""
    if not isinstance(row, CollectiveRow) or row.equivalent_1p96sd_gib_s is not None:
        return False
    steps, rate = row.steps or 0, row.equivalent_mean_gib_s or 0
    return 0 < steps <= len(means) and _is_equal(rate, means[steps - 1])


def _goes_on(row: Row, partial: Row) -> bool:
    """Return whether a row of KungFu's benchmark has more steps than `partial`, or has ended."""
    assert isinstance(row, CollectiveRow) and isinstance(partial, CollectiveRow)
    return row.steps != partial.steps or row.equivalent_1p96sd_gib_s is not None


def _is_equal(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_FILE_PRECISION / 2)
