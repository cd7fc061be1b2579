"""What a command that runs on many ranks provides, and what each rank is given."""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

from allreduce_bench.cli.options import Parser
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.mpi_library import thread_level_in_force
from allreduce_bench.host.facts import describe_environment
from allreduce_bench.job.console import Console
from allreduce_bench.results.metadata import append_metadata, metadata_path
from allreduce_bench.results.rows import BenchmarkRow, Row, SampleRow, new_run_id, now
from allreduce_bench.results.writing import CsvFile, check_picture, check_writable
from allreduce_bench.world.base import World
from allreduce_bench.world.launchers import Launcher


class Job(ABC):
    """Making one checks the arguments, and must load neither MPI nor TensorFlow."""

    command: ClassVar[Sequence[str]]  # what follows `python -m`
    row_type: ClassVar[type[Row]] = Row
    default_ranks = 2
    wants_all_cores = False
    needs_threads = False
    warns_at_start = True

    def __init__(self, args: Namespace) -> None:
        self.args = args

    @staticmethod
    @abstractmethod
    def parser() -> Parser: ...

    def check_ranks(self, ranks: int) -> None:  # noqa: B027
        """Refuse a number of ranks that the arguments cannot work with."""

    def before_joining(self, launcher: Launcher) -> None:  # noqa: B027
        """Set up the process before MPI or Horovod starts in it."""

    @abstractmethod
    def run(self, run: "Run") -> int:
        """One rank's work. Rank 0's exit code is the job's."""

    def draw(self, rows: Sequence[Row]) -> None:
        from allreduce_bench.analysis.plots import save_plot

        save_plot(rows, self.args.plot)

    def check_outputs(self) -> None:
        args = self.args
        paths = [args.csv, args.csv and metadata_path(args.csv), args.samples, args.plot]
        named = [path.resolve() for path in paths if path]
        if len(set(named)) < len(named):
            raise BadInput("--csv, --samples and --plot name the same file. Give each its own")
        if args.csv:
            CsvFile(args.csv, self.row_type)
            check_writable(metadata_path(args.csv))
        if args.samples:
            CsvFile(args.samples, SampleRow)
        if args.plot:
            check_picture(args.plot)


class Run:
    """One launch, as a rank sees it. Only rank 0's output is shown or saved."""

    def __init__(self, job: Job, world: World, console: Console) -> None:
        self.world = world
        self.console = console
        self.rows: list[Row] = []
        self._job = job
        self.id: str = world.broadcast(job.args.supervised or new_run_id())

    def say(self, line: str = "") -> None:
        if self.world.rank == 0:
            self.console.say(line)

    def warn(self, message: str) -> None:
        if self.world.rank == 0:
            self.console.warn(message)

    def describe(self) -> str:
        world, names = self.world, list(dict.fromkeys(self.world.hosts))
        shown = ", ".join(names[:4]) + ", ..." * (len(names) > 4)
        level = f", thread level {thread_level_in_force()}" if world.comm is not None else ""
        return (
            f"{world.size} rank{'s' * (world.size > 1)} on {len(names)} "
            f"host{'s' * (len(names) > 1)} ({shown}), {world.facts[0].versions['mpi']}{level}"
        )

    def record(self, *rows: Row) -> None:
        if self.world.rank != 0:
            return
        args = self._job.args
        for row in rows:
            if isinstance(row, BenchmarkRow):
                row.label = args.label
        if args.csv:
            if not self.rows:
                append_metadata(args.csv, self.id, self._metadata())
            CsvFile(args.csv, self._job.row_type).append(rows)
        self.rows += rows
        for row in rows if args.repeats or args.plot or len(args.np or ()) > 1 else ():
            self.console.event("row", row=asdict(row))

    def record_samples(self, case: str, seconds: Iterable[float], world: World) -> None:
        """Save the step times of every rank of `world`. Collective."""
        if not self._job.args.samples:
            return
        gathered = world.gather((self.world.rank, list(seconds)))
        if self.world.rank == 0:
            CsvFile(self._job.args.samples, SampleRow).append(
                SampleRow(
                    run_id=self.id, case=case, rank=rank, step=step, time_us=float(time) * 1e6
                )
                for rank, times in gathered
                for step, time in enumerate(times)
            )

    def _metadata(self) -> dict[str, Any]:
        level = thread_level_in_force() if self.world.comm is not None else None
        return {"timestamp": now(), "thread_level": level, **describe_environment(self.world.facts)}
