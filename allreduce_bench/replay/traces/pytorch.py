"""The Chrome trace of PyTorch's profiler.

A call to NCCL shows up to three times: as a record with its arguments, as its kernel with the same
arguments and the real time, and as an annotation with shapes. Older traces, and Gloo, have only the
annotation. Our own torch backend leaves one with its arguments in its name.
"""

import math
import re
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from allreduce_bench.errors import BadInput
from allreduce_bench.replay.traces.calls import (
    Call,
    CallTable,
    Kind,
    Trace,
    new_call,
    our_collective,
)
from allreduce_bench.replay.traces.streaming import TraceFile
from allreduce_bench.units import counted

Arguments = dict[str, Any]

_NO_SHAPE = "no shape was recorded. Pass record_shapes=True to torch.profiler.profile"
_NOT_ROOT = "only the trace of a scatter's root has its size"
_NOT_CALLS = ("wait", "init")
# Of an uneven all-gather or reduce-scatter. The whole has a record, but no annotation with shapes.
_PARTS = ("_broadcast_oop", "_reduce_oop")
_BATCH = "coalesced"  # whose calls have records, but no annotations
# The operators whose first two arguments are their outputs and their inputs.
_WITH_BOTH_SHAPES = (
    *("c10d::_allgather_base_", "c10d::allgather_into_tensor_coalesced_"),
    *("c10d::_reduce_scatter_base_", "c10d::reduce_scatter_tensor_coalesced_"),
)
_ANNOTATION = re.compile(r"(nccl|xccl|gloo|mpi|ucc|allreduce_bench):(\w+)(.*)")
_ONE_CHUNK = -1  # the group size of a call whose size is one rank's, until its ranks are known


class _Asked(NamedTuple):
    at: float
    ranks: int


class _Source:
    """One of the ways in which calls show."""

    def __init__(self) -> None:
        self.starts, self.durations, self.numbers = array("d"), array("d"), array("I")
        self.left_out = Counter[str]()
        self.shapeless = Counter[str]()  # by collective


def read_profile(file: TraceFile) -> Trace:
    profile = _Profile()
    for event in file.json_items("traceEvents.item"):
        if isinstance(event, dict):
            profile.take(event)
    if len(profile.processes) > 1:
        raise BadInput(
            f"{file.path} holds the calls of {len(profile.processes)} processes. Give one rank's "
            "trace, as it was before they were merged"
        )
    damage = file.damage
    job = next(file.json_items("distributedInfo"), None)
    file.damage = damage
    return profile.finish(job if isinstance(job, dict) else {})


