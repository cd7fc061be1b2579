"""The cost model's answers, as tables. What a sweep cannot support is left out, and said."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from allreduce_bench.analysis.cost_model import MIN_SIZES, CostModel, Projection, measured_hop_us
from allreduce_bench.analysis.naming import describe
from allreduce_bench.analysis.series import Series, group, measured, shared_description, sweeps
from allreduce_bench.analysis.summary import Table
from allreduce_bench.analysis.winners import contests, without_wrong
from allreduce_bench.cases.dtypes import dtype_named
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.results.console import number
from allreduce_bench.results.rows import CollectiveRow, Row, TrainingRow
from allreduce_bench.units import MIB, format_bytes, format_time

PROJECTED_HOSTS = [8 << shift for shift in range(8)]
_SAME_TASK = ("collective", "np", "hosts", "dtype", "op", "in_place", "timing", "groups", "group")
_TASK_AND_BACKEND = ("label", "backend", "algorithm_requested", "collective", "dtype", "op", "np")
_NO_WINNER = "too close to call"
_FULL_SWEEP = "--sizes 4:256M (nccl-tests: -b 8 -e 256M -f 2)"


@dataclass(frozen=True)
class Question:
    """The model to advise on, and what the user knows of the cluster to project to."""

    model: str
    counts: Sequence[int]
    dtype: str = "float32"
    link_gb_s: float | None = None
    latency_us: float | None = None
    compute_ms: float | None = None

    @property
    def itemsize(self) -> int:
        return dtype_named(self.dtype).itemsize

    def __str__(self) -> str:
        return f"{self.model} ({format_bytes(sum(self.counts) * self.itemsize)} of {self.dtype})"


class Advice:
    def __init__(self, rows: Sequence[Row], question: Question) -> None:
        self._rows, self._question = rows, question
        right = without_wrong([s for s in sweeps(rows) if s.settings["np"] > 1], rows)
        wrong = [row for row in rows if isinstance(row, CollectiveRow) and row.status == "wrong"]
        self._left_out = [
            f"{describe(series.settings, _TASK_AND_BACKEND)} gave a wrong result, so it is left out"
            for series in group(wrong, "size_bytes")
        ]
        short = [series for series in right if len(series.points) < MIN_SIZES]
        right = [series for series in right if len(series.points) >= MIN_SIZES]
        if right:
            self._left_out += [
                f"{s.name} has under {MIN_SIZES} sizes, so it is left out" for s in short
            ]
        self.models = [*map(CostModel, right)]
        self._allreduces = [
            m for m in self.models if m.series.settings["collective"] == "allreduce"
        ]

    def tables(self) -> list[Table]:
        tables = [self._fits(), self._winners()]
        if self._allreduces:
            tables += [self._fusion(), self._projection()]
        return [table for table in tables if table.rows or table.notes]

    def _fits(self) -> Table:
        notes = list(dict.fromkeys(self._left_out))
        if not all(model.shows_latency for model in self.models):
            notes.append(f"A sweep that starts too high shows no latency. Measure {_FULL_SWEEP}")
        if not all(model.shows_bandwidth for model in self.models):
            notes.append(f"A sweep that ends too low shows no bandwidth. Measure {_FULL_SWEEP}")
        shared = shared_description([m.series for m in self.models]) if self.models else "none"
        return Table(
            f"Fit of time = latency + size / bandwidth: {shared}",
            [
                *("case", "latency(us)", "bandwidth(GB/s)", "median error", "worst error"),
                *("peak(GB/s)", "half peak at"),
            ],
            [
                [
                    model.series.name,
                    number(model.latency_us),
                    number(model.gb_s),
                    f"{np.median(model.errors):.0%}",
                    f"{model.errors.max():.0%}",
                    number(model.peak_gb_s),
                    format_bytes(round(half)) if (half := model.half_peak_bytes) else "-",
                ]
                for model in self.models
            ],
            notes,
        )

    def _winners(self) -> Table:
        rivals: dict[str, list[Series]] = {}
        for model in self.models:
            rivals.setdefault(describe(model.series.settings, _SAME_TASK), []).append(model.series)
        lines = []
        for task, series in rivals.items():
            names = {
                size: contest.winner.name if contest.winner else _NO_WINNER
                for size, contest in contests(series).items()
            }
            for name, run in groupby(names, names.__getitem__):
                sizes = list(run)
                lines.append([task, format_bytes(sizes[0]), format_bytes(sizes[-1]), name])
        notes = []
        if any(line[-1] == _NO_WINNER for line in lines):
            notes.append("A lead within the noise names nobody. More launches help: --repeats 7")
        return Table("Fastest by size", ["task", "from", "to", "fastest"], lines, notes)

    def _fusion(self) -> Table:
        question, lines = self._question, []
        counts, itemsize = question.counts, question.itemsize
        for model in self._allreduces:
            best = model.best_fusion(counts, itemsize)
            ways = (Fusion(), Fusion("all"), best)
            times = [model.fused_us(counts, itemsize, way) if way else None for way in ways]
            first, last = (format_bytes(model.sizes[end]) for end in (0, -1))
            note, advice = "", ["-", "-"]
            if None in times:
                note = f"the sweep covers only {first} to {last}"
            elif sum(counts) * itemsize > 2 * model.sizes[-1]:
                note = f"extrapolated past {last}"
            note = "; ".join(filter(None, [note, self._priced_by_bytes(model)]))
            if best:
                size = format_bytes(best.amount) if best.amount else "do not fuse"
                advice = [size, f"HOROVOD_FUSION_THRESHOLD={best.amount}"]
            shown = ["-" if time is None else format_time(time) for time in times]
            lines.append([model.series.name, *shown, *advice, note])
        return Table(
            f"Predicted all-reduce of {question}, without copies into a fusion buffer",
            ["case", "unfused", "one buffer", "advised", "fusion size", "for Horovod", "note"],
            lines,
            [f"For the rest, measure {_FULL_SWEEP}"] if any("-" in line for line in lines) else [],
        )

    def _projection(self) -> Table:
        question = self._question
        title = f"Projection for {question}, not a measurement"
        header = ["hosts", "all-reduce(ms)", "efficiency, no overlap", "efficiency, full overlap"]
        buckets = Fusion("buckets", 64 * MIB).apply(question.counts, question.itemsize)
        sizes = [count * question.itemsize for count in buckets]
        # The widest run says most about the network; then one like the gradients, and the quickest.
        model = max(
            self._allreduces,
            key=lambda m: (
                (m.series.settings["hosts"] or 1) > 1 and not m.series.settings["groups"],
                m.series.settings["hosts"] or 1,
                m.series.settings["np"],
                -len(self._unlike_gradients(m)),
                -(m.step_us(sizes) or np.inf),
            ),
        )
        hosts = model.series.settings["hosts"] or 1
        seen_us = model.step_us(sizes) if hosts > 1 else None
        hop_us = question.latency_us or (measured_hop_us(model, hosts) if hosts > 1 else None)
        compute_ms = question.compute_ms or self._measured_compute_ms()
        times, notes = {}, []
        if seen_us and not question.link_gb_s:
            times[hosts] = seen_us
            notes.append(f"The row for {hosts} hosts is from the sweep of {model.series.name}")
            if caveat := self._priced_by_bytes(model):
                notes[-1] += f", {caveat}"
            if groups := model.series.settings["groups"]:
                notes[-1] += f", while {groups} groups shared the network"
        projection = None
        if hop_us and question.link_gb_s:
            projection = Projection(sizes, question.link_gb_s, hop_us)
        elif hop_us and seen_us:
            projection = Projection.through(sizes, hosts, seen_us, hop_us)
        if projection:
            times = {count: projection.allreduce_us(count) for count in PROJECTED_HOSTS} | times
            notes.append(
                f"Assumes {number(projection.gb_s)} GB/s each way per host, "
                f"{number(projection.hop_us)} us a hop, and halving and doubling in 64 MiB "
                "buckets, with no congestion and no stragglers"
            )
        elif hosts == 1:
            notes.append(
                "NO NETWORK WAS MEASURED, as far as these rows say. Measure on 2 hosts or more, "
                "or give both --link-gb-s and --latency-us"
            )
        else:
            lacks, flag = ("bandwidth", "--link-gb-s") if hop_us else ("latency", "--latency-us")
            notes.append(
                f"Other sizes of cluster need the {lacks}: measure {_FULL_SWEEP}, or give {flag}"
            )
        if times:
            given = f"{number(compute_ms)} ms of compute a step"
            notes.append(f"Assumes {given}" if compute_ms else "Give --compute-ms for efficiency")
        lines = [_projected(count, times[count] / 1e3, compute_ms) for count in sorted(times)]
        return Table(title, header, lines, notes)

    def _unlike_gradients(self, model: CostModel) -> list[str]:
        dtype, op = model.series.settings["dtype"], model.series.settings["op"]
        unlike = [] if op in ("sum", "avg", None) else [op]
        return unlike if dtype in (self._question.dtype, None) else [dtype, *unlike]

    def _priced_by_bytes(self, model: CostModel) -> str:
        unlike = self._unlike_gradients(model)
        return f"priced as the same bytes of {' '.join(unlike)}" if unlike else ""

    def _measured_compute_ms(self) -> float | None:
        """From the latest training row of this model that shows a step without communication."""
        for row in reversed(measured(self._rows, TrainingRow)):
            alone = row.step_ms if row.workers == 1 or row.strategy == "independent" else None
            if row.model.lower() == self._question.model.lower() and (row.compute_ms or alone):
                return row.compute_ms or alone
        return None


def _projected(hosts: int, ms: float, compute_ms: float | None) -> list[str]:
    if not compute_ms:
        return [str(hosts), number(ms), "-", "-"]
    apart, overlapped = compute_ms / (compute_ms + ms), compute_ms / max(compute_ms, ms)
    return [str(hosts), number(ms), f"{apart:.0%}", f"{overlapped:.0%}"]
