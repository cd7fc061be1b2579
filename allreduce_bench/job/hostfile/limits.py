"""The limits on a list of hosts, which are checked before any range is expanded."""

import re

from allreduce_bench.errors import BadInput

MAX_HOSTS = 100_000
# This leaves room for PBS's node file of 4,096 hosts, which has a line for each of 384 cores.
MAX_WORDS = 2_000_000
RANGE = re.compile(r"\[([^\[\]]*)\]")
SPAN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_WORD = re.compile(r"(?:\[[^\[\]\s]*\]|[^\s,;:\[]+){1,256}")


def count_names(pattern: str) -> int:
    """Return how many names the ranges in a pattern stand for, up to one more than MAX_HOSTS."""
    total = 1
    for ranges in RANGE.findall(pattern):
        size = sum(
            abs(int(span[2] or span[1]) - int(span[1])) + 1 for span in SPAN.finditer(ranges)
        )
        total = min(total * max(size, 1), MAX_HOSTS + 1)
    return total


def check_host_count(count: int) -> None:
    if count > MAX_HOSTS:
        raise BadInput(f"more than {MAX_HOSTS:,} hosts. Check the ranges")


def check_line_count(text: str) -> None:
    if text.count("\n") > MAX_WORDS:
        raise BadInput(f"more than {MAX_WORDS:,} lines. Write each host once, as: host slots=4")


def check_word_count(text: str) -> None:
    """Refuse too many words. Repeated and excluded hosts count, as they take as long to read."""
    total = 0
    for word in _WORD.finditer(text):
        total += count_names(word[0]) if "[" in word[0] else 1
        if total > MAX_WORDS:
            raise BadInput(
                f"more than {MAX_WORDS:,} words once the ranges are written out. Check the "
                "ranges, and write each host once, as: host slots=4"
            )
