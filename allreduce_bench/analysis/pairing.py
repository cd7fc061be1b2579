"""Choosing the old series that each new series is compared with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.naming import CaseSettings
from allreduce_bench.analysis.series import CASE_FIELDS, Series, parameters_of
from allreduce_bench.results.rows import THIS_TOOL, BenchmarkRow, Row

BenchmarkSeries = Series[BenchmarkRow]
# Series that differ only in these are variants of one case. They are compared, but never pooled.
VARIANT_FIELDS = ("source", "label", "parameters")


@dataclass
class Pairing:
    """Old and new series, matched up. `cases` has the old and new variants of each shared case."""

    pairs: list[tuple[BenchmarkSeries, BenchmarkSeries]] = field(default_factory=list)
    cases: list[tuple[list[BenchmarkSeries], list[BenchmarkSeries]]] = field(default_factory=list)
    missing: list[BenchmarkSeries] = field(default_factory=list)  # cases of the old side only
    added: list[BenchmarkSeries] = field(default_factory=list)  # cases of the new side only


def drop_old_launches(new: Sequence[Row], old: Sequence[Row]) -> list[Row]:
    """Return the rows of `new` whose launch is not also in `old`.

    A file that has grown since it was copied still holds the old launches, which would outweigh
    the new ones. A launch is recognized by its id and its values, which a spreadsheet may round.
    """
    in_both = {row.run_id for row in old} & {row.run_id for row in new}
    values = {_row_key(row): _main_value(row) for row in new if row.run_id in in_both}
    copied = in_both - {
        row.run_id
        for row in old
        if row.run_id in in_both
        and not math.isclose(values.get(_row_key(row), math.nan), _main_value(row), rel_tol=0.01)
    }
    return [row for row in new if row.run_id not in copied]


def _row_key(row: Row) -> tuple[object, ...]:
    """Return what identifies a row in any copy of its file."""
    names = ("run_id", "status", "src", "dst", *CASE_FIELDS.get(type(row), ()))
    return tuple(getattr(row, name, None) for name in names)


def _main_value(row: Row) -> float:
    """Return the time or rate that a row measured, or 0."""
    values = (getattr(row, name, None) for name in ("time_us", "total_img_sec", "gb_s"))
    return next(filter(None, values), 0.0)


def pair_series(before: Sequence[BenchmarkSeries], after: Sequence[BenchmarkSeries]) -> Pairing:
    """Match old cases to new ones, and give each new series the closest old variant."""
    pairing, new_cases = Pairing(), group_by(after, _case_key)
    baselines: dict[tuple[object, ...], list[BenchmarkSeries]] = {}
    for case, olds in group_by(before, _case_key).items():
        compatible = (
            other
            for other, news in new_cases.items()
            if not differing_settings(olds[0].settings, news[0].settings)
        )
        matches = [case] if case in new_cases else list(compatible)
        if len(matches) == 1:
            baselines.setdefault(matches[0], []).extend(olds)
        else:
            pairing.missing.append(olds[-1])
    for case, news in new_cases.items():
        if olds := baselines.get(case, []):
            pairing.pairs += [(_closest_variant(new, olds), new) for new in news]
            pairing.cases.append((olds, news))
        else:
            pairing.added += news
    return pairing


def differing_settings(a: CaseSettings, b: CaseSettings) -> list[str]:
    """Return the settings in which two cases differ. One that an import lacks matches anything."""
    imported = [side for side in (a, b) if side["source"] != THIS_TOOL]
    differing = (name for name in a if name not in VARIANT_FIELDS and a[name] != b[name])
    return [
        name
        for name in differing  # No imported test computes during its calls.
        if name == "compute" or all(side[name] is not None for side in imported)
    ]


def _case_key(series: BenchmarkSeries) -> tuple[object, ...]:
    """Return the settings that all variants of a case share."""
    return tuple(value for name, value in series.settings.items() if name not in VARIANT_FIELDS)


def _closest_variant(new: BenchmarkSeries, olds: Sequence[BenchmarkSeries]) -> BenchmarkSeries:
    """Return the old series most like `new`, or the last in the file of several such."""

    def similarity(old: BenchmarkSeries) -> tuple[bool, bool, int]:
        shares_a_point = not old.points.keys().isdisjoint(new.points)
        differing = dict(parameters_of(old.first).items() ^ parameters_of(new.first).items())
        return shares_a_point, old.first.label == new.first.label, -len(differing)

    return max(reversed(olds), key=similarity)
