"""Starting a job with srun, inside an allocation on a cluster that has no mpirun."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from allreduce_bench.job.launch_command import LaunchCommand, LauncherMessages, LostRank
from allreduce_bench.rendezvous.launchers import OUR_SRUN_MARK

_OWN_LINE = re.compile(r"(?:srun|slurmstepd[\w.-]*): ")
_ENDED = re.compile(r"srun: error: \S+: task (\d+): (?!Terminated)")


class _SrunMessages(LauncherMessages):
    def capture(self, line: str, is_stdout: bool) -> bool:
        is_its_own = not is_stdout and bool(_OWN_LINE.match(line))
        if is_its_own:
            self.lines.append(line)
        return is_its_own

    def lost_rank(self, ranks_by_pid: Mapping[int, int]) -> LostRank | None:
        first = next(filter(None, map(_ENDED.match, self.lines)), None)
        return first and LostRank(int(first[1]), None)


@dataclass(frozen=True)
class Srun(LaunchCommand):
    name = "srun"
    messages_type = _SrunMessages

    def command(self, ranks: int, program: Sequence[str], folder: Path) -> list[str]:
        slots = [host.name for host in self.hosts for _ in range(host.slots)]
        order = {host.name: index for index, host in enumerate(self.hosts)}
        places = sorted(islice(cycle(slots), ranks), key=order.__getitem__)
        listing = folder / "tasks"
        listing.write_text("".join(f"{name}\n" for name in places))
        layout = [f"--ntasks={ranks}", "--distribution=arbitrary", f"--nodelist={listing}"]
        # Each rank binds itself near its GPU, and NCCL needs to see all the GPUs of a node.
        sharing = ["--overcommit", "--cpu-bind=none", "--export=ALL", "--kill-on-bad-exit=1"]
        return ["srun", *layout, *sharing, *program]

    def environment(self) -> dict[str, str]:
        # These describe the whole job, and srun would take them as limits on this step.
        of_the_job = ("NNODES", "JOB_NUM_NODES", "NTASKS_PER_NODE", "GPUS_PER_TASK", "GPU_BIND")
        inherited = super().environment() | {OUR_SRUN_MARK: "1"}
        return {k: v for k, v in inherited.items() if k.removeprefix("SLURM_") not in of_the_job}
