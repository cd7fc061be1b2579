"""Running a job on one rank: join the others, do the work, and end with at most one error."""

import contextlib
import os
import time
from argparse import Namespace
from functools import partial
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
from allreduce_bench.host.names import own_host_name
from allreduce_bench.host.redaction import redact_command_line
from allreduce_bench.job.base import Job
from allreduce_bench.job.console import Console
from allreduce_bench.job.diagnosis import diagnose
from allreduce_bench.job.events import EventSender
from allreduce_bench.job.outer_mpirun import stderr_reaches_terminal
from allreduce_bench.job.roll_call import RollCall, open_roll_call
from allreduce_bench.job.run import Run
from allreduce_bench.job.termination import finish_on_sigterm
from allreduce_bench.job.watchdog import Watchdog, exit_now
from allreduce_bench.rendezvous.gloo import is_lost_peer
from allreduce_bench.results.finding_files import reset_verdict_on_error, unfinished_finding
from allreduce_bench.results.findings import exit_code_of
from allreduce_bench.results.recording import ResultFiles
from allreduce_bench.results.rows import new_run_id
from allreduce_bench.units import counted
from allreduce_bench.world import Launcher, SharedRefusal, World, join
from allreduce_bench.world.progress import Progress, name_ranks

_LOWER_RANK_SECONDS = 8  # for a lower rank with the same error to print it and end the job
_TERMINATED = "it was terminated, as at a scheduler's time limit"


