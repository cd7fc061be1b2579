"""Which old series each new one is compared with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from allreduce_bench.analysis.naming import Settings
from allreduce_bench.analysis.series import CASE_FIELDS, Series
from allreduce_bench.results.parameters import parse_parameters
from allreduce_bench.results.rows import THIS_TOOL, Row

# Series that differ only in these are of one case. They are compared, but never pooled.
VARIANT = ("source", "label", "parameters")


@dataclass
class Pairing:
    pairs: list[tuple[Series, Series]] = field(default_factory=list)
    cases: list[tuple[list[Series], list[Series]]] = field(default_factory=list)  # on both sides
    missing: list[Series] = field(default_factory=list)  # old, and of a case that is not new
    added: list[Series] = field(default_factory=list)

    def paired_with(self, old: Series) -> list[Series]:
        return [new for baseline, new in self.pairs if baseline is old]


def without_old_launches(new: Sequence[Row], old: Sequence[Row]) -> list[Row]:
    """A file that has grown since it was copied still holds them, and they would drown the rest.

    A launch is known by its id and its figures, which a spreadsheet may have rounded.
    """
    in_both = {row.run_id for row in old} & {row.run_id for row in new}
    now = {_identity(row): _figure(row) for row in new if row.run_id in in_both}
    changed = {
        row.run_id
        for row in old
        if row.run_id in in_both
        and not math.isclose(now.get(_identity(row), math.nan), _figure(row), rel_tol=0.01)
    }
    return [row for row in new if row.run_id in changed or row.run_id not in in_both]


def _identity(row: Row) -> tuple[object, ...]:
    names = ("run_id", "status", "src", "dst", *CASE_FIELDS.get(type(row), ()))
    return tuple(getattr(row, name, None) for name in names)


def _figure(row: Row) -> float:
    figures = (getattr(row, name, None) for name in ("time_us", "total_img_sec", "gb_s"))
    return next(filter(None, figures), 0.0)


def pair(before: Sequence[Series], after: Sequence[Series]) -> Pairing:
    pairing, old_cases, new_cases = Pairing(), _by_case(before), _by_case(after)
    baselines: dict[tuple[object, ...], list[Series]] = {}
    for case, olds in old_cases.items():
        matches = [case] if case in new_cases else _loose_matches(olds[0], new_cases)
        if len(matches) == 1:
            baselines.setdefault(matches[0], []).extend(olds)
        else:
            pairing.missing.append(olds[-1])
    for case, news in new_cases.items():
        olds = baselines.get(case, [])
        if not olds:
            pairing.added += news
            continue
        pairs = [(_nearest_variant(new, olds), new) for new in news]
        pairing.pairs += pairs
        pairing.cases.append((olds, news))
    return pairing


def disagreements(a: Settings, b: Settings) -> list[str]:
    """An imported log leaves some settings unknown, and those match anything."""
    unknown = [side for side in (a, b) if side["source"] != THIS_TOOL]
    return [
        name
        for name in a
        if name not in VARIANT
        and a[name] != b[name]
        and all(side[name] is not None for side in unknown)
    ]


def _by_case(series: Sequence[Series]) -> dict[tuple[object, ...], list[Series]]:
    cases: dict[tuple[object, ...], list[Series]] = {}
    for one in series:
        case = tuple(value for name, value in one.settings.items() if name not in VARIANT)
        cases.setdefault(case, []).append(one)
    return cases


def _loose_matches(
    old: Series, new_cases: dict[tuple[object, ...], list[Series]]
) -> list[tuple[object, ...]]:
    return [
        case
        for case, news in new_cases.items()
        if not disagreements(old.settings, news[0].settings)
    ]


def _nearest_variant(new: Series, olds: Sequence[Series]) -> Series:
    """The same label if there is one, then the fewest other parameters, then the last in the file.

    One with no size or rank count in common comes last.
    """
    parameters = parse_parameters(new.settings["parameters"]).items()

    def likeness(old: Series) -> tuple[bool, bool, int]:
        return (
            not old.points.keys().isdisjoint(new.points),
            old.settings["label"] == new.settings["label"],
            -len(dict(parse_parameters(old.settings["parameters"]).items() ^ parameters)),
        )

    return max(reversed(olds), key=likeness)
