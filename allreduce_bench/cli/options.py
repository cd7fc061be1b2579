"""The parser, and the flags that every launching command shares."""

import argparse
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.mpi_library import THREAD_LEVELS
from allreduce_bench.host.redaction import without_secrets
from allreduce_bench.units import parse_link_rate
from allreduce_bench.version import VERSION


class Parser(argparse.ArgumentParser):
    """Raises `BadInput` for a bad command line, so that a job of many ranks reports it once.

    `examples` are arguments for the end of the help. `required` is what the usage line shows.
    """

    def __init__(
        self,
        prog: str,
        description: str,
        epilog: str = "",
        *,
        examples: Sequence[str],
        required: str = "",
    ) -> None:
        listed = "".join(f"\n  {prog} {arguments}" for arguments in examples)
        super().__init__(
            prog=prog,
            usage=f"{prog} {required}".rstrip() + " [options]",
            description=description,
            epilog=f"for example:{listed}\n\n{epilog}".rstrip(),
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.add_argument("--version", action="version", version=f"allreduce-bench {VERSION}")

    def error(self, message: str) -> NoReturn:
        message = without_secrets(message)
        if "--mpi-args: expected one" in message:
            message += '. Join them with an equals sign: --mpi-args="--bind-to none"'
        raise BadInput(f"{message}. See `{self.prog} --help`")


def whole_number(least: int, most: int = 1 << 31) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or len(text) > 20 or not least <= int(text) <= most:
            limit = f"from {least} to {most}" if most < 1 << 31 else f"of {least} or more"
            raise argparse.ArgumentTypeError(f"give a whole number {limit}, not {text!r}")
        return int(text)

    return parse


def positive_number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"give a number above 0, not {text!r}")
    return value


def as_flag_type(parse: Callable[[str], float]) -> Callable[[str], float]:
    """argparse puts its own words in place of a ValueError's."""

    def checked(text: str) -> float:
        try:
            return parse(text)
        except BadInput as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def add_link_rate_option(add: Callable[..., object], use: str) -> None:
    add(
        "--link-rate",
        type=as_flag_type(parse_link_rate),
        metavar="RATE",
        help=f"{use}; write it like 100gbit or 12.5GB/s",
    )


def _rank_counts(text: str) -> list[int]:
    return list(dict.fromkeys(map(whole_number(1, 1_000_000), text.split(","))))


def _refuse_n(text: str) -> NoReturn:
    raise argparse.ArgumentTypeError("there is no such flag. For the number of ranks, write -np")


def add_launch_options(parser: Parser, repeats: bool = True, rank_lists: bool = True) -> None:
    group = parser.add_argument_group("starting the ranks (when no launcher has)")
    add = group.add_argument
    shown, meaning = ("N[,N...]", "ranks; a list runs each") if rank_lists else ("N", "ranks")
    add("-np", "--np", type=_rank_counts, metavar=shown, help=meaning)
    # argparse would take -n as short for -np. The benchmark has a -n of its own, from nccl-tests.
    with suppress(argparse.ArgumentError):
        add("-n", type=_refuse_n, help=argparse.SUPPRESS)
    where = group.add_mutually_exclusive_group()
    where.add_argument("--hostfile", type=Path, metavar="FILE", help="in any launcher's dialect")
    where.add_argument("-H", "--hosts", metavar="HOST:SLOTS,...")
    add("--oversubscribe", action="store_true", help="allow more ranks than the hosts' slots")
    add("--mpi-args", default="", metavar='"..."', help='for mpirun; write --mpi-args="..."')
    if repeats:
        add("--repeats", type=whole_number(1, 10_000), help="launches of each -np, shuffled")
        add(
            "--vary",
            action="append",
            metavar="NAME=A,B,...",
            help="a launch for each value of a variable; an empty one is unset. May be repeated",
        )
    add = parser.add_argument_group("the job").add_argument
    add(
        "--timeout",
        type=positive_number,
        metavar="SECONDS",
        help="end the job after this long without progress (default: 300, more for slow steps)",
    )
    add(
        "--thread-level",
        choices=THREAD_LEVELS,
        help="MPI's thread level (default: single, or multiple where it is needed)",
    )
    add("--supervised", help=argparse.SUPPRESS)
    parser.set_defaults(repeats=None, vary=None, gpus=None)
    add_finding_options(parser)


def add_finding_options(parser: Parser) -> None:
    add = parser.add_argument_group(
        "findings, for other programs (- is standard output)"
    ).add_argument
    add("--json", type=Path, metavar="FILE", help="as JSON")
    add("--junit", type=Path, metavar="FILE", help="as JUnit XML, for CI")
    add("--prometheus", type=Path, metavar="FILE", help="as Prometheus metrics")


def add_output_options(parser: Parser, benchmark: bool = True, plots: bool = True) -> None:
    add = parser.add_argument_group("output").add_argument
    add(
        "--csv",
        type=Path,
        metavar="FILE",
        help="append the rows to this file; - is standard output",
    )
    if plots:
        add("--plot", type=Path, metavar="FILE", help="draw the results: .png, .svg or .pdf")
    if benchmark:
        add("--samples", type=Path, metavar="FILE", help="append every timed step of every rank")
    add("--label", metavar="TEXT", help="your own name for this run, saved in each row")
