"""What a sweep says about sizes and clusters that were not measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from allreduce_bench.analysis.series import Series, median_of
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.units import KIB, MIB

MIN_SIZES = 3
# A sweep reuses one buffer, so smaller sizes run from the cache. A model's tensors do not.
_BEYOND_CACHE_BYTES = 16 * MIB
_FUSION_SIZES = [64 * KIB << shift for shift in range(13)]
_NEAR_BEST = 1.05


class CostModel:
    def __init__(self, series: Series) -> None:
        self.series = series
        self.sizes = np.array(list(series.points), float)
        self.times_us = np.array([median_of(point, "time_us") for point in series.points.values()])
        # time = latency + size / bandwidth, by least relative error so that every size counts.
        terms = np.stack([1 / self.times_us, self.sizes / self.times_us], axis=1)
        scale = terms.max(axis=0)
        latency, per_byte = nnls(terms / scale, np.ones(len(terms)))[0] / scale
        self.latency_us = float(latency)
        self.gb_s = float(1e-3 / per_byte) if per_byte else None
        self.errors = np.abs((latency + per_byte * self.sizes) / self.times_us - 1)

    def time_us(self, size: float) -> float:
        """Between measured sizes, their interpolation. Beyond the largest, its rate."""
        inside = math.exp(np.interp(math.log(size), np.log(self.sizes), np.log(self.times_us)))
        return inside * max(1.0, size / float(self.sizes[-1]))

    def step_us(self, sizes: Sequence[int]) -> float:
        """The time for a group of buffers, one after another."""
        large = self.sizes >= _BEYOND_CACHE_BYTES
        from_memory = sum(sizes) >= _BEYOND_CACHE_BYTES and large.any()
        floor = float((self.times_us / self.sizes)[large].min()) if from_memory else 0.0
        return sum(max(self.time_us(size), floor * size) for size in sizes)

    @property
    def peak_gb_s(self) -> float:
        return float((self.sizes / self.times_us).max()) / 1e3

    @property
    def half_peak_bytes(self) -> float | None:
        """None if even the smallest size measured is past half the peak."""
        rates = np.log(self.sizes / self.times_us)
        half = rates.max() - math.log(2)
        first = int(np.argmax(rates >= half))
        if first == 0:
            return None
        span = slice(first - 1, first + 1)
        return math.exp(np.interp(half, rates[span], np.log(self.sizes[span])))

    def fused_us(self, counts: Sequence[int], itemsize: int, fusion: Fusion) -> float:
        return self.step_us([count * itemsize for count in fusion.apply(counts, itemsize)])

    def best_fusion(self, counts: Sequence[int], itemsize: int) -> Fusion:
        """The smallest buckets within 5% of the best: small ones overlap better with training."""
        options = [Fusion(), *(Fusion("buckets", size) for size in _FUSION_SIZES)]
        times = [self.fused_us(counts, itemsize, fusion) for fusion in options]
        return next(
            f for f, time in zip(options, times, strict=True) if time <= _NEAR_BEST * min(times)
        )


def best_by_size(models: Sequence[CostModel]) -> list[tuple[int, int, CostModel]]:
    """Ranges of measured sizes, each with the quickest of the models that cover it."""
    ranges: list[tuple[int, int, CostModel]] = []
    for size in sorted({size for model in models for size in model.series.points}):
        covering = [model for model in models if model.sizes[0] <= size <= model.sizes[-1]]
        best = min(covering, key=lambda model: model.time_us(size))
        first = ranges.pop()[0] if ranges and ranges[-1][2] is best else size
        ranges.append((first, size, best))
    return ranges


@dataclass(frozen=True)
class Network:
    """What a projection assumes of each host's link."""

    gb_s: float
    hop_us: float

    @staticmethod
    def measured_by(model: CostModel) -> "Network":
        settings = model.series.settings
        # Between hosts the ring joins hosts, however many ranks each has.
        members = settings["hosts"] if (settings["hosts"] or 1) > 1 else settings["np"]
        gb_s = model.sizes[-1] / model.times_us[-1] / 1e3 * 2 * (members - 1) / members
        return Network(float(gb_s), float(model.times_us[0]) / math.ceil(math.log2(members)))

    def allreduce_us(self, sizes: Sequence[int], hosts: int) -> float:
        """Halving and doubling: the ring's bytes, in 2 log2(hosts) hops per buffer."""
        hops = 2 * math.ceil(math.log2(hosts)) * len(sizes)
        return hops * self.hop_us + 2 * (hosts - 1) / hosts * sum(sizes) / self.gb_s / 1e3
