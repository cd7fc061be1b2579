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
_SETTINGS = ("dtype", "op", "in_place", "parameters", "batch_size", "host_names")


@dataclass(eq=False)
class _KnownRun:
    rows: list[Row] = field(default_factory=list)
    running_means: Sequence[float] = ()


class _Match(NamedTuple):
    known: _KnownRun
    indices: set[int]  # of the known rows that the log repeats
    new_rows: list[Row]


class KnownRuns:
    """The imported runs in a CSV, and those added since, indexed by their figures."""

    def __init__(self, saved: Iterable[Row]) -> None:
        self.revised: dict[str, Row] = {}  # by run id: rows whose running mean has changed
        self._by_id: defaultdict[str, _KnownRun] = defaultdict(_KnownRun)
        self._by_any_row: defaultdict[object, list[_KnownRun]] = defaultdict(list)
        self._by_last_row: defaultdict[object, list[_KnownRun]] = defaultdict(list)
        for row in saved:
            if getattr(row, "source", None) != THIS_TOOL:
                self._by_id[row.run_id].rows.append(row)
        for known in self._by_id.values():
            self._add_to_index(known, known.rows)

    def add(self, runs: Sequence[ImportedRun]) -> list[list[Row]]:
        """Return, for each run of one log, the rows that were not known.

        Rows that complete a known run get its id and label. Equal runs within one log are
        separate launches, unless one is the table and the other the JSON.
        """
        used: defaultdict[tuple[_KnownRun, bool], set[int]] = defaultdict(set)
        added: list[list[Row]] = []
        for run in runs:
            candidates = self._candidates(run)
            matches = (_match_runs(run, one, used[one, run.is_json]) for one in candidates)
            best = max(filter(None, matches), key=lambda match: len(match.indices), default=None)
            if best:
                known, first = best.known, best.known.rows[0]
                rows = [_with_id_and_label(row, first) for row in best.new_rows]
                used[known, run.is_json] |= best.indices
                if _is_running_mean(first, run.running_means) and _supersedes(run.rows[0], first):
                    revised = _with_id_and_label(run.rows[0], first)
                    known.rows[0] = self.revised[first.run_id] = revised
                    known.running_means = run.running_means
            else:
                known = self._by_id[run.rows[0].run_id]
                known.running_means = run.running_means
                rows = [] if known.rows else run.rows  # saved rows may have been edited
            used[known, run.is_json].update(range(len(known.rows), len(known.rows) + len(rows)))
            known.rows += rows
            self._add_to_index(known, rows)
            added.append(rows)
        return added

    def _add_to_index(self, known: _KnownRun, rows: Sequence[Row]) -> None:
        keys = _search_keys(rows)
        for key in keys:
            self._by_any_row[key].append(known)
        if keys:
            self._by_last_row[keys[-1]].append(known)

    def _candidates(self, run: ImportedRun) -> list[_KnownRun]:
        """Return the known runs that may hold this run's last row, or whose last it may hold."""
        if same_id := self._by_id.get(run.rows[0].run_id):
            return [same_id]
        found: list[_KnownRun] = []
        for shift in (0, -1, 1):
            keys = _search_keys(run.rows, shift)
            found += self._by_any_row.get(keys[-1], ()) if keys else ()
            for key in keys:
                found += self._by_last_row.get(key, ())
        return list(dict.fromkeys(found))


def _with_id_and_label(row: Row, source: Row) -> Row:
    label = getattr(source, "label", None)
    return replace(row, run_id=source.run_id, label=label)  # type: ignore[call-arg]


def _search_keys(rows: Sequence[Row], shift: int = 0) -> list[object]:
    """Return a key for each row, with those of the rows that have a figure last.

    Rounding a figure moves its key by no more than a shift of 1.
    """
    keys: list[object] = []
    for row in sorted(rows, key=_has_figure):
        figure = _main_figure(row)
        if isinstance(row, CollectiveRow) and row.source == "kungfu":
            keys.append(row.source)  # its figure changes as its log grows
        else:
            keys.append((_case_key(row), None if figure is None else int(figure) + shift))
    return keys