class _Profile:
    def __init__(self) -> None:
        self._table, self._sources = CallTable(), defaultdict[str, _Source](_Source)
        self._steps: dict[str, tuple[float, float]] = {}
        self._kernels, self._kernel_us = 0, 0.0
        # What torch was asked for, which an annotation does not always show.
        self._asked = defaultdict[tuple[str, int], deque[_Asked]](deque)
        self._is_uneven = self._has_parts = self._has_shapes = self._scatters_lists = False
        self.processes = set[int]()

    def take(self, event: dict[str, Any]) -> None:
        name, category = str(event.get("name")), str(event.get("cat")).lower()
        args = event["args"] if isinstance(event.get("args"), dict) else {}
        if event.get("ph") != "X" or category.startswith("gpu_"):
            return
        self._has_shapes |= "Input Dims" in args
        try:
            if category == "kernel" and name.startswith(("nccl", "rccl", "void nccl")):
                self._kernel_us += _span(event)[1]
                self._kernels += 1
            if "Collective name" in args:
                name = str(args["Collective name"])
                if name not in (*_NOT_CALLS, *_PARTS, _BATCH):
                    source = "kernel" if category == "kernel" else "record"
                    self._add(source, event, name, args, self._from_record)
            elif name.startswith("ProfilerStep#"):
                start, duration = _span(event)
                self._steps[name] = (start, start + duration)
            elif name in _WITH_BOTH_SHAPES:
                self._note_what_was_asked(name, _span(event)[0], args)
            elif name == "c10d::reduce_scatter_":
                self._scatters_lists = True
            elif (found := _ANNOTATION.match(name)) and found[2] not in _NOT_CALLS:
                self._has_parts |= found[2] in _PARTS
                if found[1] == "allreduce_bench":
                    self._add(found[1], event, found[2], {"words": found[3]}, _from_words)
                elif found[2] == _BATCH:
                    reason = "a coalesced batch has no size, and its calls may not show"
                    self._sources[found[1]].left_out[reason] += 1
                else:
                    self._add(found[1], event, found[2], args, _from_shapes)
        except BadInput:
            raise  # a limit, and a ValueError too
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
        source, collective = self._sources[source_name], our_collective(name)
        if source_name != "kernel" and isinstance(event.get("pid"), int):  # a kernel's is its GPU
            self.processes.add(event["pid"])
        if not collective or "sparse" in name:
            source.left_out[f"we cannot replay {name[:40]}"] += 1
            return
        try:
            call = read(collective, args)
            start, duration = _span(event)
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            source.left_out[f"the size, dtype or time of this {collective} cannot be read"] += 1
            return
        if not call:
            source.shapeless[collective] += 1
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

    def _note_what_was_asked(self, name: str, at: float, args: Arguments) -> None:
        outputs, inputs = args["Input Dims"][:2]
        collective = "allgather" if "allgather" in name else "reduce_scatter"
        # Gloo runs a coalesced reduce-scatter tensor by tensor.
        is_apart = collective == "reduce_scatter" and "coalesced" in name
        for shapes in zip(outputs, inputs, strict=True) if is_apart else [(outputs, inputs)]:
            received, sent = map(_elements, shapes)
            if received and sent:
                ranks = max(received, sent) // min(received, sent)
                self._asked[collective, sent].append(_Asked(at, ranks))

    def finish(self, job: dict[str, Any]) -> Trace:
        ranks, sources = job.get("world_size"), self._sources
        trace = Trace("PyTorch profile", ranks if isinstance(ranks, int) and ranks > 0 else None)
        self._trace, self._distinct = trace, list(self._table)
        if not trace.ranks:
            trace.ranks = max([0, *(call.kind.group_size or 0 for call in self._table)]) or None
            if trace.ranks:
                trace.notes.append(
                    "it does not say the job's ranks, so its largest group's are taken"
                )
        self._asked.update({key: deque(sorted(asked)) for key, asked in self._asked.items()})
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
            for collective, count in sources[name].shapeless.items():
                is_rootless = collective == "scatter" and self._has_shapes
                trace.left_out[_NOT_ROOT if is_rootless else _NO_SHAPE] += count
        starts = np.concatenate([np.empty(0), *(sources[name].starts for name in used)])
        trace.calls = np.fromiter(calls, object, len(calls))[starts.argsort(kind="stable")].tolist()
        starts.sort()
        self._find_steps(starts)
        counts = Counter(call.kind for call in calls)
        trace.time_us = {kind: us for kind, (n, us) in timed.items() if n == counts[kind]}
        if len(trace.time_us) == len(counts):
            trace.total_us = sum(trace.time_us.values())
        elif used == ways[:1] and self._kernels and not trace.left_out:
            trace.total_us = self._kernel_us
            trace.notes.append(
                "not every call has a kernel that names it, so the traced time of all is that of "
                + counted(self._kernels, "NCCL kernel")
            )
        self._add_notes(used, counts, _group_sizes(job))
        return trace

    def _calls_of(self, name: str, is_used: bool) -> list[Call]:
        source, settled = self._sources[name], dict[tuple[Call, str, int | None], Call]()
        calls = [self._distinct[number] for number in source.numbers]
        for place in np.argsort(source.starts, kind="stable"):  # a trace is in its threads' order
            call = calls[place]
            collective, size = call.kind.collective, call.kind.group_size
            if size in (_ONE_CHUNK, None):
                collective, size = self._what_was_asked(name, call, source.starts[place], is_used)
            if (key := (call, collective, size)) not in settled:
                kind = Kind(collective, call.kind.dtype, size)
                chunks = (size or 1) if call.kind.group_size == _ONE_CHUNK else 1
                settled[key] = call._replace(kind=kind, elements=call.elements * chunks)
            calls[place] = settled[key]
        return calls

    def _what_was_asked(
        self, source: str, call: Call, at: float, is_used: bool
    ) -> tuple[str, int | None]:
        collective = call.kind.collective
        # Gloo has no reduce-scatter, and shows the all-reduce that it runs in its place.
        key = "reduce_scatter" if (source, collective) == ("gloo", "allreduce") else collective
        asked = self._asked.get((key, call.elements))
        if is_used and asked and asked[0].at <= at:
            return key, asked.popleft().ranks
        if call.kind.group_size == _ONE_CHUNK and not self._trace.ranks:
            note = "it does not say the job's ranks, so a gather's size is only one rank's chunk"
            self._trace.gaps = [note]
        return collective, self._trace.ranks

    def _find_steps(self, starts: Any) -> None:
        trace, is_inside = self._trace, np.zeros(len(starts), bool)
        spans = sorted(self._steps.values())
        if len(spans) > 1 and not (starts >= spans[-1][0]).any():
            *others, last = (end - start for start, end in spans)
            if last < min(others) / 2:  # the loop's last `step()` began it
                spans.pop()
                trace.notes.append("its last step is short and has no calls, and is not counted")
        for span in spans:
            is_inside[slice(*starts.searchsorted(span))] = True
        if is_inside.any():
            trace.steps = len(spans)
            trace.in_steps.update(
                c for c, is_in in zip(trace.calls, is_inside, strict=True) if is_in
            )

    def _add_notes(self, used: list[str], counts: Counter[Kind], groups: set[int]) -> None:
        notes, collectives = self._trace.notes, {kind.collective for kind in counts}
        lacks_groups = bool(counts) and bool(set(used) - {"record", "kernel", "allreduce_bench"})
        if lacks_groups:
            notes.append("its events name no group, so each is taken to be on all ranks")
            if any(kind.group_size != self._trace.ranks for kind in counts):
                notes[-1] += ", unless its input and output show another size"
            if smaller := sorted(groups - {self._trace.ranks or 0}):
                sizes = ", ".join(map(str, smaller))
                notes.append(f"the job also has groups of size {sizes}, which some may have run on")
        if self._has_parts:
            how = "its broadcasts or reduces" if "nccl" in used else "an even one"
            notes.append(f"an uneven allgather or reduce_scatter counts as {how}")
        if "gloo" in used and self._scatters_lists:
            notes.append("a reduce_scatter of a list counts as Gloo ran it: an allreduce a chunk")
        if "gloo" in used and "reduce_scatter" in collectives:
            notes.append("Gloo ran each reduce_scatter as an all-reduce")
        if "alltoall" in collectives and (self._is_uneven or lacks_groups):
            how = "is uneven" if self._is_uneven else "may be uneven"
            notes.append(f"an alltoall {how}; it counts as what this rank sent, in even chunks")


def _span(event: dict[str, Any]) -> tuple[float, float]:
    """Its start and its duration."""
    start, duration = float(event["ts"]), float(event["dur"])
    if duration < 0 or not math.isfinite(start + duration):
        raise ValueError(duration)
    return start, duration


def _group_sizes(job: dict[str, Any]) -> set[int]:
    groups = job["pg_config"] if isinstance(job.get("pg_config"), list) else []
    sizes = (group.get("pg_size") for group in groups if isinstance(group, dict))
    return {size for size in sizes if isinstance(size, int)}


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
