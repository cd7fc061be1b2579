"""The acceptance checks that run on the ranks, in their order."""

from allreduce_bench.accept.burn_in import burn_in
from allreduce_bench.accept.hardware import hardware_differences
from allreduce_bench.accept.hosts import HostSurvey
from allreduce_bench.analysis.links.share import link_share_finding
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE
from allreduce_bench.analysis.row_findings import result_findings
from allreduce_bench.backends.registry import backend_record
from allreduce_bench.cases.case import Case
from allreduce_bench.host.facts import port_speeds_gb_s
from allreduce_bench.job import Run
from allreduce_bench.job.diagnosis import diagnose
from allreduce_bench.measure.availability import choose_backends
from allreduce_bench.measure.gpu_sizes import LARGEST_GPU_BYTES, largest_allreduce
from allreduce_bench.measure.link_survey import LinkSurvey
from allreduce_bench.measure.runner import Runner, started_backend
from allreduce_bench.results.console import CollectiveTable, fold_hosts, link_rate
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.units import MIB, counted
from allreduce_bench.world.gpus import hosts_with_gpus

_PREFERRED_BACKENDS = ("nccl", "torch-nccl", "cpu", "torch-gloo")  # as for training, best first
_SWEEP_SIZES = [4 << shift for shift in range(0, 31, 2)] + [LARGEST_GPU_BYTES]
# The sweep's largest size. On several hosts it must also keep the slowest link busy for this long.
_ONE_HOST_BYTES, _MIN_LARGEST_BYTES, _MIN_BUSY_SECONDS = 64 * MIB, 4 * MIB, 0.05
_MAX_BYTES_IN_HOST_MEMORY = 256 * MIB


