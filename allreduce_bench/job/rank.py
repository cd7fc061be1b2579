"""A job's life on one rank: join, agree, work, and end with one message."""

import contextlib
import io
import os
import socket
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn
from uuid import uuid4

import numpy as np

from allreduce_bench.errors import (
    EXIT_BAD_INPUT,
    EXIT_INTERRUPTED,
    EXIT_JOB_FAILED,
    EXIT_OK,
    BadInput,
)
from allreduce_bench.frameworks import mpi_library
from allreduce_bench.frameworks.loading import first_line
from allreduce_bench.job.base import Job, Run
from allreduce_bench.job.console import Console
from allreduce_bench.job.diagnosis import diagnose
from allreduce_bench.job.roll_call import LocalRollCall, MpiRollCall, RollCall
from allreduce_bench.job.watchdog import Watchdog, exit_now
from allreduce_bench.results.rows import Row
from allreduce_bench.world import joining
from allreduce_bench.world.base import SharedRefusal, World
from allreduce_bench.world.launchers import GLOO, Launcher, shows_on_terminal
from allreduce_bench.world.progress import STARTING, Progress


class Rank:
    def __init__(self, job_type: type[Job], argv: Sequence[str], launcher: Launcher) -> None:
        self._job_type = job_type
        self._argv = list(argv)
        self._launcher = launcher
        supervised = "--supervised" in argv
        terminal = launcher.rank == 0 and not supervised and shows_on_terminal(launcher)
        self._console = Console(supervised, terminal)
        self._progress = Progress(self._announce)
        self._world: World | None = None
        self._roll_call: RollCall | None = None

    def main(self) -> int:
        self._console.event(
            "started", rank=self._launcher.rank, host=socket.gethostname(), pid=os.getpid()
        )
        np.seterr(over="ignore", invalid="ignore")
        try:
            return self._live()
        except BadInput as error:
            self._fail(str(error), EXIT_BAD_INPUT)
        except KeyboardInterrupt:
            self._fail("interrupted", EXIT_INTERRUPTED)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self._fail(
                f"rank {self._launcher.rank} on {socket.gethostname()} failed during "
                f"{self._progress.where}: {type(error).__name__}: {first_line(error)} "
                f"({place.filename}, line {place.lineno})",
                EXIT_JOB_FAILED,
            )

    def _live(self) -> int:
        # A refusal waits until the ranks can talk: it may hold on only some of them.
        job, refusal = None, None
        try:
            job = self._make_job()
        except BadInput as error:
            refusal = str(error)
        watchdog = Watchdog(
            self._launcher.rank, job.args.timeout if job else None, self._progress, self._console
        )
        watchdog.start()
        try:
            world = self._join(job, watchdog)
        except BadInput as error:
            raise BadInput(refusal or str(error)) from None
        run = None
        try:
            self._agree(world, refusal)
            assert job
            run = Run(job, world, self._console)
            if world.rank == 0 and job.warns_at_start:
                for finding in diagnose(world.facts, job.wants_all_cores):
                    run.warn(finding)
            exit_code = job.run(run)
            self._progress.enter("shutdown", "")
            world.barrier()
        except SharedRefusal as error:
            exit_code, run = EXIT_BAD_INPUT, None
            if world.rank == 0:
                self._console.error(str(error), exit_code)
        if world.rank == 0:
            self._console.status("")
            self._console.event("exit", code=exit_code, message=None)
        watchdog.connect(None)
        if self._roll_call:
            self._roll_call.close()
        joining.leave(world)
        watchdog.stop()
        if self._console.supervised or world.rank != 0:
            return EXIT_OK  # one failing rank is enough, and mpirun would kill the rest for it
        if job and run and job.args.plot:
            return finish_with_plot(job, run.rows, self._console, exit_code)
        return exit_code

    def _make_job(self) -> Job:
        launcher = self._launcher
        with (
            contextlib.redirect_stdout(io.StringIO()) if launcher.rank else contextlib.nullcontext()
        ):
            args = self._job_type.parser().parse_args(self._argv)
        launches = args.hostfile or args.hosts or args.mpi_args or (args.repeats or 1) > 1
        if not args.supervised and (launches or args.np not in (None, [launcher.size])):
            raise BadInput(
                f"{launcher.name} has already started {launcher.size} ranks, so -np, --hostfile, "
                "-H, --mpi-args and --repeats cannot apply. Drop them, or drop the launcher"
            )
        job = self._job_type(args)
        job.check_ranks(launcher.size)
        if launcher.rank == 0:
            job.check_outputs()
        job.before_joining(launcher)
        return job

    def _join(self, job: Job | None, watchdog: Watchdog) -> World:
        launcher, progress = self._launcher, self._progress
        if launcher.name == GLOO:
            progress.enter(STARTING, slow=True)
            world = joining.join_gloo(progress)
        else:
            level = (job and job.args.thread_level) or joining.default_thread_level(
                launcher, bool(job and job.needs_threads), self._console.supervised
            )
            world = joining.join_mpi(launcher, level, progress)
        self._world = world
        progress.enter("set-up")
        if world.host_count == 1:
            secret = world.broadcast(uuid4().hex)
            self._roll_call = LocalRollCall(world.rank, world.size, progress, secret)
            watchdog.connect(self._roll_call, world.hosts)
        elif world.comm is not None:
            self._roll_call = MpiRollCall(world.comm, progress)
            if all(world.allgather(mpi_library.thread_level_in_force() == "multiple")):
                watchdog.connect(self._roll_call, world.hosts)
        return world

    def _agree(self, world: World, refusal: str | None) -> None:
        arguments = world.allgather([*self._job_type.command, *self._argv])
        for rank, words in enumerate(arguments):
            if words != arguments[0]:
                raise SharedRefusal(
                    f"the ranks were started with different arguments: rank 0 with "
                    f"`{' '.join(arguments[0])}`, rank {rank} on {world.hosts[rank]} with "
                    f"`{' '.join(words)}`. Give all the same"
                )
        refusals = world.allgather(refusal)
        if problem := refusals[0] or world.first_problem(refusal):
            raise SharedRefusal(problem)

    def _announce(self, progress: Progress) -> None:
        if self._launcher.rank == 0:
            status = f"{progress.where} {progress.remark}"
            self._console.status(status)
            self._console.event("phase", where=progress.where, status=status)

    def _fail(self, message: str, exit_code: int) -> NoReturn:
        """End the job from this rank alone; the others may be waiting anywhere."""
        if self._roll_call:
            is_first = self._roll_call.is_first_to_fail()
        else:
            is_first = self._launcher.rank == 0 or self._console.supervised
        if not is_first:
            time.sleep(8)  # time for a lower rank with the same fault to speak and end the job
        if is_first or not self._roll_call:
            self._console.error(message, exit_code)
        if self._roll_call:
            self._roll_call.close()
        # MPI_Abort also ends the other ranks where a launcher would not, as srun.
        in_mpi = self._world is not None and self._world.comm is not None
        exit_now(exit_code, abort_mpi=in_mpi)


def finish_with_plot(job: Job, rows: Sequence[Row], console: Console, exit_code: int) -> int:
    """Draw --plot. Having nothing to draw does not hide how the run ended."""
    try:
        job.draw(rows)
    except BadInput as error:
        console.warn(f"no plot: {error}")
    return exit_code
