"""What the ranks run for `tune`: a short benchmark, and the check of legal calls."""

import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from allreduce_bench.backends.registry import why_unavailable
from allreduce_bench.cases.case import Case
from allreduce_bench.commands.benchmark import Measure
from allreduce_bench.errors import BadInput
from allreduce_bench.job import Job, Run
from allreduce_bench.measure.runner import Measurement, Runner
from allreduce_bench.measure.stepping import TimingBudget
from allreduce_bench.world import SharedRefusal
from allreduce_bench.world.gpus import hosts_with_gpus

# Launches differ more than steps do, so the time is better spent on more launches.
_FEW_STEPS = TimingBudget(min_warmup_steps=1, min_steps=3, max_seconds=0.05)
# A trial stops once it is this many times slower than the times to beat, at so many sizes in a row.
_TOO_SLOW_FACTOR, _MAX_TOO_SLOW_SIZES = 1.5, 2
_LONG_CALL_US = 10_000  # Shorter calls never count: they cost little, and larger ones may win.


class TrialJob(Measure):
    """The benchmark, with few steps for each size. It stops early if it is far too slow."""

    command = ("allreduce_bench", "tune-probe")

    def run(self, run: Run) -> None:
        world = run.world
        if not self._requested:
            world.progress.enter("the search for backends", slow=True)
            names = ("nccl", "torch-nccl", "mpi") if hosts_with_gpus(world) else ("mpi",)
            usable = (name for name in names if not why_unavailable(name, world))
            if not (name := next(usable, None)):
                raise SharedRefusal(
                    "there is neither MPI nor NCCL here, and Gloo has no algorithms to choose "
                    "from. Try its variables with --vary, or --backend cpu in its place"
                )
            self._requested = [name]
        super().run(run)

    def _measure_all(self, runner: Runner, cases: list[Case]) -> Iterator[Measurement]:
        to_beat, slow_sizes = dict(self._args.to_beat), 0
        for measurement in replace(runner, budget=_FEW_STEPS).measure_all(cases):
            yield measurement
            row = measurement.row
            bar = max(_TOO_SLOW_FACTOR * to_beat.get(row.size_bytes, math.inf), _LONG_CALL_US)
            slow_sizes = slow_sizes + 1 if (row.time_us or 0) > bar else 0
            if slow_sizes == _MAX_TOO_SLOW_SIZES or row.status == "wrong":
                return


class ConformanceJob(Job):
    """The job that makes the calls of conformance.py for one collective."""

    command = ("allreduce_bench", "tune-check")
    warns_at_start = False

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        self._collective, self._builtin_ops_only = args.collective, args.builtin_ops_only

    def run(self, run: Run) -> None:
        from allreduce_bench.tune.conformance import wrong_calls

        run.world.progress.enter(f"the check of legal calls of {self._collective}", slow=True)
        comm = run.world.require_mpi("the check of legal calls")
        for call in wrong_calls(comm, self._collective, self._builtin_ops_only):
            # This ends the job from one rank, as the others may never return from the call.
            raise BadInput(f"the result is wrong for {call}")
