"""The default command: measure collectives."""

import os
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence

from allreduce_bench.analysis.row_findings import busbw_findings, result_findings
from allreduce_bench.backends import registry
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.cases.split import requested_split
from allreduce_bench.cases.traffic import TrafficMatrix, read_traffic
from allreduce_bench.commands.nccl_tests import translate_nccl_tests_flags
from allreduce_bench.commands.workload import check_model, make_workload, read_model_tensors
from allreduce_bench.errors import BadInput
from allreduce_bench.job import Job, Run
from allreduce_bench.job.diagnosis import SOCKETS_REMEDY, setup_warning
from allreduce_bench.measure.availability import choose_backends
from allreduce_bench.measure.gpu_sizes import extend_to_fit_gpus
from allreduce_bench.measure.groups import Groups
from allreduce_bench.measure.runner import Measurement, Runner, started_backend
from allreduce_bench.measure.stepping import DEFAULT_BUDGET, TimingBudget
from allreduce_bench.results.console import CollectiveTable, collective_result_line, number
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.results.formulas import equivalent_gib_s
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.units import counted, format_time
from allreduce_bench.version import VERSION
from allreduce_bench.world import SharedRefusal, World, detect_launcher

# nccl-tests times one loop of calls. So do we, where one loop uses up the time for a case.
_LIKE_NCCL_TESTS = TimingBudget(min_warmup_steps=1, min_steps=1)


