"""The cost model's answers, as tables."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from allreduce_bench.analysis.cost_model import MIN_SIZES, CostModel, Network, best_by_size
from allreduce_bench.analysis.series import describe, measured, shared_description, sweeps
from allreduce_bench.analysis.summary import Table
from allreduce_bench.cases.dtypes import DTYPES, dtype_named
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.results.console import number
from allreduce_bench.results.rows import Row, TrainingRow
from allreduce_bench.units import format_bytes, format_time

PROJECTED_HOSTS = [8 << shift for shift in range(8)]
_SAME_TASK = ("collective", "np", "hosts", "dtype", "op", "in_place", "timing")


@dataclass(frozen=True)
class Question:
    """The model to advise on, and what the user knows of the cluster to project to."""

    model: str
    counts: Sequence[int]
    link_gb_s: float | None = None
    latency_us: float | None = None
    compute_ms: float | None = None


class Advice:
    def __init__(self, rows: Sequence[Row], question: Question) -> None:
        self._rows, self._question = rows, question
        self.models = [
            CostModel(series)
            for series in sweeps(rows)
            if len(series.points) >= MIN_SIZES and series.settings["np"] > 1
        ]
        self._allreduces = [
            model
            for model in self.models
            if model.series.settings["collective"] == "allreduce"
            and model.series.settings["dtype"] in (*DTYPES, None)
        ]

    def tables(self) -> list[Table]:
        tables = (
            [self._fits(), self._winners(), self._fusion(), self._projection()]
            if self.models
            else []
        )
        return [table for table in tables if table and table.rows]

    def _fits(self) -> Table:
        shared = shared_description([model.series for model in self.models])
        return Table(
            f"Fit of time = latency + size / bandwidth: {shared}",
            [
                "case",
                "latency(us)",
                "bandwidth(GB/s)",
                "median error",
                "worst error",
                "peak(GB/s)",
                "half peak at",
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
        )

    def _winners(self) -> Table:
        rivals: dict[str, list[CostModel]] = {}
        for model in self.models:
            rivals.setdefault(describe(model.series.settings, _SAME_TASK), []).append(model)
        return Table(
            "Fastest by size",
            ["task", "from", "to", "fastest"],
            [
                [task, format_bytes(first), format_bytes(last), best.series.name]
                for task, models in rivals.items()
                if len(models) > 1
                for first, last, best in best_by_size(models)
            ],
        )

    def _fusion(self) -> Table:
        counts, lines = self._question.counts, []
        for model in self._allreduces:
            itemsize = _itemsize(model)
            best = model.best_fusion(counts, itemsize)
            times = [
                model.fused_us(counts, itemsize, way) for way in (Fusion(), Fusion("all"), best)
            ]
            beyond = sum(counts) * itemsize > 2 * model.sizes[-1]
            lines.append(
                [
                    model.series.name,
                    *map(format_time, times),
                    format_bytes(best.amount) if best.amount else "do not fuse",
                    f"HOROVOD_FUSION_THRESHOLD={best.amount}",
                    f"extrapolated past {format_bytes(model.sizes[-1])}" if beyond else "",
                ]
            )
        return Table(
            f"Predicted all-reduce of {self._question.model}, without copies into a fusion buffer",
            ["case", "unfused", "one buffer", "advised", "fusion size", "for Horovod", "note"],
            lines,
        )

    def _projection(self) -> Table | None:
        question = self._question
        if not self._allreduces:
            return None
        # The widest run says most about the network; among those, the quickest backend.
        model = max(
            self._allreduces,
            key=lambda m: (
                m.series.settings["hosts"] or 1,
                m.series.settings["np"],
                m.sizes[-1] / m.times_us[-1],
            ),
        )
        seen = Network.measured_by(model)
        network = Network(question.link_gb_s or seen.gb_s, question.latency_us or seen.hop_us)
        itemsize = _itemsize(model)
        sizes = [
            count * itemsize
            for count in Fusion("buckets", 64 << 20).apply(question.counts, itemsize)
        ]
        compute_ms = question.compute_ms or self._measured_compute_ms()
        lines = []
        for hosts in PROJECTED_HOSTS:
            ms = network.allreduce_us(sizes, hosts) / 1e3
            fractions = (
                [compute_ms / (compute_ms + ms), compute_ms / max(compute_ms, ms)]
                if compute_ms
                else []
            )
            lines.append(
                [str(hosts), number(ms), *([f"{fraction:.0%}" for fraction in fractions] or "--")]
            )
        assumptions = [
            f"{number(network.gb_s)} GB/s each way per host and {number(network.hop_us)} us a hop"
            + ("" if question.link_gb_s and question.latency_us else f", from {model.series.name}"),
            "halving and doubling in 64 MiB buckets, with no congestion and no stragglers",
            f"{number(compute_ms)} ms of compute a step"
            if compute_ms
            else "give --compute-ms for efficiency",
        ]
        if (model.series.settings["hosts"] or 1) == 1 and not question.link_gb_s:
            assumptions.append(
                "NO NETWORK WAS MEASURED, so these are one host's rates: give --link-gb-s"
            )
        return Table(
            f"Projection for {question.model}, not a measurement. Assumes {'; '.join(assumptions)}",
            ["hosts", "all-reduce(ms)", "efficiency, no overlap", "efficiency, full overlap"],
            lines,
        )

    def _measured_compute_ms(self) -> float | None:
        """From the latest training row of this model that shows a step without communication."""
        for row in reversed(measured(self._rows, TrainingRow)):
            alone = row.step_ms if row.workers == 1 or row.strategy == "independent" else None
            if row.model.lower() == self._question.model.lower() and (row.compute_ms or alone):
                return row.compute_ms or alone
        return None


def _itemsize(model: CostModel) -> int:
    return dtype_named(model.series.settings["dtype"] or "float32").itemsize
