"""From the flags to the layouts that are worth timing, and from their times to a conclusion."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from allreduce_bench.errors import BadInput
from allreduce_bench.plan import summary
from allreduce_bench.plan.estimate import Plan, Timings, bytes_of, rank_plans
from allreduce_bench.plan.layout import Layout, require_suitable, suitable_layouts
from allreduce_bench.plan.model import Model
from allreduce_bench.plan.placement import Placement
from allreduce_bench.plan.stage import Step
from allreduce_bench.replay.traces.calls import TracedCall
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.rows import ReplayRow
from allreduce_bench.units import counted, format_bytes

_DEFAULT_SEQUENCE_LENGTH = 4096
_MICRO_BATCHES_PER_STAGE = 4  # by default, which keeps the bubble under a fifth
_USABLE_MEMORY = 0.9  # The rest is for the libraries' buffers, and for fragmentation.
_MAX_CLOSE_NAMED = 8


class DeviceMemory(NamedTuple):
    size_bytes: float
    description: str
    is_the_trainings: bool = True  # The memory of a host without GPUs may not be.

    def holds(self, plan: Plan) -> bool:
        return plan.memory.total <= _USABLE_MEMORY * self.size_bytes

    def __str__(self) -> str:
        return f"{_USABLE_MEMORY:.0%} of {format_bytes(self.size_bytes)}, {self.description}"


@dataclass
class Conclusion:
    lines: list[str] = field(default_factory=list)
    rows: list[ReplayRow] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


class Planner:
    """The plan of --layout, or else those of all layouts that divide the model and fit."""

    def __init__(
        self, args: Namespace, model: Model, placement: Placement, memory: DeviceMemory | None
    ) -> None:
        self._args, self.model, self._placement = args, model, placement
        given = args.device_memory and DeviceMemory(args.device_memory, "from --device-memory")
        self._memory: DeviceMemory | None = given or memory
        longest = model.max_sequence_length or _DEFAULT_SEQUENCE_LENGTH
        length = args.sequence_length or min(_DEFAULT_SEQUENCE_LENGTH, longest)
        self._step = Step(
            args.batch_size, length, 1, args.dtype, args.skew or 1.0, args.activation_checkpointing
        )
        if args.skew and not (model.experts and (not args.layout or args.layout.ep > 1)):
            raise BadInput("--skew is for a model with experts, in a layout with ep. Drop it")
        hosts = f"{counted(placement.host_count, 'host')} with {placement.ranks_per_host} each"
        self.heading = [summary.describe_model(model, self._step)]
        self.heading.append(f"# Planned for {counted(placement.ranks, 'rank')} on {hosts}")
        self._plans = [self._given_plan(args.layout)] if args.layout else self._fitting_plans()

    @property
    def distinct_calls(self) -> list[TracedCall]:
        return [*dict.fromkeys(call for plan in self._plans for call in plan.calls_of_all_stages)]

    def _given_plan(self, given: Layout) -> Plan:
        args, layout = self._args, given.on_ranks(self._placement.ranks)
        require_suitable(layout, self.model, self._placement.ranks, self._step.sequence_length)
        if layout != given:
            self.heading.append(f"# {given} takes {given.ranks} of them, so it gets dp={layout.dp}")
        count = args.micro_batches or (_MICRO_BATCHES_PER_STAGE * layout.pp if layout.pp > 1 else 1)
        if args.global_batch_size:
            count, rest = divmod(args.global_batch_size, layout.replicas * args.batch_size)
            if rest:
                raise BadInput(
                    f"{layout} takes {layout.replicas * args.batch_size} sequences at a time. Make "
                    "--global-batch-size a multiple of that"
                )
        return Plan(self.model, layout, replace(self._step, micro_batches=count))

    def _fitting_plans(self) -> list[Plan]:
        """Return the plans that fit. Those with fewer replicas take more micro-batches."""
        args, step, ranks = self._args, self._step, self._placement.ranks
        sequences = args.global_batch_size or ranks * args.batch_size * (args.micro_batches or 1)
        plans = []
        for layout in suitable_layouts(self.model, ranks, step.sequence_length):
            count, rest = divmod(sequences, layout.replicas * step.batch_size)
            if not rest:
                plans.append(Plan(self.model, layout, replace(step, micro_batches=count)))
        if not plans:
            raise BadInput(
                f"no layout divides {sequences} sequences into micro-batches of {step.batch_size}. "
                f"Make --global-batch-size a multiple of {ranks * step.batch_size}"
            )
        fitting = [plan for plan in plans if not self._memory or self._memory.holds(plan)]
        if not fitting:
            least = min(plans, key=lambda plan: plan.memory.total)
            checkpointing = "--activation-checkpointing, " * (not step.recomputes)
            raise BadInput(
                f"no layout fits in {self._memory}: {least.layout} needs least, with "
                f"{format_bytes(least.memory.total)} a rank. Try {checkpointing}a smaller "
                "--batch-size or --sequence-length, more --ranks, or the right --device-memory"
            )
        fit = f"{len(fitting)} fit in {self._memory}" if self._memory else _NO_MEMORY_LIMIT
        self.heading += [
            f"# Of {counted(len(plans), 'layout')} that divide the ranks and the model, {fit}",
            f"# A step is {sequences:,} sequences of {step.sequence_length:,} tokens, and a "
            f"micro-batch is {counted(step.batch_size, 'sequence')}",
        ]
        return fitting

    def conclude(self, timings: Timings, blank: ReplayRow) -> Conclusion:
        """Return what to print and to save. `blank` has the cells that all rows share."""
        conclusion, tflops, plans = Conclusion(), self._args.tflops, self._plans
        if timings.wrong:  # The speed of a backend that gives wrong results is meaningless.
            timings = replace(
                timings, of_call={}, missing=dict.fromkeys(self.distinct_calls, timings.wrong)
            )
        if timings.projection:
            blank = replace(blank, status="unchecked", note=f"projected from {timings.projection}")
            conclusion.lines.append(
                f"# PROJECTION: these times are estimated from {timings.projection}"
            )
        for plan in plans:
            plan.show_slowest_stage(timings)
        timed = [plan for plan in plans if plan.is_timed(timings) and timings.of_call]
        ranked, best = rank_plans(timed, timings, tflops) if timed else ([], [])
        others = sorted((p for p in plans if p not in timed), key=lambda plan: bytes_of(plan.calls))
        rows = [summary.plan_rows(plan, timings, blank, tflops) for plan in (*ranked, *others)]
        conclusion.rows = [row for own in rows for row in own]
        if self._args.layout:
            conclusion.lines += summary.plan_lines(
                plans[0], rows[0], timings, self._placement, tflops
            )
            conclusion.findings += self._memory_findings(plans[0])
        else:
            totals = [own[-1] for own in rows]
            table = summary.ranking_table([*ranked, *others], totals, timings, tflops)
            conclusion.lines += ["", *table, "", *self._verdict_lines(best, len(others), timings)]
        conclusion.findings += _timing_findings(timings)
        return conclusion

    def _memory_findings(self, plan: Plan) -> Iterator[Finding]:
        if not (memory := self._memory):
            return
        fits = "fits" if memory.holds(plan) else "does not fit"
        needed = format_bytes(plan.memory.total)
        yield Finding.against_limit(
            "memory",
            f"{plan.layout} needs about {needed} a rank, which {fits} in {memory}",
            value=plan.memory.total,
            limit=_USABLE_MEMORY * memory.size_bytes,
            unit="bytes",
            limit_is_maximum=True,
            on_miss="fail" if memory.is_the_trainings else "warn",
            remedy=None if memory.holds(plan) else "Leave out --layout to see those that fit",
            subject=str(plan.layout),
        )

    def _verdict_lines(self, best: list[Plan], untimed: int, timings: Timings) -> Iterator[str]:
        """Yield the lines below the table. `best` has the plans that may be the fastest."""
        if not best:
            yield "Nothing was timed, so no layout is chosen. They are in the order of their bytes."
            return
        what = "Fastest" if self._args.tflops else "Least communication"
        what += ", by projection" * bool(timings.projection)
        if untimed:
            yield f"No winner: {counted(untimed, 'layout')} could not be timed."
        elif len(best) == 1:
            yield f"{what}: {best[0].layout}"
        else:
            why = "the noise" + ", or depends on the overlap" * bool(self._args.tflops)
            yield f"No winner: the order of these {len(best)} layouts is within {why}."
            yield from (f"  {plan.layout}" for plan in best[:_MAX_CLOSE_NAMED])
            if len(best) > _MAX_CLOSE_NAMED:
                yield f"  and {len(best) - _MAX_CLOSE_NAMED} more"
        if not self._args.tflops:
            yield "# This leaves out compute and the bubble. Give --tflops to rank whole steps"
        sequences = best[0].tokens // self._step.sequence_length
        same = "" if self._args.global_batch_size else f" --global-batch-size {sequences}"
        without = ", in place of --micro-batches" * bool(self._args.micro_batches)
        yield f"# For one layout's calls in this step, add --layout {best[0].layout}{same}{without}"


_NO_MEMORY_LIMIT = "none is dropped for its memory, as there is no --device-memory"


def _timing_findings(timings: Timings) -> Iterator[Finding]:
    if timings.wrong:
        message = f"{timings.backend} gave a wrong result: {timings.wrong}"
        yield Finding("result", "fail", message, kind="WRONG", subject=timings.backend)
    elif timings.missing:
        for reason in [*dict.fromkeys(timings.missing.values())][:_MAX_CLOSE_NAMED]:
            yield Finding("coverage", "unknown", f"some calls have no time: {reason}")
    elif timings.of_call and not timings.projection:
        message = (
            f"{timings.backend} gave correct results in {counted(len(timings.of_call), 'call')}"
        )
        yield Finding("result", "pass", message, subject=timings.backend)
    else:
        what = "a projection is no measurement" if timings.projection else "nothing was measured"
        yield Finding("result", "unknown", what, tolerated=True)
