"""The acceptance checks that run on the ranks, in their order."""

import math
import time
from collections.abc import Sequence
from statistics import median

from allreduce_bench.accept.burn_in import burn_in
from allreduce_bench.accept.hardware import hardware_differences
from allreduce_bench.accept.hosts import HostSurvey
from allreduce_bench.accept.sweep_rails import SweepRails
from allreduce_bench.accept.wrong_hosts import find_wrong_hosts
from allreduce_bench.analysis.row_findings import result_findings
from allreduce_bench.backends.registry import backend_record
from allreduce_bench.cases.case import Case
from allreduce_bench.commands.link_stage import LinkStage, record_links
from allreduce_bench.host.counters import sent_bytes
from allreduce_bench.job import Run
from allreduce_bench.job.diagnosis import diagnose
from allreduce_bench.measure.availability import choose_backends
from allreduce_bench.measure.gpu_sizes import LARGEST_GPU_BYTES, largest_allreduce
from allreduce_bench.measure.links.survey import LinkSurvey
from allreduce_bench.measure.runner import Measurement, Runner, started_backend
from allreduce_bench.measure.watch import HostWatch
from allreduce_bench.results.console import CollectiveTable, fold_hosts
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.units import MIB, counted, format_bytes
from allreduce_bench.world.gpus import hosts_with_gpus

_PREFERRED_BACKENDS = ("nccl", "torch-nccl", "cpu", "torch-gloo")  # as for training, best first
_SWEEP_SIZES = [4 << shift for shift in range(0, 31, 2)] + [LARGEST_GPU_BYTES]
# The sweep's largest size. On several hosts it must also keep the slowest link busy for this long.
_ONE_HOST_BYTES, _MIN_LARGEST_BYTES, _MIN_BUSY_SECONDS = 64 * MIB, 4 * MIB, 0.05
_MAX_BYTES_IN_HOST_MEMORY = 256 * MIB
_MAX_SECONDS_FOR_A_GROUP = 60.0


