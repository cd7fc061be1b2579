"""Running a trace's calls in their order, each timed and checked."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from allreduce_bench.backends.base import Backend, InsufficientMemory, Operation
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array, name_of
from allreduce_bench.host import available_memory, ranks_on_same_machine
from allreduce_bench.measure.checking import CheckedOperation
from allreduce_bench.measure.conditions import conditions
from allreduce_bench.measure.patterns import why_uncheckable
from allreduce_bench.measure.runner import prepare_checked, started_backend
from allreduce_bench.measure.stepping import DEFAULT_BUDGET
from allreduce_bench.replay.fitting import Grouping, cases_for, grouping_for
from allreduce_bench.replay.traces.calls import CallKind, Trace, TracedCall
from allreduce_bench.results.rows import ReplayRow, format_parameters
from allreduce_bench.units import time_left
from allreduce_bench.world import World

_MAX_CALLS_PER_PART = 512  # distinct calls, each of which holds its own buffers
_MEMORY_FRACTION = 0.5
_MIN_PASSES, _MAX_PASSES, _TARGET_SECONDS = 3, 25, 2.0  # of a part, unless --passes is given

_Cases = dict[TracedCall, Case]


@dataclass
class KindResult:
    """The totals and the status of all replayed calls of one kind."""

    group_size: int = 0
    size_bytes: int = 0
    seconds: float = 0.0
    passes: int | None = None
    status: str = "ok"
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set

    def fail(self, status: str, reason: str) -> None:
        """Record a failure. The first one stands, unless a later one is a wrong result."""
        if self.status == "ok" or (status == "wrong" and self.status != status):
            self.status, self.notes = status, {reason: None}

    def add_note(self, text: str | None) -> None:
        if text and self.status == "ok":
            self.notes[text] = None


class Replay:
    """The replay of one trace on one backend. `run` is collective.

    Calls run in several "parts", one after another, if their groups differ or if their buffers do
    not fit in memory together. A "pass" runs all of a part's calls once, in the trace's order.
    """

    def __init__(self, trace: Trace, name: str, job: World, passes: int | None) -> None:
        self._trace, self._name, self._job, self._passes = trace, name, job, passes
        self._counts = Counter(trace.calls)
        self.results = defaultdict[CallKind, KindResult](KindResult)
        self.seconds_by_call: dict[TracedCall, Array] = {}  # in each pass, of those that were right
        self.parts = 0
        self.device: str | None = None

    def run(self) -> None:
        job, grouped = self._job, defaultdict[Grouping, list[TracedCall]](list)
        for call in self._counts:
            grouped[grouping_for(call, self._trace.ranks, job.size)].append(call)
        for grouping, calls in grouped.items():
            group = grouping.group_of(job.rank)
            world = job if grouping.size == job.size else job.split_into_groups(group)
            with started_backend(self._name, world) as backend:
                self.device = backend.device
                cases = self._choose_cases(calls, backend, world)
                for part in self._split_into_parts(cases, backend, world):
                    self._run_part(part, backend, world)
            if world is not job:
                world.close()

    def with_conditions(self, row: ReplayRow) -> ReplayRow:
        """Return a copy of the row that has this replay's backend, ranks and settings."""
        job, parameters = self._job, format_parameters(conditions(self._job, self._name))
        row = replace(row, backend=self._name, device=self.device, parameters=parameters)
        row.np, row.hosts, row.oversubscribed = job.size, job.host_count, job.oversubscribed
        row.time_us = row.time_per_step_us = None
        return row

    def rows(self, traced: Mapping[CallKind, ReplayRow], total: ReplayRow) -> list[ReplayRow]:
        """Return the trace's rows with this replay's results filled in. The total comes last."""
        *rows, total = map(self.with_conditions, (*traced.values(), total))
        for kind, row in zip(traced, rows, strict=True):
            result = self.results[kind]
            row.status, row.note = result.status, "; ".join(result.notes) or None
            row.group_size, row.size_bytes = result.group_size, result.size_bytes
            if row.status == "ok":
                row.time_us, row.passes = 1e6 * result.seconds, result.passes
                row.time_per_step_us = self._time_per_step_us(kind)
        total.status, total.size_bytes = "ok", sum(row.size_bytes for row in rows)
        total.note = "; ".join(self._trace.gaps) or None
        if untimed := [row for row in rows if row.status != "ok"]:
            statuses = [row.status for row in untimed]
            total.status = "wrong" if "wrong" in statuses else statuses[0]
            total.note = (
                f"{sum(r.calls for r in untimed)} of {total.calls} calls could not be timed"
            )
        else:
            total.time_us = sum(row.time_us or 0 for row in rows)
            total.passes = min(row.passes or 0 for row in rows)
            total.time_per_step_us = sum(row.time_per_step_us or 0 for row in rows) or None
        return [*rows, total]

    def _time_per_step_us(self, kind: CallKind) -> float | None:
        """Return the time of a kind's calls in the average step, if the trace has whole steps."""
        trace = self._trace
        if not trace.steps or trace.gaps:
            return None
        calls = ((call, count) for call, count in trace.in_steps.items() if call.kind == kind)
        seconds = sum(count * float(np.median(self.seconds_by_call[call])) for call, count in calls)
        return 1e6 * seconds / trace.steps

    def _choose_cases(self, calls: list[TracedCall], backend: Backend, world: World) -> _Cases:
        """Map each call to its most faithful case that the backend has, or record why not."""
        cases = {}
        for call in calls:
            result, ways = self.results[call.kind], list(cases_for(call, world.size))
            problems = (self._job.first_problem(backend.unsupported(way, world)) for way in ways)
            tried = zip(ways, problems, strict=True)
            case = next((way for way, problem in tried if not problem), None)
            result.group_size = world.size
            # An alltoallv's size is the traced rank's, although another rank may move more.
            size_bytes = call.size_bytes if call.splits else (case or ways[0]).size_bytes
            result.size_bytes += self._counts[call] * size_bytes
            if not case:
                reason = self._job.first_problem(backend.unsupported(ways[-1], world))
                result.fail("unsupported", str(reason))
            elif reason := why_uncheckable(case, world.size):
                result.fail("skipped", reason)
            else:
                cases[call] = case
                if call.kind.dtype not in (None, name_of(case.dtype)):
                    result.add_note(f"run as {name_of(case.dtype)}")
                if size_bytes != call.size_bytes:
                    result.add_note("sizes rounded up to whole chunks")
        return cases

    def _split_into_parts(self, cases: _Cases, backend: Backend, world: World) -> Iterator[_Cases]:
        """Yield the cases in parts whose buffers fit in every rank's share of the memory."""
        job = self._job
        local_ranks = len(ranks_on_same_machine(job.facts, job.rank))
        own_room = _MEMORY_FRACTION * available_memory() / local_ranks
        room, part, filled = min(job.allgather(own_room)), _Cases(), 0.0
        for call, case in cases.items():
            size = case.buffer_bytes(world.size) * backend.memory_factor
            if part and (filled + size > room or len(part) == _MAX_CALLS_PER_PART):
                yield part
                part, filled = {}, 0.0
            part[call], filled = case, filled + size
        if part:
            yield part

    def _run_part(self, cases: _Cases, backend: Backend, world: World) -> None:
        """Prepare, time and check these calls. Those that find no room run in a further part."""
        prepared, rest = dict[TracedCall, tuple[Operation, CheckedOperation]](), _Cases()
        for call, case in cases.items():
            world.progress.enter("preparation", f"{self._name} {case}")
            try:
                operation, checked = prepared[call] = prepare_checked(backend, case, world)
            except InsufficientMemory as shortfall:
                if prepared:  # a device may have less room than its host
                    rest[call] = case
                else:
                    self.results[call.kind].fail("skipped", str(shortfall))
                continue
            self.results[call.kind].add_note(operation.note)
            checked.time(max(DEFAULT_BUDGET.min_warmup_steps, checked.settling_steps))
        seconds = self._time_passes({call: checked for call, (_, checked) in prepared.items()})
        self.parts += bool(prepared)
        for column, (call, (operation, checked)) in enumerate(prepared.items()):
            world.progress.enter("checking", f"{self._name} {operation.case}")
            result, median = self.results[call.kind], float(np.median(seconds[:, column]))
            checked.finish(median / self._counts[call])
            operation.close()
            result.seconds += median
            result.passes = min(result.passes or len(seconds), len(seconds))
            if error := self._job.first_problem(checked.error):
                result.fail("wrong", f"at {operation.case.size_bytes} B, {error}")
            else:
                self.seconds_by_call[call] = seconds[:, column] / self._counts[call]
        prepared.clear()
        if rest:
            self._run_part(rest, backend, world)

    def _time_passes(self, operations: dict[TracedCall, CheckedOperation]) -> Array:
        """Return the slowest rank's seconds, with a row per pass and a column per distinct call."""
        job, columns = self._job, {call: column for column, call in enumerate(operations)}
        order = [columns[call] for call in self._trace.calls if call in columns]
        checked, passes, began = list(operations.values()), list[Array](), time.monotonic()
        wanted = self._passes or _MIN_PASSES
        while order and len(passes) < wanted:
            own, shown = np.empty(len(order)), 0.0
            for place, column in enumerate(order):
                own[place] = checked[column].time(1)[0]
                job.progress.heartbeat()
                if time.monotonic() > shown + 1:
                    shown = time.monotonic()
                    done = (len(passes) + (place + 1) / len(order)) / wanted
                    left = time_left(shown - began, done)
                    job.progress.enter("the replay", self._name, remark=left)
            passes.append(np.bincount(order, job.reduce(own, "max")))
            if not self._passes and len(passes) == 1:
                affordable = int(_TARGET_SECONDS / max(job.allgather(time.monotonic() - began)))
                wanted = min(max(_MIN_PASSES, affordable), _MAX_PASSES)
        return np.array(passes)
