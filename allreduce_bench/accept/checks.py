"""The checks that run on the ranks, in their order."""

from dataclasses import dataclass

import numpy as np

from allreduce_bench.accept.burn_in import burn_in
from allreduce_bench.accept.hardware import differences, interface_gb_s
from allreduce_bench.accept.hosts import HostSurvey
from allreduce_bench.analysis.gates import result_findings
from allreduce_bench.analysis.links.share import link_share
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE
from allreduce_bench.cases.case import Case
from allreduce_bench.job import Run
from allreduce_bench.job.diagnosis import diagnose
from allreduce_bench.measure.availability import choose_backends
from allreduce_bench.measure.link_survey import USUAL_SIZE, LinkSurvey
from allreduce_bench.measure.runner import Runner, running
from allreduce_bench.results.console import CollectiveTable, number
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.units import MIB, counted, parse_bytes

# What training would use, best first.
_PREFERRED = ("nccl", "torch-nccl", "cpu", "torch-gloo")
_SIZES = [4 << shift for shift in range(0, 27, 2)]
_LEAST_LARGE_BYTES = 4 * MIB
_LARGE_SECONDS = 0.05
_ONE_HOST_BYTES = 64 * MIB


@dataclass(frozen=True)
class Request:
    backend: str | None
    link_gb_s: float | None
    burn_in_seconds: float | None


class Checks:
    def __init__(self, run: Run, request: Request) -> None:
        self._run, self._world, self._request = run, run.world, request
        self._hosts = [run.world.facts[leader] for leader in run.world.leaders]
        self._link_gb_s = request.link_gb_s or interface_gb_s(self._hosts)
        self._rate_source = "--link-rate" if request.link_gb_s else "the interfaces"

    def run_all(self) -> None:
        run, world = self._run, self._world
        run.say(f"# accept: {run.describe()}")
        backend = self._choose_backend()
        self._compare_hosts()
        self._survey_hosts(backend)
        if self._request.link_gb_s and world.host_count == 1:
            run.report(Finding("links", "unknown", "one host has no link to hold to --link-rate"))
        largest = self._survey_links(backend) if world.host_count > 1 else _ONE_HOST_BYTES
        self._sweep(backend, largest)

    def _choose_backend(self) -> str:
        asked = self._request.backend
        self._world.progress.enter("the search for backends", slow=True)
        names, left_out = choose_backends(
            [asked] if asked else None, self._world, True, Strictness.STRICT
        )
        # Horovod only sits on the others, so its faults are not the cluster's.
        self._run.report(*(found for found in left_out if found.subject != "horovod"))
        self._run.describe_libraries()
        return next((name for name in _PREFERRED if name in names), names[0])

    def _compare_hosts(self) -> None:
        self._run.say("# Settings and hardware")
        world = self._world
        if world.rank == 0:
            found = [*diagnose(world.facts, False, world.thread_level), *differences(self._hosts)]
            if world.host_count > 1 and all(finding.check != "hardware" for finding in found):
                found.append(Finding("hardware", "pass", "The hosts have the same hardware"))
            self._run.report(*found)

    def _survey_hosts(self, backend: str) -> None:
        run = self._run
        run.say(f"# Each host alone: its memory, and an all-reduce over {backend}")
        survey = HostSurvey(self._world, backend, run.id)
        run.facts |= {"memory_gb_s": survey.memory_gb_s, "link_gb_s": self._link_gb_s}
        run.record(*(reading.row for reading in survey.readings.values() if reading.row))
        run.report(*survey.findings())

    def _survey_links(self, backend: str) -> int:
        """Returns the size that keeps the slowest link busy for long enough to time."""
        run, world = self._run, self._world
        pairs = counted(world.host_count * (world.host_count - 1) // 2, "pair")
        run.say(f"# The links: {pairs} of hosts")
        path = None if backend == "cpu" else backend  # which sends through MPI
        survey = LinkSurvey(
            world, parse_bytes(USUAL_SIZE), path, DEFAULT_TOLERANCE, self._link_gb_s
        )
        findings = survey.measure(run.say, Strictness.STRICT)
        run.record(*survey.rows(run.id))
        run.report(*findings)
        rates = survey.matrix.gb_s[survey.matrix.gb_s > 0]
        known = (survey.verdict.healthy_gb_s, float(np.min(rates))) if rates.size else (0.0, 0.0)
        healthy, slowest = world.broadcast(known)
        if not self._link_gb_s:
            self._link_gb_s, self._rate_source = healthy, "the best pairs"
        wanted = max(_LEAST_LARGE_BYTES, slowest * 1e9 * _LARGE_SECONDS, self._link_gb_s * 1e6)
        return next((size for size in _SIZES if size >= wanted), _SIZES[-1])

    def _sweep(self, name: str, largest: int) -> None:
        run, world = self._run, self._world
        run.say(f"# A checked all-reduce on all {counted(world.size, 'rank')}")
        table, rows = CollectiveTable([name], (), ()), []
        cases = [Case().sized([size], world.size) for size in _SIZES if size <= largest]
        run.say(table.header())
        with running(name, world) as backend:
            runner = Runner(name, backend, world, run.id)
            for measurement in runner.measure_all(cases):
                rows.append(measurement.row)
                run.record(measurement.row)
                run.say(table.line(measurement.row))
            run.report(*result_findings(rows, True, Strictness.STRICT))
            if self._link_gb_s and world.host_count > 1:
                source = f"{number(self._link_gb_s)} GB/s, from {self._rate_source}"
                run.report(link_share(rows, self._link_gb_s, source))
            if (seconds := self._request.burn_in_seconds) and (time_us := rows[-1].time_us):
                run.say(f"# A burn-in of {seconds:g} s")
                burn_in(run, runner, cases[-1], time_us / 1e6, seconds)
