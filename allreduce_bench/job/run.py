"""One launch, as a rank sees it."""

from collections.abc import Iterable

import numpy as np

from allreduce_bench.host.facts import describe_environment
from allreduce_bench.job.console import Console
from allreduce_bench.job.diagnosis import shadowed_nccl
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.recording import Recorder
from allreduce_bench.results.rows import Row, now
from allreduce_bench.units import counted
from allreduce_bench.world import World

_HOSTS_SHOWN = 4


class Run:
    """Only rank 0's output is shown or saved, so only it has a recorder."""

    def __init__(
        self,
        run_id: str,
        world: World,
        console: Console,
        recorder: Recorder | None,
        keeps_samples: bool = False,
    ) -> None:
        self.id = run_id
        self.world = world
        self.console = console
        self.findings: list[Finding] = []
        self.planned_rows: int | None = None  # saved, so that a launch cut short can be told
        self.facts: dict[str, object] = {}  # for the metadata, which is saved with the first row
        self.recorder = recorder
        self._keeps_samples = keeps_samples
        self._has_recorded = False

    def say(self, line: str = "") -> None:
        if self.world.rank == 0:
            self.console.say(line)
            self.world.progress.beat()

    def report(self, *findings: Finding) -> None:
        self.findings += findings
        if self.recorder and findings:
            self.recorder.add_findings(findings)

    def warn(self, finding: Finding) -> None:
        """Report a finding, and show it as a warning."""
        self.report(finding)
        if self.world.rank == 0:
            self.console.warn(str(finding))

    def describe(self) -> str:
        world = self.world
        names = [world.hosts[leader] for leader in world.leaders]
        if len(names) > _HOSTS_SHOWN:
            names[_HOSTS_SHOWN:] = ["..."]
        how = f", thread level {world.thread_level}" if world.thread_level else ""
        if world.launcher.transport == "torch":
            how = f" under {world.launcher.name}"
        return (
            f"{counted(world.size, 'rank')} on {counted(world.host_count, 'host')} "
            f"({', '.join(names)}), {world.facts[0].versions['mpi']}{how}"
        )

    def describe_libraries(self) -> None:
        """Of the backends that have been found able to run."""
        driver = self.world.facts[0].versions.get("nvidia-driver", "unknown")
        for name, facts in self.world.libraries.items():
            shown = ", ".join(f"{key} {value}" for key, value in facts.items())
            self.say(f"# {name}: {shown}, driver {driver}")
        for warning in shadowed_nccl(self.world.libraries):
            self.warn(warning)

    def record(self, *rows: Row) -> None:
        if not self.recorder:
            return
        if not self._has_recorded:
            self._has_recorded = True
            facts = self.facts | {"timestamp": now(), "thread_level": self.world.thread_level}
            facts["planned_rows"] = self.planned_rows
            facts["launcher"] = self.world.launcher.name
            facts["libraries"] = self.world.libraries
            self.recorder.add_environment(self.id, facts | describe_environment(self.world.facts))
        self.recorder.add_rows(rows)

    def record_samples(self, case: str, seconds: Iterable[float], world: World) -> None:
        """Save the step times of every rank of `world`. Collective."""
        if not self._keeps_samples:
            return
        gathered = world.gather((self.world.rank, np.fromiter(seconds, np.float64)))
        if self.recorder:
            for rank, times in gathered:
                self.recorder.add_samples(self.id, case, rank, times)
