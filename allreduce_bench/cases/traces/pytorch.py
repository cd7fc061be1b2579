"""The Chrome trace of PyTorch's profiler.

A call to NCCL shows up to three times: as a record with its arguments, as its kernel with the same
arguments and the real time, and as an annotation with shapes. Older traces, and Gloo, have only the
annotation. Our own torch backend leaves one with its arguments in its name.
"""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from allreduce_bench.cases.traces.calls import (
    Call,
    CallTable,
    Kind,
    Trace,
    new_call,
    our_collective,
)
from allreduce_bench.cases.traces.streaming import TraceFile

Arguments = dict[str, Any]

_NO_SHAPE = "no shape was recorded. Pass record_shapes=True to torch.profiler.profile"
# The last two are the parts of an uneven all-gather or reduce-scatter, which has its own record.
_NOT_CALLS = ("wait", "init", "coalesced", "_broadcast_oop", "_reduce_oop")
_ANNOTATION = re.compile(r"(nccl|xccl|gloo|mpi|ucc|allreduce_bench):(\w+)(.*)")
_ONE_CHUNK = -1  # the group size of a call whose size is one rank's, until its ranks are known


class _Source:
    """One of the ways in which calls show."""

    def __init__(self) -> None:
        self.starts, self.durations, self.numbers = array("d"), array("d"), array("I")
        self.left_out = Counter[str]()


def read_profile(file: TraceFile) -> Trace:
    profile = _Profile()
    for event in file.json_items("traceEvents.item"):
        if isinstance(event, dict):
            profile.take(event)
    damage = file.damage
    job = next(file.json_items("distributedInfo"), None)
    file.damage = damage
    return profile.finish(job if isinstance(job, dict) else {})


