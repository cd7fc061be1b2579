import shlex

import pytest

from allreduce_bench.cli.main import BENCHMARK, COMMANDS
from model_bench.cli import TRAIN
from tests.released.surface import parser_of


@pytest.mark.parametrize("command", [BENCHMARK, TRAIN, *COMMANDS.values()], ids=lambda c: c.parser)
def test_each_commands_help_has_examples_that_it_takes(command):
    parser = parser_of(command)
    usage, *_ = text = parser.format_help().split("\n\n")
    assert usage.startswith(f"usage: {parser.prog} ") and "\n" not in usage
    for flag in parser._actions:
        assert not flag.required or (flag.option_strings or [flag.metavar])[0] in usage
    _, *examples = next(part for part in text if part.startswith("for example:")).splitlines()
    assert examples
    _, ungrouped, *groups = parser._action_groups
    assert not groups or [flag.dest for flag in ungrouped._group_actions] == ["help", "version"]
    for example in examples:
        parser.parse_args(shlex.split(example.strip().removeprefix(parser.prog)))
