"""A campaign: all the launches that one command asks for with -np, --vary and --repeats."""

import time
from collections.abc import Sequence

from allreduce_bench.errors import EXIT_BAD_INPUT, EXIT_INTERRUPTED, EXIT_JOB_FAILED, BadInput
from allreduce_bench.host.variables import VARIED
from allreduce_bench.job.base import Job
from allreduce_bench.job.console import Console
from allreduce_bench.job.journal import Journal, PlannedLaunch
from allreduce_bench.job.launch import LaunchSettings, choose_launch_command, launch
from allreduce_bench.job.launch_command import LaunchCommand
from allreduce_bench.job.varying import describe_variables, parse_vary, vary_warnings
from allreduce_bench.results.recording import ResultFiles
from allreduce_bench.units import time_left


def run_campaign(job: Job, argv: Sequence[str], files: ResultFiles, console: Console) -> int:
    """Run every launch that is not yet done, and return the highest exit code of all."""
    options, command = job.launch_options, [*job.command, *argv]
    launch_command = choose_launch_command(options, console, type(job))
    launches = _plan_launches(job, launch_command, console)
    journal = Journal(command, launches, options.repeats or 1, launch_command.hosts)
    try:
        journal.resume(files, console)
        remaining, began = journal.remaining_launches(), time.monotonic()
        for done, (ranks, varied) in enumerate(remaining):
            if journal.total > 1:
                heading = f"# Launch {len(journal.exit_codes) + 1} of {journal.total}"
                left = time_left(time.monotonic() - began, done / len(remaining))
                console.say(" ".join(filter(None, [heading, describe_variables(varied), left])))
            run_id = journal.start_launch()
            files.start_launch(run_id, job.saved_command(argv))
            env = varied | {VARIED: " ".join(varied)}
            settings = LaunchSettings(launch_command, ranks, options.timeout, env, run_id=run_id)
            if (exit_code := job.launch_ranks(command, settings, console, files)) is None:
                exit_code = launch(command, settings, console, files).exit_code
            files.end_launch(exit_code)
            journal.finish_launch(exit_code, files.verdicts.findings)
            if exit_code == EXIT_BAD_INPUT and len(launches) == 1:
                break  # Every repeat would be refused for the same reason.
        journal.delete()
    except (BadInput, KeyboardInterrupt) as error:
        files.end_launch(EXIT_BAD_INPUT if isinstance(error, BadInput) else EXIT_INTERRUPTED)
        raise
    finally:
        journal.unlock()
    if journal.total > 1 and files.rows:
        _print_summary(journal, files, console)
    job.draw_plot(files, console)
    return max(journal.exit_codes)


def _plan_launches(job: Job, command: LaunchCommand, console: Console) -> list[PlannedLaunch]:
    """Check -np and --vary, and return a launch for each combination of their values."""
    options = job.launch_options
    default_ranks = command.slots or options.gpus or job.default_ranks()
    rank_counts = [count * (options.gpus or 1) for count in options.np or ()] or [default_ranks]
    for ranks in rank_counts:
        command.check_slots(ranks)
        job.check_ranks(ranks)
    combinations = parse_vary(options.vary or ())
    job.check_varied([*combinations[0]])
    for warning in vary_warnings([*combinations[0]], options.mpi_args):
        console.warn(warning)
    return [PlannedLaunch(ranks, varied) for ranks in rank_counts for varied in combinations]


def _print_summary(journal: Journal, files: ResultFiles, console: Console) -> None:
    """Print the statistics over all launches, and with --vary the best values for each case."""
    from allreduce_bench.analysis.fastest import best_settings_table
    from allreduce_bench.analysis.summary import summary_lines

    lines = ["", *summary_lines(files.rows)]
    if journal.launches[0].variables:
        names = dict.fromkeys(describe_variables(one.variables) for one in journal.launches)
        by_run = {run_id: describe_variables(one.variables) for run_id, one in journal.finished()}
        lines += ["", *best_settings_table(files.rows, by_run, [*names]).lines()]
    for line in lines:
        console.say(line)
    if failed := journal.exit_codes.count(EXIT_JOB_FAILED):
        console.warn(f"{failed} of {journal.total} launches failed; finished rows are kept")
