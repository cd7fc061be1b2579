"""The base class of the commands that run on many ranks."""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from allreduce_bench.devices.vendors import count_visible_gpus
from allreduce_bench.errors import BadInput
from allreduce_bench.host.redaction import redact_command_line
from allreduce_bench.job.console import Console
from allreduce_bench.job.run import Run
from allreduce_bench.results.recording import Outputs, Recorder, ResultFiles
from allreduce_bench.results.rows import Row
from allreduce_bench.world import Launcher

if TYPE_CHECKING:
    from allreduce_bench.job.launch import LaunchSettings


@dataclass(frozen=True)
class LaunchOptions:
    """The values of the flags that say how to start the ranks."""

    np: list[int] | None = None
    hostfile: Path | None = None
    hosts: str | None = None
    oversubscribe: bool = False
    mpi_args: str = ""
    repeats: int | None = None
    vary: list[str] | None = None
    timeout: float | None = None
    thread_level: str | None = None
    gpus: int | None = None  # nccl-tests' -g: GPUs per process, each of which becomes a rank
    supervised: str | None = None  # the run id, on a rank that we launched

    @classmethod
    def from_args(cls, args: Namespace) -> "LaunchOptions":
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls)})


def default_rank_count(uses_gpus: bool, needs_gpus: bool = False) -> int:
    """Return a rank for each GPU, or 2. One GPU gets 2 as well if the job has work on the CPU."""
    gpus = count_visible_gpus() if uses_gpus else 0
    return gpus if needs_gpus and gpus else max(2, gpus)


class Job(ABC):
    """A command that runs on many ranks.

    The constructor checks the arguments, and must load neither MPI nor a framework.
    """

    command: ClassVar[Sequence[str]] = ("allreduce_bench",)  # what follows `python -m`
    row_type: ClassVar[type[Row]] = Row
    uses_gpus = True  # whether it takes a rank for each GPU, where it is not told how many
    needs_gpus = False  # whether, on a GPU host, all of its work is on GPUs
    uses_all_cores = False  # whether a rank computes on many threads, so must not be bound
    thread_level = "single"  # the lowest MPI thread level that the job can run at
    prefers_threads = False  # whether to start MPI at `multiple` where that is safe
    warns_at_start = True  # whether to print the warnings of `diagnose` before `run`
    reports_early_end = False  # whether its files have an `end_early` that SIGTERM must wait for

    def __init__(self, args: Namespace) -> None:
        self.launch_options = LaunchOptions.from_args(args)
        self.outputs = Outputs.from_args(args)

    @classmethod
    def open_files(cls, args: Namespace, console: Console) -> ResultFiles:
        """Open the result files. Only the one process that writes them may call this."""
        outputs = Outputs.from_args(args)
        console.stdout_is_taken = outputs.takes_stdout
        return ResultFiles(cls.command[-1], outputs, cls.row_type, console.write_stdout)

    @staticmethod
    def draw_plot(files: ResultFiles, console: Console) -> None:
        """Draw --plot. Having nothing to draw is only a warning, so the exit code is kept."""
        if files.outputs.plot and files.rows:
            from allreduce_bench.analysis.report.plots import save_plot

            try:
                save_plot(files.rows, files.outputs.plot)
            except BadInput as error:
                console.warn(f"no plot: {error}")

    @classmethod
    def saved_command(cls, argv: Sequence[str]) -> str:
        """Return the command line for the metadata, by which a later launch is recognized."""
        return redact_command_line(["python", "-m", *cls.command, *argv])

    @classmethod
    def run_directly(cls, args: Namespace, argv: Sequence[str]) -> int | None:
        """Run the command in this process, as a dry run does, and return its exit code.

        Return None to go on as usual: as a rank under a launcher, or else by launching ranks.
        """
        return None

    def default_ranks(self) -> int:
        """Return how many ranks to start on this machine, if neither -np nor hosts are given."""
        return default_rank_count(self.uses_gpus, self.needs_gpus)

    def check_ranks(self, ranks: int) -> None:  # noqa: B027
        """Refuse a number of ranks that the arguments cannot work with."""

    def check_varied(self, variables: Sequence[str]) -> None:  # noqa: B027
        """Refuse a variable in --vary that another argument overrides."""

    def launch_ranks(
        self, words: Sequence[str], settings: "LaunchSettings", console: Console, files: Recorder
    ) -> int | None:
        """Make a launch in the job's own way and return its exit code, or None for the usual."""
        return None

    def before_joining(self, launcher: Launcher) -> None:  # noqa: B027
        """Set up a rank's process before MPI or Horovod starts in it."""

    @abstractmethod
    def run(self, run: Run) -> None:
        """Do one rank's work. The exit code follows from the findings that rank 0 reports."""
