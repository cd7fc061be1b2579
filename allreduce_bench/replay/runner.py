"""Running a trace's calls in their order, each timed and checked."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from allreduce_bench.backends.base import Backend, NoRoom, Operation
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array, name_of
from allreduce_bench.host import available_memory, neighbours_of
from allreduce_bench.measure.checking import CheckedOperation
from allreduce_bench.measure.conditions import conditions
from allreduce_bench.measure.patterns import why_uncheckable
from allreduce_bench.measure.runner import prepare, running
from allreduce_bench.measure.stepping import USUAL_EFFORT
from allreduce_bench.replay.fitting import Layout, layout_of, ways_to_run
from allreduce_bench.replay.traces import Call, Kind, Trace
from allreduce_bench.results.parameters import format_parameters
from allreduce_bench.results.rows import ReplayRow
from allreduce_bench.units import time_left
from allreduce_bench.world import World

_MOST_AT_ONCE = 512  # different calls, each with its buffers
_MEMORY_FRACTION = 0.5
_FEWEST_PASSES, _MOST_PASSES, _USUAL_SECONDS = 3, 25, 2.0


@dataclass
class Outcome:
    """Of all the calls of one kind."""

    group_size: int = 0
    size_bytes: int = 0
    seconds: float = 0.0
    passes: int | None = None
    status: str = "ok"
    notes: dict[str, None] = field(default_factory=dict)

    def give_up(self, status: str, reason: str) -> None:
        if self.status == "ok" or (status == "wrong" and self.status != status):
            self.status, self.notes = status, {reason: None}

    def note(self, text: str | None) -> None:
        if text and self.status == "ok":
            self.notes[text] = None


class Replay:
    """Making one, and `run`, are collective."""

    def __init__(self, trace: Trace, name: str, job: World, passes: int | None) -> None:
        self._trace, self._name, self._job, self._passes = trace, name, job, passes
        self._times = Counter(trace.calls)
        self.outcomes = defaultdict[Kind, Outcome](Outcome)
        self.parts = 0  # that ran one after another, as their groups differ or they did not fit
        self.device: str | None = None

    def run(self) -> None:
        job, by_layout = self._job, defaultdict[Layout, list[Call]](list)
        for call in self._times:
            by_layout[layout_of(call, self._trace.ranks, job.size)].append(call)
        for layout, calls in by_layout.items():
            world = job if layout.size == job.size else job.group(layout.color(job.rank, job.size))
            with running(self._name, world) as backend:
                self.device = backend.device
                for part in self._parts(self._cases(calls, backend, world), backend, world):
                    self._run_part(part, backend, world)
            if world is not job:
                world.close()

    def rows(self, traced: Mapping[Kind, ReplayRow], total: ReplayRow) -> list[ReplayRow]:
        """The trace's own rows with what was measured here. The total comes last."""
        job = self._job
        here: dict[str, Any] = {"backend": self._name, "device": self.device, "np": job.size}
        here |= {"hosts": job.host_count, "oversubscribed": job.oversubscribed, "time_us": None}
        here["parameters"] = format_parameters(conditions(job, self._name))
        rows = []
        for kind, row in traced.items():
            outcome = self.outcomes[kind]
            row = replace(row, **here, status=outcome.status, note="; ".join(outcome.notes) or None)
            row.group_size, row.size_bytes = outcome.group_size, outcome.size_bytes
            if row.status == "ok":
                row.time_us, row.passes = 1e6 * outcome.seconds, outcome.passes
            rows.append(row)
        total = replace(total, **here, status="ok", size_bytes=sum(r.size_bytes for r in rows))
        total.note = "; ".join(self._trace.gaps) or None
        if lacking := [row for row in rows if row.status != "ok"]:
            statuses = [row.status for row in lacking]
            total.status = "wrong" if "wrong" in statuses else statuses[0]
            total.note = f"{sum(r.calls for r in lacking)} of {total.calls} calls have no time"
        else:
            total.time_us = sum(row.time_us or 0 for row in rows)
            total.passes = min(row.passes or 0 for row in rows)
        return [*rows, total]

    def _cases(self, calls: list[Call], backend: Backend, world: World) -> dict[Call, Case]:
        cases = {}
        for call in calls:
            outcome, ways = self.outcomes[call.kind], list(ways_to_run(call, world.size))
            problems = (self._job.first_problem(backend.unsupported(way, world)) for way in ways)
            tried = zip(ways, problems, strict=True)
            case = next((way for way, problem in tried if not problem), None)
            outcome.group_size = world.size
            outcome.size_bytes += self._times[call] * (case or ways[0]).size_bytes
            if not case:
                reason = self._job.first_problem(backend.unsupported(ways[-1], world))
                outcome.give_up("unsupported", str(reason))
            elif reason := why_uncheckable(case, world.size):
                outcome.give_up("skipped", reason)
            else:
                cases[call] = case
                if call.kind.dtype not in (None, name_of(case.dtype)):
                    outcome.note(f"run as {name_of(case.dtype)}")
                if case.size_bytes != call.size_bytes:
                    outcome.note("sizes rounded up to whole chunks")
        return cases

    def _parts(
        self, cases: dict[Call, Case], backend: Backend, world: World
    ) -> Iterator[dict[Call, Case]]:
        job = self._job
        own_room = _MEMORY_FRACTION * available_memory() / len(neighbours_of(job.facts, job.rank))
        room, part, filled = min(job.allgather(own_room)), dict[Call, Case](), 0.0
        for call, case in cases.items():
            size = case.buffer_bytes(world.size) * backend.memory_factor
            if part and (filled + size > room or len(part) == _MOST_AT_ONCE):
                yield part
                part, filled = {}, 0.0
            part[call], filled = case, filled + size
        if part:
            yield part

    def _run_part(self, cases: dict[Call, Case], backend: Backend, world: World) -> None:
        prepared, rest = dict[Call, tuple[Operation, CheckedOperation]](), dict[Call, Case]()
        for call, case in cases.items():
            world.progress.enter("preparation", f"{self._name} {case}")
            try:
                operation, checked = prepared[call] = prepare(backend, case, world)
            except NoRoom as shortfall:
                if prepared:  # a device may have less room than its host
                    rest[call] = case
                else:
                    self.outcomes[call.kind].give_up("skipped", str(shortfall))
                continue
            self.outcomes[call.kind].note(operation.note)
            checked.time(max(USUAL_EFFORT.min_warmup_steps, checked.settling_steps))
        seconds = self._time_passes({call: checked for call, (_, checked) in prepared.items()})
        self.parts += bool(prepared)
        for column, (call, (operation, checked)) in enumerate(prepared.items()):
            world.progress.enter("checking", f"{self._name} {operation.case}")
            outcome, usual = self.outcomes[call.kind], float(np.median(seconds[:, column]))
            checked.finish(usual / self._times[call])
            operation.close()
            outcome.seconds += usual
            outcome.passes = min(outcome.passes or len(seconds), len(seconds))
            if error := self._job.first_problem(checked.error):
                outcome.give_up("wrong", f"at {operation.case.size_bytes} B, {error}")
        prepared.clear()
        if rest:
            self._run_part(rest, backend, world)

    def _time_passes(self, operations: dict[Call, CheckedOperation]) -> Array:
        """For each pass and each different call, the seconds of all its turns."""
        job, columns = self._job, {call: column for column, call in enumerate(operations)}
        order = [columns[call] for call in self._trace.calls if call in columns]
        checked, passes, began = list(operations.values()), list[Array](), time.monotonic()
        wanted = self._passes or _FEWEST_PASSES
        while order and len(passes) < wanted:
            own, shown = np.empty(len(order)), 0.0
            for place, column in enumerate(order):
                own[place] = checked[column].time(1)[0]
                job.progress.beat()
                if time.monotonic() > shown + 1:
                    shown = time.monotonic()
                    done = (len(passes) + (place + 1) / len(order)) / wanted
                    left = time_left(shown - began, done)
                    job.progress.enter("the replay", self._name, remark=left)
            passes.append(np.bincount(order, job.reduce(own, "max")))
            if not self._passes and len(passes) == 1:
                affordable = int(_USUAL_SECONDS / max(job.allgather(time.monotonic() - began)))
                wanted = min(max(_FEWEST_PASSES, affordable), _MOST_PASSES)
        return np.array(passes)
