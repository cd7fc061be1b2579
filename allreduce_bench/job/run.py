"""What a `Job` is given on each rank."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from allreduce_bench.host.facts import describe_environment
from allreduce_bench.job.console import Console
from allreduce_bench.job.diagnosis import check_shadowed_nccl
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.recording import Recorder
from allreduce_bench.results.rows import Row, now
from allreduce_bench.units import counted
from allreduce_bench.world import World

_MAX_HOSTS_SHOWN = 4


@dataclass(eq=False)
class Run:
    """A rank's world and output in one launch. Only rank 0 prints, and has a `recorder`."""

    id: str
    world: World
    console: Console
    recorder: Recorder | None
    keeps_samples: bool = False
    findings: list[Finding] = field(default_factory=list)
    join_ms: float | None = None  # how long the slowest rank took to connect to the others
    planned_rows: int | None = None  # saved, so that an early end can be detected
    facts: dict[str, object] = field(default_factory=dict)  # saved as metadata with the first row
    _has_saved_metadata: bool = False

    def say(self, line: str = "") -> None:
        """Print a line on rank 0, and count that as progress for the watchdog."""
        if self.world.rank == 0:
            self.console.say(line)
            self.world.progress.heartbeat()

    def report(self, *findings: Finding) -> None:
        """Add findings to the job's verdict, without printing them."""
        self.findings += findings
        if self.recorder and findings:
            self.recorder.add_findings(findings)

    def warn(self, finding: Finding) -> None:
        """Report a finding, and print it as a warning."""
        self.report(finding)
        if self.world.rank == 0:
            self.console.warn(str(finding))

    def describe(self) -> str:
        """Return the ranks, hosts and MPI library as a phrase for a header line."""
        world = self.world
        names = [world.hosts[leader] for leader in world.leaders]
        if len(names) > _MAX_HOSTS_SHOWN:
            names[_MAX_HOSTS_SHOWN:] = ["..."]
        how = f", thread level {world.thread_level}" if world.thread_level else ""
        if world.launcher.transport == "torch":
            how = f" under {world.launcher.name}"
        return (
            f"{counted(world.size, 'rank')} on {counted(world.host_count, 'host')} "
            f"({', '.join(names)}), {world.facts[0].versions['mpi']}{how}"
        )

    def print_libraries(self) -> None:
        """Print the library versions of the usable backends, and warn of a shadowed NCCL."""
        driver = next(iter(self.world.facts[0].gpu_driver.values()), "unknown")
        for name, facts in self.world.libraries.items():
            shown = ", ".join(f"{key} {value}" for key, value in facts.items())
            self.say(f"# {name}: {shown}, driver {driver}")
        for warning in check_shadowed_nccl(self.world.libraries):
            self.warn(warning)

    def print_connection(self, backend: str, connection: Mapping[str, str]) -> None:
        """Print what a backend chose when it started, such as NCCL's transport."""
        if connection:
            self.say(f"# {backend}: {', '.join(' '.join(item) for item in connection.items())}")

    def record(self, *rows: Row) -> None:
        """Save rows on rank 0. The first call also saves the launch's metadata."""
        if not self.recorder:
            return
        if not self._has_saved_metadata:
            self._has_saved_metadata = True
            facts = self.facts | {"timestamp": now(), "thread_level": self.world.thread_level}
            facts["planned_rows"], facts["join_ms"] = self.planned_rows, self.join_ms
            facts["launcher"] = self.world.launcher.name
            facts["libraries"] = self.world.libraries
            self.recorder.add_environment(self.id, facts | describe_environment(self.world.facts))
        self.recorder.add_rows(rows)

    def add_facts(self, facts: Mapping[str, object]) -> None:
        """Add to the launch's metadata, which the next `record` saves anew."""
        self.facts |= facts
        self._has_saved_metadata = False

    def record_samples(self, case: str, seconds: Iterable[float], world: World) -> None:
        """Save the step times of every rank of `world`. All of them must call this."""
        if not self.keeps_samples:
            return
        gathered = world.gather((self.world.rank, np.fromiter(seconds, np.float64)))
        if self.recorder:
            for rank, times in gathered:
                self.recorder.add_samples(self.id, case, rank, times)
