"""Reading a hostfile or -H into a list of distinct hosts, with warnings of what is dropped."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from allreduce_bench.errors import BadInput
from allreduce_bench.job.hostfile import lsf
from allreduce_bench.job.hostfile.entries import (
    DROPPED,
    Host,
    check_host_count,
    count_names,
    parse_entry,
    split_entries,
    split_list,
)
from allreduce_bench.job.hostfile.spreadsheets import clean_line, find_misleading_rows, has_headings
from allreduce_bench.job.hostfile.writing import name_hosts_briefly
from allreduce_bench.text import read_text

_MAX_FILE_BYTES = 64 << 20
# This leaves room for PBS's node file of 4,096 hosts, which has a line for each of 384 cores.
_MAX_WORDS = 2_000_000
_SSH_PORT, _MOST_USUAL_SLOTS = 22, 1024
_WORD = re.compile(r"(?:\[[^\[\]\s]*\]|[^\s,;:\[]+){1,256}")
_COMMENT = re.compile(r"(?:#|//)[^\n]*|/\*.*?(?:\*/|(?P<open>\Z))", re.DOTALL)
_ADVICE = DROPPED | {"max_slots=": "Give it on every line of a host, or on none"}


def read_hostfile(path: Path, warn: Callable[[str], None]) -> list[Host]:
    return parse_hostfile(read_text(path, _MAX_FILE_BYTES), str(path), warn)


def parse_hostfile(text: str, source: str, warn: Callable[[str], None]) -> list[Host]:
    """Return the hosts in a hostfile's text. Errors and warnings begin with `source`."""

    def blank_out(comment: re.Match[str]) -> str:
        """Return white space with the comment's line breaks, which keeps the line numbers."""
        if comment["open"] is not None:
            line = text.count("\n", 0, comment.start()) + 1
            raise BadInput(f"{source}, line {line}: this /* comment never ends. Close it with */")
        return " " + "\n" * comment[0].count("\n")

    if text.count("\n") > _MAX_WORDS:
        raise BadInput(f"{source}: more than {_MAX_WORDS:,} lines. Write each host only once")
    content = _COMMENT.sub(blank_out, text)
    _check_word_count(content.replace('"', ""), source)
    raw_lines = content.split("\n")
    lines = {number: line for number, line in enumerate(map(clean_line, raw_lines), 1) if line}
    found, headings = _HostList(), None
    if first := next(iter(lines), None):
        with _prefix_errors(f"{source}, line {first}"):
            if has_headings(list(lines.values())):
                headings = lines.pop(first)
                found.warnings.append(f"{headings!r} is read as headings, not as a host")
    bad_number, fault = next(find_misleading_rows(lines, raw_lines, headings), (None, None))
    is_affinity_file = lsf.is_affinity_file(list(lines.values()), found.warnings)
    for number, line in lines.items():
        with _prefix_errors(f"{source}, line {number}"):
            if number == bad_number:
                raise BadInput(f"{raw_lines[number - 1].strip()[:80]!r} {fault}")
            if is_affinity_file:
                found.add_entry(line.split()[0], ["the CPU list"])
            else:
                found.add_line(line, is_only_line=len(lines) == 1)
    return found.warn_and_list(source, warn)


def parse_host_list(text: str, warn: Callable[[str], None]) -> list[Host]:
    """Return the hosts in `-H`: `a:4,b:4`, `gpu[01-03,07]:8`, or one of LSF's variables."""
    items = [" ".join(item.split()) for item in split_list(text) if item.strip()]
    found = _HostList()
    _check_word_count(text, "-H")
    with _prefix_errors("-H"):
        for item in items:
            found.add_line(item, is_only_line=len(items) == 1)
    return found.warn_and_list("-H", warn)


