"""Starting a job with torchrun, on a machine that has no mpirun."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from allreduce_bench.job.launch_command import LaunchCommand, LostRank, Reports

_LOG_LINE = re.compile(r"[IWE]\d{4} [\d:.]+ \d+ \S*torch/")
_FAILED = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")


class _LogReports(Reports):
    def take(self, line: str, is_stdout: bool) -> bool:
        # Once it has seen a rank fail, the rest is its traceback and its table.
        is_its_own = not is_stdout and bool(_LOG_LINE.match(line) or self._failure())
        if is_its_own:
            self.lines.append(line)
        return is_its_own

    def lost_rank(self, ranks_by_pid: Mapping[int, int]) -> LostRank | None:
        if not (failed := self._failure()):
            return None
        return LostRank(int(failed[2]), failed[1][1:] if failed[1].startswith("-") else None)

    def _failure(self) -> re.Match[str] | None:
        return next(filter(None, map(_FAILED.search, self.lines)), None)


@dataclass(frozen=True)
class Torchrun(LaunchCommand):
    name = "torchrun"
    reports = _LogReports

    threads: int = 1  # the most for a rank

    def command(self, ranks: int, program: Sequence[str], folder: Path) -> list[str]:
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        here = ["--standalone", "--local-addr=127.0.0.1", f"--log-dir={folder}"]
        # Without the `--`, torchrun reads flags such as --np as the start of one of its own.
        return [*torchrun, *here, "--no-python", "--", *program]

    def environment(self) -> dict[str, str]:
        # Left unset, torchrun makes it 1, and prints a banner.
        return {"OMP_NUM_THREADS": str(self.threads)} | super().environment()
