"""The `hostfile` command."""

from collections.abc import Sequence
from pathlib import Path

from allreduce_bench.cli.options import Parser
from allreduce_bench.errors import EXIT_OK, choose
from allreduce_bench.job.hostfile import DIALECTS, format_hostfile, read_hostfile


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "allreduce-bench hostfile", "Check a hostfile of any dialect, and print it clean."
    )
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--to", default="openmpi", help=f"{', '.join(DIALECTS)} (default: openmpi)")
    args = parser.parse_args(argv)
    dialect = choose("dialect", args.to, DIALECTS)
    print(format_hostfile(read_hostfile(args.file), dialect), end="")
    return EXIT_OK
