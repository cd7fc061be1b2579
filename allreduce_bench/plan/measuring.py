"""Timing the distinct calls of some layouts on this job, or projecting them to a larger one."""

from collections.abc import Collection

import numpy as np

from allreduce_bench.plan.estimate import Timing, Timings
from allreduce_bench.plan.placement import Placement
from allreduce_bench.plan.projection import NO_NETWORK, as_even, projected
from allreduce_bench.replay.fitting import Grouping, grouping_of
from allreduce_bench.replay.runner import Replay
from allreduce_bench.replay.traces.calls import Trace, TracedCall
from allreduce_bench.units import counted
from allreduce_bench.world import World

_MIN_NOISE = 0.1  # of a call's time. One launch's passes cannot show how launches differ.


def placement_of(world: World) -> Placement:
    return Placement([facts.host_id for facts in world.facts])


def measure(
    calls: Collection[TracedCall], backend: str, world: World, passes: int | None
) -> tuple[Timings, Replay]:
    """Time and check each call, on all of its groups at once. Collective."""
    replay = Replay(Trace("plan", world.size, list(calls)), backend, world, passes)
    replay.run()
    timings = Timings(backend)
    for call in calls:
        result = replay.results[call.kind]
        reason = "; ".join(result.notes)
        if result.status == "wrong":
            timings.wrong = timings.wrong or f"{call.kind.collective} {reason}"
        if (seconds := replay.seconds_by_call.get(call)) is None:
            timings.missing[call] = reason
            continue
        low, median, high = np.percentile(seconds, (25, 50, 75)).tolist()
        timings.of_call[call] = Timing(median, max((high - low) / median, _MIN_NOISE))
    return timings, replay


def measure_and_project(
    calls: Collection[TracedCall], target: Placement, backend: str, world: World, passes: int | None
) -> tuple[Timings, Replay]:
    """Time each call on the most similar groups here, and scale that to the target's groups."""
    here, stand_ins = placement_of(world), dict[TracedCall, tuple[TracedCall, TracedCall]]()
    spreads = {grouping: here.spread(grouping) for grouping in here.groupings()}
    for call in calls:
        wanted = target.spread(grouping_of(call))
        alike = [one for one in spreads if spreads[one].crosses_hosts == wanted.crosses_hosts]
        if alike:
            nearest = min(alike, key=lambda one: wanted.distance(spreads[one]))
            whole = _on_groups(as_even(call), nearest)
            stand_ins[call] = whole, whole._replace(elements=nearest.size)
    needed = dict.fromkeys(one for pair in stand_ins.values() for one in pair)
    found, replay = measure(needed, backend, world, passes)
    where = f"{counted(here.ranks, 'rank')} on {counted(here.host_count, 'host')}"
    timings = Timings(backend, wrong=found.wrong, projection=f"a run on {where}")
    for call in calls:
        wanted = target.spread(grouping_of(call))
        if call not in stand_ins:
            timings.missing[call] = NO_NETWORK[wanted.crosses_hosts]
        elif lacking := [one for one in stand_ins[call] if one in found.missing]:
            timings.missing[call] = found.missing[lacking[0]]
        else:
            whole, smallest = stand_ins[call]
            source, name = spreads[grouping_of(whole)], whole.kind.collective
            seconds, latency = (found.of_call[one].seconds for one in (whole, smallest))
            scale = wanted.load(name) / source.load(name)
            timings.of_call[call] = projected(seconds, latency, scale, source, wanted)
    return timings, replay


def _on_groups(call: TracedCall, grouping: Grouping) -> TracedCall:
    return call._replace(kind=call.kind._replace(group_size=grouping.size), stride=grouping.stride)
