"""Building a trace from the events of PyTorch's profiler, so that each call counts once."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import compress

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from allreduce_bench.replay.traces.calls import CallKind, Splits, Trace, TracedCall, with_splits
from allreduce_bench.replay.traces.groups import StatedGroup, group_for
from allreduce_bench.replay.traces.json_stream import JsonStream
from allreduce_bench.replay.traces.pytorch_arguments import ONE_CHUNK
from allreduce_bench.replay.traces.pytorch_events import (
    BATCH,
    CPU_SOURCES,
    NO_SHAPE,
    NOT_ROOT,
    ProfileEvents,
)
from allreduce_bench.replay.traces.streaming import TraceFile
from allreduce_bench.units import counted

_MAY_BE_MISNAMED = (
    "calls may be misnamed: Gloo records a reduce_scatter as an allreduce, and the events that "
    "tell them apart may be in the part that could not be read"
)
_GPU_ANNOTATIONS = ("nccl", "xccl")
_TIMED_SOURCES = ("kernel", "gloo", "mpi", "ucc")  # The others time only the enqueuing.


def read_profile(file: TraceFile, stated_groups: Sequence[StatedGroup]) -> Trace:
    events = ProfileEvents()
    for event in JsonStream(file).events("traceEvents"):
        events.add_event(event)
    if len(events.processes) > 1:
        raise BadInput(
            f"{file.path} holds the calls of {len(events.processes)} processes. Give one rank's "
            "trace, as it was before they were merged"
        )
    job = JsonStream(file.silent_copy()).value_of("distributedInfo")
    builder = _TraceBuilder(events, stated_groups)
    trace = builder.build_trace(job if isinstance(job, dict) else {})
    if file.read_error and builder.has_gloo_allreduces():
        trace.gaps.append(_MAY_BE_MISNAMED)
    return trace


class _TraceBuilder:
    """Chooses among the sources that show a call, and fills in what the chosen one lacks."""

    def __init__(self, events: ProfileEvents, stated_groups: Sequence[StatedGroup]) -> None:
        self._events, self._stated_groups = events, stated_groups
        self._trace, self._distinct = Trace("PyTorch profile", None), list(events.table)
        self._unmatched_operators = {
            key: deque(sorted(calls, key=lambda call: call.start))
            for key, calls in events.operator_calls.items()
        }

    def build_trace(self, job: dict[str, object]) -> Trace:
        """Merge the sources, counting each call once. `job` is the trace's `distributedInfo`."""
        trace, sources, ranks = self._trace, self._events.sources, job.get("world_size")
        trace.ranks = ranks if isinstance(ranks, int) and ranks > 0 else None
        if not trace.ranks:
            trace.ranks = max([0, *(call.kind.group_size or 0 for call in self._distinct)]) or None
            if trace.ranks:
                trace.notes.append("it lacks the job's size, so that of its largest group is used")
        used = self._choose_sources()
        calls = [call for name in used for call in self._calls_of(name, is_used=True)]
        for name in used:
            for reason, events in sources[name].left_out.items():
                if events:
                    trace.left_out[self._explain(reason)] += len(events)
        starts = np.concatenate([np.empty(0), *(sources[name].starts for name in used)])
        self._add_times(used, calls, starts)
        trace.gaps += self._events.attribution.warnings(skips_c10d=bool({*used} & {*CPU_SOURCES}))
        trace.calls = np.fromiter(calls, object, len(calls))[starts.argsort(kind="stable")].tolist()
        starts.sort()
        self._find_steps(starts)
        counts = Counter(call.kind for call in calls)
        self._add_notes(used, counts, _group_sizes(job))
        return trace

    def _choose_sources(self) -> list[str]:
        """Return the sources whose calls count. Drop the annotations that repeat a record."""
        sources = self._events.sources
        if "record" in sources:
            for name in sources.keys() & _GPU_ANNOTATIONS:
                sources[name].drop_inside(self._events.records)
                sources[name].left_out.pop(BATCH, None)
        on_gpus = (
            ["kernel"]
            if "kernel" in sources and "record" not in sources
            else ["record", *_GPU_ANNOTATIONS]
        )
        present = (name for name in (*on_gpus, "symm_mem", *CPU_SOURCES) if name in sources)
        return [
            name
            for name in present
            if sources[name].numbers or any(sources[name].left_out.values())
        ]

    def _explain(self, reason: str) -> str:
        if reason == BATCH:
            return "a coalesced batch has no size, and its calls may not show"
        return NO_SHAPE if reason == NOT_ROOT and not self._events.has_shapes else reason

    def _add_times(self, used: list[str], calls: list[TracedCall], starts: Array) -> None:
        """Give a time to each kind whose calls all have one, and to the whole trace if possible."""
        trace, sources = self._trace, self._events.sources
        kernels = self._events.attribution.time_kernels(starts)
        own_times = [
            us if name in _TIMED_SOURCES else None
            for name in used
            for us in sources[name].durations
        ]
        kernel_times = (us or None for us in kernels.by_call.tolist())
        times = [
            (call, of_kernels if own is None else own)
            for call, own, of_kernels in zip(calls, own_times, kernel_times, strict=True)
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
        elif kernels.number and not trace.left_out and not {*used} & {*CPU_SOURCES}:
            trace.total_us = kernels.total_us
            trace.notes.append(
                "not every call has a kernel of its own, so the total traced time is that of "
                + counted(kernels.number, "kernel")
            )

    def has_gloo_allreduces(self) -> bool:
        """Return whether the trace that was built counts any call of Gloo as an all-reduce."""
        return "gloo" in self._events.sources and any(
            call.kind.collective == "allreduce" for call in self._trace.calls
        )

    def _calls_of(self, name: str, is_used: bool) -> list[TracedCall]:
        """Return a source's calls, with the group sizes that their events lack filled in."""
        source = self._events.sources[name]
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
        waiting = self._unmatched_operators.get((key, call.elements))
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
        spans = sorted(self._events.steps.values())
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
        if self._events.has_parts:
            how = "its broadcasts or reduces" if "nccl" in used else "an even one"
            notes.append(f"an uneven allgather or reduce_scatter counts as {how}")
        if "gloo" in used and self._events.scatters_lists:
            notes.append("a reduce_scatter of a list counts as Gloo's allreduces, one per chunk")
        if "gloo" in used and "reduce_scatter" in collectives:
            notes.append("Gloo ran each reduce_scatter as an all-reduce")
        if "alltoall" in collectives and (self._events.is_uneven or lacks_groups):
            how = "is uneven" if self._events.is_uneven else "may be uneven"
            notes.append(
                f"an alltoall {how}, and lacks its splits; it counts as what this rank sent, in "
                "even chunks"
            )
        if "alltoallv" in collectives:
            notes.append(
                "an alltoallv's bytes are what this rank sent or received, whichever is more. The "
                "other ranks are assumed to route their tokens as this one does"
            )


def _group_sizes(job: dict[str, object]) -> set[int]:
    groups = found if isinstance(found := job.get("pg_config"), list) else []
    sizes = (group.get("pg_size") for group in groups if isinstance(group, dict))
    return {size for size in sizes if isinstance(size, int)}
