"""Telling a slow node from a slow link, in a matrix of measurements between hosts."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.results.console import aligned, number
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.rows import LinkRow, Row

DEFAULT_TOLERANCE = 0.3
_SLOW_LATENCY_FACTOR = 10
_FEW_HOSTS = 5
_WIDEST_MATRIX = 20


@dataclass
class LinkMatrix:
    """Indexed [source, destination]. NaN is a pair that was not measured."""

    names: list[str]
    gb_s: Array
    latency_us: Array

    @staticmethod
    def empty(names: list[str]) -> "LinkMatrix":
        return LinkMatrix(names, *np.full((2, len(names), len(names)), np.nan))

    def lines(self) -> Iterator[str]:
        for title, values in (("Bandwidth (GB/s)", self.gb_s), ("Latency (us)", self.latency_us)):
            if np.isnan(values).all():
                continue
            if len(self.names) <= _WIDEST_MATRIX:
                yield f"# {title}, from the row's host to the column's"
                header, cells = ["", *self.names], values
            else:
                yield f"# {title} from each host; the CSV has every pair"
                header = ["", "least", "median", "most"]
                cells = np.stack(
                    [_quietly(f, values) for f in (np.nanmin, np.nanmedian, np.nanmax)], 1
                )
            texts = [[number(None if np.isnan(value) else value) for value in row] for row in cells]
            yield from aligned(
                header, [[name, *row] for name, row in zip(self.names, texts, strict=True)]
            )


def matrices(rows: Iterable[Row]) -> dict[str, LinkMatrix]:
    """One matrix per run id."""
    runs: dict[str, list[LinkRow]] = {}
    for row in rows:
        if isinstance(row, LinkRow):
            runs.setdefault(row.run_id, []).append(row)
    found = {}
    for run_id, links in runs.items():
        names = list(dict.fromkeys(name for link in links for name in (link.src, link.dst)))
        matrix = found[run_id] = LinkMatrix.empty(names)
        index = {name: place for place, name in enumerate(names)}
        pairs = [index[link.src] for link in links], [index[link.dst] for link in links]
        matrix.gb_s[pairs] = np.array([link.gb_s for link in links], float)
        matrix.latency_us[pairs] = np.array([link.latency_us for link in links], float)
    return found


class Verdict:
    """A pair is slow if either direction is. A node is slow if most of its pairs are."""

    def __init__(self, matrix: LinkMatrix, tolerance: float = DEFAULT_TOLERANCE) -> None:
        self._matrix, self._tolerance = matrix, tolerance
        self._gb_s = np.fmin(matrix.gb_s, matrix.gb_s.T)
        self._latency_us = np.fmax(matrix.latency_us, matrix.latency_us.T)
        self._usual_gb_s = _usual(self._gb_s)
        self._usual_latency_us = -_usual(-self._latency_us)
        self._starved = self._gb_s < (1 - tolerance) * self._usual_gb_s
        self.slow = self._starved | (
            self._latency_us > _SLOW_LATENCY_FACTOR * self._usual_latency_us
        )

    def slow_pairs(self) -> list[tuple[int, int]]:
        return [(int(a), int(b)) for a, b in np.argwhere(np.triu(self.slow))]

    def findings(self) -> list[Finding]:
        if faults := self._faults():
            return faults
        hosts = len(self._matrix.names)
        if hosts <= 2:
            message = "One pair has none to be judged against"
            return [Finding("links", "unknown", message, tolerated=True)]
        if lacking := np.count_nonzero(np.triu(~(self._gb_s > 0), 1)):
            message = f"No slow node or link is seen, but {lacking} pairs show no bandwidth"
            return [Finding("links", "unknown", message)]
        return [Finding("links", "pass", "No slow node or link")]

    def _faults(self) -> list[Finding]:
        names, faults = self._matrix.names, []
        slow, known = self.slow.copy(), ~np.isnan(self._gb_s)
        # Worst first, and its pairs are then set aside: they say nothing of the other ends.
        while True:
            bad, pairs = slow.sum(axis=1), known.sum(axis=1)
            fractions = np.where(bad >= 2, bad / np.maximum(pairs, 1), 0)
            node = int(fractions.argmax())
            if fractions[node] <= 0.5:
                break
            opening = f"SLOW NODE: {names[node]} ({bad[node]} of {pairs[node]} pairs slow: "
            faults.append(self._fault(opening, [node], np.flatnonzero(slow[node])))
            slow[node, :] = slow[:, node] = known[node, :] = known[:, node] = False
        for a, b in np.argwhere(np.triu(slow)):
            faults.append(self._fault(f"SLOW LINK: {names[a]} {names[b]} (", [a, b], np.array([b])))
        return faults

    def _fault(self, opening: str, members: list[int], peers: Array) -> Finding:
        if self._starved[members[0], peers].any():
            found, usual, unit = self._gb_s, self._usual_gb_s, "GB/s"
            limit = (1 - self._tolerance) * usual
        else:
            found, usual, unit = self._latency_us, self._usual_latency_us, "us"
            limit = _SLOW_LATENCY_FACTOR * usual
        value = float(np.nanmedian(found[members[0], peers]))
        return Finding(
            "links",
            "fail",
            f"{opening}{number(value)} {unit} against the usual {number(usual)})",
            hosts=tuple(self._matrix.names[member] for member in members),
            value=value,
            limit=limit,
            unit=unit,
            drains=len(members) == 1,
        )


def _usual(goodness: Array) -> float:
    """Among few hosts, one slow node spoils half the pairs, so each host's best pair stands in."""
    per_host = _quietly(np.nanmax if len(goodness) <= _FEW_HOSTS else np.nanmedian, goodness)
    return float(_quietly(np.nanmedian, per_host[None, :])[0])


def _quietly(statistic: Callable[..., Any], values: Array) -> Array:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a row may be all NaN
        result: Array = statistic(values, axis=1)
    return result