class _Profile:
    def __init__(self) -> None:
        self._table, self._sources = CallTable(), defaultdict[str, _Source](_Source)
        self._steps: dict[str, tuple[float, float]] = {}
        self._kernel_us: float | None = None
        # What torch was asked for, which an annotation does not always show.
        self._asked = defaultdict[tuple[str, int], Counter[tuple[str, int]]](Counter)
        self._is_uneven = False

    def take(self, event: dict[str, Any]) -> None:
        name, category = str(event.get("name")), str(event.get("cat")).lower()
        args = event["args"] if isinstance(event.get("args"), dict) else {}
        if event.get("ph") != "X" or category.startswith("gpu_"):
            return
        try:
            if category == "kernel" and name.startswith(("nccl", "rccl", "void nccl")):
                self._kernel_us = (self._kernel_us or 0) + float(event["dur"])
            if "Collective name" in args:
                if args["Collective name"] not in _NOT_CALLS:
                    source = "kernel" if category == "kernel" else "record"
                    self._add(source, event, args["Collective name"], args, self._from_record)
            elif name.startswith("ProfilerStep#"):
                self._steps[name] = (float(event["ts"]), float(event["ts"] + event["dur"]))
            elif name in ("c10d::_allgather_base_", "c10d::_reduce_scatter_base_"):
                self._note_what_was_asked(name, args)
            elif (found := _ANNOTATION.match(name)) and found[2] not in _NOT_CALLS:
                if found[1] == "allreduce_bench":
                    self._add(found[1], event, found[2], {"words": found[3]}, _from_words)
                else:
                    self._add(found[1], event, found[2], args, _from_shapes)
        except (KeyError, TypeError, ValueError, OverflowError):
            pass  # not a call, as `_add` counts those

    def _add(
        self,
        source_name: str,
        event: dict[str, Any],
        name: str,
        args: Arguments,
        read: Callable[[str, Arguments], Call | None],
    ) -> None:
        source, collective = self._sources[source_name], our_collective(str(name))
        if not collective or "sparse" in name:
            source.left_out[f"we cannot replay {str(name)[:40]}"] += 1
            return
        try:
            call = read(collective, args)
            start, duration = float(event["ts"]), float(event["dur"])
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            source.left_out[f"the size or dtype of this {collective} cannot be read"] += 1
            return
        if not call:
            source.left_out[_NO_SHAPE] += 1
            return
        source.numbers.append(self._table[call])
        source.starts.append(start)
        source.durations.append(duration)

    def _from_record(self, collective: str, args: Arguments) -> Call:
        sent, received = args["In msg nelems"], args["Out msg nelems"]
        is_alltoall = collective == "alltoall"
        if is_alltoall:
            chunks = re.findall(r"\d+", f"{args.get('In split size')}{args.get('Out split size')}")
            self._is_uneven |= sent != received or len(set(chunks)) > 1
        count = sent if is_alltoall else max(sent, received)
        call = new_call(collective, args["dtype"], count, max(args.get("Group size", 0), 0) or None)
        ranks = [*map(int, re.findall(r"\d+", str(args.get("Process Group Ranks"))[:40])[:2])]
        return call._replace(is_strided=len(ranks) == 2 and abs(ranks[1] - ranks[0]) > 1)

    def _note_what_was_asked(self, name: str, args: Arguments) -> None:
        received, sent = map(_elements, args["Input Dims"][:2])
        if not (received and sent):
            return
        if "allgather" in name:
            self._asked["allgather", sent]["allgather", received // sent] += 1
        else:
            self._asked["reduce_scatter", sent]["reduce_scatter", sent // received] += 1

    def finish(self, job: dict[str, Any]) -> Trace:
        ranks, sources = job.get("world_size"), self._sources
        trace = Trace("PyTorch profile", ranks if isinstance(ranks, int) and ranks > 0 else None)
        self._trace, self._distinct = trace, list(self._table)
        if not trace.ranks:
            trace.ranks = max([0, *(call.kind.group_size or 0 for call in self._table)]) or None
        ways = [name for name in ("record", "kernel", "nccl", "xccl") if name in sources]
        used = [*ways[:1], *(n for n in ("gloo", "mpi", "ucc", "allreduce_bench") if n in sources)]
        calls: list[Call] = []
        timed: dict[Kind, list[float]] = defaultdict(lambda: [0, 0.0])  # calls, and their time
        for name in dict.fromkeys([*used, "kernel"]):
            found = self._calls_of(name, name in used)
            calls += found if name in used else []
            if name in ("kernel", "gloo", "mpi", "ucc"):  # the others only time the enqueuing
                for call, duration in zip(found, sources[name].durations, strict=True):
                    timed[call.kind][0] += 1
                    timed[call.kind][1] += duration
        for name in used:
            trace.left_out += sources[name].left_out
        starts = np.concatenate([np.empty(0), *(sources[name].starts for name in used)])
        trace.calls = np.fromiter(calls, object, len(calls))[starts.argsort(kind="stable")].tolist()
        starts.sort()
        self._find_steps(starts)
        counts = Counter(call.kind for call in calls)
        trace.time_us = {kind: us for kind, (n, us) in timed.items() if n == counts[kind]}
        if len(trace.time_us) == len(counts):
            trace.total_us = sum(trace.time_us.values())
        elif used == ways[:1]:
            trace.total_us = self._kernel_us
        self._add_notes(used, counts)
        return trace

    def _calls_of(self, source: str, is_used: bool) -> list[Call]:
        calls, settled = [], dict[tuple[Call, str, int | None], Call]()
        for number in self._sources[source].numbers:
            call = self._distinct[number]
            collective, size = call.kind.collective, call.kind.group_size
            if size in (_ONE_CHUNK, None):
                collective, size = self._what_was_asked(source, call, is_used)
            if (key := (call, collective, size)) not in settled:
                kind = Kind(collective, call.kind.dtype, size)
                chunks = (size or 1) if call.kind.group_size == _ONE_CHUNK else 1
                settled[key] = call._replace(kind=kind, elements=call.elements * chunks)
            calls.append(settled[key])
        return calls

    def _what_was_asked(self, source: str, call: Call, is_used: bool) -> tuple[str, int | None]:
        collective = call.kind.collective
        # Gloo has no reduce-scatter, and shows the all-reduce that it runs in its place.
        key = "reduce_scatter" if (source, collective) == ("gloo", "allreduce") else collective
        asked = self._asked.get((key, call.elements), Counter())
        if is_used and (found := next(iter(+asked), None)):
            asked[found] -= 1
            return found
        if call.kind.group_size == _ONE_CHUNK and not self._trace.ranks:
            note = "it does not say the job's ranks, so a gather's size is only one rank's chunk"
            self._trace.gaps = [note]
        return collective, self._trace.ranks

    def _find_steps(self, starts: Any) -> None:
        trace, is_inside = self._trace, np.zeros(len(starts), bool)
        for span in self._steps.values():
            is_inside[slice(*starts.searchsorted(span))] = True
        if is_inside.any():
            trace.steps = len(self._steps)
            trace.in_steps.update(
                c for c, is_in in zip(trace.calls, is_inside, strict=True) if is_in
            )

    def _add_notes(self, used: list[str], counts: Counter[Kind]) -> None:
        notes, collectives = self._trace.notes, {kind.collective for kind in counts}
        lacks_groups = bool(counts) and bool(set(used) - {"record", "kernel", "allreduce_bench"})
        if lacks_groups:
            notes.append("its events name no group, so each is taken to be on all ranks")
            if any(kind.group_size != self._trace.ranks for kind in counts):
                notes[-1] += ", unless its input and output show another size"
        if "gloo" in used and "reduce_scatter" in collectives:
            notes.append("Gloo ran each reduce_scatter as an all-reduce")
        if "alltoall" in collectives and (self._is_uneven or lacks_groups):
            how = "is uneven" if self._is_uneven else "may be uneven"
            notes.append(f"an alltoall {how}; it counts as what this rank sent, in even chunks")


def _from_shapes(collective: str, args: Arguments) -> Call | None:
    """The shapes are the inputs'."""
    if collective == "barrier":
        return new_call(collective, "", 0, None)
    if not args.get("Input Dims"):
        return None
    call = new_call(collective, args["Input type"][0], _elements(args["Input Dims"]), None)
    if collective in ("allgather", "gather"):
        return call._replace(kind=call.kind._replace(group_size=_ONE_CHUNK))
    return call


def _from_words(collective: str, args: Arguments) -> Call:
    dtype, count, ranks = args["words"].split()
    return new_call(collective, dtype, int(count), int(ranks))


def _elements(dims: list[Any]) -> int:
    """Of a shape, or of a list of them."""
    if dims and isinstance(dims[0], list):
        return sum(map(_elements, dims))
    if not all(isinstance(side, int) for side in dims):
        raise TypeError(dims)
    return int(math.prod(dims))
