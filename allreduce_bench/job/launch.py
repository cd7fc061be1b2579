"""One launch of the ranks, and the set-up of the launching process."""

import math
import os
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypedDict

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.loading import torch_missing
from allreduce_bench.frameworks.mpi_library import INSTALL_MPI, mpi_missing
from allreduce_bench.job.allocation import describe_nodes, read_allocation
from allreduce_bench.job.base import Job, LaunchOptions
from allreduce_bench.job.console import Console
from allreduce_bench.job.hostfile import Host, parse_host_list, read_hostfile, warn_of_max_slots
from allreduce_bench.job.launch_command import LaunchCommand
from allreduce_bench.job.mpirun import Mpirun, find_mpirun
from allreduce_bench.job.srun import Srun
from allreduce_bench.job.supervisor import Supervisor
from allreduce_bench.job.torchrun import Torchrun
from allreduce_bench.job.watchdog import DEFAULT_TIMEOUT
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.finding_files import FindingFiles
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.recording import Outputs, Recorder
from allreduce_bench.results.rows import new_run_id
from allreduce_bench.world import detect_launcher


@dataclass(frozen=True)
class LaunchSettings:
    launch_command: LaunchCommand
    ranks: int
    timeout: float | None  # seconds without progress before the job is ended
    variables: Mapping[str, str] = field(default_factory=dict)  # An empty value unsets one.
    time_limit: float = math.inf  # seconds before the job is ended even if it makes progress
    run_id: str = field(default_factory=new_run_id)


class LaunchOutcome(NamedTuple):
    exit_code: int
    error: str | None  # the message that ended the job, which the console has already shown


def launch(
    job: Sequence[str], settings: LaunchSettings, console: Console, recorder: Recorder
) -> LaunchOutcome:
    """Run `python -m` on every rank with the module and arguments in `job`, and wait for it."""
    launch_command = replace(settings.launch_command, variables=settings.variables)
    timeout = settings.timeout or DEFAULT_TIMEOUT
    supervisor = Supervisor(launch_command, settings.ranks, timeout, console, recorder)
    program = [sys.executable, "-m", *job, "--supervised", settings.run_id]
    return LaunchOutcome(supervisor.run(program, settings.time_limit), supervisor.error)


@contextmanager
def user_console(args: Namespace) -> Iterator[Console]:
    """Yield the console of the process that the user started, and make SIGTERM act as Ctrl-C."""
    console = Console(terminal=sys.stderr.isatty())
    console.stdout_is_taken = Outputs.from_args(args).takes_stdout
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    yield console
    console.flush()


@contextmanager
def collect_findings(files: FindingFiles, console: Console) -> Iterator[list[Finding]]:
    """Yield a list for findings, and then write it. Lost console output is recorded as failure."""
    with files.collecting() as findings:
        yield findings
        console.flush()


def can_start_ranks() -> bool:
    can_start_mpi = find_mpirun() or read_allocation()
    return bool(can_start_mpi and not mpi_missing()) or _would_start_torchrun()


def runs_under_torchrun() -> bool:
    """Return whether torchrun, or a launcher like it, has started the ranks or will start them."""
    launcher = detect_launcher()
    return launcher.transport == "torch" if launcher else _would_start_torchrun()


def _would_start_torchrun() -> bool:
    return not (find_mpirun() or torch_missing())


def choose_launch_command(
    options: LaunchOptions, console: Console, job: type[Job] = Job
) -> LaunchCommand:
    """Return mpirun set up for these options, or without one srun or torchrun."""
    try:
        mpi_args = shlex.split(options.mpi_args)
    except ValueError as error:
        raise BadInput(f"cannot read --mpi-args: {error}. Balance its quotes") from None
    place = choose_hosts(options, console)
    hosts = place["hosts"]
    if place["allocated"] and not (find_mpirun() or mpi_args):
        return Srun(**place)
    if not _would_start_torchrun():
        is_from_slurm = bool(place["allocated"]) and not (options.hostfile or options.hosts)
        # As without hosts, -np may be more than the slots that the user never counted.
        may_oversubscribe = options.oversubscribe or is_from_slurm
        mpirun = Mpirun(
            **place,
            extra_arguments=mpi_args,
            oversubscribe=may_oversubscribe,
            bind=not job.uses_all_cores,
        )
        if any(host.max_slots for host in hosts) and not mpirun.is_open_mpi:
            warn_of_max_slots(hosts, "only Open MPI supports it", console.warn)
        return mpirun
    if hosts or mpi_args:
        raise BadInput(
            "--hostfile, -H and --mpi-args need mpirun, and there is none beside Python or on "
            "PATH. On each host run: torchrun --nnodes HOSTS --nproc-per-node RANKS --node-rank "
            f"INDEX --master-addr FIRST_HOST -m {' '.join(job.command)}. Or get MPI. {INSTALL_MPI}"
        )
    return Torchrun(**place, threads=len(os.sched_getaffinity(0)) if job.uses_all_cores else 1)


class _Place(TypedDict):
    """The fields of a `LaunchCommand` that say where its ranks go."""

    hosts: list[Host]
    allocated: Sequence[Host]
    local_slots: int


def choose_hosts(options: LaunchOptions, console: Console) -> _Place:
    """Return the hosts of --hostfile, of -H or else of Slurm, with their slots multiplied by -g."""
    hosts = read_hostfile(options.hostfile, console.warn) if options.hostfile else []
    if options.hosts is not None:
        hosts = parse_host_list(options.hosts, console.warn)
    allocation, gpus = read_allocation(bool(options.gpus)), options.gpus or 1
    if int(os.environ.get("SLURM_HET_SIZE") or 1) > 1 and not hosts:
        raise BadInput(
            "this Slurm job is heterogeneous, and we can start ranks only in one of its parts. "
            "Start the command with srun --het-group=0,1, or ask for all nodes in one part"
        )
    if allocation and (outside := [host.name for host in hosts if not allocation.has_all([host])]):
        console.warn(
            f"Slurm job {allocation.job_id} has no node named {fold_hosts(outside)}, so the ranks "
            "may not start. Use its own node names"
        )
        allocation = None
    if allocation and allocation.is_only_this_host and not hosts:
        # A shell from srun has one task, which says nothing of how many ranks its user wants.
        if (slots := allocation.hosts[0].slots) > 1:
            console.say(f"# {describe_nodes(allocation.job_id, allocation.hosts)}")
        return _Place(hosts=[], allocated=(), local_slots=slots * gpus * (slots > 1))
    if allocation:
        names = {host.name for host in hosts or allocation.hosts}
        given = [host for host in allocation.hosts if host.name in names]
        hosts = allocation.select(hosts) if hosts else given
        asked, has = (sum(host.slots for host in own) for own in (hosts, given))
        console.say(
            f"# {describe_nodes(allocation.job_id, given)}"
            + f"; you asked for {asked}" * (asked != has)
        )
    if gpus > 1:
        warn_of_max_slots(hosts, "-g multiplies the slots", console.warn)
        hosts = [replace(host, slots=host.slots * gpus, max_slots=None) for host in hosts]
    return _Place(hosts=hosts, allocated=allocation.hosts if allocation else (), local_slots=0)
