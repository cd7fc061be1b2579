"""Running a job: as a rank if a launcher started us, else by starting one ourselves."""

import io
import os
import shlex
import signal
import sys
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace

from allreduce_bench.errors import EXIT_BAD_INPUT, EXIT_INTERRUPTED, EXIT_JOB_FAILED, BadInput
from allreduce_bench.frameworks.mpi_library import INSTALL_MPI, mpi_missing
from allreduce_bench.frameworks.torch import torch_missing
from allreduce_bench.host.variables import VARIED
from allreduce_bench.job.base import Job, LaunchOptions
from allreduce_bench.job.campaign import Campaign, Launch
from allreduce_bench.job.closing import draw_plot, print_best_settings, print_summary
from allreduce_bench.job.console import Console
from allreduce_bench.job.hostfile import Host, parse_host_list, read_hostfile, warn_of_lost_limits
from allreduce_bench.job.mpirun import Mpirun, find_mpirun
from allreduce_bench.job.rank import Rank
from allreduce_bench.job.starter import Starter
from allreduce_bench.job.supervisor import Supervisor
from allreduce_bench.job.torchrun import Torchrun
from allreduce_bench.job.varying import name_settings, parse_vary, pitfalls
from allreduce_bench.job.watchdog import DEFAULT_TIMEOUT
from allreduce_bench.results.recording import ResultFiles
from allreduce_bench.units import time_left
from allreduce_bench.world import detect_launcher


def run_job(job_type: type[Job], parser: ArgumentParser, argv: Sequence[str]) -> int:
    """Run the job as a rank if a launcher started this process, or else launch its ranks."""
    launcher = detect_launcher()
    try:
        # Only rank 0 prints --help.
        with redirect_stdout(io.StringIO()) if launcher and launcher.rank else nullcontext():
            args = parser.parse_args(argv)
    except BadInput as refusal:
        if not launcher:
            raise
        return Rank(job_type, argv, refusal, launcher).main()
    if (exit_code := job_type.run_directly(args, argv)) is not None:
        return exit_code
    if launcher:
        return Rank(job_type, argv, args, launcher).main()
    if args.supervised:
        # Launching again from here would never end.
        raise BadInput(
            "the launcher did not tell this process its rank. Start the job with it yourself"
        )
    console = Console(terminal=sys.stderr.isatty())
    files = job_type.open_files(args, console)
    command = job_type.saved_command(argv)
    with files.verdicts.collecting():
        try:
            exit_code = _launch(job_type(args), argv, files, console)
        except BadInput:
            files.record_refusal(command)
            raise
        if exit_code == EXIT_BAD_INPUT:
            files.record_refusal(command)
        console.flush()  # output that is lost must show in the findings
    console.flush()
    return exit_code


def _launch(job: Job, argv: Sequence[str], files: ResultFiles, console: Console) -> int:
    asked = job.launch
    starter = choose_starter(asked, console, type(job))
    usual = sum(host.slots for host in starter.hosts) or asked.gpus or job.default_ranks
    rank_counts = [count * (asked.gpus or 1) for count in asked.np or ()] or [usual]
    for ranks in rank_counts:
        starter.check_slots(ranks)
        job.check_ranks(ranks)
    variants = parse_vary(asked.vary or ())
    job.check_varied([*variants[0]])
    for pitfall in pitfalls([*variants[0]], asked.mpi_args):
        console.warn(pitfall)
    launches = [Launch(ranks, settings) for ranks in rank_counts for settings in variants]
    campaign = Campaign([*job.command, *argv], launches, asked.repeats or 1, starter.hosts)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        campaign.resume(files, console)
        remaining, began = campaign.remaining(), time.monotonic()
        for done, (ranks, settings) in enumerate(remaining):
            if campaign.total > 1:
                place = f"{campaign.total - len(remaining) + done + 1} of {campaign.total}"
                left = time_left(time.monotonic() - began, done / len(remaining))
                console.say(
                    " ".join(filter(None, [f"# Launch {place}", name_settings(settings), left]))
                )
            run_id = campaign.start_launch()
            own = replace(starter, settings=settings | {VARIED: " ".join(settings)})
            supervisor = Supervisor(own, ranks, asked.timeout or DEFAULT_TIMEOUT, console, files)
            program = [sys.executable, "-m", *job.command, *argv, "--supervised", run_id]
            files.start_launch(run_id, job.saved_command(argv))
            exit_code = supervisor.run(program)
            files.end_launch(exit_code)
            campaign.finish_launch(exit_code, files.verdicts.findings)
            if exit_code == EXIT_BAD_INPUT and len(launches) == 1:
                break  # every repeat would be refused alike
        campaign.end()
    except (BadInput, KeyboardInterrupt) as error:
        files.end_launch(EXIT_BAD_INPUT if isinstance(error, BadInput) else EXIT_INTERRUPTED)
        raise
    finally:
        campaign.release()
    if campaign.total > 1 and files.rows:
        print_summary(files, console)
        if asked.vary:
            names = {run: name_settings(one.settings) for run, one in campaign.finished().items()}
            print_best_settings(files, names, [*map(name_settings, variants)], console)
        if failed := campaign.exit_codes.count(EXIT_JOB_FAILED):
            console.warn(
                f"{failed} of {campaign.total} launches failed; their finished rows are kept"
            )
    draw_plot(files, console)
    return max(campaign.exit_codes)


def can_start_ranks() -> bool:
    return not (mpi_missing() if find_mpirun() else torch_missing())


def runs_under_torchrun() -> bool:
    """Whether it, or a launcher like it, has started the ranks, or is what we would start."""
    launcher = detect_launcher()
    return launcher.transport == "torch" if launcher else _starts_torchrun()


def _starts_torchrun() -> bool:
    return not (find_mpirun() or torch_missing())


def choose_starter(asked: LaunchOptions, console: Console, job: type[Job] = Job) -> Starter:
    try:
        extra_arguments = shlex.split(asked.mpi_args)
    except ValueError as error:
        raise BadInput(f"cannot read --mpi-args: {error}. Balance its quotes") from None
    hosts = _hosts(asked, console)
    if not _starts_torchrun():
        mpirun = Mpirun(hosts, extra_arguments, asked.oversubscribe, not job.wants_all_cores)
        if any(host.max_slots for host in hosts) and not mpirun.is_open_mpi:
            warn_of_lost_limits(hosts, "only Open MPI takes it", console.warn)
        return mpirun
    if hosts or extra_arguments:
        raise BadInput(
            "--hostfile, -H and --mpi-args need mpirun, and there is none beside Python or on "
            "PATH. On each host run: torchrun --nnodes HOSTS --nproc-per-node RANKS --node-rank "
            f"INDEX --master-addr FIRST_HOST -m {' '.join(job.command)}. Or get MPI. {INSTALL_MPI}"
        )
    return Torchrun(threads=len(os.sched_getaffinity(0)) if job.wants_all_cores else 1)


def _hosts(asked: LaunchOptions, console: Console) -> list[Host]:
    hosts = read_hostfile(asked.hostfile, console.warn) if asked.hostfile else []
    if asked.hosts is not None:
        hosts = parse_host_list(asked.hosts, console.warn)
    if (asked.gpus or 1) == 1:
        return hosts
    warn_of_lost_limits(hosts, "-g multiplies the slots", console.warn)
    return [replace(host, slots=host.slots * (asked.gpus or 1), max_slots=None) for host in hosts]
