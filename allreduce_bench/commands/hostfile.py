"""The `hostfile` command."""

from argparse import Namespace

from allreduce_bench.commands.saved import warn
from allreduce_bench.errors import EXIT_OK, choose
from allreduce_bench.job.hostfile import DIALECTS, format_hostfile, read_hostfile, warn_of_max_slots


def run(args: Namespace) -> int:
    """Print a hostfile in the dialect of --to, with a warning for whatever that drops."""
    dialect = choose("dialect", args.to, DIALECTS)
    hosts = read_hostfile(args.file, warn)
    print(format_hostfile(hosts, dialect), end="")
    if dialect != "openmpi":
        warn_of_max_slots(hosts, "only Open MPI supports it", warn)
    return EXIT_OK
