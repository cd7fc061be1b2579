"""What a user's program can rely on: the flags, Python names and columns that the docs show.

Run as a script in a release's checkout, it prints that release's `surface.json`.
"""

import dataclasses
import inspect
import json
from pkgutil import resolve_name

from allreduce_bench.cli.main import BENCHMARK, COMMANDS
from allreduce_bench.results.rows import ROW_TYPES
from model_bench.cli import TRAIN

# The names that the docs show, by module. The examples in docs/library.md hold those for Keras.
DOCUMENTED = {
    "allreduce_bench": """__version__ all_reduce_benchmark Backend Backend.missing
        Backend.unsupported Backend.prepare Backend.start Backend.stop Operation.run
        Operation.write Operation.read Operation.close""",
    "allreduce_bench.comm": """CommunicatorError Disagreement Communicator Communicator.allreduce
        Communicator.reduce Communicator.reduce_scatter Communicator.broadcast
        Communicator.allgather Communicator.alltoall Communicator.barrier Communicator.close""",
}


def parser_of(command):
    return resolve_name(command.parser)()


def flags(parser):
    """Each flag or positional argument, with how many values it takes and its default."""
    return {
        name: [action.nargs, action.required, repr(action.default)]
        for action in parser._actions
        for name in action.option_strings or [action.dest]
        if name != "--supervised"
    }


def parameters(function):
    if not callable(function) or (inspect.isclass(function) and issubclass(function, Exception)):
        return []
    return [
        name if found.default is found.empty else f"{name}={found.default!r}"
        for name, found in inspect.signature(function).parameters.items()
    ]


def python_names():
    return {
        f"{module}:{name}": parameters(resolve_name(f"{module}:{name}"))
        for module, names in DOCUMENTED.items()
        for name in names.split()
    }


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
