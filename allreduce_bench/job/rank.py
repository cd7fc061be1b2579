"""A job's life on one rank: join, agree, work, and end with one message."""

import contextlib
import os
import socket
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from allreduce_bench.errors import (
    EXIT_BAD_INPUT,
    EXIT_INTERRUPTED,
    EXIT_JOB_FAILED,
    EXIT_OK,
    BadInput,
    describe_error,
)
from allreduce_bench.host.redaction import command_line
from allreduce_bench.job.base import Job
from allreduce_bench.job.closing import draw_plot
from allreduce_bench.job.console import Console
from allreduce_bench.job.diagnosis import diagnose
from allreduce_bench.job.events import EventSender
from allreduce_bench.job.outer_mpirun import shows_on_terminal
from allreduce_bench.job.roll_call import RollCall, open_roll_call
from allreduce_bench.job.run import Run
from allreduce_bench.job.watchdog import Watchdog, exit_now
from allreduce_bench.results.finding_files import no_stale_verdict, unfinished
from allreduce_bench.results.findings import exit_code_of
from allreduce_bench.results.recording import ResultFiles
from allreduce_bench.results.rows import new_run_id
from allreduce_bench.world import Launcher, SharedRefusal, World, join
from allreduce_bench.world.progress import Progress, name_ranks
from allreduce_bench.world.torch import is_lost_peer

_TIME_TO_SPEAK_SECONDS = 8  # for a lower rank with the same fault, which then ends the job


