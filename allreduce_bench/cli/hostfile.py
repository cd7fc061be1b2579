"""The `hostfile` command."""

from collections.abc import Sequence
from pathlib import Path

from allreduce_bench.cli.options import Parser
from allreduce_bench.cli.saved import warn
from allreduce_bench.errors import EXIT_OK, choose
from allreduce_bench.job.hostfile import (
    DIALECTS,
    format_hostfile,
    read_hostfile,
    warn_of_lost_limits,
)


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "allreduce-bench hostfile", "Check a hostfile of any dialect, and print it clean."
    )
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--to", default="openmpi", help=f"{', '.join(DIALECTS)} (default: openmpi)")
    args = parser.parse_args(argv)
    dialect = choose("dialect", args.to, DIALECTS)
    hosts = read_hostfile(args.file, warn)
    print(format_hostfile(hosts, dialect), end="")
    if dialect != "openmpi":
        warn_of_lost_limits(hosts, "only Open MPI takes it", warn)
    return EXIT_OK
