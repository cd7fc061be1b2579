"""Horovod's timeline, which gives each tensor a `pid`, and its shape as its call ends."""

import math
import re
import statistics
from array import array
from collections import Counter
from dataclasses import dataclass
from typing import Any

from allreduce_bench.errors import BadInput
from allreduce_bench.replay.traces.calls import Call, CallTable, Kind, Trace, new_call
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


@dataclass
class _Begun:
    collective: str
    at: float
    depth: int = 1


def read_timeline(file: TraceFile) -> Trace:
    timeline = _Timeline()
    for event in file.json_items("item"):
        try:
            timeline.take(event)
        except BadInput:
            raise  # a limit, and a ValueError too
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            timeline.trace.left_out["its event is not as Horovod writes them"] += 1
    return timeline.finish()


class _Timeline:
    def __init__(self) -> None:
        self.trace, self._table = Trace("Horovod timeline"), CallTable()
        self._begun: dict[int, _Begun] = {}
        self._calls, self._tensors = array("I"), array("q")
        self._busy: dict[Kind | None, tuple[float, float]] = {}  # the time so far, and until when
        self._has_adasum = False

    def take(self, event: dict[str, Any]) -> None:
        phase, name, tensor = event.get("ph"), event.get("name", ""), event.get("pid", 0)
        begun = self._begun.get(tensor)
        if phase == "X" and name.isdecimal():  # a rank says that it is ready
            self.trace.ranks = max(self.trace.ranks or 1, int(name) + 1)
        elif phase == "B" and name in _COLLECTIVES:
            self._begun[tensor] = _Begun(_COLLECTIVES[name], float(event["ts"]))
            self._has_adasum |= name == "ADASUM"
        elif begun and phase in ("B", "E"):
            begun.depth += 1 if phase == "B" else -1
            if not begun.depth or "shape" in event.get("args", ()):
                self._end(self._begun.pop(tensor), event)

    def _end(self, begun: _Begun, event: dict[str, Any]) -> None:
        args = event.get("args", {})
        if "shape" not in args and begun.collective != "barrier":
            self.trace.left_out[f"Horovod records no size for its {begun.collective}"] += 1
            return
        count = math.prod(map(int, re.findall(r"\d+", args.get("shape", ""))))
        call = new_call(begun.collective, args.get("dtype", ""), count, None)
        end = float(event["ts"])
        if not 0 <= end - begun.at < math.inf:
            raise ValueError(end)
        self._tensors.append(event["pid"])
        self._calls.append(self._table[call])
        for key in (call.kind, None):  # fused tensors share one span of time
            busy, until = self._busy.get(key, (0.0, -math.inf))
            self._busy[key] = (busy + max(0, end - max(begun.at, until)), max(end, until))

    def finish(self) -> Trace:
        trace = self.trace
        if self._begun:
            trace.left_out["the timeline ends before it does"] += len(self._begun)
        whole = [self._for_all_ranks(call) for call in self._table]
        turns = Counter(self._tensors)
        steps = statistics.mode(turns.values()) if turns else 0
        # Eager TensorFlow gives all tensors one name, and then a name is no tensor.
        names_tensors = len(set(zip(self._tensors, self._calls, strict=True))) == len(turns)
        has_steps = steps > 1 and names_tensors
        for tensor, number in zip(self._tensors, self._calls, strict=True):
            if not (call := whole[number]):
                trace.left_out["its size follows from the ranks, which the timeline lacks"] += 1
                continue
            trace.calls.append(call)
            if has_steps and turns[tensor] >= max(2, steps - 1):
                trace.in_steps[call] += 1
        for kind, (busy, _) in self._busy.items():
            if kind:
                trace.time_us[kind._replace(group_size=trace.ranks)] = busy
            else:
                trace.total_us = busy
        if has_steps:
            trace.steps = steps
            trace.notes.append("a timeline marks no steps, so each turn of its tensors is one")
        if trace.calls:
            trace.notes.append("a timeline names no buckets, so each tensor is a call of its own")
            trace.notes.append("it names no process sets, so each call is taken to be on all ranks")
        if any(call and call.kind.collective == "reduce_scatter" for call in whole):
            trace.notes.append("each chunk of a reduce_scatter is taken to be this rank's size")
        if self._has_adasum:
            trace.notes.append("Adasum counts as a plain allreduce")
        return trace

    def _for_all_ranks(self, call: Call) -> Call | None:
        """The shape is the result's, which for a reduce-scatter is one rank's chunk."""
        ranks = self.trace.ranks
        call = call._replace(kind=call.kind._replace(group_size=ranks))
        if call.kind.collective != "reduce_scatter":
            return call
        return call._replace(elements=call.elements * ranks) if ranks else None
