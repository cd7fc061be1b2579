"""The survey of links as a stage of `links` or `accept`: its flags, its rows and its findings."""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from allreduce_bench.analysis.links.disturbances import clock_time
from allreduce_bench.analysis.links.runs import link_rows, rail_facts
from allreduce_bench.analysis.links.verdict import LinkStandard
from allreduce_bench.host import network
from allreduce_bench.host.settings import keep_open_mpi_off_dead_ports
from allreduce_bench.job import Run
from allreduce_bench.job.topology import topology_of
from allreduce_bench.measure.links.rails import is_named
from allreduce_bench.measure.links.survey import LinkSurvey, SurveyOptions
from allreduce_bench.results.findings import Finding, Strictness


@dataclass(frozen=True)
class LinkStage:
    options: SurveyOptions
    topology_file: Path | None
    strictness: Strictness

    @classmethod
    def from_args(
        cls, args: Namespace, standard: LinkStandard, strictness: Strictness
    ) -> "LinkStage":
        standard = replace(standard, link_gb_s=args.link_rate, rails=args.rails or ())
        return cls(SurveyOptions(standard, pairs=args.pairs), args.topology, strictness)

    def with_options(self, backend: str | None, size_bytes: int | None = None) -> "LinkStage":
        return replace(self, options=replace(self.options, backend=backend, size_bytes=size_bytes))

    def pin_libraries(self) -> None:
        """Have MPI and Gloo use only the ports of --rails. Call this before either starts."""
        wanted = self.options.standard.rails
        interfaces = [name for name in network.interfaces() if name in wanted]
        rdma = [name for name in network.rdma_ports() if is_named(name, wanted)]
        if interfaces or rdma:
            os.environ["UCX_NET_DEVICES"] = ",".join(rdma or interfaces)
        if interfaces:
            os.environ.pop("OMPI_MCA_btl_tcp_if_exclude", None)  # Open MPI refuses to have both.
            listed = ",".join(interfaces)
            os.environ.update(OMPI_MCA_btl_tcp_if_include=listed, FI_TCP_IFACE=interfaces[0])
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interfaces[0])
        keep_open_mpi_off_dead_ports()

    def prepare(self, run: Run) -> LinkSurvey:
        """Read the topology and find the rails, which may refuse the flags. Collective."""
        world = run.world
        hosts = [world.hosts[leader] for leader in world.leaders]

        def warn(message: str) -> None:
            run.warn(Finding("topology", "warn", message))

        standard = self.options.standard
        if world.host_count > 1:
            topology = world.run_on_rank_0(lambda: topology_of(hosts, self.topology_file, warn))
            standard = replace(standard, topology=topology)
        return LinkSurvey(world, replace(self.options, standard=standard))

    def measure(self, run: Run, survey: LinkSurvey) -> list[Finding]:
        """Run the survey, and return its findings on rank 0. Its seed is the run's id."""
        findings = survey.measure(run.say, run.id, self.strictness)
        return list(map(with_clock_time, findings))


def with_clock_time(found: Finding) -> Finding:
    """Add the time to a line about packet loss, so that it can be found in a switch's log."""
    if found.kind != "LOSSY":
        return found
    return replace(found, detail=f"{found.detail.removesuffix(')')}, by {clock_time()})")


def record_links(run: Run, survey: LinkSurvey, findings: Sequence[Finding]) -> None:
    """Report a survey's findings, and then save its rows with what judging them again needs."""
    run.report(*findings)
    if fabric := survey.fabric:
        uplinks = [uplink.as_saved() for uplink in fabric.uplinks]
        facts = {**survey.standard.as_saved(), "uplinks": uplinks}
        run.add_facts(rail_facts(fabric.tables) | facts)
        run.record(*link_rows(fabric.tables, run.id, survey.size_bytes, survey.backend))
