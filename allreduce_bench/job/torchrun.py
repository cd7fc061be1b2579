"""Starting a job with torchrun, on a machine that has no mpirun."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from allreduce_bench.job.launch_command import LaunchCommand, LauncherMessages, LostRank

_LOG_LINE = re.compile(r"[IWE]\d{4} [\d:.]+ \d+ \S*torch/")
_FAILED = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")


class _TorchrunMessages(LauncherMessages):
    def capture(self, line: str, is_stdout: bool) -> bool:
        # After a rank has failed, the rest of stderr is torchrun's traceback and summary.
        is_its_own = not is_stdout and bool(_LOG_LINE.match(line) or self._find_failure())
        if is_its_own:
            self.lines.append(line)
        return is_its_own

    def lost_rank(self, ranks_by_pid: Mapping[int, int]) -> LostRank | None:
        if not (failed := self._find_failure()):
            return None
        return LostRank(int(failed[2]), failed[1][1:] if failed[1].startswith("-") else None)

    def _find_failure(self) -> re.Match[str] | None:
        """Return the match of the log line with a failed rank's exit code and number, if any."""
        return next(filter(None, map(_FAILED.search, self.lines)), None)


@dataclass(frozen=True)
class Torchrun(LaunchCommand):
    name = "torchrun"
    messages_type = _TorchrunMessages

    threads: int = 1  # the default of OMP_NUM_THREADS

    def command(self, ranks: int, program: Sequence[str], folder: Path) -> list[str]:
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        local = ["--standalone", "--local-addr=127.0.0.1", f"--log-dir={folder}"]
        # Without the `--`, torchrun reads flags such as --np as abbreviations of its own.
        return [*torchrun, *local, "--no-python", "--", *program]

    def environment(self) -> dict[str, str]:
        # If it is unset, torchrun sets it to 1 and prints a banner.
        return {"OMP_NUM_THREADS": str(self.threads)} | super().environment()
