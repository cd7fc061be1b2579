"""The `hostfile` command."""

from argparse import Namespace

from allreduce_bench.commands.saved import warn
from allreduce_bench.errors import EXIT_OK, choose
from allreduce_bench.job.hostfile import (
    DIALECTS,
    format_hostfile,
    read_hostfile,
    warn_of_lost_limits,
)


def run(args: Namespace) -> int:
    dialect = choose("dialect", args.to, DIALECTS)
    hosts = read_hostfile(args.file, warn)
    print(format_hostfile(hosts, dialect), end="")
    if dialect != "openmpi":
        warn_of_lost_limits(hosts, "only Open MPI takes it", warn)
    return EXIT_OK