class RankProcess:
    """One rank of a job. `args` is the parsed `argv`, or the error that parsing it raised."""

    def __init__(
        self, job_type: type[Job], argv: list[str], args: Namespace | BadInput, launcher: Launcher
    ) -> None:
        self._job_type, self._argv, self._args, self._launcher = job_type, argv, args, launcher
        self._events = EventSender() if "--supervised" in argv else None
        # If the user ran the launcher, rank 0 writes the files, and its run id is the job's.
        self._writes_files = launcher.rank == 0 and not self._events
        self._files: ResultFiles | None = None
        self._run_id = new_run_id()
        self._console = Console(self._events, self._writes_files and stderr_reaches_terminal())
        self._progress = Progress(self._show_phase)
        self._world: World | None = None
        self._roll_call: RollCall | None = None
        self._watchdog: Watchdog | None = None

    def main(self) -> int:
        """Run the job and return this rank's exit code. An error ends all ranks instead."""
        rank, host = self._launcher.rank, own_host_name()
        self._console.send_event("started", rank=rank, host=host, pid=os.getpid())
        np.seterr(over="ignore", invalid="ignore")
        try:
            return self._join_and_run()
        except BadInput as error:
            self._abort_job(str(error), EXIT_BAD_INPUT)
        except KeyboardInterrupt:
            self._abort_job("interrupted", EXIT_INTERRUPTED)
        except Exception as error:
            if is_lost_peer(error):
                self._exit_if_ranks_are_lost()
            failure = f"rank {rank} on {host} failed during {self._progress.where}"
            self._abort_job(f"{failure}: {describe_error(error)}", EXIT_JOB_FAILED)

    def _join_and_run(self) -> int:
        # A refusal is raised only after joining, because it may apply to just some of the ranks.
        job, refusal = None, None
        argv = self._argv if self._writes_files else ()
        try:
            with reset_verdict_on_error(self._job_type.command[-1], argv):
                job = self._make_job()
        except BadInput as error:
            refusal = str(error)
        timeout = job.launch_options.timeout if job else None
        watchdog = Watchdog(self._launcher.rank, timeout, self._progress, self._console)
        self._watchdog = watchdog
        watchdog.start()
        try:
            world = self._join_world(job, watchdog)
        except BadInput as error:
            raise BadInput(refusal or str(error)) from None
        try:
            self._check_all_ranks_can_start(world, refusal)
            assert job
            exit_code = self._run_job(job, world)
        except SharedRefusal as error:
            exit_code = EXIT_BAD_INPUT
            if self._files:
                self._files.add_findings([unfinished_finding(str(error))])
            if world.rank == 0:
                self._console.error(str(error), exit_code)
        return self._shut_down(world, watchdog, exit_code)

    def _make_job(self) -> Job:
        """Check the arguments, open the files and set up the process, all before MPI starts."""
        if isinstance(self._args, BadInput):
            raise self._args
        if self._writes_files:
            files = self._job_type.open_files(self._args, self._console)
            files.verdicts.begin()
            self._files = files
        job = self._job_type(self._args)
        if self._launcher.size_variable:
            self._check_launch_options(job, self._launcher.size)
        if job.reports_early_end and not self._events:
            finish_on_sigterm(partial(self._report_early_end, _TERMINATED) if self._files else None)
        job.before_joining(self._launcher)
        if self._files:
            self._files.start_launch(self._run_id, self._saved_command())
        return job

    def _check_launch_options(self, job: Job, size: int) -> None:
        """Refuse arguments that conflict with the `size` ranks that the launcher has started."""
        options, name, ranks = job.launch_options, self._launcher.name, counted(size, "rank")
        is_campaign = options.vary or (options.repeats or 1) > 1
        needs_own_launch = options.hostfile or options.hosts or options.mpi_args or is_campaign
        if not options.supervised and (needs_own_launch or options.np not in (None, [size])):
            raise BadInput(
                f"{name} has already started {ranks}, so -np, --hostfile, -H, --mpi-args, --vary "
                "and --repeats cannot apply. Drop them, or drop the launcher"
            )
        if not options.supervised and (options.gpus or 1) > 1:
            raise BadInput(
                f"each GPU needs a rank of its own, and {name} has started only {ranks}. Have it "
                f"start {options.gpus} times as many, and pass -g 1"
            )
        job.check_ranks(size)

    def _join_world(self, job: Job | None, watchdog: Watchdog) -> World:
        """Connect to the other ranks, and connect the watchdog to theirs if that is possible."""
        began = time.monotonic()
        if job and job.launch_options.thread_level:
            world = join(self._launcher, self._progress, job.launch_options.thread_level)
        else:
            level, prefers = (job.thread_level, job.prefers_threads) if job else ("single", False)
            needs_roll_call = self._launcher.spans_hosts and not self._events
            world = join(self._launcher, self._progress, level, prefers, needs_roll_call)
        self._world, self._join_ms = world, 1e3 * (time.monotonic() - began)
        self._progress.enter("set-up")
        self._roll_call = open_roll_call(world)
        if self._roll_call and self._roll_call.works_from_a_thread:
            watchdog.use_roll_call(self._roll_call, world.hosts)
        return world

    def _check_all_ranks_can_start(self, world: World, refusal: str | None) -> None:
        """Raise on every rank if their arguments differ, or if any rank has refused them."""
        commands = world.allgather([*self._job_type.command, *self._argv])
        for rank, command in enumerate(commands):
            if command != commands[0]:
                raise SharedRefusal(
                    f"the ranks were started with different arguments: rank 0 with "
                    f"`{redact_command_line(commands[0])}`, rank {rank} on {world.hosts[rank]} "
                    f"with `{redact_command_line(command)}`. Give every rank the same arguments"
                )
        if problem := world.allgather(refusal)[0] or world.first_problem(refusal):
            raise SharedRefusal(problem)

    def _run_job(self, job: Job, world: World) -> int:
        """Call `job.run`, wait for all ranks, and return the exit code that the findings give."""
        if not self._launcher.size_variable:
            world.run_or_fail_all(lambda: self._check_launch_options(job, world.size))
        run_id = world.broadcast(job.launch_options.supervised or self._run_id)
        recorder = (self._events or self._files) if world.rank == 0 else None
        run = Run(run_id, world, self._console, recorder, keeps_samples=bool(job.outputs.samples))
        run.join_ms = float(world.reduce(np.array([self._join_ms]), "max")[0])
        if recorder:
            run.facts["command"] = self._saved_command()
        if world.rank == 0 and job.warns_at_start:
            for warning in diagnose(world.facts, job.uses_all_cores, world.thread_level):
                run.warn(warning)
        job.run(run)
        self._progress.enter("shutdown", "")
        world.barrier()
        return exit_code_of(run.findings)

    def _shut_down(self, world: World, watchdog: Watchdog, exit_code: int) -> int:
        """Report the job's exit code, leave the world, and return this process's exit code."""
        self._console.status("")
        self._record_launch_end(exit_code)
        if self._events and world.rank == 0:
            self._events.send_exit(exit_code)
        watchdog.use_roll_call(None)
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
        # Only rank 0 reports a failure, since mpirun kills all ranks once any of them does.
        return EXIT_OK if self._events or world.rank != 0 else exit_code

    def _record_launch_end(self, exit_code: int) -> None:
        if self._files:
            self._files.end_launch(exit_code)
            if exit_code == EXIT_BAD_INPUT:
                self._files.record_refusal(self._saved_command())

    def _report_early_end(self, reason: str) -> None:
        if self._files:
            self._files.end_early(reason, self._console.say)
            self._console.flush()

    def _finish_output(self) -> None:
        """Write the findings and the plot, and flush the console."""
        if self._files:
            self._console.flush()  # If output was lost, this raises before a pass is written.
            self._files.verdicts.end()
            self._job_type.draw_plot(self._files, self._console)
        self._console.flush()

    def _saved_command(self) -> str:
        """Return the command line as the user typed it, without our `--supervised ID`."""
        return self._job_type.saved_command(self._argv[:-2] if self._events else self._argv)

    def _show_phase(self, progress: Progress) -> None:
        if self._launcher.rank == 0:
            status = f"{progress.where} {progress.remark}"
            self._console.status(status)
            self._console.send_event("phase", where=progress.where, status=status)

    def _exit_if_ranks_are_lost(self) -> None:
        """Name any rank that has died, and exit. Gloo raises its error on the surviving ranks."""
        roll_call, world = self._roll_call, self._world
        if not (roll_call and world and self._watchdog):
            return
        if roll_call.was_called:
            self._console.say_on_stderr("Another rank has ended the job, and its output says why")
            exit_now(EXIT_JOB_FAILED)
        self._watchdog.use_roll_call(None)
        positions = roll_call.collect_positions()
        if positions is None:  # A lower rank is asking too, and will print the message.
            self._watchdog.use_roll_call(roll_call, world.hosts)
            time.sleep(_LOWER_RANK_SECONDS)
            exit_now(EXIT_JOB_FAILED)
        if lost := [rank for rank in range(world.size) if rank not in positions]:
            cause = roll_call.outage or (
                f"{name_ranks(lost, world.hosts)} ended. Look in the output and the kernel log "
                "there for a crash or the out-of-memory killer"
            )
            message = f"a connection closed during {self._progress.where}: {cause}"
            self._console.error(message, EXIT_JOB_FAILED)
            roll_call.close()
            exit_now(EXIT_JOB_FAILED)

    def _abort_job(self, message: str, exit_code: int) -> NoReturn:
        """End the job from this rank, as the others may be blocked. The lowest to fail prints."""
        with contextlib.suppress(BadInput):  # On a full disk, the launch stays marked as started.
            self._record_launch_end(exit_code)
        if self._roll_call:
            is_lowest = self._roll_call.is_lowest_failing_rank()
        else:
            is_lowest = self._launcher.rank == 0 or self._console.supervised
        if not is_lowest:
            time.sleep(_LOWER_RANK_SECONDS)
        if is_lowest or not self._roll_call:
            self._console.error(message, exit_code)
        if exit_code != EXIT_BAD_INPUT:
            with contextlib.suppress(
                Exception
            ):  # The job must end, whatever becomes of the report.
                self._report_early_end(message)
        if self._roll_call:
            self._roll_call.close()
        exit_now(exit_code, self._world)
