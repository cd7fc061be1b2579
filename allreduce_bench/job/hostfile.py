"""Hostfiles in every launcher's dialect."""

import ipaddress
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ClusterShell.NodeSet import NodeSet, NodeSetException
from ClusterShell.RangeSet import RangeSetException

from allreduce_bench.errors import BadInput
from allreduce_bench.text import read_text

MAX_HOSTS = 100_000
_MAX_FILE_BYTES = 64 << 20
_SLOT_KEYS = ("slots", "cpu", "count")
_KEYS = {
    **dict.fromkeys(_SLOT_KEYS, "slots"),
    **{f"max_{key}": "max_slots" for key in _SLOT_KEYS},
    **{f"{key}_max": "max_slots" for key in _SLOT_KEYS},
    **dict.fromkeys(("username", "user_name", "user"), "user"),
    "port": "port",
    # Open MPI's parser knows these, and they have no bearing on the slots.
    **dict.fromkeys(("boards", "sockets", "sockets_per_board", "cores", "cores_per_socket"), ""),
}
_COMMENT = re.compile(r"(?:#|//)[^\n]*|/\*.*?(?:\*/|(?P<open>\Z))", re.DOTALL)
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_RANGE = re.compile(r"\[([^\]]*)\]")


@dataclass(frozen=True)
class Host:
    name: str
    slots: int = 1
    max_slots: int | None = None
    user: str | None = None
    port: int | None = None

    @property
    def login(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name


def read_hostfile(path: Path) -> list[Host]:
    return parse_hostfile(read_text(path, _MAX_FILE_BYTES), str(path))


def parse_hostfile(text: str, source: str) -> list[Host]:
    def blank(comment: re.Match[str]) -> str:
        if comment["open"] is not None:
            line = text.count("\n", 0, comment.start()) + 1
            raise BadInput(f"{source}, line {line}: this /* comment never ends. Close it with */")
        return " " + "\n" * comment[0].count("\n")

    lines = enumerate(_COMMENT.sub(blank, text).split("\n"), 1)
    return _collect(((f"{source}, line {number}", line) for number, line in lines), source)


def parse_host_list(text: str) -> list[Host]:
    """Read the value of `-H`: `a:4,b:4`, `gpu[01-03,07]:8`."""
    return _collect((("-H", item) for item in _split_outside_brackets(text)), "-H")


def _collect(entries: Iterable[tuple[str, str]], source: str) -> list[Host]:
    hosts: dict[str, Host] = {}
    excluded = set()
    for place, line in entries:
        line = line.strip()
        try:
            for host in _parse_line(line.removeprefix("^") or line) if line else ():
                key = host.name.lower()
                if line.startswith("^"):
                    excluded.add(key)
                else:
                    hosts[key] = _merge(hosts[key], host) if key in hosts else host
                if len(hosts) > MAX_HOSTS:
                    raise BadInput(f"more than {MAX_HOSTS:,} hosts. Check the ranges")
        except BadInput as error:
            raise BadInput(f"{place}: {error}") from None
    kept = [host for key, host in hosts.items() if key not in excluded]
    if not kept:
        raise BadInput(f"{source} names no host. Write one a line, such as: localhost slots=2")
    return kept


def _merge(first: Host, again: Host) -> Host:
    if (first.user, first.port) != (again.user, again.port):
        raise BadInput(f"{first.name} appears with another user or port above. Keep one")
    limit = first.max_slots + again.max_slots if first.max_slots and again.max_slots else None
    return replace(first, slots=first.slots + again.slots, max_slots=limit)


def _parse_line(line: str) -> Iterator[Host]:
    names, *words = re.sub(r"\s*([=:])\s*", r"\1", line).split()
    values: dict[str, str] = {}
    if ":" in names and not _is_ipv6(names.rpartition("@")[2]):
        names, _, count = names.partition(":")
        words.insert(0, f"slots={count}")
    for word in words:
        key, _, value = word.partition("=") if "=" in word else ("slots", "", word)
        meaning = _KEYS.get(key.lower().replace("-", "_"))
        if meaning is None:
            raise BadInput(f"unknown key {key!r}. Use slots, max_slots, username or port")
        if meaning != "user":
            _check_count(key, value)
        if meaning and meaning in values:
            raise BadInput(f"{meaning} is given twice. Keep one")
        values[meaning] = value.strip('"')
    numbers = {key: int(values[key]) for key in ("slots", "max_slots", "port") if key in values}
    limit = numbers.get("max_slots")
    slots = numbers.get("slots", limit or 1)
    if limit and slots > limit:
        raise BadInput(f"slots={slots} is above max_slots={limit}. Lower one or raise the other")
    parts = _split_outside_brackets(names)
    if any(part.isdecimal() for part in parts):
        raise BadInput(f"{names!r} has a bare number for a host. Write: host slots=N")
    for part in parts:
        login, at, pattern = part.rpartition("@")
        user = login if at else values.get("user")
        if user is not None:
            _check_name(user, "user")
        for name in _expand(pattern):
            yield Host(name, slots, limit, user, numbers.get("port"))


def _check_count(key: str, value: str) -> None:
    if not re.fullmatch(r"[0-9]{1,7}", value) or int(value) == 0:
        raise BadInput(
            f"{key} must be a positive whole number, not {value!r}. Write one host a line, as: "
            "host slots=4"
        )


def _check_name(name: str, kind: str) -> None:
    if not _NAME.fullmatch(name):
        raise BadInput(
            f"{name[:80]!r} is not a safe {kind} name. Use letters, digits, '.', '-' and '_', "
            "and start with a letter or digit"
        )


def _expand(pattern: str) -> Iterable[str]:
    if _is_ipv6(pattern):
        return [pattern]
    _check_name(_RANGE.sub("0", pattern) if "[" in pattern else pattern, "host")
    if "[" not in pattern:
        return [pattern]
    # Counted before expanding, so that a slip such as [1-99999999999] is refused at once.
    total = 1
    for ranges in _RANGE.findall(pattern):
        spans = [re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", s) for s in ranges.split(",")]
        if not all(spans):
            raise BadInput(f"bad range [{ranges[:80]}]. Write it like gpu[01-03,07]")
        total *= sum(abs(int(s[2] or s[1]) - int(s[1])) + 1 for s in spans if s)
    if total > MAX_HOSTS:
        raise BadInput(f"{pattern} is more than {MAX_HOSTS:,} hosts. Check the range")
    try:
        return list(NodeSet(pattern))
    except (NodeSetException, RangeSetException):
        raise BadInput(f"bad range in {pattern!r}. Write it like gpu[01-03,07]") from None


def _is_ipv6(text: str) -> bool:
    try:
        return ":" in text and "%" not in text and bool(ipaddress.IPv6Address(text))
    except ValueError:
        return False


def _split_outside_brackets(text: str) -> list[str]:
    return re.split(r",(?![^\[\]]*\])", text)


def _openmpi_line(host: Host) -> str:
    limit = f" max_slots={host.max_slots}" if host.max_slots else ""
    return f"{host.login} slots={host.slots}{limit}" + (f" port={host.port}" if host.port else "")


def _mpich_line(host: Host) -> str:
    _check_fits(host, "MPICH", takes_user=True)
    return f"{host.name}:{host.slots}" + (f" user={host.user}" if host.user else "")


def _horovod_line(host: Host) -> str:
    _check_fits(host, "Horovod", takes_user=False)
    return f"{host.name} slots={host.slots}"


def _check_fits(host: Host, dialect: str, takes_user: bool) -> None:
    if host.port:
        detail = "a port"
    elif host.user and not takes_user:
        detail = "a user"
    elif ":" in host.name:
        detail = "an IPv6 address"
    else:
        return
    raise BadInput(
        f"{host.name} has {detail}, which {dialect}'s hostfiles cannot hold. Move it to a "
        "Host entry in ~/.ssh/config"
    )


DIALECTS: dict[str, Callable[[Host], str]] = {
    "openmpi": _openmpi_line,
    "mpich": _mpich_line,
    "horovod": _horovod_line,
}


def format_hostfile(hosts: Iterable[Host], dialect: str) -> str:
    return "".join(DIALECTS[dialect](host) + "\n" for host in hosts)
