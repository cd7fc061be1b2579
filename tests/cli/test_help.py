import shlex

import pytest

from allreduce_bench.cli.main import COMMANDS, main
from model_bench.cli import main as model_bench
from tests.released.surface import parser_of


@pytest.mark.parametrize(
    "command",
    [(main,), (model_bench,), *((main, name) for name in COMMANDS)],
    ids=lambda c: c[-1] if c[1:] else c[0].__module__,
)
def test_each_commands_help_has_examples_that_it_takes(command):
    parser = parser_of(*command)
    usage, *_ = text = parser.format_help().split("\n\n")
    assert usage.startswith(f"usage: {parser.prog} ") and "\n" not in usage
    _, *examples = next(part for part in text if part.startswith("for example:")).splitlines()
    assert examples
    _, ungrouped, *groups = parser._action_groups
    assert not groups or [flag.dest for flag in ungrouped._group_actions] == ["help", "version"]
    for example in examples:
        parser.parse_args(shlex.split(example.strip().removeprefix(parser.prog)))
