"""Parsing the command line that a log may show above a run."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from allreduce_bench.importers.lines import is_whole

_LAUNCHER = re.compile(
    r"(?:mpirun|mpiexec)(?:[._]\w+)?|srun|orterun|prterun|aprun|horovodrun|kungfu-run"
)
_NP_FLAGS = ("-np", "--np", "-n", "--n", "--ntasks", "--num-proc")
# Programs that may stand between the launcher and the benchmark. Their -n is not a rank count.
_WRAPPERS = ("nice", "ionice", "nsys", "ncu", "perf", "strace", "valgrind", "gdb")
# The word after one of these names a job or an output file, even if it looks like the program.
_WORDS_BEFORE_A_NAME = (">", ">>", "&>", "tee", "-a", "-o", "--output", "-J", "--job-name")


@dataclass(frozen=True)
class LoggedCommand:
    program: str
    processes: int | None  # how many its launcher started
    arguments: Sequence[str]  # the program's own
    has_launcher: bool = False

    def option(self, *names: str) -> str | None:
        return option(self.arguments, *names)


def option(words: Sequence[str], *names: str) -> str | None:
    """Return the last value given to one of these flags, as `-n 4`, `-n4` or `--name=4`."""
    value = None
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, attached = word.partition("=")
        if name in names:
            value = attached if equals else following
        elif word[:2] in names and is_whole(word[2:]):
            value = word[2:]
    return value


def join_continued(lines: Iterable[str]) -> Iterator[str]:
    """Yield the lines, with those that a backslash continues joined into one."""
    parts: list[str] = []
    for line in lines:
        if line.endswith(" \\") or (parts and line == "\\"):
            parts.append(line[:-1].strip())
        elif parts:
            yield " ".join([*parts, line])
            parts = []
        else:
            yield line
    yield from parts


def parse_command(line: str, program: re.Pattern[str]) -> LoggedCommand | None:
    """Return the command if the line runs `program`, and otherwise None. A mention is no run."""
    if not program.search(line):
        return None
    words = line.split()
    names = [word.rpartition("/")[2] for word in words]
    found = [index for index, name in enumerate(names) if program.fullmatch(name)]
    at = next(
        (i for i in reversed(found) if not i or words[i - 1] not in _WORDS_BEFORE_A_NAME), None
    )
    if at is None:
        return None
    arguments = words[at + 1 :]
    launcher = next((i for i in reversed(range(at)) if _LAUNCHER.fullmatch(names[i])), None)
    if launcher is not None:
        launcher_words = list(takewhile(lambda name: name not in _WRAPPERS, names[launcher:at]))
        # A colon separates several programs of one launch, each with a rank count of its own.
        processes = None if ":" in words else _process_count(names[launcher], launcher_words)
        return LoggedCommand(names[at], processes, arguments, has_launcher=True)
    has_flag = bool(arguments and re.match(r"--?[A-Za-z]", arguments[0]))
    if has_flag or words[at].startswith("./"):
        return LoggedCommand(names[at], None, arguments)
    return None


def _process_count(launcher: str, words: Sequence[str]) -> int | None:
    """Return how many processes a launcher's arguments ask for, or None if that is unclear."""
    counts = {option(words[at : at + 2], *_NP_FLAGS) for at in range(len(words))} - {None, ""}
    if len(counts) > 1:
        return None  # One of them belongs to a wrapper that we do not know.
    if is_whole(count := next(iter(counts), None) or ""):
        return int(count) or None
    nodes, each = (
        option(words, "-N", "--nodes") or "",
        option(words, "--ntasks-per-node") or "",
    )
    if launcher == "srun" and is_whole(nodes) and is_whole(each):
        return int(nodes) * int(each) or None
    return None
