"""The entry point, which picks the command and turns errors into a message and an exit code."""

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
    """Return a `Command` from names that are relative to `cli` and to the package."""
    return Command(f"allreduce_bench.cli.{parser}", f"allreduce_bench.{code}", summary)


BENCHMARK = _command("benchmark:benchmark_parser", "commands.benchmark:Measure")
COMMANDS = {
    "accept": _command(
        "cluster:accept_parser", "accept.command:Accept", "test a cluster, and name nodes to drain"
    ),
    "tune": _command(
        "cluster:tune_parser", "tune.command:run", "find faster settings for MPI, NCCL or Horovod"
    ),
    "replay": _command(
        "cluster:replay_parser", "replay.command:ReplayJob", "summarize and rerun a job's trace"
    ),
    "plan": _command(
        "plan:plan_parser", "plan.command:PlanJob", "choose a parallel layout for a model"
    ),
    "plot": _command("saved:plot_parser", "commands.plot:run", "draw saved results"),
    "report": _command(
        "saved:report_parser", "commands.advice:report", "write an HTML report of saved results"
    ),
    "compare": _command(
        "saved:compare_parser", "commands.compare:run", "check new results for regressions"
    ),
    "fit": _command(
        "saved:fit_parser", "commands.advice:fit", "fit a cost model to sweeps, and advise from it"
    ),
    "import": _command(
        "saved:import_parser",
        "commands.import_logs:run",
        "convert logs of nccl-tests, OSU, IMB, Horovod and KungFu to CSV",
    ),
    "hostfile": _command(
        "cluster:hostfile_parser", "commands.hostfile:run", "check and convert a hostfile"
    ),
    "doctor": _command(
        "cluster:doctor_parser", "commands.doctor:Doctor", "diagnose the set-up and each backend"
    ),
    "links": _command(
        "cluster:links_parser", "commands.links:Links", "find slow nodes and links, pair by pair"
    ),
    "install-horovod": _command(
        "cluster:install_horovod_parser",
        "commands.install_horovod:run",
        "build Horovod against the installed TensorFlow",
    ),
}
# `tune` starts these on its ranks. They are not for users.
INTERNAL_COMMANDS = {
    "tune-probe": _command("benchmark:tune_probe_parser", "tune.jobs:TrialJob"),
    "tune-check": _command("benchmark:tune_check_parser", "tune.jobs:ConformanceJob"),
}
_EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    return run_reporting_errors(_run_named_command, argv, "allreduce_bench")


def _run_named_command(argv: Sequence[str]) -> int:
    """Run the command that the first argument names, or the benchmark if it names none."""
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


def run_reporting_errors(
    command: Callable[[Sequence[str]], int], argv: Sequence[str] | None, name: str
) -> int:
    """Run a command, and turn any error into one message and an exit code.

    A traceback would exit with 1, which scripts read as a fault in the cluster.
    """
    _prepare_streams()
    try:
        from allreduce_bench.results.finding_files import reset_verdict_on_error

        argv = sys.argv[1:] if argv is None else argv
        with reset_verdict_on_error(argv[0] if argv and argv[0] in COMMANDS else name, argv):
            exit_code = command(argv)
        sys.stdout.flush()
    except BrokenPipeError:
        _drop_unwritten_output()
        return _EXIT_BROKEN_PIPE
    except (BadInput, OSError) as error:
        _drop_unwritten_output()
        return _print_error(f"error: {error}", EXIT_BAD_INPUT)
    except KeyboardInterrupt:
        return _print_error("\ninterrupted; finished rows are kept", EXIT_INTERRUPTED)
    except MemoryError:
        return _print_error("error: out of memory. Use less input, or free some", EXIT_JOB_FAILED)
    except Exception as error:
        message = f"error: allreduce-bench itself failed: {describe_error(error)}"
        return _print_error(message, EXIT_JOB_FAILED)
    return exit_code


def _prepare_streams() -> None:
    """Make printing safe even if a stream is closed, or cannot encode every character."""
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


def _print_error(message: str, exit_code: int) -> int:
    """Print the message if stderr still works, and return `exit_code`."""
    with suppress(OSError):
        print(message, file=sys.stderr)
    return exit_code
