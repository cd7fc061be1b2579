"""The acceptance checks that run on the ranks, in their order."""

from allreduce_bench.accept.burn_in import burn_in
from allreduce_bench.accept.hardware import hardware_differences, median_port_gb_s
from allreduce_bench.accept.hosts import HostSurvey
from allreduce_bench.analysis.links.share import link_share_finding
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE
from allreduce_bench.analysis.row_findings import result_findings
from allreduce_bench.cases.case import Case
from allreduce_bench.job import Run
from allreduce_bench.job.diagnosis import diagnose
from allreduce_bench.measure.availability import choose_backends
from allreduce_bench.measure.link_survey import DEFAULT_LINK_SIZE, LinkSurvey
from allreduce_bench.measure.runner import Runner, started_backend
from allreduce_bench.results.console import CollectiveTable, number
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.units import MIB, counted, parse_bytes

_PREFERRED_BACKENDS = ("nccl", "torch-nccl", "cpu", "torch-gloo")  # as for training, best first
_LINK_BYTES = parse_bytes(DEFAULT_LINK_SIZE)
_SWEEP_SIZES = [4 << shift for shift in range(0, 27, 2)]
# The sweep's largest size. On several hosts it must also keep the slowest link busy for this long.
_ONE_HOST_BYTES, _MIN_LARGEST_BYTES, _MIN_BUSY_SECONDS = 64 * MIB, 4 * MIB, 0.05


class AcceptanceChecks:
    """One rank's part in the checks. `link_gb_s` is the rate given with --link-rate, if any."""

    def __init__(self, run: Run, link_gb_s: float | None, burn_in_seconds: float | None) -> None:
        self._run, self._world, self._burn_in_seconds = run, run.world, burn_in_seconds
        self._hosts = [run.world.facts[leader] for leader in run.world.leaders]
        self._has_given_rate = bool(link_gb_s)
        self._link_gb_s = link_gb_s or median_port_gb_s(self._hosts)
        self._rate_source = "--link-rate" if link_gb_s else "the interfaces"

    def run_all(self, requested_backend: str | None) -> None:
        run, world = self._run, self._world
        run.say(f"# accept: {run.describe()}")
        backend = self._choose_backend(requested_backend)
        self._compare_settings_and_hardware()
        self._check_each_host(backend)
        if self._has_given_rate and world.host_count == 1:
            message = "one host has no links to compare with --link-rate"
            run.report(Finding("links", "unknown", message))
        largest = self._check_links(backend) if world.host_count > 1 else _ONE_HOST_BYTES
        self._sweep_and_burn_in(backend, largest)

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

    def _check_each_host(self, backend: str) -> None:
        run = self._run
        run.say(f"# Each host alone: its memory, and an all-reduce over {backend}")
        survey = HostSurvey(self._world, backend, run.id)
        run.facts |= {"memory_gb_s": survey.memory_gb_s, "link_gb_s": self._link_gb_s}
        run.record(*(result.row for result in survey.results.values() if result.row))
        run.report(*survey.findings())

    def _check_links(self, backend: str) -> int:
        """Measure every pair of hosts, and return the size up to which the sweep should go."""
        run, world = self._run, self._world
        pairs = counted(world.host_count * (world.host_count - 1) // 2, "pair")
        run.say(f"# The links: {pairs} of hosts")
        carrier = None if backend == "cpu" else backend  # Between hosts, `cpu` sends through MPI.
        survey = LinkSurvey(world, _LINK_BYTES, carrier, DEFAULT_TOLERANCE, self._link_gb_s)
        findings = survey.measure(run.say, Strictness.STRICT)
        run.record(*survey.rows(run.id))
        run.report(*findings)
        rates = survey.matrix.gb_s[survey.matrix.gb_s > 0]
        known = (survey.verdict.healthy_gb_s, float(rates.min())) if rates.size else (0.0, 0.0)
        healthy, slowest = world.broadcast(known)
        if not self._link_gb_s:
            self._link_gb_s, self._rate_source = healthy, "the best pairs"
        wanted = max(_MIN_LARGEST_BYTES, slowest * 1e9 * _MIN_BUSY_SECONDS, self._link_gb_s * 1e6)
        return next((size for size in _SWEEP_SIZES if size >= wanted), _SWEEP_SIZES[-1])

    def _sweep_and_burn_in(self, name: str, largest_size: int) -> None:
        run, world = self._run, self._world
        run.say(f"# A checked all-reduce on all {counted(world.size, 'rank')}")
        table, rows = CollectiveTable([name], (), ()), []
        cases = [Case().sized([size], world.size) for size in _SWEEP_SIZES if size <= largest_size]
        run.say(table.header())
        with started_backend(name, world) as backend:
            runner = Runner(name, backend, world, run.id)
            for measurement in runner.measure_all(cases):
                rows.append(measurement.row)
                run.record(measurement.row)
                run.say(table.line(measurement.row))
            run.report(*result_findings(rows, True, Strictness.STRICT))
            if self._link_gb_s and world.host_count > 1:
                source = f"{number(self._link_gb_s)} GB/s, from {self._rate_source}"
                run.report(link_share_finding(rows, self._link_gb_s, source))
            if (seconds := self._burn_in_seconds) and (time_us := rows[-1].time_us):
                run.say(f"# A burn-in of {seconds:g} s")
                burn_in(run, runner, cases[-1], time_us / 1e6, seconds)
