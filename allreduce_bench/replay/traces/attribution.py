"""Finding the call to which each operator and kernel of a PyTorch profile belongs, if any.

On the CPU, an event belongs to the calls that start while it runs. A kernel has the
"External id" of the CPU event that launched it.
"""

import re
import sys
from array import array
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.units import counted

_COMMUNICATES = re.compile(
    r"all_?reduce|all_?gather(?!_copy)|reduce_?scatter|all_?to_?all|cross_device_reduce"
    r"|nvshmem|msccl|deep_ep|userbuffers",
    re.IGNORECASE,
)
# Inductor names its compute kernels after the operators near them.
_COMPUTE_KERNEL = "triton_"
_OPERATOR = re.compile(r"\w{1,60}::\w{1,80}")
_NO_ID = -1


class Spans:
    """Events, held in a few bytes each."""

    def __init__(self) -> None:
        self.starts, self.durations, self.ids = array("d"), array("d"), array("q")

    def __len__(self) -> int:
        return len(self.starts)

    def add(self, start: float, duration: float, args: dict[str, Any]) -> None:
        given = args.get("External id", args.get("external id"))
        self.ids.append(given if isinstance(given, int) and 0 < given < 1 << 63 else _NO_ID)
        self.starts.append(start)
        self.durations.append(duration)

    def contain(self, times: Array) -> Array:
        """Return whether each of these times lies inside any of the events."""
        order = np.argsort(self.starts)
        starts = np.array(self.starts)[order]
        ends = np.maximum.accumulate(np.append(-np.inf, starts + np.array(self.durations)[order]))
        return np.asarray(times <= ends[starts.searchsorted(times, "right")])

    def find_inside(self, sorted_times: Array) -> tuple[Array, Array]:
        """Return, for each event, the index of the first of these times in it, and their number."""
        first = sorted_times.searchsorted(self.starts)
        return first, sorted_times.searchsorted(
            np.add(self.starts, self.durations), "right"
        ) - first


class KernelTimes(NamedTuple):
    by_call: Array  # in µs; 0 for a call that has no kernel of its own
    number: int  # of the kernels that belong to some call
    total_us: float


class Attribution:
    """Collects a profile's communication, and finds what belongs to no call."""

    def __init__(self) -> None:
        self.call_events = Spans()  # every record, annotation or operator that shows a call
        self._operators, self._operator_names = Spans(), list[str]()
        self._kernels, self._kernel_kinds = Spans(), list[str]()
        self._named_kernels = Spans()  # those that carry their call's arguments
        self.launches = Spans()  # In old traces, a kernel has the id of this call of the runtime.

    def add_kernel(self, name: str, start: float, duration: float, args: dict[str, Any]) -> None:
        is_nccl = name.startswith(("nccl", "rccl", "void nccl"))
        if "Collective name" in args:
            self._named_kernels.add(start, duration, args)
        elif is_nccl or (_COMMUNICATES.search(name) and not name.startswith(_COMPUTE_KERNEL)):
            self._kernels.add(start, duration, args)
            self._kernel_kinds.append("NCCL kernel" if is_nccl else "communication kernel")

    def add_operator(self, name: str, start: float, duration: float, args: dict[str, Any]) -> None:
        self._operators.add(start, duration, args)
        self._operator_names.append(sys.intern(name))  # Equal names then share their memory.

    def time_kernels(self, call_starts: Array) -> KernelTimes:
        """Give each kernel that lacks arguments to the one call in the event that launched it."""
        order, by_call = call_starts.argsort(), np.zeros(len(call_starts))
        calls: dict[int, int] = {}  # by id
        for events in (self._operators, self.call_events):
            first, count = events.find_inside(call_starts[order])
            ids = np.array(events.ids)[count == 1]
            calls.update(zip(ids.tolist(), order[first[count == 1]].tolist(), strict=True))
        calls.pop(_NO_ID, None)
        for launcher, duration in zip(self._kernels.ids, self._kernels.durations, strict=True):
            if launcher in calls:
                by_call[calls[launcher]] += duration
        durations = np.array(self._kernels.durations)[~self._stray_kernels()]
        durations = np.append(durations, self._named_kernels.durations)
        return KernelTimes(by_call, durations.size, float(durations.sum()))

    def warnings(self, skips_c10d: bool) -> list[str]:
        """Describe what communicates and belongs to no call.

        Gloo's calls start after their operators have returned, so `skips_c10d` leaves those out.
        """
        found, counts, covered_until = [], Counter[str](), -np.inf
        starts, durations = self._operators.starts, self._operators.durations
        for index in sorted(np.flatnonzero(~self._operators_with_calls()), key=starts.__getitem__):
            name = self._operator_names[index]
            if starts[index] > covered_until and not (skips_c10d and "c10d" in name):
                counts[name] += 1  # Operators inside it are parts of the same call.
                covered_until = starts[index] + durations[index]
        if counts:
            names = ", ".join(name for name, _ in counts.most_common(3))
            found.append(f"{counted(counts.total(), 'communication operator')} ({names})")
        kinds, is_stray = np.array(self._kernel_kinds), self._stray_kernels()
        for kind in np.unique(kinds[is_stray]):
            times = np.array(self._kernels.durations)[is_stray & (kinds == kind)]
            found.append(f"{counted(times.size, kind)} ({times.sum():,.0f} µs)")
        if not found:
            return []
        listed = ", ".join(found)
        return [
            f"some communication is left out, as the trace has no sizes for it: {listed}. "
            "That happens under CUDA graphs, and where a program bypasses torch.distributed"
        ]

    def _operators_with_calls(self) -> Array:
        """Return whether each operator has a call inside it, or is itself a part of one."""
        _, counts = self._operators.find_inside(np.sort(self.call_events.starts))
        return np.asarray((counts > 0) | self.call_events.contain(np.array(self._operators.starts)))

    def _stray_kernels(self) -> Array:
        """Return whether each kernel that lacks arguments belongs to no call."""
        is_in_call = self.call_events.contain(np.array(self.launches.starts))
        launches, operators = np.array(self.launches.ids), np.array(self._operators.ids)
        known = np.concatenate(
            [self.call_events.ids, launches[is_in_call], operators[self._operators_with_calls()]]
        )
        if known.size and (known == _NO_ID).all():  # This trace does not say what launched them.
            return np.zeros(len(self._kernels), bool)
        return ~np.isin(self._kernels.ids, known[known != _NO_ID])


def is_communication_operator(name: str) -> bool:
    may_be = name.startswith("c10d::") or _COMMUNICATES.search(name)
    return bool(may_be and _OPERATOR.fullmatch(name))
