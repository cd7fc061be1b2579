"""Reading the Chrome trace of PyTorch's profiler.

A call to NCCL shows up to three times: as a record with its arguments, as its kernel with the same
arguments and the real time, and as an annotation with shapes. Older traces, and Gloo, have only the
annotation. Our own torch backend leaves one with its arguments in its name, and a call on symmetric
memory is only an operator. Each of these is a "source": `record`, `kernel`, `symm_mem`, or an
annotation's prefix, such as `nccl` or `gloo`.
"""

import math
import re
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from allreduce_bench.replay.traces.attribution import Attribution, Spans, is_communication_operator
from allreduce_bench.replay.traces.calls import (
    CallKind,
    CallTable,
    Splits,
    Trace,
    TracedCall,
    collective_named,
    new_call,
    with_splits,
)
from allreduce_bench.replay.traces.groups import StatedGroup, group_for
from allreduce_bench.replay.traces.json_stream import JsonStream
from allreduce_bench.replay.traces.pytorch_arguments import (
    ONE_CHUNK,
    call_from_name,
    call_from_shapes,
    call_from_symmetric_memory,
    count_elements,
    read_splits,
)
from allreduce_bench.replay.traces.streaming import TraceFile
from allreduce_bench.text import one_line
from allreduce_bench.units import counted

_NO_SHAPE = "no shape was recorded. Pass record_shapes=True to torch.profiler.profile"
_NOT_ROOT = "only the trace of a scatter's root has its size"
_MAY_BE_MISNAMED = (
    "calls may be misnamed: Gloo records a reduce_scatter as an allreduce, and the events that "
    "tell them apart may be in the part that could not be read"
)
_NOT_CALLS = ("wait", "init")
# The parts of an uneven all-gather or reduce-scatter. The whole has a record, but no annotation.
_PARTS = ("_broadcast_oop", "_reduce_oop")
_BATCH = "coalesced"  # A batch's calls have records, but no annotations.
# The operators whose first two arguments are their outputs and their inputs.
_OPERATORS_WITH_SHAPES = (
    *("c10d::_allgather_base_", "c10d::allgather_into_tensor_coalesced_"),
    *("c10d::_reduce_scatter_base_", "c10d::reduce_scatter_tensor_coalesced_"),
)
_ANNOTATION = re.compile(r"(nccl|xccl|gloo|mpi|ucc|allreduce_bench):(\w+)(.*)")
_SYMMETRIC_MEMORY = re.compile(
    r"symm_mem::(?:multimem_|one_shot_|two_shot_|nvshmem_|_low_contention_)*"
    r"(all_reduce|all_gather|reduce_scatter|all_to_all|broadcast|reduce)(?:_copy)?(?:_out)?_?"
)
_GPU_ANNOTATIONS = ("nccl", "xccl")
_CPU_SOURCES = ("gloo", "mpi", "ucc", "allreduce_bench")
_TIMED_SOURCES = ("kernel", "gloo", "mpi", "ucc")  # The others time only the enqueuing.


class _OperatorCall(NamedTuple):
    """A call of a c10d operator, whose shapes give the group size that an annotation lacks."""

    start: float
    ranks: int | None
    splits: Splits | None = None


class _Source:
    """The calls from one source: their times, and their numbers in the CallTable."""

    def __init__(self) -> None:
        self.starts, self.durations, self.numbers = array("d"), array("d"), array("I")
        self.left_out = defaultdict[str, "array[float]"](lambda: array("d"))  # starts, by reason

    def drop_inside(self, spans: Spans) -> None:
        """Forget the calls that start inside any of these events."""
        is_kept = ~spans.contain(np.array(self.starts))
        self.starts = array("d", compress(self.starts, is_kept))
        self.durations = array("d", compress(self.durations, is_kept))
        self.numbers = array("I", compress(self.numbers, is_kept))
        for starts in self.left_out.values():
            starts[:] = array("d", compress(starts, ~spans.contain(np.array(starts))))


