"""From a whole file to its hosts, each once, with a warning for whatever that loses."""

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
    parse_entry,
    split_counted,
    split_list,
)
from allreduce_bench.job.hostfile.limits import check_host_count, check_line_count, check_word_count
from allreduce_bench.job.hostfile.spreadsheets import (
    has_headings,
    plain_line,
    rows_that_are_no_hosts,
)
from allreduce_bench.job.hostfile.writing import some_hosts
from allreduce_bench.text import read_text

_MAX_FILE_BYTES = 64 << 20
_COMMENT = re.compile(r"(?:#|//)[^\n]*|/\*.*?(?:\*/|(?P<open>\Z))", re.DOTALL)
_ADVICE = DROPPED | {"max_slots=": "Give it on every line of a host, or on none"}


def read_hostfile(path: Path, warn: Callable[[str], None]) -> list[Host]:
    return parse_hostfile(read_text(path, _MAX_FILE_BYTES), str(path), warn)


def parse_hostfile(text: str, source: str, warn: Callable[[str], None]) -> list[Host]:
    def blank(comment: re.Match[str]) -> str:
        if comment["open"] is not None:
            line = text.count("\n", 0, comment.start()) + 1
            raise BadInput(f"{source}, line {line}: this /* comment never ends. Close it with */")
        return " " + "\n" * comment[0].count("\n")

    with _at(source):
        check_line_count(text)
    content = _COMMENT.sub(blank, text)
    with _at(source):
        check_word_count(content.replace('"', ""))
    rows = content.split("\n")
    lines = {number: line for number, line in enumerate(map(plain_line, rows), 1) if line}
    found, headings = _Hosts(), None
    if first := next(iter(lines), None):
        with _at(f"{source}, line {first}"):
            if has_headings(list(lines.values())):
                headings = lines.pop(first)
                found.warnings.append(f"{headings!r} is read as headings, not as a host")
    doubtful, kind = next(rows_that_are_no_hosts(lines, rows, headings), (None, None))
    is_affinity_file = lsf.is_affinity_file(list(lines.values()), found.warnings)
    for number, line in lines.items():
        with _at(f"{source}, line {number}"):
            if number == doubtful:
                raise BadInput(
                    f"{line[:80]!r} looks like {kind}. If it is a host, write it as: "
                    "NAME slots=N. If not, delete the line or start it with #"
                )
            if is_affinity_file:
                found.add(line.split()[0], ["the CPU list"])
            else:
                found.add_line(line, is_alone=len(lines) == 1)
    return found.finish(source, warn)


def parse_host_list(text: str, warn: Callable[[str], None]) -> list[Host]:
    """Read the value of `-H`: `a:4,b:4`, `gpu[01-03,07]:8`, or one of LSF's variables."""
    items = [" ".join(item.split()) for item in split_list(text) if item.strip()]
    found = _Hosts()
    with _at("-H"):
        check_word_count(text)
        for item in items:
            found.add_line(item, is_alone=len(items) == 1)
    return found.finish("-H", warn)


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


class _Hosts:
    """Those read so far, by their names in lower case."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._hosts: dict[str, Host] = {}
        self._order: list[str] = []
        self._excluded: set[str] = set()
        self._dropped: defaultdict[str, set[str]] = defaultdict(set)

    def add_line(self, line: str, is_alone: bool) -> None:
        if line.startswith("^") and line[1:]:
            self._excluded |= {host.name.lower() for host in parse_entry(line[1:].strip())[0]}
            return
        for part in lsf.split_line(line, is_alone, self.warnings):
            for entry in split_counted(part):
                self.add(entry)

    def add(self, entry: str, also_dropped: Sequence[str] = ()) -> None:
        hosts, dropped = parse_entry(entry)
        for host in hosts:
            key = host.name.lower()
            self._hosts[key] = self._merged(key, host) if key in self._hosts else host
            self._order.append(key)
            for what in (*dropped, *also_dropped):
                self._dropped[what].add(key)
        check_host_count(len(self._hosts))

    def _merged(self, key: str, again: Host) -> Host:
        first = self._hosts[key]
        if (first.user, first.port) != (again.user, again.port):
            raise BadInput(f"{first.name} appears with another user or port above. Keep one")
        limit = first.max_slots + again.max_slots if first.max_slots and again.max_slots else None
        if not limit and (first.max_slots or again.max_slots):
            self._dropped["max_slots="].add(key)
        return replace(first, slots=first.slots + again.slots, max_slots=limit)

    def finish(self, source: str, warn: Callable[[str], None]) -> list[Host]:
        kept = {key: host for key, host in self._hosts.items() if key not in self._excluded}
        if not kept:
            raise BadInput(f"{source} names no host. Write one a line, such as: localhost slots=2")
        for what, keys in self._dropped.items():
            if hosts := [host for key, host in kept.items() if key in keys]:
                self.warnings.append(f"{what} is dropped for {some_hosts(hosts)}. {_ADVICE[what]}")
        runs = [key for key, _ in groupby(key for key in self._order if key in kept)]
        if len(runs) > len(kept):
            self.warnings.append(
                "the ranks are reordered: a host that comes again after another gets all its "
                "slots at its first place. To keep the order, give the hosts to mpirun yourself"
            )
        for warning in self.warnings:
            warn(f"{source}: {warning}")
        return list(kept.values())
