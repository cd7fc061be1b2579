"""Predicting from a sweep the times at sizes, and on clusters, that were not measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from allreduce_bench.analysis.series import Series, median_of
from allreduce_bench.cases.collectives import ALLREDUCE
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import KIB, MIB

MIN_SIZES = 3
# A sweep reuses one buffer, so smaller sizes run from the cache. A model's tensors do not.
_BEYOND_CACHE_BYTES = 16 * MIB
_FUSION_SIZES = [64 * KIB << shift for shift in range(13)]
_NEAR_BEST = 1.05
# Time grows as size ** exponent, with 0 where it is latency-bound and 1 where bandwidth-bound.
_LATENCY_BOUND, _BANDWIDTH_BOUND = 0.3, 0.75
_LATENCY_BYTES = 64  # On any network, a message this small costs only its latency.
_MAX_UNMEASURED_SHARE = 0.1  # of a prediction, for buffers smaller than the sweep's first size


class CostModel:
    """One sweep's fitted latency and bandwidth, and times interpolated from its measurements."""

    def __init__(self, series: Series[CollectiveRow]) -> None:
        self.series = series
        self.sizes = np.array(list(series.points), float)
        self.times_us = np.array([median_of(point, "time_us") for point in series.points.values()])
        # time = latency + size / bandwidth, by least relative error so that every size counts.
        terms = np.stack([1 / self.times_us, self.sizes / self.times_us], axis=1)
        scale = terms.max(axis=0)
        latency, per_byte = nnls(terms / scale, np.ones(len(terms)))[0] / scale
        self.errors = np.abs((latency + per_byte * self.sizes) / self.times_us - 1)
        # Each end is judged over a factor of 4 in size, so that noise is not taken for a trend.
        small, large = self.sizes[0], self.sizes[-1]
        is_wide = large >= 4 * small
        self.shows_latency = bool(
            small <= _LATENCY_BYTES or (is_wide and self._exponent(small) < _LATENCY_BOUND)
        )
        self.shows_bandwidth = bool(is_wide and self._exponent(large / 4) > _BANDWIDTH_BOUND)
        self.latency_us = float(latency) if self.shows_latency else None
        self.gb_s = float(1e-3 / per_byte) if per_byte and self.shows_bandwidth else None

    def _exponent(self, size: float) -> float:
        """Return the exponent with which time grows between `size` and four times that."""
        return math.log(self.time_us(4 * size) / self.time_us(size), 4)

    @property
    def max_predictable_bytes(self) -> float:
        largest = float(self.sizes[-1])
        if not self.shows_bandwidth:
            return largest
        return math.inf if largest >= _BEYOND_CACHE_BYTES else 2 * largest

    def time_us(self, size: float) -> float:
        """Predict the time for a size by interpolation, or beyond the sweep at its last rate."""
        inside = math.exp(np.interp(math.log(size), np.log(self.sizes), np.log(self.times_us)))
        return inside * max(1.0, size / float(self.sizes[-1]))

    def step_us(self, sizes: Sequence[int]) -> float | None:
        """Predict the time for several buffers in turn, or return None if the sweep cannot."""
        if max(sizes) > self.max_predictable_bytes:
            return None
        large = self.sizes >= _BEYOND_CACHE_BYTES
        from_memory = sum(sizes) >= _BEYOND_CACHE_BYTES and large.any()
        floor = float((self.times_us / self.sizes)[large].min()) if from_memory else 0.0
        total = sum(max(self.time_us(size), floor * size) for size in sizes)
        # A size below the sweep takes between no time and the smallest size's.
        below = 0 if self.shows_latency else sum(size < self.sizes[0] for size in sizes)
        return total if below * self.times_us[0] <= _MAX_UNMEASURED_SHARE * total else None

    @property
    def peak_gb_s(self) -> float:
        return float((self.sizes / self.times_us).max()) / 1e3

    @property
    def half_peak_bytes(self) -> float | None:
        """The size at which the rate reaches half its peak, if the sweep covers it and the peak."""
        rates = np.log(self.sizes / self.times_us)
        half = rates.max() - math.log(2)
        first = int(np.argmax(rates >= half))
        if first == 0 or not self.shows_bandwidth:
            return None
        span = slice(first - 1, first + 1)
        return math.exp(np.interp(half, rates[span], np.log(self.sizes[span])))

    def fused_us(self, counts: Sequence[int], itemsize: int, fusion: Fusion) -> float | None:
        """Predict the time for tensors of these element counts, packed as `fusion` says."""
        return self.step_us([count * itemsize for count in fusion.apply(counts, itemsize)])

    def best_fusion(self, counts: Sequence[int], itemsize: int) -> Fusion | None:
        """Return the smallest buckets within 5% of the best, as they overlap best with compute."""
        options = [Fusion(), *(Fusion("buckets", size) for size in _FUSION_SIZES)]
        times = {fusion: self.fused_us(counts, itemsize, fusion) for fusion in options}
        known = {fusion: time for fusion, time in times.items() if time is not None}
        if len(known) < len(options):
            return None  # An option that cannot be predicted may be the best.
        return next(f for f, time in known.items() if time <= _NEAR_BEST * min(known.values()))


@dataclass(frozen=True)
class Projection:
    """A model of halving and doubling: as many bytes as a ring, in 2 log2(hosts) hops a buffer."""

    sizes: Sequence[int]
    gb_s: float  # each way, for each host
    hop_us: float

    @staticmethod
    def through(sizes: Sequence[int], hosts: int, time_us: float, hop_us: float) -> "Projection":
        """Return the projection that takes `time_us` on `hosts`, with at most `hop_us` a hop."""
        hops = _hop_count(hosts) * len(sizes)
        hop_us = min(hop_us, 0.99 * time_us / hops)
        return Projection(sizes, _bus_bytes(sizes, hosts) / (time_us - hops * hop_us) / 1e3, hop_us)

    def allreduce_us(self, hosts: int) -> float:
        hops = _hop_count(hosts) * len(self.sizes)
        return hops * self.hop_us + _bus_bytes(self.sizes, hosts) / self.gb_s / 1e3


def measured_hop_us(model: CostModel, hosts: int) -> float | None:
    """Estimate a hop's latency from the smallest size. Recursive doubling halves its hops."""
    return 2 * float(model.times_us[0]) / _hop_count(hosts) if model.shows_latency else None


def _hop_count(hosts: int) -> int:
    """Return the number of steps in one all-reduce by halving and doubling."""
    return 2 * math.ceil(math.log2(hosts))


def _bus_bytes(sizes: Sequence[int], hosts: int) -> float:
    """Return the bytes that each host sends to all-reduce these buffers."""
    return ALLREDUCE.bus_factor(hosts) * sum(sizes)