class Measure(Job):
    """Times and checks every case of the workload on each backend."""

    row_type = CollectiveRow

    def __init__(self, args: Namespace) -> None:
        args = self._args = translate_nccl_tests_flags(args)
        super().__init__(args)
        # A model's tensors are read later, by rank 0, so that only its host needs the files.
        self._workload = make_workload(args, lambda model: (model, []))
        self._model_notes: list[str] = []
        if args.model is not None and not detect_launcher():
            check_model(args.model)
        self._strictness = Strictness.STRICT if args.min_busbw else Strictness.LENIENT
        self._split = requested_split(args.split, os.environ)
        names = None if args.backend is None else registry.parse_backends(args.backend)
        if names and (args.algorithm or args.buffers) and not _has_algorithms(names):
            valid = " or ".join(name for name in registry.BACKENDS if _has_algorithms([name]))
            raise BadInput(
                f"--algorithm and --buffers apply to the {valid} backend. Add it to --backend"
            )
        if args.graph_launches or args.register:
            names = names or ["nccl"]
            if "nccl" not in names:
                raise BadInput(
                    "--graph and --register apply to the nccl backend. Add it to --backend"
                )
        if args.is_pasted and args.gpus:  # As with nccl-tests, a lack of GPUs is then an error.
            names = names or ["nccl"]
        self.uses_gpus = registry.may_use_gpus(names)
        self.needs_gpus = bool(names) or args.is_pasted
        self._requested = names  # the backends in --backend, or None for the defaults
        self.prefers_threads = registry.needs_threads(names)
        self.thread_level = registry.min_thread_level(names or [])
        if any(self._workload.computes) and "cpu" in (names or ["cpu"]):
            self.thread_level = "multiple" if self.thread_level == "multiple" else "serialized"

    def check_ranks(self, ranks: int) -> None:
        if self._split and not self._split.needs_hosts:
            self._split.groups([""] * ranks)  # This raises if the ranks cannot be split.
        if self._args.traffic and not (self._split or detect_launcher()):
            self._workload = make_workload(
                self._args, lambda model: (model, []), read_traffic(self._args.traffic, ranks)
            )

    def run(self, run: Run) -> None:
        world = run.world
        self._groups, found, matrix = Groups(world, self._split), ("", list[int]()), None
        if path := self._args.traffic:
            if len(sizes := set(world.allgather(self._groups.own.size))) > 1:
                raise SharedRefusal(
                    "one --traffic cannot fit groups of several sizes. Change --split"
                )
            matrix = world.run_on_rank_0(lambda: read_traffic(path, *sizes))
        if (model := self._args.model) is not None:
            world.progress.enter(f"the reading of {model}", slow=True)
            add_note = self._model_notes.append
            found = world.run_on_rank_0(lambda: read_model_tensors(model, add_note))
        if model is not None or matrix:
            self._workload = world.run_or_fail_all(
                lambda: make_workload(self._args, lambda _: found, matrix)
            )
        records = map(registry.backend_record, self._requested or registry.BACKENDS)
        world.progress.enter("the search for backends", slow=any(r.slow_to_start for r in records))
        if self._args.is_pasted and not (
            self._requested or registry.why_unavailable("nccl", world)
        ):
            self._requested = ["nccl"]
        names, left_out = choose_backends(
            self._requested, world, bool(self.launch_options.thread_level), self._strictness
        )
        for finding in left_out:
            run.warn(finding)
        self._cases = {name: self._list_cases(name, world) for name in names}
        run.planned_rows = len(self._groups) * sum(map(len, self._cases.values()))
        self._table = self._make_table(names)
        self._print_header(run, names)
        rows: list[CollectiveRow] = []
        for name in names:
            try:
                rows += self._measure_backend(run, name)
            except SharedRefusal as refusal:
                if self._requested:
                    raise
                self._report_missing(run, name, f"{name} was left out: {refusal}")
        if startups := {row.backend: row.startup_ms for row in rows if row.startup_ms}:
            joining = (
                f"joining the job took {format_time(1e3 * run.join_ms)}; " if run.join_ms else ""
            )
            each = ", ".join(f"{name} {format_time(1e3 * ms)}" for name, ms in startups.items())
            run.say(f"# {joining}start-up with the first call: {each}")
        for row in rows if self._workload.tensors else ():
            if line := collective_result_line(row):
                run.say(line)
        self._report_verdict(run, rows)

    def _report_missing(self, run: Run, what: str, message: str, remedy: str | None = None) -> None:
        """Warn that a backend could not be measured. With --min-busbw, that fails the run."""
        tolerated = self._strictness.tolerates(optional=False)
        run.warn(
            Finding("backend", "unknown", message, remedy=remedy, subject=what, tolerated=tolerated)
        )

    def _list_cases(self, backend: str, world: World) -> list[Case]:
        workload = self._workload
        if self._args.sizes is None and self._args.model is None and not self._args.traffic:
            workload = extend_to_fit_gpus(workload, backend, world)
        return workload.cases(self._groups.common_multiple, _has_algorithms([backend]))

    def _measure_backend(self, run: Run, name: str) -> list[CollectiveRow]:
        rows, groups, began, startup_ms = [], self._groups, time.monotonic(), None
        with started_backend(name, groups.own) as backend:
            start_seconds = max(run.world.allgather(time.monotonic() - began))
            if caveat := run.world.first_problem(backend.caveat):
                run.warn(setup_warning(name, f"in {name}, {caveat}"))
            run.print_connection(name, backend.connection)
            steps, parameters = (self._args.steps, self._args.warmup_steps), {"split": groups.split}
            budget = _LIKE_NCCL_TESTS if self._args.is_pasted else DEFAULT_BUDGET
            runner = Runner(name, backend, groups.own, run.id, *steps, parameters, budget)
            self._warn_of_sockets(run, runner)
            for measurement in self._measure_all(runner, self._cases[name]):
                if startup_ms is None and measurement.warmup and measurement.steps:
                    first_call = [*measurement.warmup.slowest, *measurement.steps.slowest][0]
                    startup_ms = 1e3 * (
                        start_seconds + first_call * measurement.case.calls_per_step
                    )
                measurement.row.join_ms, measurement.row.startup_ms = run.join_ms, startup_ms
                found = groups.rows(measurement.row)
                self._record_and_print(run, measurement, found)
                rows += found
        return rows

    def _warn_of_sockets(self, run: Run, runner: Runner) -> None:
        world = runner.world
        could_use_rdma = world.host_count > 1 and any(rank.rdma_ports for rank in world.facts)
        if could_use_rdma and "Socket" in runner.backend.connection.get("network", ""):
            message = f"{runner.name} uses sockets, although there are RDMA ports"
            run.warn(setup_warning("transport", message, SOCKETS_REMEDY))

    def _measure_all(self, runner: Runner, cases: list[Case]) -> Iterator[Measurement]:
        """Measure the cases in order. `tune` overrides this to stop early."""
        return runner.measure_all(cases)

    def _record_and_print(self, run: Run, own: Measurement, rows: list[CollectiveRow]) -> None:
        """Save and print one case: the `rows` of all groups, and the steps of this rank's `own`."""
        case, first = own.case, rows[0]
        run.record(*rows)
        if any(row.status == "ok" for row in rows):
            settings = filter(None, (first.backend, first.algorithm_requested, first.buffers))
            label = f"{' '.join(settings)} {case} ({case.size_bytes} B)"
            label += " in place" * (case.in_place and not self._args.in_place)
            run.record_samples(label, own.steps.own if own.steps else (), run.world)
        if own.warmup and own.steps and self._args.verbose:
            whose = "rank 0's group, " if self._groups.split else ""
            for title, steps in (("warmup step", own.warmup), ("step", own.steps)):
                for index, seconds in enumerate(steps.slowest, 1):
                    run.say(f"{whose}{title} {index}, {_describe_step(own.row, seconds * 1e6)}")
        for row in rows:
            run.say(self._table.line(row))

    def _make_table(self, backends: list[str]) -> CollectiveTable:
        workload = self._workload
        lists = {"collective": workload.collectives, "dtype": workload.dtypes, "op": workload.ops}
        varying = [name for name, values in lists.items() if len(values) > 1]
        if workload.is_like_nccl_tests:
            varying.append("place")
        if any(workload.computes):
            varying.append("compute")
        if self._groups.split:
            varying.insert(0, "group")
        algorithms = workload.algorithms if _has_algorithms(backends) else ()
        return CollectiveTable(backends, varying, algorithms)

    def _print_header(self, run: Run, backends: list[str]) -> None:
        """Print what will be measured, any caveats about it, and the table's headings."""
        workload, args = self._workload, self._args
        what, collectives = [",".join(workload.collectives)], workload.collectives
        moves_data = any(COLLECTIVES[name].moves_data for name in collectives)
        if moves_data:
            what.append(",".join(workload.dtypes))
        if any(COLLECTIVES[name].reduces for name in collectives):
            what.append(",".join(workload.ops))
        if moves_data and args.in_place:
            what.append("in place")
        elif moves_data:
            what.append("both placements" if args.is_pasted else "out of place")
        what.append(f"{args.timing.lower()} timing")
        if args.rotate or args.is_pasted:
            what.append(
                "rotating buffers" if args.rotate else "nccl-tests' rotation where possible"
            )
        if args.graph_launches:
            what.append("in a graph")
        if args.register:
            what.append(f"{workload.base.register} registration")
        if args.skew or args.traffic:
            traffic = workload.base.traffic
            if isinstance(traffic, TrafficMatrix):
                what.append(f"the matrix in {args.traffic.name} (traffic={traffic.digest})")
            else:
                what.append(f"skew {traffic.ratio:g}")
        if any(workload.computes):
            what.append("each call is started and then waited for")
        if workload.tensors:
            model = workload.base
            what.append(
                f"{model.workload}: {counted(model.tensors, 'tensor')}, fusion {model.fusion}"
            )
        run.say(f"# allreduce-bench {VERSION}: {run.describe()}")
        run.say(f"# {'; '.join(what)}; time is the median over steps of the slowest rank")
        for line in (*self._model_notes, *self._groups.lines()):
            run.say(f"# {line}")
        run.print_libraries()
        if args.check == 0:
            run.say("# -c 0 changes nothing: every step is checked, outside the timed region")
        if args.gpus and not any(registry.backend_record(name).count_gpus for name in backends):
            message = "-g asks for GPUs, but neither nccl nor torch-nccl is among the backends"
            remedy = "Name one in --backend, to run it or to learn why it cannot"
            self._report_missing(run, "GPUs", message, remedy)
        if "mpi" in backends and run.world.thread_level != "single" and not any(workload.computes):
            run.say(
                "# MPI takes locks at this thread level, which adds up to a microsecond or so to "
                "a call; to avoid it, add --backend mpi,cpu --thread-level single"
            )
        if run.world.size == 1:
            message = "one rank communicates nothing, so there are no rates"
            run.warn(setup_warning("ranks", message, "Use -np 2 or more"))
        run.say(self._table.header())

    def _report_verdict(self, run: Run, rows: list[CollectiveRow]) -> None:
        """Report the findings on wrong results and --min-busbw. Raise if nothing was measured."""
        if not any(row.status in ("ok", "wrong") for row in rows):
            by_backend = {row.backend: str(row.note) for row in rows}
            reason = "; ".join(dict.fromkeys(by_backend.values())) or "no backend could start"
            raise SharedRefusal(
                f"nothing could be measured: {reason}. Change the backend or the case"
            )
        run.report(*result_findings(rows, bool(self._requested)))
        if self._args.min_busbw:
            run.report(*busbw_findings(rows, self._args.min_busbw, bool(self._requested)))
        for finding in run.findings:
            if finding.check == "busbw" or (finding.check == "backend" and finding.fails):
                run.say(f"{finding.status.upper()}: {finding}")
        if wrong := sum(f.check == "result" and f.status == "fail" for f in run.findings):
            run.say(f"WRONG: {wrong} of {counted(len(rows), 'case')} gave a wrong result")


def _has_algorithms(backends: Sequence[str]) -> bool:
    """Return whether any of these backends takes --algorithm."""
    return any(registry.backend_record(name).has_algorithms for name in backends)


def _describe_step(row: CollectiveRow, time_us: float) -> str:
    took = f"took {format_time(time_us)}"
    if row.equivalent_gib_s is None or not row.size_bytes:
        return took
    rate = equivalent_gib_s(row.size_bytes, row.np, time_us)
    return f"{took}, equivalent data rate: {number(rate)} GiB/s"
