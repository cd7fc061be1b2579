"""The default command: measure collectives."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from allreduce_bench.analysis.gates import busbw_findings, result_findings
from allreduce_bench.backends import registry
from allreduce_bench.backends.registry import require_backend
from allreduce_bench.cases.case import Case
from allreduce_bench.cli.main import COMMANDS
from allreduce_bench.cli.options import (
    Parser,
    add_launch_options,
    add_output_options,
    positive_number,
    whole_number,
)
from allreduce_bench.cli.workload import add_workload_options, workload_from
from allreduce_bench.errors import BadInput
from allreduce_bench.job import Job, Run, run_job
from allreduce_bench.measure.availability import missing_backend
from allreduce_bench.measure.runner import Measurement, Runner, running
from allreduce_bench.results.console import CollectiveTable, collective_result_line, number
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.rates import equivalent_gib_s
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import format_time
from allreduce_bench.version import VERSION
from allreduce_bench.world import SharedRefusal


class Measure(Job):
    command = ("allreduce_bench",)
    row_type = CollectiveRow

    @staticmethod
    def parser() -> Parser:
        others = "".join(f"\n  {name:17}{summary}" for name, (_, summary) in COMMANDS.items())
        parser = Parser(
            "allreduce-bench",
            "Measure and check collectives. The equivalent data rate is 4(np-1)*size/time.",
            f"other commands, each with its own --help:{others}",
        )
        add = parser.add_argument
        add(
            "--backend",
            "--method",
            metavar="LIST",
            help=f"{', '.join(registry.BACKENDS)}, or module:Class (default: mpi,cpu, and "
            "nccl and horovod where they can run)",
        )
        add(
            "--steps", type=whole_number(1), metavar="N", help="default: until the median is steady"
        )
        add("--warmup-steps", type=whole_number(0), metavar="N")
        add("--verbose", action="store_true", help="print every step")
        add(
            "--min-busbw",
            type=positive_number,
            metavar="GB/S",
            help="exit 1 unless each backend's best size reaches this bus bandwidth",
        )
        add_workload_options(parser)
        add_launch_options(parser)
        add_output_options(parser)
        return parser

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        self._args = args
        self._workload = workload_from(args)
        self._asked = None if args.backend is None else registry.parse_backends(args.backend)
        if self._asked and (args.algorithm or args.buffers) and not _has_algorithms(self._asked):
            takers = [name for name, record in registry.BACKENDS.items() if record.has_algorithms]
            raise BadInput(
                f"--algorithm and --buffers apply to the {' or '.join(takers)} backend. Add it to "
                "--backend"
            )
        self.needs_threads = registry.needs_threads(self._asked)

    def run(self, run: Run) -> None:
        world = run.world
        records = map(registry.record_of, self._asked or registry.BACKENDS)
        world.progress.enter("the search for backends", slow=any(r.slow_to_start for r in records))
        for name in self._asked or ():
            require_backend(name, world)
        names = self._asked or self._default_backends(run)
        run.planned_rows = sum(len(self._cases(name, run)) for name in names)
        self._table = self._make_table(names)
        self._print_header(run, names)
        rows: list[CollectiveRow] = []
        for name in names:
            try:
                rows += self._measure_backend(run, name)
            except SharedRefusal as refusal:
                if self._asked:
                    raise
                left_out = Finding(
                    "backend", "unknown", f"{name} was left out: {refusal}", None, name
                )
                self._report_missing(run, left_out)
        for row in rows if self._workload.tensors else ():
            if line := collective_result_line(row):
                run.say(line)
        self._judge(run, rows)

    def _default_backends(self, run: Run) -> list[str]:
        problems = registry.default_backends(run.world)
        for name, problem in problems.items():
            if problem and (finding := missing_backend(name, problem, run.world)):
                self._report_missing(run, finding)
        return [name for name, problem in problems.items() if not problem]

    def _report_missing(self, run: Run, finding: Finding) -> None:
        """A gate is on every backend that should have run."""
        run.warn(replace(finding, tolerated=not self._args.min_busbw))

    def _cases(self, backend: str, run: Run) -> list[Case]:
        return self._workload.cases(run.world.size, _has_algorithms([backend]))

    def _measure_backend(self, run: Run, name: str) -> list[CollectiveRow]:
        rows = []
        with running(name, run.world) as backend:
            steps = (self._args.steps, self._args.warmup_steps)
            runner = Runner(name, backend, run.world, run.id, *steps)
            for measurement in runner.measure_all(self._cases(name, run)):
                self._publish(run, measurement)
                rows.append(measurement.row)
        return rows

    def _publish(self, run: Run, measurement: Measurement) -> None:
        case, row = measurement.case, measurement.row
        run.record(row)
        if measurement.warmup and measurement.steps:
            settings = filter(None, (row.backend, row.algorithm_requested, row.buffers))
            label = f"{' '.join(settings)} {case} ({case.size_bytes} B)"
            run.record_samples(label, measurement.steps.own, run.world)
            if self._args.verbose:
                for title, steps in (
                    ("warmup step", measurement.warmup),
                    ("step", measurement.steps),
                ):
                    for index, seconds in enumerate(steps.slowest, 1):
                        run.say(f"{title} {index}, {_step_text(row, seconds * 1e6)}")
        run.say(self._table.line(row))

    def _make_table(self, backends: list[str]) -> CollectiveTable:
        workload = self._workload
        lists = {"collective": workload.collectives, "dtype": workload.dtypes, "op": workload.ops}
        varying = [name for name, values in lists.items() if len(values) > 1]
        algorithms = workload.algorithms if _has_algorithms(backends) else ()
        return CollectiveTable(backends, varying, algorithms)

    def _print_header(self, run: Run, backends: list[str]) -> None:
        workload, args = self._workload, self._args
        what = [",".join(workload.collectives), ",".join(workload.dtypes), ",".join(workload.ops)]
        what += ["in place" if args.in_place else "out of place", f"{args.timing.lower()} timing"]
        if workload.tensors:
            model = workload.base
            what.append(f"{model.workload}: {model.tensors} tensors, fusion {model.fusion}")
        run.say(f"# allreduce-bench {VERSION}: {run.describe()}")
        run.say(f"# {'; '.join(what)}; time is the median over steps of the slowest rank")
        if "mpi" in backends and run.world.thread_level != "single":
            run.say(
                "# MPI takes locks at this thread level, which adds up to a microsecond or so to "
                "a call; to avoid it use --thread-level single, without horovod"
            )
        if run.world.size == 1:
            message = "one rank communicates nothing, so there are no rates"
            run.warn(Finding("setup", "warn", message, "Use -np 2 or more", "ranks"))
        run.say(self._table.header())

    def _judge(self, run: Run, rows: list[CollectiveRow]) -> None:
        if not any(row.status in ("ok", "wrong") for row in rows):
            reason = rows[-1].note if rows else "no backend could start"
            raise SharedRefusal(
                f"nothing could be measured: {reason}. Change the backend or the case"
            )
        run.report(*result_findings(rows, bool(self._asked)))
        if self._args.min_busbw:
            run.report(*busbw_findings(rows, self._args.min_busbw, bool(self._asked)))
        for finding in run.findings:
            if finding.check == "busbw" or (finding.check == "backend" and finding.fails):
                run.say(f"{finding.status.upper()}: {finding}")
        if wrong := sum(f.check == "result" and f.status == "fail" for f in run.findings):
            run.say(f"WRONG: {wrong} of {len(rows)} cases gave a wrong result")


def _has_algorithms(backends: Sequence[str]) -> bool:
    return any(registry.record_of(name).has_algorithms for name in backends)


def _step_text(row: CollectiveRow, time_us: float) -> str:
    took = f"took {format_time(time_us)}"
    if row.equivalent_gib_s is None or not row.size_bytes:
        return took
    rate = equivalent_gib_s(row.size_bytes, row.np, time_us)
    return f"{took}, equivalent data rate: {number(rate)} GiB/s"


def main(argv: Sequence[str]) -> int:
    return run_job(Measure, argv)