class AcceptanceChecks:
    """One rank's part in the checks. The constructor chooses the backend, and is collective."""

    def __init__(self, run: Run, links: LinkStage, requested_backend: str | None) -> None:
        self._run, self._world, self._requested = run, run.world, requested_backend
        run.say(f"# accept: {run.describe()}")
        self._backend = self._choose_backend()
        self._is_on_gpus = bool(backend_record(self._backend).count_gpus)
        # Between hosts, `cpu` sends through MPI or Gloo.
        self._links = links.with_options(None if self._backend == "cpu" else self._backend)
        self._watch = HostWatch(self._world, self._is_on_gpus, run.console.warn)
        self._host_gb_s = math.inf  # of the all-reduce inside one host
        self._rails: SweepRails | None = None  # on rank 0
        self._wrong_hosts: set[str] = set()

    def run_all(self, burn_in_seconds: float | None, is_quick: bool) -> None:
        run, world, standard = self._run, self._world, self._links.options.standard
        has_links = world.host_count > 1
        survey = self._links.prepare(run) if has_links or standard.rails else None
        self._compare_settings_and_hardware()
        self._check_each_host(is_quick)
        if standard.link_gb_s and not has_links:
            message = "one host has no links to compare with --link-rate"
            run.report(Finding("links", "unknown", message))
        if not is_quick:
            largest = self._sweep(self._choose_sizes(self._check_links(survey) if survey else None))
            if burn_in_seconds and largest.steps:
                self._burn_in(largest, burn_in_seconds)
        self._watch.stop()

    def _choose_backend(self) -> str:
        self._world.progress.enter("the search for backends", slow=True)
        wanted = [self._requested] if self._requested else None
        names, left_out = choose_backends(wanted, self._world, True, Strictness.STRICT)
        # Horovod runs on top of the other libraries, so its faults are not the cluster's.
        self._run.report(*(found for found in left_out if found.subject != "horovod"))
        self._run.print_libraries()
        return next((name for name in _PREFERRED_BACKENDS if name in names), names[0])

    def _compare_settings_and_hardware(self) -> None:
        run, world = self._run, self._world
        run.say("# Settings and hardware")
        if world.rank == 0:
            found = list(hardware_differences([world.facts[leader] for leader in world.leaders]))
            if world.host_count > 1 and not found:
                found.append(Finding("hardware", "pass", "The hosts have the same hardware"))
            run.report(*diagnose(world.facts, False, world.thread_level), *found)

    def _check_each_host(self, is_quick: bool) -> None:
        run, backend = self._run, self._backend
        run.say(f"# Each host alone: its memory, and an all-reduce over {backend}")
        survey = HostSurvey(self._world, backend, run.id, is_quick)
        run.add_facts({"memory_gb_s": survey.memory_gb_s})
        rows = [result.row for result in survey.results.values() if result.row]
        run.record(*rows)
        run.report(*self._watch.review("the check of each host", survey.findings()))
        self._wrong_hosts = {one.host for one in survey.results.values() if one.is_wrong}
        self._host_gb_s = median([row.busbw_gb_s for row in rows if row.busbw_gb_s] or [math.inf])
        is_on_cpus = bool(rows) and rows[0].device == "cpu"
        if self._requested and is_on_cpus and (idle := hosts_with_gpus(self._world)):
            message = f"the GPUs of {fold_hosts(idle)} are not tested with --backend {backend}"
            run.report(Finding("backend", "warn", message, remedy="Drop --backend", subject="GPUs"))

    def _check_links(self, survey: LinkSurvey) -> float:
        """Measure the pairs of hosts, and return the bytes that it takes to fill the links."""
        run = self._run
        run.say(f"# The links: {survey.describe()}")
        findings = self._links.measure(run, survey)
        findings = self._watch.review("the check of the links", findings, survey.fabric)
        findings = self._narrow_down(findings, survey.size_bytes)
        to_fill: float = _MIN_LARGEST_BYTES
        has_rate_flag = bool(self._links.options.standard.link_gb_s)
        if survey.fabric and (rails := SweepRails(survey.fabric.verdict(), has_rate_flag)):
            self._rails = rails
            run.add_facts({"link_gb_s": rails.rail_gb_s})
            to_fill = max(
                to_fill, rails.slowest_gb_s * 1e9 * _MIN_BUSY_SECONDS, rails.most_gb_s * 1e6
            )
        record_links(run, survey, findings)
        return self._world.broadcast(to_fill)

    def _choose_sizes(self, to_fill_links: float | None) -> list[int]:
        """Return the sweep's sizes: on one host all that fit, and on several until links fill."""
        if self._is_on_gpus:
            limit = largest_allreduce(
                self._backend, self._world, _ONE_HOST_BYTES, LARGEST_GPU_BYTES
            )
        else:
            limit = _MAX_BYTES_IN_HOST_MEMORY if to_fill_links else _ONE_HOST_BYTES
        sizes = [size for size in _SWEEP_SIZES if size <= limit]
        largest = next((size for size in sizes if size >= (to_fill_links or limit)), sizes[-1])
        return [size for size in sizes if size <= largest]

    def _sweep(self, sizes: list[int]) -> Measurement:
        """Measure and judge each size on all ranks, and return the measurement of the largest."""
        run, world, name = self._run, self._world, self._backend
        run.say(f"# A checked all-reduce on all {counted(world.size, 'rank')}")
        table, rows, before = CollectiveTable([name], (), ()), [], sent_bytes()
        with started_backend(name, world) as backend:
            run.print_connection(name, backend.connection)
            run.say(table.header())
            cases = [Case().sized([size], world.size) for size in sizes]
            for measurement in Runner(name, backend, world, run.id).measure_all(cases):
                rows.append(measurement.row)
                run.record(measurement.row)
                run.say(table.line(measurement.row))
        findings = list(result_findings(rows, True, Strictness.STRICT))
        if self._rails:
            sent = {port: count - before.get(port, count) for port, count in sent_bytes().items()}
            findings += self._rails.findings(rows, sent, self._host_gb_s)
        elif world.host_count > 1:
            findings.append(Finding("sweep", "unknown", "no link has a rate to judge the sweep by"))
        wrong_bytes = max((r.size_bytes or 0 for r in rows if r.status == "wrong"), default=0)
        run.report(*self._narrow_down(self._watch.review("the sweep", findings), wrong_bytes))
        return measurement

    def _burn_in(self, largest: Measurement, seconds: float) -> None:
        run, world, name = self._run, self._world, self._backend
        run.say(f"# A burn-in of {seconds:g} s")
        assert largest.steps
        with started_backend(name, world) as backend:
            runner, began = Runner(name, backend, world, run.id), time.monotonic()
            findings = burn_in(run, runner, largest.case, largest.steps, seconds)
        # A fault that took long to show gets longer to show again.
        patience = min(_MAX_SECONDS_FOR_A_GROUP, 3 * (time.monotonic() - began))
        findings = self._watch.review("the burn-in", findings)
        run.report(*self._narrow_down(findings, largest.case.size_bytes, patience))

    def _narrow_down(
        self, findings: Sequence[Finding], size_bytes: int, seconds: float = 0.0
    ) -> list[Finding]:
        """If a stage had wrong results, return its findings with the host that caused them."""
        run, world = self._run, self._world
        wrong = [one for one in findings if one.status == "fail" and _is_of_a_wrong_result(one)]
        if not world.broadcast(bool(wrong)) or world.host_count < 3:
            return list(findings)
        run.say("# Running groups of hosts, to find the one that makes the result wrong")
        culprits = find_wrong_hosts(world, self._backend, size_bytes, seconds)
        if not culprits:
            message = (
                "no group of hosts showed which one makes the result wrong, so none is drained"
            )
            return [*findings, Finding("drain", "warn", message)]
        what = f"an all-reduce of {format_bytes(size_bytes)} is wrong with it, and right without it"
        named = [
            Finding("result", "fail", f"{host} ({what})", kind="WRONG", hosts=(host,), drains=True)
            for host in culprits
            if host not in self._wrong_hosts
        ]
        self._wrong_hosts.update(culprits)

        def is_explained(found: Finding) -> bool:
            is_a_symptom = (
                found in wrong
                or found.kind == "NOT MEASURED"
                or (found.check, found.status) == ("sweep", "unknown")
            )
            return is_a_symptom and not set(culprits).isdisjoint(found.hosts or culprits)

        return [*named, *(found for found in findings if not is_explained(found))]


def _is_of_a_wrong_result(found: Finding) -> bool:
    return found.check == "result" or found.kind == "WRONG"
