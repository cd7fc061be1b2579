"""Measuring one case on one backend: prepare, warm up, time, check, and make the row."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from allreduce_bench import native
from allreduce_bench.backends.base import Backend, InsufficientMemory, Operation
from allreduce_bench.backends.buffers import block_bytes
from allreduce_bench.backends.registry import backend_record, make_backend
from allreduce_bench.cases.case import PIPELINED_CALLS, Case
from allreduce_bench.cases.collectives import ALLREDUCE, ALLTOALLV
from allreduce_bench.cases.dtypes import name_of
from allreduce_bench.cases.traffic import Skew, TrafficMatrix, busiest_rank
from allreduce_bench.measure.checking import CheckedOperation
from allreduce_bench.measure.conditions import conditions
from allreduce_bench.measure.overlap import OverlapMeter
from allreduce_bench.measure.patterns import why_uncheckable
from allreduce_bench.measure.rotation import RotatedOperation, pool_slots
from allreduce_bench.measure.stepping import (
    DEFAULT_BUDGET,
    StepTimes,
    TimingBudget,
    take_steps,
    warm_up,
)
from allreduce_bench.results.formulas import equivalent_gib_s, fill_rates, spread
from allreduce_bench.results.rows import (
    TOO_SMALL,
    CollectiveRow,
    format_parameters,
    now,
)
from allreduce_bench.units import MIB, format_bytes, time_left
from allreduce_bench.world import SharedRefusal, World

_SMALL_CASE_BYTES = 4 * MIB
_MODEL_REMEDY = (
    "To fit, take the first tensors with --max-count, or use --dtype bfloat16, --in-place or fewer "
    "ranks on a host"
)


@dataclass(frozen=True)
class Measurement:
    """A case, its row, and the times of its steps if it ran and was right."""

    case: Case
    row: CollectiveRow
    warmup: StepTimes | None = None
    steps: StepTimes | None = None


@dataclass(frozen=True)
class Runner:
    """A started backend, and the settings to measure with. The methods are collective."""

    name: str
    backend: Backend
    world: World
    run_id: str
    steps: int | None = None  # None chooses the number adaptively
    warmup_steps: int | None = None
    parameters: Mapping[str, object] = field(default_factory=dict)
    budget: TimingBudget = DEFAULT_BUDGET

    def measure(self, case: Case, remark: str = "") -> Measurement:
        """Time and check one case. With --split, all groups measure it or all leave it out."""
        with self.prepared(case, remark) as (row, checked):
            if not checked:
                return Measurement(case, row)
            self.world.progress.enter("timing", remark=remark)
            warmup = warm_up(checked, self.warmup_steps, self.budget)
            steps = take_steps(checked, self.steps, self.budget)
            seconds, overlap = float(np.median(steps.slowest)), None
            if checked.compute:
                overlap = OverlapMeter(checked, checked.compute, seconds).measure()
            self.world.progress.enter("checking", remark=remark)
            checked.finish(seconds)
            row = self.completed_row(row, checked, steps)
            if row.status == "ok" and overlap:
                overlap.add_to(row)
            if row.status == "ok" and case.collective is ALLTOALLV:
                _fill_busiest_rank(row, case, self.world)
        return Measurement(case, row, *((warmup, steps) if row.status == "ok" else ()))

    @contextmanager
    def prepared(
        self, case: Case, remark: str = ""
    ) -> Iterator[tuple[CollectiveRow, CheckedOperation | None]]:
        """Yield the case's row, still without figures, and its operation, ready to be timed.

        If the case cannot run, there is no operation, and the row says why.
        """
        if not self.backend.can_rotate:
            case = replace(case, rotation_bytes=None)
        row = self._blank_row(case)
        self.world.progress.enter("preparation", f"{self.name} {case}", remark=remark)
        if left_out := self._why_left_out(case):
            yield replace(row, status=left_out[0], note=left_out[1]), None
            return
        try:
            operation, checked = prepare_checked(self.backend, case, self.world)
        except InsufficientMemory as shortfall:
            yield replace(row, status="skipped", note=str(shortfall)), None
            return
        row.algorithm, row.buffers = operation.algorithm, operation.buffers
        row.loop, row.parameters = operation.loop, self._format_parameters(case, operation.loop)
        row.note = "; ".join(filter(None, [operation.note, checked.note])) or None
        yield row, checked
        operation.close()

    def completed_row(
        self, row: CollectiveRow, checked: CheckedOperation, steps: StepTimes
    ) -> CollectiveRow:
        """Return a copy of the row with the figures of these steps, or with any rank's error."""
        row = replace(row, timestamp=now())
        if error := self.world.first_problem(checked.error):
            # The speed of a wrong answer is meaningless, so the row gets no figures.
            return replace(row, status="wrong", note=error)
        self._fill_times_and_rates(row, steps)
        return row

    def measure_all(self, cases: Sequence[Case]) -> Iterator[Measurement]:
        """Measure each case in turn, and show the progress and the time left."""
        # Small cases all take about the same time. Larger ones take time in proportion to size.
        work = [max(case.size_bytes, _SMALL_CASE_BYTES) for case in cases]
        began, done, total = time.monotonic(), 0, sum(work)
        for index, (case, own) in enumerate(zip(cases, work, strict=True), 1):
            left = time_left(time.monotonic() - began, done / total)
            yield self.measure(case, remark=f"[{index}/{len(cases)}] {left}".strip())
            done += own

    def _why_left_out(self, case: Case) -> tuple[str, str] | None:
        """Return the status and the note of a case that cannot be measured, or else None."""
        world = self.world
        if case.collective is ALLTOALLV or (case.collective.moves_data and not case.counts):
            smallest = case.smallest_bytes(math.lcm(*world.job.allgather(world.size)))
            if not case.counts or not (case.size_bytes >= smallest or case.is_whole_matrix):
                return "skipped", f"{TOO_SMALL} {smallest} B"
        if reason := world.job.first_problem(self._why_unsupported(case)):
            return "unsupported", reason
        if reason := world.job.first_problem(why_uncheckable(case, world.size)):
            return "skipped", reason
        return None

    def _why_unsupported(self, case: Case) -> str | None:
        if case.rotates and not self.backend.can_rotate:
            return f"{self.name} cannot move its buffers, as --rotate needs"
        if (case.graph_launches or case.register) and not self.backend.has_graphs_and_registration:
            return "only the nccl backend has --graph and --register"
        if case.in_place and case.collective is ALLTOALLV:
            return "an alltoallv is not in place, as a rank may receive more than it sends"
        if case.compute and not self.backend.can_overlap:
            return f"{self.name} cannot start a call and wait for it later, as --overlap needs"
        if case.compute and not native.AVAILABLE:
            return "--overlap needs the C extension"
        return self.backend.unsupported(case, self.world)

    def _format_parameters(self, case: Case, loop: str | None = None) -> str | None:
        own = {
            "loop": loop,
            "rotate": "on" if case.rotates else "nccl-tests" if case.rotation_bytes else None,
            "calls": None if case.calls_in_a_row in (1, PIPELINED_CALLS) else case.calls_in_a_row,
            "graph": case.graph_launches or None,
            "register": case.register,
        }
        shared = conditions(self.world, self.name)
        return format_parameters({**shared, **self.backend.connection, **own, **self.parameters})

    def _blank_row(self, case: Case) -> CollectiveRow:
        has_algorithms, moves_data = (
            backend_record(self.name).has_algorithms,
            case.collective.moves_data,
        )
        traffic = case.traffic if case.collective is ALLTOALLV else None
        return CollectiveRow(
            run_id=self.run_id,
            timestamp=now(),
            backend=self.name,
            device=self.backend.device,
            np=self.world.size,
            hosts=self.world.host_count,
            fusion=str(case.fusion),
            oversubscribed=self.world.oversubscribed,
            status="ok",
            collective=case.collective.name,
            algorithm_requested=case.algorithm if has_algorithms else None,
            buffers=case.buffers if has_algorithms else None,
            workload=case.workload,
            tensors=case.tensors if moves_data else None,
            size_bytes=case.size_bytes or case.asked_bytes or 0,
            dtype=name_of(case.dtype) if moves_data else None,
            op=case.op if case.collective.reduces else None,
            in_place=case.in_place if moves_data else None,
            timing=case.timing,
            parameters=self._format_parameters(case),
            skew=traffic.ratio if isinstance(traffic, Skew) else None,
            traffic=traffic.digest if isinstance(traffic, TrafficMatrix) else None,
            compute=case.compute,
        )

    def _fill_times_and_rates(self, row: CollectiveRow, steps: StepTimes) -> None:
        times_us = steps.slowest * 1e6
        row.steps, row.statistic = times_us.size, "median"
        row.time_us = float(np.median(times_us))
        row.time_min_us = float(times_us.min())
        row.time_p99_us = float(np.percentile(times_us, 99))
        row.time_mean_us = float(np.mean(self.world.allgather(float(steps.own.mean())))) * 1e6
        fill_rates(row)
        if row.collective == ALLREDUCE.name and row.np > 1 and row.size_bytes:
            rates = equivalent_gib_s(row.size_bytes, row.np, 1.0) / times_us
            row.equivalent_mean_gib_s = float(rates.mean())
            row.equivalent_1p96sd_gib_s = spread(rates)