def _match_runs(run: ImportedRun, known: _KnownRun, used: set[int]) -> _Match | None:
    """Match two runs if one has all the figures of the other. Skip the known rows in `used`."""
    unused = [at for at in range(len(known.rows)) if at not in used]
    if not unused:
        return None
    new, old = run.rows[0], known.rows[unused[0]]
    if _is_running_mean(old, run.running_means) or _is_running_mean(new, known.running_means):
        return _Match(known, {unused[0]}, [])
    # A log grows at its end, but a table of pairs may grow anywhere.
    if not (isinstance(new, LinkRow) or _is_same_row(new, old)):
        return None
    free: defaultdict[tuple[object, ...], list[int]] = defaultdict(list)
    for at in unused:
        free[_case_key(known.rows[at])].append(at)
    found = _Match(known, set(), [])
    figures: set[tuple[bool, bool]] = set()  # whether the new row and the known one have a figure
    for row in run.rows:
        indices = free[_case_key(row)]
        alike = [at for at in indices if _is_same_row(row, known.rows[at])]
        # A row that an earlier import corrected is there twice, with a figure and without.
        exact = [at for at in alike if _has_figure(known.rows[at]) == _has_figure(row)]
        same = next(iter(exact or alike), None)
        if same is None:
            found.new_rows.append(row)
            continue
        indices.remove(same)
        found.indices.add(same)
        has_figure, had_figure = _has_figure(row), _has_figure(known.rows[same])
        figures.add((has_figure, had_figure))
        # A pair's rate that was cut off, or a result that was not known to be wrong, is added.
        is_correction = has_figure if isinstance(row, LinkRow) else not has_figure
        if has_figure != had_figure and is_correction:
            found.new_rows.append(row)
    has_all = len(found.indices) in (len(run.rows), len(unused))
    is_sure = (True, True) in figures or figures == {(False, False)}
    return found if has_all and is_sure else None


def _case_key(row: Row) -> tuple[object, ...]:
    """Return what a row measures, in the columns that every release imports alike."""
    if isinstance(row, LinkRow):
        return (*row.run_id.split("-")[:2], row.src, row.dst)  # the id starts with test and GPUs
    if isinstance(row, TrainingRow):
        return (row.model, row.np)
    assert isinstance(row, CollectiveRow)
    return (row.collective, row.size_bytes, row.np * (row.groups or 1))


def _main_figure(row: Row) -> float | None:
    """Return the row's time, img/sec or link rate, whichever it has."""
    figures = (getattr(row, name, None) for name in ("time_us", "img_sec", "gb_s"))
    return next((figure for figure in figures if figure is not None), None)


def _has_figure(row: Row) -> bool:
    return _main_figure(row) is not None


def _is_same_row(a: Row, b: Row) -> bool:
    """Return whether two rows agree in their case, and in each figure and setting both have."""
    first, second = _main_figure(a), _main_figure(b)
    return (
        (first is None or second is None or _is_same_figure(a, first, second))
        and _case_key(a) == _case_key(b)
        and all(x == y for x, y in _shared_values(a, b, *_SETTINGS))
        and all(_is_same_figure(a, x, y) for x, y in _shared_values(a, b, "img_sec_1p96sd"))
        and all(_is_close(x, y) for x, y in _shared_values(a, b, "img_sec_ci95"))
    )


def _shared_values(a: Row, b: Row, *columns: str) -> list[tuple[Any, Any]]:
    """Return the two rows' values in each of these columns where both have one."""
    pairs = ((getattr(a, column, None), getattr(b, column, None)) for column in columns)
    return [pair for pair in pairs if None not in pair]


def _is_same_figure(row: Row, a: float, b: float) -> bool:
    """Return whether two figures are equal, or one is the other as the row's tool rounds it."""
    if _is_close(a, b):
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
    """Return the numbers of decimals to which the row's tool may have rounded this figure."""
    if isinstance(row, TrainingRow):
        return (1,)  # KungFu's RESULT line has more
    if getattr(row, "source", "").endswith("ccl-tests"):
        # Recent tables print what fits in seven characters, and earlier ones a digit less.
        return (2,) if figure < 100 else (1, 2) if figure < 10_000 else (0, 1)
    return ()


def _is_running_mean(row: Row, means: Sequence[float]) -> bool:
    """Return whether this row is from KungFu's benchmark, imported before its run ended."""
    if not isinstance(row, CollectiveRow) or row.equivalent_1p96sd_gib_s is not None:
        return False
    steps, rate = row.steps or 0, row.equivalent_mean_gib_s or 0
    return 0 < steps <= len(means) and _is_close(rate, means[steps - 1])


def _supersedes(row: Row, partial: Row) -> bool:
    """Return whether a row of KungFu's benchmark has more steps than `partial`, or has ended."""
    assert isinstance(row, CollectiveRow) and isinstance(partial, CollectiveRow)
    return row.steps != partial.steps or row.equivalent_1p96sd_gib_s is not None


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_FILE_PRECISION / 2)
