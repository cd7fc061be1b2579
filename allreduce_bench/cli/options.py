"""The parser, the types of flags' values, and the flags that several commands share."""

import argparse
import math
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.mpi_library import THREAD_LEVELS
from allreduce_bench.host.redaction import redact_message
from allreduce_bench.units import parse_bytes, parse_link_rate
from allreduce_bench.version import VERSION

_Value = TypeVar("_Value")


class FlagGroup:
    """The flags under one heading of --help."""

    def __init__(self, group: argparse._ArgumentGroup) -> None:
        self._group = group

    def add(self, usage: str, help_text: str, **options: object) -> None:
        """Add a flag written as in the help, such as `-o --output FILE`, with argparse's `options`.

        A flag with no placeholder, such as `--verbose`, is a switch that takes no value.
        """
        *flags, last = usage.split()
        add_argument: Callable[..., object] = self._group.add_argument
        if last.startswith("-"):
            add_argument(*flags, last, help=help_text, action="store_true", **options)
        else:
            add_argument(*flags, help=help_text, metavar=last, **options)

    def exclusive(self) -> "FlagGroup":
        """Return a group under the same heading, of whose flags only one may be given."""
        return FlagGroup(self._group.add_mutually_exclusive_group())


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
            description=textwrap.fill(description, 78, break_on_hyphens=False),
            epilog=f"for example:{listed}\n\n{epilog}".rstrip(),
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.add_argument("--version", action="version", version=f"allreduce-bench {VERSION}")

    def group(self, heading: str) -> FlagGroup:
        return FlagGroup(self.add_argument_group(heading))

    def error(self, message: str) -> NoReturn:
        message = redact_message(message)
        if "--mpi-args: expected one" in message:
            message += '. Join them with an equals sign: --mpi-args="--bind-to none"'
        raise BadInput(f"{message}. See `{self.prog} --help`")


def whole_number(minimum: int, maximum: int = 1 << 31) -> Callable[[str], int]:
    """Return an argparse type that accepts the integers in this range."""

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or len(text) > 20 or not minimum <= int(text) <= maximum:
            limit = f"from {minimum} to {maximum}" if maximum < 1 << 31 else f"of {minimum} or more"
            raise argparse.ArgumentTypeError(f"give a whole number {limit}, not {text!r}")
        return int(text)

    return parse


def positive_number(text: str) -> float:
    """Parse a flag's value as a finite number above 0."""
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number above 0, not {text!r}")


def as_flag_type(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """Return `parse` as an argparse type. Unwrapped, argparse would replace its error messages."""

    def parse_keeping_message(text: str) -> _Value:
        try:
            return parse(text)
        except BadInput as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_keeping_message


def _parse_rank_counts(text: str) -> list[int]:
    return list(dict.fromkeys(map(whole_number(1, 1_000_000), text.split(","))))


def _refuse_n_flag(text: str) -> NoReturn:
    raise argparse.ArgumentTypeError("there is no such flag. For the number of ranks, write -np")


def add_np_option(
    group: FlagGroup, metavar: str, help_text: str, parse: Callable[[str], object]
) -> None:
    """Add -np, and refuse -n, which argparse would take as short for it."""
    group.add(f"-np --np {metavar}", help_text, type=parse)
    with suppress(argparse.ArgumentError):  # The benchmark has a -n of its own, from nccl-tests.
        group.add("-n N", argparse.SUPPRESS, type=_refuse_n_flag, nargs="?", const="")


def add_link_rate_option(group: FlagGroup, purpose: str) -> None:
    help_text = (
        f"the speed of one link of the fastest network, such as 100gbit or 12.5GB/s. {purpose}"
    )
    group.add("--link-rate RATE", help_text, type=as_flag_type(parse_link_rate))


def add_device_memory_option(group: FlagGroup, default: str) -> None:
    help_text = f"the memory of one GPU, such as 80G (default: {default})"
    group.add("--device-memory SIZE", help_text, type=as_flag_type(_parse_device_memory))


def _parse_device_memory(text: str) -> int:
    if text.strip().replace(".", "").isdecimal() and len(text) < 7:
        raise BadInput(f"{text} bytes is no device's memory. Add a unit, as in {text}G")
    return parse_bytes(text)


def add_launch_options(parser: Parser, repeats: bool = True, rank_lists: bool = True) -> None:
    """Add the flags that every command with ranks has, including those for findings."""
    group = parser.group("starting the ranks (not under mpirun, srun or torchrun)")
    add, hosts = group.add, group.exclusive()
    ranks = "the number of ranks (default: all slots of the hosts or of Slurm, else 2 or the GPUs)"
    more, note = ("[,N...]", ". A list gives one launch for each") if rank_lists else ("", "")
    add_np_option(group, f"N{more}", ranks + note, _parse_rank_counts)
    hosts.add("--hostfile FILE", "the hosts to run on, in any launcher's format", type=Path)
    hosts.add("-H --hosts HOST:SLOTS,...", "the hosts to run on, such as gpu[01-04]:8")
    add("--oversubscribe", "allow more ranks than the hosts have slots")
    add("--mpi-args ARGS", 'more arguments for mpirun, written as --mpi-args="..."', default="")
    if repeats:
        add("--repeats N", "repeat each launch N times, shuffled", type=whole_number(1, 10_000))
        add(
            "--vary NAME=A,B,...",
            "launch once for each value of an environment variable. An empty value unsets it. "
            "Repeat the flag to try every combination",
            action="append",
        )
    add = parser.group("running the job").add
    add(
        "--timeout SECONDS",
        "end the job after this long without progress (default: 300, or more if steps are slow)",
        type=positive_number,
    )
    add(
        "--thread-level LEVEL",
        f"MPI's thread level: {', '.join(THREAD_LEVELS)} (default: single, unless more is needed)",
        choices=THREAD_LEVELS,
    )
    add("--supervised RUN_ID", argparse.SUPPRESS)
    parser.set_defaults(repeats=None, vary=None, gpus=None)
    add_finding_options(parser)


def add_finding_options(parser: Parser) -> None:
    add = parser.group("saving the verdict for other programs (a FILE of - is stdout)").add
    add("--json FILE", "write the findings as JSON", type=Path)
    add("--junit FILE", "write the findings as JUnit XML, for CI", type=Path)
    add("--prometheus FILE", "write the findings as Prometheus metrics", type=Path)


def add_output_options(parser: Parser, benchmark: bool = True, plots: bool = True) -> None:
    """Add --csv and --label, with --plot if `plots` and --samples if `benchmark`."""
    add = parser.group("output").add
    add("--csv FILE", "append the results to this file, or print them if it is -", type=Path)
    if plots:
        add("--plot FILE", "draw the results into a .png, .svg or .pdf file", type=Path)
    if benchmark:
        add("--samples FILE", "append the time of every step of every rank to this CSV", type=Path)
    add("--label TEXT", "your own name for this run, saved in each row")