def _check_word_count(text: str, source: str) -> None:
    """Refuse too many words before any range is expanded. Repeated and excluded hosts count too."""
    total = 0
    for word in _WORD.finditer(text):
        total += count_names(word[0]) if "[" in word[0] else 1
        if total > _MAX_WORDS:
            raise BadInput(
                f"{source}: more than {_MAX_WORDS:,} words once the ranges are written out. Check "
                "the ranges, and write each host only once, such as: gpu01 slots=4"
            )


def _looks_like_a_port(slots: int) -> bool:
    return slots == _SSH_PORT or slots > _MOST_USUAL_SLOTS


@contextmanager
def _prefix_errors(place: str) -> Iterator[None]:
    """Put `place`, such as a file and line, before the message of any refusal in the block."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


class _HostList:
    """The hosts that have been read so far, keyed by their names in lower case."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._hosts: dict[str, Host] = {}
        self._order: list[str] = []  # with repeats
        self._excluded: set[str] = set()
        self._dropped: defaultdict[str, set[str]] = defaultdict(set)  # hosts, by setting

    def add_line(self, line: str, is_only_line: bool) -> None:
        """Add the hosts in a line, or exclude them if it starts with `^`."""
        if line.startswith("^") and line[1:]:
            self._excluded |= {host.name.lower() for host in parse_entry(line[1:].strip())[0]}
            return
        for part in lsf.split_line(line, is_only_line, self.warnings):
            for entry in split_entries(part):
                self.add_entry(entry)

    def add_entry(self, entry: str, also_dropped: Sequence[str] = ()) -> None:
        hosts, dropped = parse_entry(entry)
        for host in hosts:
            key = host.name.lower()
            self._hosts[key] = self._merge_repeat(key, host) if key in self._hosts else host
            self._order.append(key)
            for what in (*dropped, *also_dropped):
                self._dropped[what].add(key)
        check_host_count(len(self._hosts))

    def _merge_repeat(self, key: str, again: Host) -> Host:
        """Return a host that is listed again, with the slots of both entries added up."""
        first = self._hosts[key]
        if (first.user, first.port) != (again.user, again.port):
            raise BadInput(f"{first.name} is listed above with another user or port. Keep one")
        if bool(first.slots) != bool(again.slots):
            remedy = f"To leave it out, write: ^{first.name}"
            raise BadInput(f"{first.name} is listed both with slots and with none. {remedy}")
        limit = first.max_slots + again.max_slots if first.max_slots and again.max_slots else None
        if not limit and (first.max_slots or again.max_slots):
            self._dropped["max_slots="].add(key)
        return replace(first, slots=first.slots + again.slots, max_slots=limit, has_slots=True)

    def warn_and_list(self, source: str, warn: Callable[[str], None]) -> list[Host]:
        """Give the warnings, and return the hosts that are not excluded."""
        listed = {key: host for key, host in self._hosts.items() if key not in self._excluded}
        kept = {key: host for key, host in listed.items() if host.slots}
        if not kept:
            what = "host that has a slot" if listed else "host"
            raise BadInput(f"{source} names no {what}. Write one per line, such as: gpu01 slots=4")
        if hosts := [host for host in kept.values() if _looks_like_a_port(host.slots)]:
            self.warnings.append(
                f"{hosts[0].slots} is read as the slots of {name_hosts_briefly(hosts)}, but looks "
                f"like an ssh port. If it is one, write: {hosts[0].name} port={hosts[0].slots}"
            )
        for what, keys in self._dropped.items():
            if hosts := [host for key, host in kept.items() if key in keys]:
                self.warnings.append(
                    f"{what} is dropped for {name_hosts_briefly(hosts)}. {_ADVICE[what]}"
                )
        runs = [key for key, _ in groupby(key for key in self._order if key in kept)]
        if len(runs) > len(kept):
            self.warnings.append(
                "the ranks are reordered: a host that is listed more than once gets consecutive "
                "ranks, where it is first listed. To keep the order, give the hosts to mpirun "
                "yourself"
            )
        for warning in self.warnings:
            warn(f"{source}: {warning}")
        return list(kept.values())