class Rank:
    def __init__(
        self,
        job_type: type[Job],
        argv: Sequence[str],
        args: Namespace | BadInput,
        launcher: Launcher,
    ) -> None:
        """`args` is the parsed `argv`, or the reason why it could not be parsed."""
        self._args = args
        self._job_type = job_type
        self._argv = list(argv)
        self._launcher = launcher
        self._events = EventSender() if "--supervised" in argv else None
        self._run_id = new_run_id()  # rank 0's counts, under another launcher
        self._files: ResultFiles | None = None  # rank 0's, under another launcher
        terminal = launcher.rank == 0 and not self._events and shows_on_terminal()
        self._console = Console(self._events, terminal)
        self._progress = Progress(self._announce)
        self._world: World | None = None
        self._roll_call: RollCall | None = None
        self._watchdog: Watchdog | None = None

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
            if is_lost_peer(error):
                self._name_lost_ranks()
            self._fail(
                f"rank {self._launcher.rank} on {socket.gethostname()} failed during "
                f"{self._progress.where}: {describe_error(error)}",
                EXIT_JOB_FAILED,
            )

    def _live(self) -> int:
        # A refusal waits until the ranks can talk: it may hold on only some of them.
        job, refusal = None, None
        writes_files = self._launcher.rank == 0 and not self._events
        try:
            with no_stale_verdict(self._job_type.command[-1], self._argv if writes_files else ()):
                job = self._make_job()
        except BadInput as error:
            refusal = str(error)
        timeout = job.launch_options.timeout if job else None
        watchdog = self._watchdog = Watchdog(
            self._launcher.rank, timeout, self._progress, self._console
        )
        watchdog.start()
        try:
            world = self._join(job, watchdog)
        except BadInput as error:
            raise BadInput(refusal or str(error)) from None
        try:
            self._agree(world, refusal)
            assert job
            exit_code = self._work(job, world)
        except SharedRefusal as error:
            exit_code = EXIT_BAD_INPUT
            if self._files:
                self._files.add_findings([unfinished(str(error))])
            if world.rank == 0:
                self._console.error(str(error), exit_code)
        self._console.status("")
        self._end_launch(exit_code)
        if self._events and world.rank == 0:
            self._events.send_exit(exit_code)
        watchdog.connect(None)
        if self._roll_call:
            self._roll_call.close()
        if self._launcher.transport == "torch" and not self._events:
            # Each host has a launcher of its own, and none may report a pass for a job that failed.
            watchdog.stop()
            self._finish_output()
            exit_code = world.broadcast(exit_code)
            world.leave()
            return exit_code
        world.leave()
        watchdog.stop()
        self._finish_output()
        # One failing rank is enough, and mpirun would kill the rest for it.
        return EXIT_OK if self._events or world.rank != 0 else exit_code

    def _end_launch(self, exit_code: int) -> None:
        if self._files:
            self._files.end_launch(exit_code)
            if exit_code == EXIT_BAD_INPUT:
                self._files.record_refusal(self._command())

    def _finish_output(self) -> None:
        if self._files:
            self._console.flush()  # output that is lost must not leave a pass
            self._files.verdicts.end()
            draw_plot(self._files, self._console)
        self._console.flush()

    def _work(self, job: Job, world: World) -> int:
        if not self._launcher.size_variable:
            world.run_or_fail_all(lambda: self._check_size(job, world.size))
        run_id = world.broadcast(job.launch_options.supervised or self._run_id)
        recorder = (self._events or self._files) if world.rank == 0 else None
        run = Run(run_id, world, self._console, recorder, keeps_samples=bool(job.outputs.samples))
        if recorder:
            run.facts["command"] = self._command()
        if world.rank == 0 and job.warns_at_start:
            for warning in diagnose(world.facts, job.wants_all_cores, world.thread_level):
                run.warn(warning)
        job.run(run)
        self._progress.enter("shutdown", "")
        world.barrier()
        return exit_code_of(run.findings)

    def _command(self) -> str:
        typed = self._argv[:-2] if self._events else self._argv  # less --supervised and its id
        return self._job_type.saved_command(typed)

    def _make_job(self) -> Job:
        launcher, args = self._launcher, self._args
        if isinstance(args, BadInput):
            raise args
        if launcher.rank == 0 and not self._events:
            files = self._job_type.open_files(args, self._console)
            files.verdicts.begin()
            self._files = files
        job = self._job_type(args)
        if launcher.size_variable:
            self._check_size(job, launcher.size)
        job.before_joining(launcher)
        if self._files:
            self._files.start_launch(self._run_id, self._command())
        return job

    def _check_size(self, job: Job, size: int) -> None:
        asked, name = job.launch_options, self._launcher.name
        is_a_campaign = asked.vary or (asked.repeats or 1) > 1
        launches = asked.hostfile or asked.hosts or asked.mpi_args or is_a_campaign
        if not asked.supervised and (launches or asked.np not in (None, [size])):
            raise BadInput(
                f"{name} has already started {size} ranks, so -np, --hostfile, -H, --mpi-args, "
                "--vary and --repeats cannot apply. Drop them, or drop the launcher"
            )
        if not asked.supervised and asked.gpus and asked.gpus > 1:
            raise BadInput(
                f"we drive one GPU from each rank, and {name} has started only {size}. Have it "
                f"start {asked.gpus} times as many, and pass -g 1"
            )
        job.check_ranks(size)

    def _join(self, job: Job | None, watchdog: Watchdog) -> World:
        if job and job.launch_options.thread_level:
            world = join(self._launcher, self._progress, job.launch_options.thread_level)
        else:
            level, prefers = (job.thread_level, job.prefers_threads) if job else ("single", False)
            needs_roll_call = self._launcher.spans_hosts and not self._events
            world = join(self._launcher, self._progress, level, prefers, needs_roll_call)
        self._world = world
        self._progress.enter("set-up")
        self._roll_call = open_roll_call(world)
        if self._roll_call and self._roll_call.works_from_a_thread:
            watchdog.connect(self._roll_call, world.hosts)
        return world

    def _agree(self, world: World, refusal: str | None) -> None:
        arguments = world.allgather([*self._job_type.command, *self._argv])
        for rank, words in enumerate(arguments):
            if words != arguments[0]:
                raise SharedRefusal(
                    f"the ranks were started with different arguments: rank 0 with "
                    f"`{command_line(arguments[0])}`, rank {rank} on {world.hosts[rank]} with "
                    f"`{command_line(words)}`. Give all the same"
                )
        refusals = world.allgather(refusal)
        if problem := refusals[0] or world.first_problem(refusal):
            raise SharedRefusal(problem)

    def _announce(self, progress: Progress) -> None:
        if self._launcher.rank == 0:
            status = f"{progress.where} {progress.remark}"
            self._console.status(status)
            self._console.event("phase", where=progress.where, status=status)

    def _name_lost_ranks(self) -> None:
        """Gloo fails the ranks that are left, so ask who is gone. Returns if nobody is."""
        roll_call, world = self._roll_call, self._world
        if not (roll_call and world and self._watchdog):
            return
        if roll_call.was_called:
            self._console.aside("Another rank has ended the job, and its output says why")
            exit_now(EXIT_JOB_FAILED)
        self._watchdog.connect(None)
        positions = roll_call.call()
        if positions is None:  # a lower rank is asking too
            self._watchdog.connect(roll_call, world.hosts)
            time.sleep(_TIME_TO_SPEAK_SECONDS)
            exit_now(EXIT_JOB_FAILED)
        if lost := [rank for rank in range(world.size) if rank not in positions]:
            cause = roll_call.outage or (
                f"{name_ranks(lost, world.hosts)} ended. Look in its output, and in that host's "
                "kernel log for a crash or the out-of-memory killer"
            )
            self._console.error(
                f"a connection closed during {self._progress.where}: {cause}", EXIT_JOB_FAILED
            )
            roll_call.close()
            exit_now(EXIT_JOB_FAILED)

    def _fail(self, message: str, exit_code: int) -> NoReturn:
        """End the job from this rank alone; the others may be waiting anywhere."""
        with contextlib.suppress(BadInput):  # On a full disk, the trace stays where it is.
            self._end_launch(exit_code)
        if self._roll_call:
            is_first = self._roll_call.is_first_to_fail()
        else:
            is_first = self._launcher.rank == 0 or self._console.supervised
        if not is_first:
            time.sleep(_TIME_TO_SPEAK_SECONDS)
        if is_first or not self._roll_call:
            self._console.error(message, exit_code)
        if self._roll_call:
            self._roll_call.close()
        exit_now(exit_code, self._world)
