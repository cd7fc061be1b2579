"""The entry point: picks the command, and turns refusals into one message and an exit code."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import NamedTuple

from allreduce_bench.errors import (
    EXIT_BAD_INPUT,
    EXIT_INTERRUPTED,
    EXIT_JOB_FAILED,
    BadInput,
    choose,
    describe_error,
)


class Command(NamedTuple):
    """Names a command's parser and its code as `module:name`, so that only the chosen one loads.

    The code is a `Job` class, or for a command that starts no ranks a function of the arguments.
    """

    parser: str
    code: str
    summary: str = ""


def _command(parser: str, code: str, summary: str = "") -> Command:
    return Command(f"allreduce_bench.cli.{parser}", f"allreduce_bench.{code}", summary)


BENCHMARK = _command("benchmark:benchmark", "commands.benchmark:Measure")
COMMANDS = {
    "accept": _command(
        "cluster:accept",
        "accept.command:Accept",
        "say whether a cluster is good, and what to drain",
    ),
    "tune": _command(
        "cluster:tune",
        "tune.command:run",
        "find and prove faster settings for MPI, NCCL or Horovod",
    ),
    "replay": _command(
        "cluster:replay",
        "replay.command:ReplayJob",
        "say what a job's trace communicates, and run the same calls",
    ),
    "plot": _command("saved:plot", "commands.plot:run", "draw saved results"),
    "report": _command(
        "saved:report",
        "commands.advice:report",
        "write one HTML file of findings, plots and tables",
    ),
    "compare": _command(
        "saved:compare", "commands.compare:run", "judge new results against old ones"
    ),
    "fit": _command(
        "saved:fit",
        "commands.advice:fit",
        "fit a cost model: best backend by size, fusion size, projections",
    ),
    "import": _command(
        "saved:import_logs",
        "commands.import_logs:run",
        "turn logs of nccl-tests, OSU, IMB, Horovod and KungFu into CSV",
    ),
    "hostfile": _command(
        "cluster:hostfile",
        "commands.hostfile:run",
        "check a hostfile, and print it in a launcher's dialect",
    ),
    "doctor": _command(
        "cluster:doctor",
        "commands.doctor:Doctor",
        "say what works here, and how to fix what does not",
    ),
    "links": _command(
        "cluster:links",
        "commands.links:Links",
        "measure every pair of hosts, and name a slow node or link",
    ),
    "install-horovod": _command(
        "cluster:install_horovod",
        "commands.install_horovod:run",
        "build Horovod against the installed TensorFlow",
    ),
}
# `tune` starts these on its ranks. They are not for users.
INTERNAL_COMMANDS = {
    "tune-probe": _command("benchmark:tune_probe", "tune.jobs:Probe"),
    "tune-check": _command("benchmark:tune_check", "tune.jobs:Conformance"),
}
_EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(_dispatch, argv, "allreduce_bench")


def _dispatch(argv: Sequence[str]) -> int:
    if not argv or argv[0].startswith("-"):
        return run_command(BENCHMARK, argv)
    command = INTERNAL_COMMANDS.get(argv[0]) or COMMANDS[choose("command", argv[0], COMMANDS)]
    return run_command(command, argv[1:])


def run_command(command: Command, argv: Sequence[str]) -> int:
    """Parse the command line, run the command, and return its exit code."""
    parser, code = resolve_name(command.parser)(), resolve_name(command.code)
    if not isinstance(code, type):
        return int(code(parser.parse_args(argv)))
    from allreduce_bench.job import run_job

    return run_job(code, parser, argv)


def guarded(command: Callable[[Sequence[str]], int], argv: Sequence[str] | None, name: str) -> int:
    """Run a command and turn any error into one message.

    A traceback would exit with 1, which scripts read as a fault in the cluster.
    """
    _prepare_streams()
    try:
        from allreduce_bench.results.finding_files import no_stale_verdict

        argv = sys.argv[1:] if argv is None else argv
        with no_stale_verdict(argv[0] if argv and argv[0] in COMMANDS else name, argv):
            exit_code = command(argv)
        sys.stdout.flush()
    except BrokenPipeError:
        _drop_unwritten_output()
        return _EXIT_BROKEN_PIPE
    except (BadInput, OSError) as error:
        _drop_unwritten_output()
        return _exit_with(f"error: {error}", EXIT_BAD_INPUT)
    except KeyboardInterrupt:
        return _exit_with("\ninterrupted; finished rows are kept", EXIT_INTERRUPTED)
    except MemoryError:
        return _exit_with(
            "error: out of memory. Give less at a time, or free some", EXIT_JOB_FAILED
        )
    except Exception as error:
        return _exit_with(
            f"error: allreduce-bench itself failed: {describe_error(error)}", EXIT_JOB_FAILED
        )
    return exit_code


def _prepare_streams() -> None:
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:  # The stream was closed when we started.
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An ASCII locale has no µ.


def _drop_unwritten_output() -> None:
    """Discard output that cannot be written, or Python would retry at exit and print an error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _exit_with(message: str, exit_code: int) -> int:
    with suppress(OSError):
        print(message, file=sys.stderr)
    return exit_code
