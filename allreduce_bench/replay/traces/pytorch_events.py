"""Collecting the events of a Chrome trace from PyTorch's profiler, by what they show.

A call to NCCL shows up to three times: as a record with its arguments, as its kernel with the same
arguments and the real time, and as an annotation with shapes. Older traces, and Gloo, have only the
annotation. Our own torch backend leaves one with its arguments in its name, and a call on symmetric
memory is only an operator. Each of these is a "source": `record`, `kernel`, `symm_mem`, or an
annotation's prefix, such as `nccl` or `gloo`.
"""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from allreduce_bench.errors import BadInput
from allreduce_bench.replay.traces.attribution import Attribution, Spans, is_communication_operator
from allreduce_bench.replay.traces.calls import (
    CallTable,
    Splits,
    TracedCall,
    collective_named,
    new_call,
    with_splits,
)
from allreduce_bench.replay.traces.pytorch_arguments import (
    call_from_name,
    call_from_shapes,
    call_from_symmetric_memory,
    count_elements,
    read_splits,
)
from allreduce_bench.text import one_line

NO_SHAPE = "no shape was recorded. Pass record_shapes=True to torch.profiler.profile"
NOT_ROOT = "only the trace of a scatter's root has its size"
_NOT_CALLS = ("wait", "init")
# The parts of an uneven all-gather or reduce-scatter. The whole has a record, but no annotation.
_PARTS = ("_broadcast_oop", "_reduce_oop")
BATCH = "coalesced"  # A batch's calls have records, but no annotations.
# The operators whose first two arguments are their outputs and their inputs.
_OPERATORS_WITH_SHAPES = (
    *("c10d::_allgather_base_", "c10d::allgather_into_tensor_coalesced_"),
    *("c10d::_reduce_scatter_base_", "c10d::reduce_scatter_tensor_coalesced_"),
)
_UNREADABLE = (KeyError, TypeError, ValueError, OverflowError)
_ANNOTATION = re.compile(r"(nccl|xccl|gloo|mpi|ucc|allreduce_bench):(\w+)(.*)")
_SYMMETRIC_MEMORY = re.compile(
    r"symm_mem::(?:multimem_|one_shot_|two_shot_|nvshmem_|_low_contention_)*"
    r"(all_reduce|all_gather|reduce_scatter|all_to_all|broadcast|reduce)(?:_copy)?(?:_out)?_?"
)
CPU_SOURCES = ("gloo", "mpi", "ucc", "allreduce_bench")


class OperatorCall(NamedTuple):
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


