"""Running a job: as a rank if a launcher started us, else by starting mpirun ourselves."""

import shlex
import signal
import sys
from collections.abc import Sequence

from allreduce_bench.errors import EXIT_BAD_INPUT, EXIT_JOB_FAILED, BadInput
from allreduce_bench.job.base import Job, LaunchOptions
from allreduce_bench.job.campaign import Campaign
from allreduce_bench.job.closing import draw_plot, print_summary
from allreduce_bench.job.console import Console
from allreduce_bench.job.hostfile import Host, parse_host_list, read_hostfile
from allreduce_bench.job.mpirun import Mpirun
from allreduce_bench.job.rank import Rank
from allreduce_bench.job.supervisor import Supervisor
from allreduce_bench.job.watchdog import DEFAULT_TIMEOUT
from allreduce_bench.results.recording import ResultFiles
from allreduce_bench.results.rows import new_run_id
from allreduce_bench.world import detect_launcher


def run_job(job_type: type[Job], argv: Sequence[str]) -> int:
    if launcher := detect_launcher():
        return Rank(job_type, argv, launcher).main()
    job = job_type(job_type.parser().parse_args(argv))
    asked = job.launch
    if asked.supervised:
        # Launching again from here would never end.
        raise BadInput(
            "mpirun did not tell this process its rank. Start the job with the launcher itself"
        )
    try:
        extra_arguments = shlex.split(asked.mpi_args)
    except ValueError as error:
        raise BadInput(f"cannot read --mpi-args: {error}. Balance its quotes") from None
    mpirun = Mpirun(_hosts(asked), extra_arguments, asked.oversubscribe, not job.wants_all_cores)
    rank_counts = asked.np or [sum(host.slots for host in mpirun.hosts) or job.default_ranks]
    for ranks in rank_counts:
        mpirun.check_slots(ranks)
        job.check_ranks(ranks)
    files = ResultFiles(job.outputs, job.row_type)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return _launch_all(job, argv, mpirun, rank_counts, files)


def _hosts(asked: LaunchOptions) -> list[Host]:
    if asked.hostfile:
        return read_hostfile(asked.hostfile)
    return [] if asked.hosts is None else parse_host_list(asked.hosts)


def _launch_all(
    job: Job, argv: Sequence[str], mpirun: Mpirun, rank_counts: list[int], files: ResultFiles
) -> int:
    asked, console = job.launch, Console(terminal=sys.stderr.isatty())
    campaign = Campaign([*job.command, *argv], rank_counts, asked.repeats or 1, job.outputs.csv)
    if campaign.finished:
        console.aside(f"Resuming: {len(campaign.finished)} of {campaign.total} launches are done")
    files.rows += campaign.earlier_rows()
    exit_codes = campaign.earlier_exit_codes()
    for index, ranks in campaign.remaining():
        if campaign.total > 1:
            console.say(f"# Launch {index + 1} of {campaign.total}")
        run_id = new_run_id()
        supervisor = Supervisor(mpirun, ranks, asked.timeout or DEFAULT_TIMEOUT, console, files)
        program = [sys.executable, "-m", *job.command, *argv, "--supervised", run_id]
        exit_codes.append(supervisor.run(program))
        if exit_codes[-1] == EXIT_BAD_INPUT and len(rank_counts) == 1:
            break  # every repeat would be refused alike
        campaign.mark(run_id, exit_codes[-1])
    campaign.end()
    if campaign.total > 1 and files.rows:
        print_summary(files, console)
        if failed := exit_codes.count(EXIT_JOB_FAILED):
            console.warn(
                f"{failed} of {campaign.total} launches failed; their finished rows are kept"
            )
    draw_plot(files, console)
    return max(exit_codes)