def _fill_busiest_rank(row: CollectiveRow, case: Case, world: World) -> None:
    """Name the rank that moves most in an alltoallv, and give the row that rank's rates."""
    pairs = sum(case.pair_counts(count, world.size) for count in case.counts)
    busiest = busiest_rank(np.asarray(pairs) * case.dtype.itemsize)
    rank, verb, size_bytes, own_bytes, is_tied = busiest
    row.algbw_gb_s = row.busbw_gb_s = None
    if size_bytes and row.time_us:
        row.busiest_rank, row.busiest_bytes = world.job_ranks[rank], size_bytes
        row.algbw_gb_s = (size_bytes + own_bytes) / row.time_us / 1e3
        row.busbw_gb_s = size_bytes / row.time_us / 1e3
        which = "one of the busiest" if is_tied else "the busiest"
        row.add_note(f"rank {row.busiest_rank} is {which}, and {verb} {format_bytes(size_bytes)}")


def prepare_checked(
    backend: Backend, case: Case, world: World
) -> tuple[Operation, CheckedOperation]:
    """Create the operation and its checker, or raise InsufficientMemory on every rank."""
    needed = int(case.buffer_bytes(world.size) * backend.memory_factor)
    slots = pool_slots(case, world.size)
    if backend.memory_factor:  # Otherwise the pool is on a GPU too.
        needed += slots * block_bytes(case, world.size)
    if shortfall := world.job.memory_shortfall(needed):
        is_a_model = case.tensors > 1
        raise InsufficientMemory(f"{shortfall}. {_MODEL_REMEDY}" if is_a_model else shortfall)
    operation = checked = None
    try:
        operation = backend.prepare(case, world)
        checked = (RotatedOperation if slots else CheckedOperation)(operation)
    except InsufficientMemory as error:
        shortfall = str(error)
    if shortfall := world.job.first_problem(shortfall):
        if operation:
            operation.close()
        raise InsufficientMemory(shortfall)
    assert operation and checked
    return operation, checked


@contextmanager
def started_backend(name: str, world: World) -> Iterator[Backend]:
    """Start a backend, and stop it after the block. After an error, the abort must end it."""
    world.progress.enter("start-up", f"the {name} backend", slow=backend_record(name).slow_to_start)
    backend, refusal = make_backend(name), None
    try:
        backend.start(world)
    except SharedRefusal as error:  # only the ranks of one group may have raised it
        refusal = str(error)
    if refusal := world.job.first_problem(refusal):
        raise SharedRefusal(refusal)
    yield backend
    world.progress.enter("shutdown", f"the {name} backend")
    world.job.barrier()
    backend.stop()