class AcceptanceChecks:
    """One rank's part in the checks. `link_gb_s` is the rate given with --link-rate, if any."""

    def __init__(self, run: Run, link_gb_s: float | None, burn_in_seconds: float | None) -> None:
        self._run, self._world, self._burn_in_seconds = run, run.world, burn_in_seconds
        self._hosts = [run.world.facts[leader] for leader in run.world.leaders]
        self._has_given_rate = bool(link_gb_s)
        self._speeds = {} if link_gb_s else port_speeds_gb_s(self._hosts)
        # What the fastest pairs should reach. A pair with a slower port is judged by that port.
        is_known_for_most = 2 * len(self._speeds) >= len(self._hosts)
        self._link_gb_s = link_gb_s or (max(self._speeds.values()) if is_known_for_most else None)
        self._rate_source = "--link-rate" if link_gb_s else "the interfaces"

    def run_all(self, requested_backend: str | None, is_quick: bool = False) -> None:
        run, world = self._run, self._world
        run.say(f"# accept: {run.describe()}")
        backend = self._choose_backend(requested_backend)
        self._compare_settings_and_hardware()
        device = self._check_each_host(backend, is_quick)
        if requested_backend and device == "cpu" and (idle := hosts_with_gpus(world)):
            message = f"the GPUs of {fold_hosts(idle)} are not tested with --backend {backend}"
            run.report(Finding("backend", "warn", message, remedy="Drop --backend", subject="GPUs"))
        if self._has_given_rate and world.host_count == 1:
            message = "one host has no links to compare with --link-rate"
            run.report(Finding("links", "unknown", message))
        if is_quick:
            return
        wanted = self._check_links(backend) if world.host_count > 1 else None
        self._sweep_and_burn_in(backend, self._choose_sizes(backend, wanted))

    def _slowest_link_gb_s(self) -> float | None:
        """Return the rate that limits an all-reduce over all hosts."""
        return self._link_gb_s and min([self._link_gb_s, *self._speeds.values()])

    def _choose_backend(self, requested: str | None) -> str:
        self._world.progress.enter("the search for backends", slow=True)
        wanted = [requested] if requested else None
        names, left_out = choose_backends(wanted, self._world, True, Strictness.STRICT)
        # Horovod runs on top of the other libraries, so its faults are not the cluster's.
        self._run.report(*(found for found in left_out if found.subject != "horovod"))
        self._run.print_libraries()
        return next((name for name in _PREFERRED_BACKENDS if name in names), names[0])

    def _compare_settings_and_hardware(self) -> None:
        run, world = self._run, self._world
        run.say("# Settings and hardware")
        if world.rank == 0:
            found = list(hardware_differences(self._hosts))
            if world.host_count > 1 and not found:
                found.append(Finding("hardware", "pass", "The hosts have the same hardware"))
            run.report(*diagnose(world.facts, False, world.thread_level), *found)

    def _check_each_host(self, backend: str, is_quick: bool) -> str | None:
        """Measure and judge each host alone, and return the device that the backend ran on."""
        run = self._run
        run.say(f"# Each host alone: its memory, and an all-reduce over {backend}")
        survey = HostSurvey(self._world, backend, run.id, is_quick)
        run.facts |= {"memory_gb_s": survey.memory_gb_s, "link_gb_s": self._slowest_link_gb_s()}
        run.facts["link_speeds_gb_s"] = self._speeds
        rows = [result.row for result in survey.results.values() if result.row]
        run.record(*rows)
        run.report(*survey.findings())
        return rows[0].device if rows else None

    def _check_links(self, backend: str) -> float:
        """Measure every pair of hosts, and return the bytes that it takes to fill the links."""
        run, world = self._run, self._world
        pairs = counted(world.host_count * (world.host_count - 1) // 2, "pair")
        run.say(f"# The links: {pairs} of hosts")
        carrier = None if backend == "cpu" else backend  # Between hosts, `cpu` sends through MPI.
        survey = LinkSurvey(world, None, carrier, DEFAULT_TOLERANCE, self._link_gb_s, self._speeds)
        findings = survey.measure(run.say, Strictness.STRICT)
        run.record(*survey.rows(run.id))
        run.report(*findings)
        rates = survey.matrix.gb_s[survey.matrix.gb_s > 0]
        known = (survey.verdict.healthy_gb_s, float(rates.min())) if rates.size else (0.0, 0.0)
        healthy, slowest = world.broadcast(known)
        if not self._link_gb_s:
            self._link_gb_s, self._rate_source = healthy, "the best pairs"
        return max(_MIN_LARGEST_BYTES, slowest * 1e9 * _MIN_BUSY_SECONDS, self._link_gb_s * 1e6)

    def _choose_sizes(self, backend: str, to_fill_links: float | None) -> list[int]:
        """Return the sweep's sizes: on one host all that fit, and on several until links fill."""
        if backend_record(backend).count_gpus:
            limit = largest_allreduce(backend, self._world, _ONE_HOST_BYTES, LARGEST_GPU_BYTES)
        else:
            limit = _MAX_BYTES_IN_HOST_MEMORY if to_fill_links else _ONE_HOST_BYTES
        sizes = [size for size in _SWEEP_SIZES if size <= limit]
        largest = next((size for size in sizes if size >= (to_fill_links or limit)), sizes[-1])
        return [size for size in sizes if size <= largest]

    def _sweep_and_burn_in(self, name: str, sizes: list[int]) -> None:
        run, world = self._run, self._world
        run.say(f"# A checked all-reduce on all {counted(world.size, 'rank')}")
        table, rows = CollectiveTable([name], (), ()), []
        cases = [Case().sized([size], world.size) for size in sizes]
        with started_backend(name, world) as backend:
            run.print_connection(name, backend.connection)
            run.say(table.header())
            runner = Runner(name, backend, world, run.id)
            for measurement in runner.measure_all(cases):
                rows.append(measurement.row)
                run.record(measurement.row)
                run.say(table.line(measurement.row))
            run.report(*result_findings(rows, True, Strictness.STRICT))
            if (link_gb_s := self._slowest_link_gb_s()) and world.host_count > 1:
                source = f"{link_rate(link_gb_s)}, from {self._rate_source}"
                run.report(link_share_finding(rows, link_gb_s, source))
            if (seconds := self._burn_in_seconds) and measurement.steps:
                run.say(f"# A burn-in of {seconds:g} s")
                burn_in(run, runner, cases[-1], measurement.steps, seconds)