class ProfileEvents:
    """What a profile's events say about its calls, its steps and its other communication."""

    def __init__(self) -> None:
        self.table, self.sources = CallTable(), defaultdict[str, _Source](_Source)
        self.steps: dict[str, tuple[float, float]] = {}
        self.attribution, self.records = Attribution(), Spans()
        # The key is the collective and the number of its input elements.
        self.operator_calls = defaultdict[tuple[str, int], list[OperatorCall]](list)
        self.is_uneven = self.has_parts = self.has_shapes = self.scatters_lists = False
        self.processes = set[int]()

    def add_event(self, event: dict[str, Any]) -> None:
        """Record an event if it is a call, a step, or a kernel or operator that communicates."""
        name, category = str(event.get("name")), str(event.get("cat")).lower()
        args = event["args"] if isinstance(event.get("args"), dict) else {}
        if event.get("ph") != "X" or category.startswith("gpu_"):
            return
        self.has_shapes |= "Input Dims" in args
        with suppress(*_UNREADABLE):  # If this event is a call too, it must still be counted below.
            if category == "kernel":
                self.attribution.add_kernel(name, *_start_and_duration(event), args)
            elif "runtime" in category and "LaunchKernel" in name:
                self.attribution.launches.add(*_start_and_duration(event), args)
            elif is_communication_operator(name):
                self.attribution.add_operator(name, *_start_and_duration(event), args)
        try:
            if "Collective name" in args:
                name = str(args["Collective name"])
                if name not in (*_NOT_CALLS, *_PARTS, BATCH):
                    source = "kernel" if category == "kernel" else "record"
                    self._add_call(source, event, name, partial(self._call_from_record, args))
                if name not in _NOT_CALLS and category != "kernel":
                    self.records.add(*_start_and_duration(event), args)
                    self.attribution.call_events.add(*_start_and_duration(event), args)
            elif name == "record_param_comms":  # An old one has no arguments, but launches kernels.
                self.attribution.call_events.add(*_start_and_duration(event), args)
            elif found := _SYMMETRIC_MEMORY.fullmatch(name):
                read = partial(call_from_symmetric_memory, name, args)
                self._add_call("symm_mem", event, found[1], read)
                self.attribution.call_events.add(*_start_and_duration(event), args)
            elif name.startswith("ProfilerStep#"):
                start, duration = _start_and_duration(event)
                self.steps[name] = (start, start + duration)
            elif name in _OPERATORS_WITH_SHAPES:
                self._add_operator_call(name, _start_and_duration(event)[0], args["Input Dims"])
            elif name == "c10d::alltoall_base_":
                self._add_alltoall_operator(_start_and_duration(event)[0], args)
            elif name == "c10d::reduce_scatter_":
                self.scatters_lists = True
            elif (found := _ANNOTATION.match(name)) and found[2] not in _NOT_CALLS:
                self.has_parts |= found[2] in _PARTS
                if found[1] == "allreduce_bench":
                    self._add_call(found[1], event, found[2], partial(call_from_name, found[3]))
                else:
                    self._add_call(found[1], event, found[2], partial(call_from_shapes, args))
                # On the CPU, an annotation lasts until its call ends, and so spans other events.
                start, duration = _start_and_duration(event)
                self.attribution.call_events.add(
                    start, 0 if found[1] in CPU_SOURCES else duration, args
                )
        except BadInput:
            raise  # A limit was exceeded. The next clause would catch it, as a ValueError.
        except _UNREADABLE:
            pass  # This event is no call: `_add_call` counts the calls that cannot be read.

    def _add_call(
        self,
        source_name: str,
        event: dict[str, Any],
        name: str,
        read: Callable[[str], TracedCall | None],
    ) -> None:
        """Add the call that `read` makes from the event's collective, or count it as left out."""
        source, collective = self.sources[source_name], collective_named(name)
        if source_name != "kernel" and isinstance(event.get("pid"), int):  # A kernel's is its GPU.
            self.processes.add(event["pid"])
        reason = BATCH if name == BATCH else f"we cannot replay {one_line(name[:40])}"
        call, start = None, math.nan
        try:
            start, duration = _start_and_duration(event)
            if collective and "sparse" not in name:
                call, reason = read(collective), NOT_ROOT if collective == "scatter" else NO_SHAPE
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            reason = f"the size, dtype or time of this {collective or 'call'} cannot be read"
        if not call:
            source.left_out[reason].append(start)
            return
        source.numbers.append(self.table[call])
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
                self.is_uneven |= sent != received or len(set(chunks)) > 1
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
                self.operator_calls[collective, sent].append(OperatorCall(start, ranks))

    def _add_alltoall_operator(self, start: float, args: dict[str, Any]) -> None:
        """Record the splits of an all_to_all_single, which Gloo's own annotation lacks."""
        received, sent = map(count_elements, args["Input Dims"][:2])
        lists = args["Concrete Inputs"][3:5][::-1]
        splits = read_splits(lists, (sent, received), None)
        call = OperatorCall(start, len(splits.sent) if splits else None, splits)
        self.operator_calls["alltoall", sent].append(call)


def _start_and_duration(event: dict[str, Any]) -> tuple[float, float]:
    start, duration = float(event["ts"]), float(event["dur"])
    if duration < 0 or not math.isfinite(start + duration):
        raise ValueError(duration)
    return start, duration
