"""Running a job: as a rank if a launcher started us, else by starting one ourselves."""

import io
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout

from allreduce_bench.errors import EXIT_BAD_INPUT, EXIT_INTERRUPTED, EXIT_JOB_FAILED, BadInput
from allreduce_bench.host.variables import VARIED
from allreduce_bench.job.base import Job
from allreduce_bench.job.campaign import Campaign, PlannedLaunch
from allreduce_bench.job.closing import draw_plot, print_best_settings, print_summary
from allreduce_bench.job.console import Console
from allreduce_bench.job.launch import (
    LaunchSettings,
    choose_launch_command,
    collecting,
    launch,
    user_console,
)
from allreduce_bench.job.rank import Rank
from allreduce_bench.job.varying import name_settings, parse_vary, pitfalls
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
    with user_console(args) as console:
        files = job_type.open_files(args, console)
        command = job_type.saved_command(argv)
        with collecting(files.verdicts, console):
            try:
                exit_code = _run_campaign(job_type(args), argv, files, console)
            except BadInput:
                files.record_refusal(command)
                raise
            if exit_code == EXIT_BAD_INPUT:
                files.record_refusal(command)
    return exit_code


def _run_campaign(job: Job, argv: Sequence[str], files: ResultFiles, console: Console) -> int:
    asked = job.launch_options
    launch_command = choose_launch_command(asked, console, type(job))
    usual = launch_command.slots or asked.gpus or job.default_ranks
    rank_counts = [count * (asked.gpus or 1) for count in asked.np or ()] or [usual]
    for ranks in rank_counts:
        launch_command.check_slots(ranks)
        job.check_ranks(ranks)
    variants = parse_vary(asked.vary or ())
    job.check_varied([*variants[0]])
    for pitfall in pitfalls([*variants[0]], asked.mpi_args):
        console.warn(pitfall)
    launches = [PlannedLaunch(ranks, settings) for ranks in rank_counts for settings in variants]
    campaign = Campaign([*job.command, *argv], launches, asked.repeats or 1, launch_command.hosts)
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
            files.start_launch(run_id, job.saved_command(argv))
            variables = settings | {VARIED: " ".join(settings)}
            how = LaunchSettings(launch_command, ranks, asked.timeout, variables, run_id=run_id)
            exit_code = launch([*job.command, *argv], how, console, files).exit_code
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
