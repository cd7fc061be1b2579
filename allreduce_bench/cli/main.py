"""The entry point: picks the command, and turns refusals into one message and an exit code."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module

from allreduce_bench.errors import (
    EXIT_BAD_INPUT,
    EXIT_INTERRUPTED,
    EXIT_JOB_FAILED,
    BadInput,
    choose,
    describe_error,
)

# Name: module and summary. Only the chosen module is imported.
COMMANDS = {
    "accept": ("accept", "say whether a cluster is good, and what to drain"),
    "tune": ("tune", "find and prove faster settings for MPI, NCCL or Horovod"),
    "replay": ("replay", "say what a job's trace communicates, and run the same calls"),
    "plot": ("plot", "draw saved results"),
    "report": ("report", "write one HTML file of findings, plots and tables"),
    "compare": ("compare", "judge new results against old ones"),
    "fit": ("fit", "fit a cost model: best backend by size, fusion size, projections"),
    "import": ("import_logs", "turn logs of nccl-tests, OSU, IMB, Horovod and KungFu into CSV"),
    "hostfile": ("hostfile", "check a hostfile, and print it in a launcher's dialect"),
    "doctor": ("doctor", "say what works here, and how to fix what does not"),
    "links": ("links", "measure every pair of hosts, and name a slow node or link"),
    "install-horovod": ("install_horovod", "build Horovod against the installed TensorFlow"),
}
_EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(_dispatch, argv, "allreduce_bench")


def _dispatch(argv: Sequence[str]) -> int:
    module = "measure"
    if argv and not argv[0].startswith("-"):
        module, argv = COMMANDS[choose("command", argv[0], COMMANDS)][0], argv[1:]
    exit_code: int = import_module(f"allreduce_bench.cli.{module}").main(argv)
    return exit_code


def guarded(command: Callable[[Sequence[str]], int], argv: Sequence[str] | None, name: str) -> int:
    """No error leaves as a traceback, whose exit code would read as a fault that was measured."""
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
        return _end(f"error: {error}", EXIT_BAD_INPUT)
    except KeyboardInterrupt:
        return _end("\ninterrupted; finished rows are kept", EXIT_INTERRUPTED)
    except MemoryError:
        return _end("error: out of memory. Give less at a time, or free some", EXIT_JOB_FAILED)
    except Exception as error:
        return _end(
            f"error: allreduce-bench itself failed: {describe_error(error)}", EXIT_JOB_FAILED
        )
    return exit_code


def _prepare_streams() -> None:
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:  # started with it closed
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale has no µ


def _drop_unwritten_output() -> None:
    """Or Python would try again as it exits, and fail aloud."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _end(message: str, exit_code: int) -> int:
    with suppress(OSError):
        print(message, file=sys.stderr)
    return exit_code
