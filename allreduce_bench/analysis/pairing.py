"""Which old series each new one is compared with."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from allreduce_bench.analysis.naming import Settings
from allreduce_bench.analysis.series import Series
from allreduce_bench.results.rows import THIS_TOOL

# Series that differ only in these are of one case. They are compared, but never pooled.
VARIANT = ("source", "label", "parameters")


@dataclass
class Pairing:
    pairs: list[tuple[Series, Series]] = field(default_factory=list)
    cases: list[tuple[list[Series], list[Series]]] = field(default_factory=list)  # on both sides
    missing: list[Series] = field(default_factory=list)  # old, and of a case that is not new
    unused: list[Series] = field(default_factory=list)  # old, and another variant was nearer
    added: list[Series] = field(default_factory=list)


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
        pairing.unused += [old for old in olds if not any(old is used for used, _ in pairs)]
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
    """The same label if there is one, then the same parameters, then the last in the file.

    One with no size or rank count in common comes last.
    """

    def likeness(old: Series) -> list[bool]:
        same = [old.settings[name] == new.settings[name] for name in ("label", "parameters")]
        return [not old.points.keys().isdisjoint(new.points), *same]

    return max(reversed(olds), key=likeness)
