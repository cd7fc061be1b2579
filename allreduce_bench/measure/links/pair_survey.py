"""Which pairs of one rail are measured: all or a sample, and then those that look bad again."""

import random
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from allreduce_bench.analysis.links.causes import connected_groups
from allreduce_bench.analysis.links.rail import RailVerdict
from allreduce_bench.analysis.links.switches import Switch
from allreduce_bench.analysis.links.table import LinkTable, Pair, Reading
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.measure.links.rounds import (
    Procedure,
    Round,
    all_pairs_in_rounds,
    disjoint_rounds,
    sampled_rounds,
)
from allreduce_bench.units import counted

_MAX_PASSES = 6
_PROBES, _RANDOM_PROBES = 2, 6  # pairs that are measured alone, to look for congestion
_MIN_GAIN = 1.2  # A probe that is this much faster alone was slowed by the others.
_MAX_SAMPLED_ALONE = 4
_PARTNERS = 2  # One slow pair cannot show which of its ends is at fault.
_MAX_REFERENCE_GROUPS = 3


class PairSurvey:
    """The readings of one rail, and the procedures that add to them. A pair keeps its best."""

    def __init__(self, empty: LinkTable, chance: random.Random) -> None:
        self._empty, self._chance = empty, chance
        self._readings: list[Array] = []
        self._confirmed: set[Pair] = set()
        self._measured_alone: set[Pair] = set()
        self._max_alone = _MAX_SAMPLED_ALONE if empty.is_sampled else len(empty.names)
        self._table: LinkTable | None = None

    @property
    def table(self) -> LinkTable:
        if self._table is None:
            self._table = self._empty.with_readings(np.concatenate(self._readings), keeps_best=True)
        return self._table

    def first_rounds(self, switches: Switch) -> Procedure[None]:
        if self._empty.is_sampled:
            yield from self._measure(sampled_rounds(switches, self._chance))
        else:
            yield from self._measure(all_pairs_in_rounds(len(self._empty.names)))

    def confirm(
        self, judge: Callable[[LinkTable], RailVerdict], say: Callable[[str], None]
    ) -> Procedure[None]:
        """Measure the suspect pairs, and then any that their new readings make suspect."""
        for _ in range(_MAX_PASSES):
            verdict = judge(self.table)
            if self._empty.is_sampled:
                suspects = self._open_questions(verdict)
            else:
                suspects = self._unconfirmed(_is_doubtful(verdict) | verdict.is_lossy)
            if not (suspects := suspects or self._lone_links(verdict)):
                return
            on_rail = self._empty.rail and f" on {self._empty.rail}"
            say(f"# Measuring {counted(len(suspects), 'suspect pair')}{on_rail} again")
            yield from self._measure_undisturbed(suspects, judge)
            self._confirmed.update(suspects)

    def _lone_links(self, verdict: RailVerdict) -> list[Pair]:
        """Return some slow pairs between healthy hosts that have not yet been measured alone."""
        ends = self.table.ends
        groups = connected_groups(len(self.table.names), ends[verdict.is_good])[ends]
        inside = self._pairs(verdict.is_slow & (groups[:, 0] == groups[:, 1]))
        return [pair for pair in inside if pair not in self._measured_alone][: self._max_alone]

    def _unconfirmed(self, mask: Array) -> list[Pair]:
        return [pair for pair in self._pairs(mask) if pair not in self._confirmed]

    def _pairs(self, mask: Array) -> list[Pair]:
        return [(a, b) for a, b in self.table.ends[mask].tolist()]

    def _open_questions(self, verdict: RailVerdict) -> list[Pair]:
        """Return the pairs that would settle what a sample leaves open.

        Good pairs join the hosts into groups. A bad pair inside a group is measured again. Every
        other group, or lone host, must meet two hosts of the largest, which either joins it to them
        or confirms its fault. Those that stay apart then meet the next largest group.
        """
        table, is_sound = self.table, verdict.is_good & ~verdict.is_lossy
        labels = connected_groups(len(table.names), table.ends[is_sound])
        is_inside = labels[table.ends[:, 0]] == labels[table.ends[:, 1]]
        pairs = self._unconfirmed(is_inside & ~is_sound)
        groups = [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]
        groups.sort(key=len, reverse=True)
        have_met = {frozenset(labels[[*pair]].tolist()) for pair in self._confirmed}
        for place, reference in enumerate(groups[:_MAX_REFERENCE_GROUPS]):
            later = groups[place + 1 :] if reference[1:] else []
            if others := [g for g in later if {g[0], reference[0]} not in have_met]:
                return [*pairs, *self._pair_with(reference, others)]
        return pairs

    def _pair_with(self, reference: list[int], groups: Sequence[list[int]]) -> Iterable[Pair]:
        partners = self._chance.sample(reference, len(reference))
        for number, group in enumerate(groups):
            for turn, host in enumerate(self._chance.choices(group, k=_PARTNERS)):
                partner = partners[(_PARTNERS * number + turn) % len(partners)]
                yield min(host, partner), max(host, partner)

    def _measure_undisturbed(
        self, pairs: Sequence[Pair], judge: Callable[[LinkTable], RailVerdict]
    ) -> Procedure[None]:
        """Measure pairs alone, or so few at a time that they cannot slow each other.

        If there are many, a few of them alone show whether the others were slowed by congestion.
        """
        width, is_sampled = len(self._empty.names), self._empty.is_sampled
        while len(pairs) > self._max_alone and width > 1:
            rounds = disjoint_rounds(self._chance.sample(pairs, len(pairs)))
            yield from self._measure(
                r[i : i + width] for r in rounds for i in range(0, len(r), width)
            )
            width = min(width, len(rounds[0])) // 2
            for _ in range(2):  # It is congestion only if a second set of probes recovers too.
                before = judge(self.table)
                pairs = self._least_likely_at_fault(pairs, before)
                if len(pairs) <= self._max_alone:
                    break
                others = self._chance.sample(
                    pairs, 0 if is_sampled else min(len(pairs), _RANDOM_PROBES)
                )
                yield from self._measure([pair] for pair in (*pairs[:_PROBES], *others))
                if np.nanmax(self.table.slower_direction_gb_s() / before.gb_s) < _MIN_GAIN:
                    return
        yield from self._measure([pair] for pair in pairs)

    def _least_likely_at_fault(self, pairs: Sequence[Pair], verdict: RailVerdict) -> list[Pair]:
        """Return those still in doubt, starting with those whose hosts have most good pairs."""
        ends, is_bad, hosts = self.table.ends, _is_doubtful(verdict), len(self.table.names)
        bad, total = (np.bincount(own.ravel(), minlength=hosts) for own in (ends[is_bad], ends))
        shares = (bad / total.clip(1)).tolist()
        still_bad = set(pairs).intersection(self._pairs(is_bad))
        return sorted(still_bad, key=lambda pair: (max(shares[pair[0]], shares[pair[1]]), pair))

    def _measure(self, rounds: Iterable[Sequence[Pair]]) -> Procedure[None]:
        for pairs in rounds:
            readings = yield Round(pairs)
            self._measured_alone.update(() if pairs[1:] else pairs)
            planned = [Reading(*pair) for pair in pairs]  # so that one with no result is listed
            self._readings.append(np.array([*readings, *planned]).reshape(-1, len(Reading._fields)))
            self._table = None


def _is_doubtful(verdict: RailVerdict) -> Array:
    """Return the pairs that are slow, or would be if the very best set the standard.

    Congestion in most pairs would otherwise pass for the rail's healthy rate.
    """
    known = verdict.gb_s[~np.isnan(verdict.gb_s)]
    best = float(np.quantile(known, 0.95, method="lower")) if known.size else 0.0
    limits = (1 - verdict.tolerance) * verdict.table.at_most_port_speed(best)
    return np.asarray(verdict.is_slow | (verdict.gb_s < limits))
