"""One entry of a hostfile: a host or a range of them, and the settings that follow."""

import ipaddress
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from ClusterShell.RangeSet import RangeSet, RangeSetException

from allreduce_bench.errors import BadInput
from allreduce_bench.job.hostfile.limits import (
    MAX_HOSTS,
    RANGE,
    SPAN,
    check_host_count,
    count_names,
)

SINFO_HEADINGS = ("NODELIST", "HOSTNAMES", "NODE_ADDR")
_SLOT_KEYS = ("slots", "cpu", "count")
_KEYS = {
    **dict.fromkeys(_SLOT_KEYS, "slots"),
    **{f"max_{key}": "max_slots" for key in _SLOT_KEYS},
    **{f"{key}_max": "max_slots" for key in _SLOT_KEYS},
    **dict.fromkeys(("username", "user_name", "user"), "user"),
    "port": "port",
}
_TOPOLOGY_KEYS = ("boards", "sockets", "sockets_per_board", "cores", "cores_per_socket")
_BIND = "Bind ranks with mpirun's own options"
# What is read and never written, with what to do about it.
DROPPED = {
    "binding=": _BIND,
    "the CPU list": _BIND,
    "ifhn=": "Choose the interface with mpirun's own options",
    "public_addr=": "ssh must reach each host by the name that starts its line",
    "the adapter": "Choose it with the library's variable, such as UCX_NET_DEVICES",
    "the queue": "It has no bearing on the slots",
    **{f"{key}=": "It has no bearing on the slots" for key in _TOPOLOGY_KEYS},
}
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
# MVAPICH's mlx5_0 or mlx5_0:1. Device names have a digit, which tells them from a:two.
_ADAPTER = re.compile(r"(?=\D*\d)[A-Za-z]\w*(:\d+)?")
_QUEUE = r"[^\s=@]+@[^\s=]+|[^\s=]+(?:\.q|(?= (?:UNDEFINED|<NULL>)$))"
_GRID_ENGINE = re.compile(rf"(\S+ \d+) (?:{_QUEUE})(?: ([^=]+))?")
_BRACKETED = re.compile(r"(?P<login>(?:\w+@)?)\[(?P<address>[^\[\]]+)\](?::(?P<fields>.+))?")
_SLURM_COUNT = re.compile(r"(?<=\S)\*(?=\d+$)")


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


def parse_entry(entry: str) -> tuple[list[Host], list[str]]:
    """Its hosts, and the keys of DROPPED that it had. One space parts its words."""
    dropped = []
    if columns := _GRID_ENGINE.fullmatch(entry):
        entry = columns[1]
        dropped.append("the queue")
        if columns[2] not in (None, "UNDEFINED", "<NULL>"):
            dropped.append("the CPU list")
    if re.match(r"rank \d+ ?=", entry):
        raise BadInput("this is a rankfile. Give it to mpirun: --mpi-args='--rankfile FILE'")
    names, *words = re.sub(r" ?([=:]) ?", r"\1", _SLURM_COUNT.sub(" slots=", entry)).split()
    if (found := _BRACKETED.fullmatch(names)) and _is_ipv6(found["address"]):
        names = found["login"] + found["address"]
        words[:0] = _colon_fields(found["fields"], dropped) if found["fields"] else []
    elif ":" in names and not _is_ipv6(names.rpartition("@")[2]):
        names, _, fields = names.partition(":")
        words[:0] = _colon_fields(fields, dropped)
    values = _settings(words, dropped)
    numbers = {key: int(values[key]) for key in ("slots", "max_slots", "port") if key in values}
    limit = numbers.get("max_slots")
    slots = numbers.get("slots", limit or 1)
    if limit and slots > limit:
        raise BadInput(f"slots={slots} is above max_slots={limit}. Lower one or raise the other")
    hosts = []
    for part in split_list(names) or [names]:
        if re.fullmatch(r"\d+(\.\d+)?", part):
            raise BadInput(f"{names[:80]!r} has a bare number for a host. Write: host slots=N")
        login, at, pattern = part.rpartition("@")
        user = login if at else values.get("user")
        if user is not None:
            _check_name(user, "user")
        hosts += [Host(name, slots, limit, user, numbers.get("port")) for name in _expand(pattern)]
        check_host_count(len(hosts))
    return hosts, dropped


