"""Reading Horovod's timeline. It has a `pid` for each tensor, and the shape where a call ends."""

import math
import re
import statistics
from array import array
from collections import Counter
from dataclasses import dataclass
from typing import TypedDict, cast

from allreduce_bench.errors import BadInput
from allreduce_bench.replay.traces.calls import CallKind, CallTable, Trace, TracedCall, new_call
from allreduce_bench.replay.traces.json_stream import JsonStream
from allreduce_bench.replay.traces.streaming import TraceFile

_COLLECTIVES = {
    "ALLREDUCE": "allreduce",
    "ADASUM": "allreduce",
    "ALLGATHER": "allgather",
    "BROADCAST": "broadcast",
    "ALLTOALL": "alltoall",
    "REDUCESCATTER": "reduce_scatter",
    "BARRIER": "barrier",
}


class _TimelineEvent(TypedDict, total=False):
    ph: str  # the phase: B begins a span, E ends one, and X is a complete one
    name: str
    pid: int
    ts: float
    args: dict[str, str]


@dataclass
class _OpenCall:
    collective: str
    start: float
    depth: int = 1  # of the spans that are open on its tensor


def read_timeline(file: TraceFile) -> Trace:
    timeline = _TimelineReader()
    for event in JsonStream(file).events(None):
        try:
            timeline.add_event(cast(_TimelineEvent, event))
        except BadInput:
            raise  # A limit was exceeded. The next clause would catch it, as a ValueError.
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            timeline.trace.left_out["its event is not as Horovod writes them"] += 1
    return timeline.build_trace()


class _TimelineReader:
    """Matches the beginning and the end of each call, and then builds the trace."""

    def __init__(self) -> None:
        self.trace, self._table = Trace("Horovod timeline"), CallTable()
        self._open_calls: dict[int, _OpenCall] = {}
        self._calls, self._tensors = array("I"), array("q")  # each call's number, and its tensor
        # The time in calls so far, and when the last one ended. The key None is for all kinds.
        self._busy: dict[CallKind | None, tuple[float, float]] = {}
        self._has_adasum = False

    def add_event(self, event: _TimelineEvent) -> None:
        phase, name, tensor = event.get("ph"), event.get("name", ""), event.get("pid", 0)
        begun = self._open_calls.get(tensor)
        if phase == "X" and name.isdecimal():  # A rank reports that it is ready.
            self.trace.ranks = max(self.trace.ranks or 1, int(name) + 1)
        elif phase == "B" and name in _COLLECTIVES:
            self._open_calls[tensor] = _OpenCall(_COLLECTIVES[name], float(event["ts"]))
            self._has_adasum |= name == "ADASUM"
        elif begun and phase in ("B", "E"):
            begun.depth += 1 if phase == "B" else -1
            if not begun.depth or "shape" in event.get("args", ()):
                self._end_call(self._open_calls.pop(tensor), event)

    def _end_call(self, begun: _OpenCall, event: _TimelineEvent) -> None:
        args = event.get("args", {})
        if "shape" not in args and begun.collective != "barrier":
            self.trace.left_out[f"Horovod records no size for its {begun.collective}"] += 1
            return
        count = math.prod(map(int, re.findall(r"\d+", args.get("shape", ""))))
        call = new_call(begun.collective, args.get("dtype", ""), count, None)
        end = float(event["ts"])
        if not 0 <= end - begun.start < math.inf:
            raise ValueError(end)
        self._tensors.append(event["pid"])
        self._calls.append(self._table[call])
        for key in (call.kind, None):  # fused tensors share one span of time
            busy, until = self._busy.get(key, (0.0, -math.inf))
            self._busy[key] = (busy + max(0, end - max(begun.start, until)), max(end, until))

    def build_trace(self) -> Trace:
        trace = self.trace
        if self._open_calls:
            trace.left_out["the timeline ends before it does"] += len(self._open_calls)
        distinct = [self._for_all_ranks(call) for call in self._table]
        uses = Counter(self._tensors)
        steps = statistics.mode(uses.values()) if uses else 0
        # Eager TensorFlow gives all tensors one name, and then steps cannot be counted by name.
        names_tensors = len(set(zip(self._tensors, self._calls, strict=True))) == len(uses)
        has_steps = steps > 1 and names_tensors
        for tensor, number in zip(self._tensors, self._calls, strict=True):
            if not (call := distinct[number]):
                trace.left_out["its size follows from the ranks, which the timeline lacks"] += 1
                continue
            trace.calls.append(call)
            if has_steps and uses[tensor] >= max(2, steps - 1):
                trace.in_steps[call] += 1
        for kind, (busy, _) in self._busy.items():
            if kind:
                trace.time_us[kind._replace(group_size=trace.ranks)] = busy
            else:
                trace.total_us = busy
        if has_steps:
            trace.steps = steps
            trace.notes.append("a timeline marks no steps, so each round of its tensors is one")
        if trace.calls:
            trace.notes.append("a timeline names no buckets, so each tensor is a call of its own")
            trace.notes.append("it names no process sets, so each call is taken to be on all ranks")
        if any(call and call.kind.collective == "reduce_scatter" for call in distinct):
            trace.notes.append("each chunk of a reduce_scatter is taken to be this rank's size")
        if self._has_adasum:
            trace.notes.append("Adasum counts as a plain allreduce")
        return trace

    def _for_all_ranks(self, call: TracedCall) -> TracedCall | None:
        """Return the call as one on all ranks, or None if its size needs their unknown number."""
        ranks = self.trace.ranks
        call = call._replace(kind=call.kind._replace(group_size=ranks))
        if call.kind.collective != "reduce_scatter":
            return call
        # The recorded shape is the result's, which here is only one rank's chunk.
        return call._replace(elements=call.elements * ranks) if ranks else None
