"""The cost model's tables, for `fit` and `report`. Notes say what the sweeps cannot predict."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.cost_model import MIN_SIZES, CostModel, Projection, measured_hop_us
from allreduce_bench.analysis.fastest import drop_wrong_series, rank_by_size
from allreduce_bench.analysis.naming import PATTERN_FIELDS, format_settings
from allreduce_bench.analysis.series import (
    format_shared_settings,
    measured_rows,
    series_along,
    sweep_series,
    wrong_rows,
)
from allreduce_bench.analysis.summary import TitledTable
from allreduce_bench.cases.dtypes import dtype_named
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.results.console import number
from allreduce_bench.results.rows import CollectiveRow, Row, TrainingRow
from allreduce_bench.units import GIB, MIB, format_bytes, format_time

PROJECTED_HOSTS = [8 << shift for shift in range(8)]
_SAME_TASK = (
    *("collective", "np", "hosts", "dtype", "op", "in_place", "timing", "groups", "group"),
    *PATTERN_FIELDS,
)
_TASK_AND_BACKEND = ("label", "backend", "algorithm_requested", "collective", "dtype", "op", "np")
_TRAINING_BYTES = 16  # for each parameter: a float32 weight, its gradient, and Adam's two moments
_USUAL_DEVICE_BYTES = 80 * GIB
_FULL_SWEEP = "--sizes 4:256M (nccl-tests: -b 8 -e 256M -f 2)"


@dataclass(frozen=True)
class TrainingScenario:
    """The model to advise on, and what the user knows of the cluster to project to."""

    model: str
    counts: Sequence[int]  # the elements in each of its gradient tensors
    dtype: str = "float32"
    link_gb_s: float | None = None
    latency_us: float | None = None
    compute_ms: float | None = None
    device_bytes: int | None = None

    @property
    def memory_note(self) -> str | None:
        """Say why plain data parallelism cannot train the model, if it cannot."""
        needed, device = (
            _TRAINING_BYTES * sum(self.counts),
            self.device_bytes or _USUAL_DEVICE_BYTES,
        )
        if needed <= device:
            return None
        return (
            f"PLAIN DATA PARALLELISM DOES NOT FIT: each rank needs {format_bytes(needed)} for the "
            "weights, the gradients and Adam alone, and --device-memory is "
            f"{format_bytes(device)}. So no efficiency is given. To choose a layout that fits, "
            "run: allreduce-bench plan --model CONFIG"
        )

    @property
    def itemsize(self) -> int:
        return dtype_named(self.dtype).itemsize

    def __str__(self) -> str:
        return f"{self.model} ({format_bytes(sum(self.counts) * self.itemsize)} of {self.dtype})"


class Advice:
    """Cost models of the sweeps among some rows, and the tables that they give for a scenario."""

    def __init__(self, rows: Sequence[Row], scenario: TrainingScenario) -> None:
        self._rows, self._scenario = rows, scenario
        sweeps = drop_wrong_series([s for s in sweep_series(rows) if s.first.np > 1], rows)
        self._models = [CostModel(series) for series in sweeps if len(series.points) >= MIN_SIZES]
        self._allreduces = [m for m in self._models if m.series.first.collective == "allreduce"]
        self._omissions = [
            f"{format_settings(series.settings, _TASK_AND_BACKEND)} gave a wrong result"
            for series in series_along(wrong_rows(rows, CollectiveRow), "size_bytes")
        ]
        if self._models:
            too_short = (series for series in sweeps if len(series.points) < MIN_SIZES)
            self._omissions += [f"{s.name} has under {MIN_SIZES} sizes" for s in too_short]

    def tables(self) -> list[TitledTable]:
        tables = [self._fit_table(), self._fastest_table()]
        if self._allreduces:
            tables += [self._fusion_table(), self._projection_table()]
        return [table for table in tables if table.rows or table.notes]

    def _fit_table(self) -> TitledTable:
        """Return each sweep's fitted latency and bandwidth, and how well they fit."""
        notes = [f"{reason}, so it is left out" for reason in dict.fromkeys(self._omissions)]
        if not all(model.shows_latency for model in self._models):
            notes.append(f"A sweep that starts too high shows no latency. Measure {_FULL_SWEEP}")
        if not all(model.shows_bandwidth for model in self._models):
            notes.append(f"A sweep that ends too low shows no bandwidth. Measure {_FULL_SWEEP}")
        header = ["case", "latency(us)", "bandwidth(GB/s)", "median error", "worst error"]
        header += ["peak(GB/s)", "half peak at"]
        lines = []
        for model in self._models:
            fitted = (number(model.latency_us), number(model.gb_s))
            errors = (f"{np.median(model.errors):.0%}", f"{model.errors.max():.0%}")
            half_peak = format_bytes(round(half)) if (half := model.half_peak_bytes) else "-"
            lines.append([model.series.name, *fitted, *errors, number(model.peak_gb_s), half_peak])
        shared = format_shared_settings([m.series for m in self._models]) if lines else "none"
        title = f"Fit of time = latency + size / bandwidth: {shared}"
        return TitledTable(title, header, lines, notes)

    def _fastest_table(self) -> TitledTable:
        """Return the fastest backend or algorithm for each task and range of sizes."""
        sweeps = (model.series for model in self._models)
        tasks = group_by(sweeps, lambda series: format_settings(series.settings, _SAME_TASK))
        lines, notes = [], []
        for task, candidates in tasks.items():
            winners = {
                size: ranking.series[0].name if ranking.has_clear_winner else None
                for size, ranking in rank_by_size(candidates).items()
                if ranking.leads
            }
            for winner, run in groupby(winners, winners.__getitem__):
                sizes = [*map(format_bytes, run)]
                lines.append([task, sizes[0], sizes[-1], winner or "too close to call"])
                if not winner:
                    notes = ["Some leads are within the noise. More launches help: --repeats 7"]
        return TitledTable("Fastest by size", ["task", "from", "to", "fastest"], lines, notes)

    def _fusion_table(self) -> TitledTable:
        """Return the gradients' predicted time unfused, in one buffer and in the best buckets."""
        counts, itemsize = self._scenario.counts, self._scenario.itemsize
        lines, notes = [], []
        for model in self._allreduces:
            best = model.best_fusion(counts, itemsize)
            ways = (Fusion(), Fusion("all"), best)
            times = [model.fused_us(counts, itemsize, way) if way else None for way in ways]
            first, last = (format_bytes(model.sizes[end]) for end in (0, -1))
            note, advice = "", ["-", "-"]
            if None in times:
                note = f"the sweep covers only {first} to {last}"
                notes = [f"For the rest, measure {_FULL_SWEEP}"]
            elif sum(counts) * itemsize > 2 * model.sizes[-1]:
                note = f"extrapolated past {last}"
            note = "; ".join(filter(None, [note, self._mismatch_note(model)]))
            if best:
                size = format_bytes(best.amount) if best.amount else "do not fuse"
                advice = [size, f"HOROVOD_FUSION_THRESHOLD={best.amount}"]
            shown = ["-" if time is None else format_time(time) for time in times]
            lines.append([model.series.name, *shown, *advice, note])
        title = f"Predicted all-reduce of {self._scenario}, without copies into a fusion buffer"
        header = ["case", "unfused", "one buffer", "advised", "fusion size", "for Horovod", "note"]
        return TitledTable(title, header, lines, notes)

    def _projection_table(self) -> TitledTable:
        """Return the projected all-reduce time and training efficiency on 8 to 1,024 hosts."""
        scenario = self._scenario
        title = f"Projection for {scenario}, not a measurement"
        header = ["hosts", "all-reduce(ms)", "efficiency, no overlap", "efficiency, full overlap"]
        buckets = Fusion("buckets", 64 * MIB).apply(scenario.counts, scenario.itemsize)
        sizes = [count * scenario.itemsize for count in buckets]
        model = max(self._allreduces, key=lambda model: self._projection_priority(model, sizes))
        hosts = model.series.first.hosts or 1
        measured_us = model.step_us(sizes) if hosts > 1 else None
        hop_us = scenario.latency_us or (measured_hop_us(model, hosts) if hosts > 1 else None)
        compute_ms = scenario.compute_ms or self._measured_compute_ms()
        times, notes = {}, []
        if measured_us and not scenario.link_gb_s:
            times[hosts] = measured_us
            notes.append(f"The row for {hosts} hosts is from the sweep of {model.series.name}")
            if caveat := self._mismatch_note(model):
                notes[-1] += f", {caveat}"
            if groups := model.series.first.groups:
                notes[-1] += f", while {groups} groups shared the network"
        projection = None
        if hop_us and scenario.link_gb_s:
            projection = Projection(sizes, scenario.link_gb_s, hop_us)
        elif hop_us and measured_us:
            projection = Projection.through(sizes, hosts, measured_us, hop_us)
        if projection:
            times = {count: projection.allreduce_us(count) for count in PROJECTED_HOSTS} | times
            notes.append(
                f"Assumes {number(projection.gb_s)} GB/s each way per host, "
                f"{number(projection.hop_us)} us a hop, and halving and doubling in 64 MiB "
                "buckets, with no congestion and no stragglers"
            )
        elif hosts == 1:
            notes.append(
                "NO NETWORK WAS MEASURED, according to these rows. Measure on 2 hosts or more, "
                "or give both --link-gb-s and --latency-us"
            )
        else:
            unknown, flag = ("bandwidth", "--link-gb-s") if hop_us else ("latency", "--latency-us")
            notes.append(
                f"Other cluster sizes need the {unknown}: measure {_FULL_SWEEP}, or give {flag}"
            )
        if scenario.memory_note:
            compute_ms = None
            notes.append(scenario.memory_note)
        elif times:
            given = f"{number(compute_ms)} ms of compute a step"
            notes.append(f"Assumes {given}" if compute_ms else "Give --compute-ms for efficiency")
        lines = [_projection_cells(n, times[n] / 1e3, compute_ms) for n in sorted(times)]
        return TitledTable(title, header, lines, notes)

    def _projection_priority(self, model: CostModel, sizes: list[int]) -> tuple[float, ...]:
        """Return a sort key that prefers the widest sweep, which says most about the network.

        Among those it prefers one with the gradients' dtype and op, and then the fastest.
        """
        row, time_us = model.series.first, model.step_us(sizes) or np.inf
        hosts, mismatches = row.hosts or 1, len(self._mismatched_settings(model))
        return hosts > 1 and not row.groups, hosts, row.np, -mismatches, -time_us

    def _mismatched_settings(self, model: CostModel) -> list[str]:
        """Return the sweep's dtype and op where they differ from those of the gradients."""
        row = model.series.first
        dtypes = [row.dtype] if row.dtype and row.dtype != self._scenario.dtype else []
        return [*dtypes, row.op] if row.op and row.op not in ("sum", "avg") else dtypes

    def _mismatch_note(self, model: CostModel) -> str:
        """Return a caveat if the sweep's dtype or op is not that of the gradients."""
        mismatched = " ".join(self._mismatched_settings(model))
        return f"priced as the same bytes of {mismatched}" if mismatched else ""

    def _measured_compute_ms(self) -> float | None:
        """Return the model's step time without communication, from the latest row that has it."""
        for row in reversed(measured_rows(self._rows, TrainingRow)):
            alone = row.step_ms if row.workers == 1 or row.strategy == "independent" else None
            if row.model.lower() == self._scenario.model.lower() and (row.compute_ms or alone):
                return row.compute_ms or alone
        return None


def _projection_cells(hosts: int, ms: float, compute_ms: float | None) -> list[str]:
    """Format one cluster size's time, and its efficiency without and with overlap."""
    if not compute_ms:
        return [str(hosts), number(ms), "-", "-"]
    serial, overlapped = compute_ms / (compute_ms + ms), compute_ms / max(compute_ms, ms)
    return [str(hosts), number(ms), f"{serial:.0%}", f"{overlapped:.0%}"]
