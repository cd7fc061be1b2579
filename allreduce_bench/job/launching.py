"""Running a job: as a rank if a launcher started us, else by starting mpirun ourselves."""

import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence

from allreduce_bench.errors import EXIT_BAD_INPUT, EXIT_JOB_FAILED, BadInput
from allreduce_bench.job.base import Job
from allreduce_bench.job.campaign import Campaign
from allreduce_bench.job.console import Console
from allreduce_bench.job.hostfile import Host, parse_host_list, read_hostfile
from allreduce_bench.job.mpirun import Mpirun
from allreduce_bench.job.rank import Rank, finish_with_plot
from allreduce_bench.job.supervisor import Supervisor
from allreduce_bench.job.watchdog import DEFAULT_TIMEOUT
from allreduce_bench.results.rows import new_run_id
from allreduce_bench.world.launchers import detect_launcher


def run_job(job_type: type[Job], argv: Sequence[str]) -> int:
    if launcher := detect_launcher():
        return Rank(job_type, argv, launcher).main()
    args = job_type.parser().parse_args(argv)
    if args.supervised:
        # Launching again from here would never end.
        raise BadInput(
            "mpirun did not tell this process its rank. Start the job with the launcher itself"
        )
    job = job_type(args)
    try:
        extra_arguments = shlex.split(args.mpi_args)
    except ValueError as error:
        raise BadInput(f"cannot read --mpi-args: {error}. Balance its quotes") from None
    mpirun = Mpirun(_hosts(args), extra_arguments, args.oversubscribe, not job.wants_all_cores)
    rank_counts = args.np or [sum(host.slots for host in mpirun.hosts) or job.default_ranks]
    for ranks in rank_counts:
        mpirun.check_slots(ranks)
        job.check_ranks(ranks)
    job.check_outputs()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return _launch_all(job, argv, mpirun, rank_counts)


def _hosts(args: Namespace) -> list[Host]:
    if args.hostfile:
        return read_hostfile(args.hostfile)
    return [] if args.hosts is None else parse_host_list(args.hosts)


def _launch_all(job: Job, argv: Sequence[str], mpirun: Mpirun, rank_counts: list[int]) -> int:
    args, console = job.args, Console(terminal=sys.stderr.isatty())
    campaign = Campaign([*job.command, *argv], rank_counts, args.repeats or 1, args.csv)
    if campaign.finished:
        console.aside(f"Resuming: {len(campaign.finished)} of {campaign.total} launches are done")
    rows, exit_codes = campaign.earlier_rows(), campaign.earlier_exit_codes()
    for index, ranks in campaign.remaining():
        if campaign.total > 1:
            console.say(f"# Launch {index + 1} of {campaign.total}")
        run_id = new_run_id()
        supervisor = Supervisor(mpirun, ranks, args.timeout or DEFAULT_TIMEOUT, console)
        program = [sys.executable, "-m", *job.command, *argv, "--supervised", run_id]
        exit_codes.append(supervisor.run(program))
        rows += [job.row_type(**row) for row in supervisor.rows]
        if exit_codes[-1] == EXIT_BAD_INPUT and len(rank_counts) == 1:
            break  # every repeat would be refused alike
        campaign.mark(run_id, exit_codes[-1])
    campaign.end()
    if campaign.total > 1 and rows:
        from allreduce_bench.analysis.summary import summary_lines

        for line in ["", *summary_lines(rows)]:
            console.say(line)
        if failed := exit_codes.count(EXIT_JOB_FAILED):
            console.warn(
                f"{failed} of {campaign.total} launches failed; their finished rows are kept"
            )
    if args.plot and rows:
        return finish_with_plot(job, rows, console, max(exit_codes))
    return max(exit_codes)
