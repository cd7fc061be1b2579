"""What the importers share."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from allreduce_bench.errors import BadInput
from allreduce_bench.results.rows import Row

NUMBER = r"[0-9]+(?:\.[0-9]*)?(?:[eE][+-]?[0-9]+)?"

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_TAG = re.compile(r"\[[^\]\s]*\d\] ?<std(?:out|err)>:|\[[^\]\s]*::?std(?:out|err)\] ?")
_PREFIX = re.compile(
    r"^(?:\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}"  # --timestamp-output
    r"|\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]*Z?\]?"  # container and CI logs
    r"|[ \t]*\d+:(?=[ \t]|$)"  # srun --label
    r"|\[\d+\](?= )"  # MPICH's -prepend-rank
    r"|>+(?= ))+",  # a quoted mail
    re.MULTILINE,
)


@dataclass(frozen=True)
class Given:
    """Facts from the command line, for logs that lack them."""

    ranks: int | None = None
    collective: str | None = None


@dataclass(frozen=True)
class ImportedRun:
    """Either rows, whose run id is still to be set, or why the run has none."""

    rows: list[Row]
    failure: str | None = None
    name: str = ""


def without_launcher_marks(text: str) -> str:
    return _PREFIX.sub("", _TAG.sub("", _COLOUR.sub("", text))).replace("\u00a0", " ")


def sections(text: str, start: re.Pattern[str]) -> Iterator[tuple[str, str]]:
    """Each stretch from one match of `start` to the next, after the stretch before it."""
    cuts = [0, *(match.start() for match in start.finditer(text)), len(text)]
    for before, begin, end in zip(cuts, cuts[1:], cuts[2:], strict=False):
        yield text[before:begin], text[begin:end]


def settle(what: str, flag: str, in_log: object, given: object) -> None:
    """Refuse when a needed fact is missing, or when the log and the command line disagree."""
    if in_log is None and given is None:
        raise BadInput(f"the log does not say {what}. Give it with {flag}")
    if in_log is not None and given is not None and in_log != given:
        raise BadInput(f"the log gives {what} as {in_log}, but {flag} says {given}. Drop {flag}")