def read_profile(file: TraceFile, stated_groups: Sequence[StatedGroup]) -> Trace:
    profile = _ProfileReader(stated_groups)
    for event in JsonStream(file).events("traceEvents"):
        profile.add_event(event)
    if len(profile.processes) > 1:
        raise BadInput(
            f"{file.path} holds the calls of {len(profile.processes)} processes. Give one rank's "
            "trace, as it was before they were merged"
        )
    job = JsonStream(TraceFile(file.path, lambda _: None)).value_of("distributedInfo")
    trace = profile.build_trace(job if isinstance(job, dict) else {})
    if file.read_error and profile.has_gloo_allreduces():
        trace.gaps.append(_MAY_BE_MISNAMED)
    return trace


class _ProfileReader:
    """Collects a profile's events by source, and then builds its trace."""

    def __init__(self, stated_groups: Sequence[StatedGroup]) -> None:
        self._stated_groups = stated_groups
        self._table, self._sources = CallTable(), defaultdict[str, _Source](_Source)
        self._steps: dict[str, tuple[float, float]] = {}
        self._attribution, self._records = Attribution(), Spans()
        # By collective and number of input elements.
        self._operator_calls = defaultdict[tuple[str, int], deque[_OperatorCall]](deque)
        self._is_uneven = self._has_parts = self._has_shapes = self._scatters_lists = False
        self.processes = set[int]()

    def add_event(self, event: dict[str, Any]) -> None:
        """Record an event if it is a call, a step, or a kernel or operator that communicates."""
        name, category = str(event.get("name")), str(event.get("cat")).lower()
        args = event["args"] if isinstance(event.get("args"), dict) else {}
        if event.get("ph") != "X" or category.startswith("gpu_"):
            return
        self._has_shapes |= "Input Dims" in args
        try:
            if category == "kernel":
                self._attribution.add_kernel(name, *_start_and_duration(event), args)
            elif "runtime" in category and "LaunchKernel" in name:
                self._attribution.launches.add(*_start_and_duration(event), args)
            elif is_communication_operator(name):
                self._attribution.add_operator(name, *_start_and_duration(event), args)
            if "Collective name" in args:
                name = str(args["Collective name"])
                if name not in (*_NOT_CALLS, *_PARTS, _BATCH):
                    source = "kernel" if category == "kernel" else "record"
                    self._add_call(source, event, name, partial(self._call_from_record, args))
                if name not in _NOT_CALLS and category != "kernel":
                    self._records.add(*_start_and_duration(event), args)
                    self._attribution.call_events.add(*_start_and_duration(event), args)
            elif name == "record_param_comms":  # An old one has no arguments, but launches kernels.
                self._attribution.call_events.add(*_start_and_duration(event), args)
            elif found := _SYMMETRIC_MEMORY.fullmatch(name):
                read = partial(call_from_symmetric_memory, name, args)
                self._add_call("symm_mem", event, found[1], read)
                self._attribution.call_events.add(*_start_and_duration(event), args)
            elif name.startswith("ProfilerStep#"):
                start, duration = _start_and_duration(event)
                self._steps[name] = (start, start + duration)
            elif name in _OPERATORS_WITH_SHAPES:
                self._add_operator_call(name, _start_and_duration(event)[0], args["Input Dims"])
            elif name == "c10d::alltoall_base_":
                self._add_alltoall_operator(_start_and_duration(event)[0], args)
            elif name == "c10d::reduce_scatter_":
                self._scatters_lists = True
            elif (found := _ANNOTATION.match(name)) and found[2] not in _NOT_CALLS:
                self._has_parts |= found[2] in _PARTS
                if found[1] == "allreduce_bench":
                    self._add_call(found[1], event, found[2], partial(call_from_name, found[3]))
                elif found[2] == _BATCH:
                    self._sources[found[1]].left_out[_BATCH].append(_start_and_duration(event)[0])
                else:
                    self._add_call(found[1], event, found[2], partial(call_from_shapes, args))
                # On the CPU, an annotation lasts until its call ends, and so spans other events.
                start, duration = _start_and_duration(event)
                self._attribution.call_events.add(
                    start, 0 if found[1] in _CPU_SOURCES else duration, args
                )
        except BadInput:
            raise  # A limit was exceeded. The next clause would catch it, as a ValueError.
        except (KeyError, TypeError, ValueError, OverflowError):
            pass  # This event is no call: `_add_call` counts the calls that cannot be read.

    def _add_call(
        self,
        source_name: str,
        event: dict[str, Any],
        name: str,
        read: Callable[[str], TracedCall | None],
    ) -> None:
        """Add the call that `read` makes from the event's collective, or count it as left out."""
        source, collective = self._sources[source_name], collective_named(name)
        if source_name != "kernel" and isinstance(event.get("pid"), int):  # A kernel's is its GPU.
            self.processes.add(event["pid"])
        call, start, reason = None, math.nan, f"we cannot replay {one_line(name[:40])}"
        try:
            start, duration = _start_and_duration(event)
            if collective and "sparse" not in name:
                call, reason = read(collective), _NOT_ROOT if collective == "scatter" else _NO_SHAPE
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            reason = f"the size, dtype or time of this {collective or 'call'} cannot be read"
        if not call:
            source.left_out[reason].append(start)
            return
        source.numbers.append(self._table[call])
        source.starts.append(start)
        source.durations.append(duration)

    def _call_from_record(self, args: dict[str, Any], collective: str) -> TracedCall:
        sent, received = args["In msg nelems"], args["Out msg nelems"]
        count = sent if collective == "alltoall" else max(sent, received)
        call = new_call(collective, args["dtype"], count, max(args.get("Group size", 0), 0) or None)
        if collective == "alltoall":
            lists = args.get("In split size"), args.get("Out split size")
            if splits := read_splits(lists, (sent, received), call.kind.group_size):
                call = with_splits(call, splits)
            else:
                chunks = re.findall(r"\d+", f"{lists}")
                self._is_uneven |= sent != received or len(set(chunks)) > 1
        ranks = [*map(int, re.findall(r"\d+", str(args.get("Process Group Ranks"))[:40])[:2])]
        return call._replace(stride=max(1, abs(ranks[1] - ranks[0])) if len(ranks) == 2 else 1)

    def _add_operator_call(self, name: str, start: float, dims: list[list[object]]) -> None:
        """Record an operator's group size, which is the ratio of its outputs and its inputs."""
        outputs, inputs = dims[:2]
        collective = "allgather" if "allgather" in name else "reduce_scatter"
        # Gloo runs a coalesced reduce-scatter tensor by tensor.
        is_per_tensor = collective == "reduce_scatter" and "coalesced" in name
        for shapes in zip(outputs, inputs, strict=True) if is_per_tensor else [(outputs, inputs)]:
            received, sent = map(count_elements, shapes)
            if received and sent:
                ranks = max(received, sent) // min(received, sent)
                self._operator_calls[collective, sent].append(_OperatorCall(start, ranks))

    def _add_alltoall_operator(self, start: float, args: dict[str, Any]) -> None:
        """Record the splits of an all_to_all_single, which Gloo's own annotation lacks."""
        received, sent = map(count_elements, args["Input Dims"][:2])
        lists = args["Concrete Inputs"][3:5][::-1]
        splits = read_splits(lists, (sent, received), None)
        call = _OperatorCall(start, len(splits.sent) if splits else None, splits)
        self._operator_calls["alltoall", sent].append(call)

    def build_trace(self, job: dict[str, object]) -> Trace:
        """Merge the sources, counting each call once. `job` is the trace's `distributedInfo`."""
        ranks, sources = job.get("world_size"), self._sources
        trace = Trace("PyTorch profile", ranks if isinstance(ranks, int) and ranks > 0 else None)
        self._trace, self._distinct = trace, list(self._table)
        if not trace.ranks:
            trace.ranks = max([0, *(call.kind.group_size or 0 for call in self._table)]) or None
            if trace.ranks:
                trace.notes.append("it lacks the job's size, so that of its largest group is used")
        for key, operator_calls in self._operator_calls.items():
            self._operator_calls[key] = deque(sorted(operator_calls, key=lambda one: one.start))
        used = self._choose_sources()
        calls = [call for name in used for call in self._calls_of(name, is_used=True)]
        for name in used:
            for reason, events in sources[name].left_out.items():
                if events:
                    trace.left_out[self._explain(reason)] += len(events)
        starts = np.concatenate([np.empty(0), *(sources[name].starts for name in used)])
        self._add_times(used, calls, starts)
        trace.gaps += self._attribution.warnings(skips_c10d=bool({*used} & {*_CPU_SOURCES}))
        trace.calls = np.fromiter(calls, object, len(calls))[starts.argsort(kind="stable")].tolist()
        starts.sort()
        self._find_steps(starts)
        counts = Counter(call.kind for call in calls)
        self._add_notes(used, counts, _group_sizes(job))
        return trace

    def _choose_sources(self) -> list[str]:
        """Return the sources whose calls count. Drop the annotations that repeat a record."""
        sources = self._sources
        if "record" in sources:
            for name in sources.keys() & _GPU_ANNOTATIONS:
                sources[name].drop_inside(self._records)
                sources[name].left_out.pop(_BATCH, None)
        on_gpus = (
            ["kernel"]
            if "kernel" in sources and "record" not in sources
            else ["record", *_GPU_ANNOTATIONS]
        )
        present = (name for name in (*on_gpus, "symm_mem", *_CPU_SOURCES) if name in sources)
        return [
            name
            for name in present
            if sources[name].numbers or any(sources[name].left_out.values())
        ]

    def _explain(self, reason: str) -> str:
        if reason == _BATCH:
            return "a coalesced batch has no size, and its calls may not show"
        return _NO_SHAPE if reason == _NOT_ROOT and not self._has_shapes else reason

    def _add_times(self, used: list[str], calls: list[TracedCall], starts: Array) -> None:
        """Give a time to each kind whose calls all have one, and to the whole trace if possible."""
        trace, sources, kernels = self._trace, self._sources, self._attribution.time_kernels(starts)
        own_times = [
            us if name in _TIMED_SOURCES else None
            for name in used
            for us in sources[name].durations
        ]
        times = [
            (call, by_id or None if own is None else own)
            for call, own, by_id in zip(calls, own_times, kernels.by_call.tolist(), strict=True)
        ]
        if "kernel" not in used:
            times += zip(
                self._calls_of("kernel", is_used=False), sources["kernel"].durations, strict=True
            )
        untimed, totals = Counter(call.kind for call in calls), defaultdict[CallKind, float](float)
        kinds = set(untimed)
        for call, us in times:
            if us is not None:
                untimed[call.kind] -= 1
                totals[call.kind] += us
        trace.time_us = {kind: totals[kind] for kind in kinds if not untimed[kind]}
        if len(trace.time_us) == len(kinds):
            trace.total_us = sum(trace.time_us.values())
        elif kernels.number and not trace.left_out and not {*used} & {*_CPU_SOURCES}:
            trace.total_us = kernels.total_us
            trace.notes.append(
                "not every call has a kernel of its own, so the total traced time is that of "
                + counted(kernels.number, "kernel")
            )

    def has_gloo_allreduces(self) -> bool:
        """Return whether the trace that was built counts any call of Gloo as an all-reduce."""
        return "gloo" in self._sources and any(
            call.kind.collective == "allreduce" for call in self._trace.calls
        )

    def _calls_of(self, name: str, is_used: bool) -> list[TracedCall]:
        """Return a source's calls, with the group sizes that their events lack filled in."""
        source = self._sources[name]
        resolved: dict[tuple[TracedCall, str, int | None], TracedCall] = {}  # to share equal calls
        calls = [self._distinct[number] for number in source.numbers]
        for place in np.argsort(source.starts, kind="stable"):  # Events are listed by thread.
            call = calls[place]
            collective, size, splits = call.kind.collective, call.kind.group_size, None
            if size in (ONE_CHUNK, None):
                at = source.starts[place]
                collective, size, splits = self._match_operator(name, call, at, is_used)
            if splits:
                calls[place] = with_splits(call, splits)
                continue
            if (key := (call, collective, size)) not in resolved:
                kind = CallKind(collective, call.kind.dtype, size)
                chunks = (size or 1) if call.kind.group_size == ONE_CHUNK else 1
                resolved[key] = call._replace(kind=kind, elements=call.elements * chunks)
            calls[place] = resolved[key]
        return calls

    def _match_operator(
        self, source: str, call: TracedCall, at: float, is_used: bool
    ) -> tuple[str, int | None, Splits | None]:
        """Return a call's collective, group size and splits, from its operator if there was one."""
        collective = call.kind.collective
        # Gloo has no reduce-scatter, and shows the all-reduce that it runs in its place.
        key = "reduce_scatter" if (source, collective) == ("gloo", "allreduce") else collective
        stated = group_for(self._stated_groups, call.kind)
        assumed = stated.size if stated else self._trace.ranks
        waiting = self._operator_calls.get((key, call.elements))
        if is_used and waiting and waiting[0].start <= at:
            _, ranks, splits = waiting.popleft()
            return key, ranks or assumed, splits
        if call.kind.group_size == ONE_CHUNK and not assumed:
            note = "it does not say the job's ranks, so a gather's size is only one rank's chunk"
            self._trace.gaps = [note]
        return collective, assumed, None

    def _find_steps(self, starts: Array) -> None:
        """Count the profiler's steps, and the calls that start inside one."""
        trace, is_inside = self._trace, np.zeros(len(starts), bool)
        spans = sorted(self._steps.values())
        if len(spans) > 1 and not (starts >= spans[-1][0]).any():
            *others, last = (end - start for start, end in spans)
            if last < min(others) / 2:  # The loop's last `step()` call began it.
                spans.pop()
                trace.notes.append("its last step is short and has no calls, and is not counted")
        for span in spans:
            is_inside[slice(*starts.searchsorted(span))] = True
        if is_inside.any():
            trace.steps = len(spans)
            trace.in_steps.update(compress(trace.calls, is_inside))

    def _add_notes(self, used: list[str], counts: Counter[CallKind], groups: set[int]) -> None:
        """Note each assumption that was made. `groups` has the sizes of the job's groups."""
        notes, collectives = self._trace.notes, {kind.collective for kind in counts}
        lacks_groups = bool(counts) and bool(set(used) - {"record", "kernel", "allreduce_bench"})
        if lacks_groups:
            notes.append(
                "the trace does not say which ranks made a call, so all are assumed, unless "
                "--groups or the call's input and output show its group's size"
            )
            if smaller := sorted(groups - {self._trace.ranks or 0}):
                sizes = ", ".join(map(str, smaller))
                notes.append(
                    f"the job also has groups of size {sizes}, which some may have run on. "
                    "Say which with --groups"
                )
        if self._has_parts:
            how = "its broadcasts or reduces" if "nccl" in used else "an even one"
            notes.append(f"an uneven allgather or reduce_scatter counts as {how}")
        if "gloo" in used and self._scatters_lists:
            notes.append("a reduce_scatter of a list counts as Gloo's allreduces, one per chunk")
        if "gloo" in used and "reduce_scatter" in collectives:
            notes.append("Gloo ran each reduce_scatter as an all-reduce")
        if "alltoall" in collectives and (self._is_uneven or lacks_groups):
            how = "is uneven" if self._is_uneven else "may be uneven"
            notes.append(
                f"an alltoall {how}, and lacks its splits; it counts as what this rank sent, in "
                "even chunks"
            )
        if "alltoallv" in collectives:
            notes.append(
                "an alltoallv's bytes are what this rank sent or received, whichever is more. The "
                "other ranks are assumed to route their tokens as this one does"
            )


def _start_and_duration(event: dict[str, Any]) -> tuple[float, float]:
    start, duration = float(event["ts"]), float(event["dur"])
    if duration < 0 or not math.isfinite(start + duration):
        raise ValueError(duration)
    return start, duration


def _group_sizes(job: dict[str, object]) -> set[int]:
    groups = found if isinstance(found := job.get("pg_config"), list) else []
    sizes = (group.get("pg_size") for group in groups if isinstance(group, dict))
    return {size for size in sizes if isinstance(size, int)}