def is_key(word: str) -> bool:
    key = word.lower().replace("-", "_")
    return key in _KEYS or f"{key}=" in DROPPED


def split_list(text: str) -> list[str]:
    """At the commas outside brackets."""
    return re.findall(r"(?:\[[^\[\]]*\]|[^,])+", text)


def split_counted(line: str) -> list[str]:
    """The entries in `a:4,b:2` and Slurm's `a*4,b`. `a,b:2` is one, with a count for both."""
    items = [item.strip() for item in split_list(line)]
    is_list = all(re.fullmatch(r"[^\s:*=]+(?:[:*]\d+)?", item) for item in items)
    has_own_counts = "*" in line or any(":" in item for item in items[:-1])
    return items if is_list and has_own_counts else [line]


def _colon_fields(fields: str, dropped: list[str]) -> list[str]:
    """`:slots`, then MVAPICH's `:adapter:port` or KungFu's `:address`, as settings."""
    if _ADAPTER.fullmatch(fields):
        dropped.append("the adapter")
        return []
    count, colon, rest = fields.partition(":")
    if not colon:
        return [f"slots={count}"]
    if not count.isdecimal():
        return [f"slots={fields}"]
    if _ADAPTER.fullmatch(rest):
        dropped.append("the adapter")
    elif "." in rest and _NAME.fullmatch(rest):
        dropped.append("public_addr=")
    else:
        raise BadInput(f"{rest[:80]!r} after the slots is no adapter or address. Write: host:4")
    return [f"slots={count}"]


def _settings(words: Iterable[str], dropped: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for word in words:
        key, _, value = word.partition("=") if "=" in word else ("slots", "", word)
        spelling = key.lower().replace("-", "_")
        if f"{spelling}=" in DROPPED:
            dropped.append(f"{spelling}=")
            continue
        meaning = _KEYS.get(spelling)
        if meaning is None:
            raise BadInput(f"unknown key {key[:80]!r}. Use slots, max_slots, username or port")
        if meaning != "user":
            _check_count(key, value)
        if meaning in values:
            raise BadInput(f"{meaning} is given twice. Keep one")
        values[meaning] = value
    return values


def _check_count(key: str, value: str) -> None:
    if is_key(value):
        raise BadInput(f"{value} lacks its '='. Write it like: host {value}=4")
    if not re.fullmatch(r"[0-9]{1,7}", value) or int(value) == 0:
        raise BadInput(
            f"{key} must be a positive whole number, not {value[:80]!r}. Write one host a line, "
            "as: host slots=4, and start any other line with #"
        )


def _check_name(name: str, kind: str) -> None:
    if not _NAME.fullmatch(name):
        raise BadInput(
            f"{name[:80]!r} is not a safe {kind} name. Use letters, digits, '.', '-' and '_', "
            "and start with a letter or digit"
        )


def _expand(pattern: str) -> Iterable[str]:
    """In the order written, which is the order of the ranks."""
    if _is_ipv6(pattern):
        return [pattern]
    if pattern in SINFO_HEADINGS:
        raise BadInput(f"{pattern} is a heading of sinfo, not a host. Run sinfo with --noheader")
    _check_name(RANGE.sub("0", pattern) if "[" in pattern else pattern, "host")
    if "[" not in pattern:
        return [pattern]
    for ranges in RANGE.findall(pattern):
        if not all(map(SPAN.fullmatch, ranges.split(","))):
            raise BadInput(f"bad range [{ranges[:80]}]. Write it like gpu[01-03,07]")
    # Counted before expanding, so that a slip such as [1-99999999999] is refused at once.
    if count_names(pattern) > MAX_HOSTS:
        raise BadInput(f"{pattern[:80]} is more than {MAX_HOSTS:,} hosts. Check the range")
    try:
        parts = [
            _numbers(part) if index % 2 else [part]
            for index, part in enumerate(RANGE.split(pattern))
        ]
    except RangeSetException:
        raise BadInput(f"bad range in {pattern[:80]!r}. Write it like gpu[01-03,07]") from None
    return map("".join, itertools.product(*parts))


def _numbers(ranges: str) -> list[str]:
    return [number for span in ranges.split(",") for number in RangeSet(span).striter()]


def _is_ipv6(text: str) -> bool:
    try:
        return ":" in text and "%" not in text and bool(ipaddress.IPv6Address(text))
    except ValueError:
        return False
