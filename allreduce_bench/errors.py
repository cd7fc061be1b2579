"""Exit codes, and the one exception that users are meant to see."""

import difflib
import traceback
from collections.abc import Iterable

EXIT_OK = 0
EXIT_FAULT_FOUND = 1
EXIT_BAD_INPUT = 2
EXIT_JOB_FAILED = 3
EXIT_INTERRUPTED = 130


class BadInput(ValueError):
    """Something asked for is invalid or missing. The message names the cause and the remedy."""


class Default(str):
    """An option's default value. Only `isinstance` tells it from a string that the user gave."""


def choose(kind: str, name: str, choices: Iterable[str]) -> str:
    """Return the choice that `name` spells in any letter case, or refuse with the valid ones."""
    by_lower = {choice.lower(): choice for choice in choices}
    wanted = name.strip().lower()
    if wanted in by_lower:
        return by_lower[wanted]
    near = [by_lower[match] for match in difflib.get_close_matches(wanted, by_lower)]
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    raise BadInput(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(by_lower.values())}")


def choose_many(kind: str, names: str, choices: Iterable[str]) -> list[str]:
    """Apply `choose` to each name in a comma-separated list, and drop repeats."""
    valid = list(choices)
    return list(dict.fromkeys(choose(kind, name, valid) for name in names.split(",")))


def first_line(error: BaseException) -> str:
    """Return the first line of the error's message, or its type's name if it has none."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def describe_error(error: BaseException) -> str:
    """Describe an unexpected error in one line, with where it was raised."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {first_line(error)} ({place.filename}, line {place.lineno})"
