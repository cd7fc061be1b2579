"""Projecting the time of a call from another group's, or from saved sweeps."""

from collections.abc import Collection, Sequence

from allreduce_bench.analysis.cost_model import MIN_SIZES, CostModel
from allreduce_bench.analysis.fastest import drop_wrong_series
from allreduce_bench.analysis.series import sweep_series
from allreduce_bench.errors import BadInput
from allreduce_bench.plan.estimate import Timing, Timings
from allreduce_bench.plan.placement import Placement, Spread
from allreduce_bench.replay.fitting import grouping_of
from allreduce_bench.replay.traces.calls import TracedCall
from allreduce_bench.results.rows import Row
from allreduce_bench.units import format_bytes

_NOISE = 0.25  # of a projected time
# Why a group has no time, by whether it crosses hosts.
NO_NETWORK = {
    True: "no network was measured. Measure on 2 hosts or more",
    False: "nothing was measured inside a host. Measure with several ranks on one host too",
}
_USABLE_COLLECTIVES = ("allreduce", "allgather", "reduce_scatter", "alltoall", "sendrecv")


def as_even(call: TracedCall) -> TracedCall:
    """Return an alltoallv as an alltoall in which every rank is as busy as its busiest."""
    if not call.splits:
        return call
    busiest = max(*map(sum, call.splits), max(map(max, call.splits)) * len(call.splits.sent))
    return TracedCall(call.kind._replace(collective="alltoall"), busiest, stride=call.stride)


def projected(
    seconds: float, latency: float, scale: float, source: Spread, target: Spread
) -> Timing:
    """Return a time whose latency grows with the hops, and whose remainder grows by `scale`."""
    latency = min(latency, seconds)
    total = latency * target.hops / source.hops + (seconds - latency) * scale
    return Timing(total, _NOISE)


class SavedSweeps:
    """One backend's sweeps among some rows. By default it is on GPUs, and on the most hosts."""

    def __init__(self, rows: Sequence[Row], backend: str | None) -> None:
        usable = [
            series
            for series in drop_wrong_series(sweep_series(rows), rows)
            if series.first.collective in _USABLE_COLLECTIVES
            and series.first.np > 1
            and series.first.hosts
            and not series.first.compute
            and len(series.points) >= MIN_SIZES
            and backend in (None, series.first.backend)
        ]
        if not usable:
            raise BadInput(
                f"--from needs a sweep{f' of {backend}' * bool(backend)} that says its hosts, with "
                f"{MIN_SIZES} sizes or more on 2 ranks or more. Measure one with: "
                "allreduce-bench --csv FILE"
            )
        best = max((s.first for s in usable), key=lambda row: (row.device == "gpu", row.hosts))
        self.backend, self.device = best.backend, best.device
        self._models = {CostModel(s): s.first for s in usable if s.first.backend == best.backend}
        self.ranks = max(row.np * (row.groups or 1) for row in self._models.values())
        self.ranks_per_host = max(self._spread(model).ranks_per_host for model in self._models)
        self.has_network = (best.hosts or 1) > 1

    def _spread(self, model: CostModel) -> Spread:
        """Return a sweep's spread, assuming that its group had its hosts to itself."""
        row = self._models[model]
        return Spread(row.np, row.hosts or 1, row.np / (row.hosts or 1))

    def project(self, calls: Collection[TracedCall], target: Placement) -> Timings:
        names = ", ".join(dict.fromkeys(row.collective for row in self._models.values()))
        timings = Timings(self.backend, projection=f"saved sweeps of {names} over {self.backend}")
        for call in calls:
            found = self._time(as_even(call), target.spread(grouping_of(call)))
            if isinstance(found, str):
                timings.missing[call] = found
            else:
                timings.of_call[call] = found
        return timings

    def _time(self, call: TracedCall, target: Spread) -> Timing | str:
        """Return the time of the size that loads the nearest sweep's links as much, or why not."""
        name, models = call.kind.collective, self._models
        alike = [m for m in models if self._spread(m).crosses_hosts == target.crosses_hosts]
        if not alike:
            return NO_NETWORK[target.crosses_hosts]
        model = min(
            alike, key=lambda m: (models[m].collective != name, target.distance(self._spread(m)))
        )
        source = self._spread(model)
        size = call.size_bytes * target.load(name) / source.load(models[model].collective)
        if size > model.max_predictable_bytes:
            largest = format_bytes(model.sizes[-1])
            return f"a sweep ends at {largest}, before its peak. Measure --sizes 4:256M or more"
        if size < model.sizes[0] and not model.shows_latency:
            return f"a sweep starts at {format_bytes(model.sizes[0])}. Measure from --sizes 4"
        latency = model.times_us[0] * model.shows_latency
        return projected(model.time_us(size) / 1e6, float(latency) / 1e6, 1, source, target)
