"""The `model-bench` command."""

from collections.abc import Sequence
from functools import partial

from allreduce_bench.cli.main import Command, run_command, run_reporting_errors

TRAIN = Command("model_bench.options:make_parser", "model_bench.command:Train")


def main(argv: Sequence[str] | None = None) -> int:
    return run_reporting_errors(partial(run_command, TRAIN), argv, "model_bench")
