"""What a user's program can rely on: flags, Python names and columns.

Run as a script in a release's checkout, it prints that release's `surface.json`.
"""

import dataclasses
import inspect
import json
from pkgutil import resolve_name

import allreduce_bench
from allreduce_bench.cli.main import BENCHMARK, COMMANDS
from allreduce_bench.results.rows import ROW_TYPES
from model_bench.cli import TRAIN


def parser_of(command):
    return resolve_name(command.parser)()


def flags(parser):
    """Each flag or positional argument, with how many values it takes and its default."""
    return {
        name: [action.nargs, action.required, repr(action.default)]
        for action in parser._actions
        for name in action.option_strings or [action.dest]
    }


def parameters(function):
    return [
        name if found.default is found.empty else f"{name}={found.default!r}"
        for name, found in inspect.signature(function).parameters.items()
    ]


def python_names():
    names = {}
    for name in allreduce_bench.__all__:
        found = getattr(allreduce_bench, name)
        names[name] = parameters(found) if callable(found) else []
        for member, value in vars(found).items() if inspect.isclass(found) else ():
            if not member.startswith("_"):
                names[f"{name}.{member}"] = parameters(value) if callable(value) else []
    return names


def surface():
    commands = {"allreduce_bench": parser_of(BENCHMARK), "model_bench": parser_of(TRAIN)}
    commands |= {name: parser_of(command) for name, command in COMMANDS.items()}
    return {
        "flags": {name: flags(parser) for name, parser in commands.items()},
        "python": python_names(),
        "columns": {schema: kind.columns() for schema, kind in ROW_TYPES.items()},
        "row attributes": [field.name for field in dataclasses.fields(ROW_TYPES["collective/1"])],
    }


if __name__ == "__main__":
    print(json.dumps(surface()))
