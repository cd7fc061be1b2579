"""The entry point of a job, which decides whether this process is a rank or launches the ranks."""

import io
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout

from allreduce_bench.errors import EXIT_BAD_INPUT, BadInput
from allreduce_bench.job.base import Job
from allreduce_bench.job.campaign import run_campaign
from allreduce_bench.job.launch import collect_findings, user_console
from allreduce_bench.job.rank import RankProcess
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
        return RankProcess(job_type, list(argv), refusal, launcher).main()
    if (exit_code := job_type.run_directly(args, argv)) is not None:
        return exit_code
    if launcher:
        return RankProcess(job_type, list(argv), args, launcher).main()
    if args.supervised:  # Launching again from here would recurse for ever.
        raise BadInput("the launcher did not tell this process its rank. Run the launcher yourself")
    with user_console(args) as console:
        files = job_type.open_files(args, console)
        with collect_findings(files.verdicts, console):
            try:
                exit_code = run_campaign(job_type(args), argv, files, console)
            except BadInput:
                files.record_refusal(job_type.saved_command(argv))
                raise
            if exit_code == EXIT_BAD_INPUT:
                files.record_refusal(job_type.saved_command(argv))
    return exit_code
