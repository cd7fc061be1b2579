"""One entry of a hostfile: a host or a range of them, and the settings that follow."""

import ipaddress
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ClusterShell.RangeSet import RangeSet, RangeSetException

from allreduce_bench.errors import BadInput

_MAX_HOSTS, _MAX_PORT = 100_000, 65_535
RANGE = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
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
# Settings that are accepted but not passed on, each with the advice for its warning.
DROPPED = {
    "binding=": _BIND,
    "the CPU list": _BIND,
    "ifhn=": "Choose the interface with mpirun's own options",
    "public_addr=": "ssh must reach each host by the name that starts its line",
    "the adapter": "Choose it with the library's variable, such as UCX_NET_DEVICES",
    "the queue": "It does not affect the slots",
    **{f"{key}=": "It does not affect the slots" for key in _TOPOLOGY_KEYS},
}
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
# MVAPICH's mlx5_0 or mlx5_0:1. A device's name has a digit, so a:two is an error.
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
    has_slots: bool = field(default=True, compare=False)  # False if the entry gave no count

    @property
    def login(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name


def parse_entry(entry: str) -> tuple[list[Host], list[str]]:
    """Return the hosts in a single-spaced entry, and the keys of DROPPED that it uses."""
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
        words[:0] = _parse_colon_fields(found["fields"], dropped) if found["fields"] else []
    elif ":" in names and not _is_ipv6(names.rpartition("@")[2]):
        names, _, fields = names.partition(":")
        words[:0] = _parse_colon_fields(fields, dropped)
    values = _parse_settings(words, dropped)
    numbers = {key: int(values[key]) for key in ("slots", "max_slots", "port") if key in values}
    limit = numbers.get("max_slots")
    slots = numbers.get("slots", limit or 1)
    if limit and slots > limit:
        raise BadInput(f"slots={slots} is above max_slots={limit}. Lower one or raise the other")
    hosts = []
    for part in split_list(names) or [names]:
        if re.fullmatch(r"\d+(\.\d+)?", part):
            raise BadInput(f"{names[:80]!r} has a bare number, not a host. Write: NAME slots=N")
        login, at, pattern = part.rpartition("@")
        user = login if at else values.get("user")
        if user is not None:
            _check_name(user, "user")
        settings = (slots, limit, user, numbers.get("port"), bool("slots" in numbers or limit))
        hosts += [Host(name, *settings) for name in expand_ranges(pattern)]
        check_host_count(len(hosts))
    return hosts, dropped


def is_key(word: str) -> bool:
    """Return whether a word is the name of a setting, such as `slots` or `binding`."""
    key = word.lower().replace("-", "_")
    return key in _KEYS or f"{key}=" in DROPPED


def split_list(text: str) -> list[str]:
    """Split at the commas that are outside brackets."""
    return re.findall(r"(?:\[[^\[\]]*\]|[^,])+", text)


def split_entries(line: str) -> list[str]:
    """Split `a:4,b:2` or Slurm's `a*4,b` into entries. `a,b:2` is one, with 2 slots for both."""
    items = [item.strip() for item in split_list(line)]
    is_list = all(re.fullmatch(r"[^\s:*=]+(?:[:*]\d+)?", item) for item in items)
    has_own_counts = "*" in line or any(":" in item for item in items[:-1])
    return items if is_list and has_own_counts else [line]


def count_names(pattern: str) -> int:
    """Return how many names a pattern's ranges stand for, up to one more than the limit."""
    total = 1
    for ranges in RANGE.findall(pattern):
        size = sum(abs(int(end or start) - int(start)) + 1 for start, end in _SPAN.findall(ranges))
        total = min(total * max(size, 1), _MAX_HOSTS + 1)
    return total


def check_host_count(count: int) -> None:
    if count > _MAX_HOSTS:
        raise BadInput(f"more than {_MAX_HOSTS:,} hosts. Check the ranges")


def _parse_colon_fields(fields: str, dropped: list[str]) -> list[str]:
    """Return `:4` as `slots=4`, and drop MVAPICH's `:adapter:port` or KungFu's `:address`."""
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
        raise BadInput(f"{rest[:80]!r} after the slots is not an adapter or address. Delete it")
    return [f"slots={count}"]


def _parse_settings(words: Iterable[str], dropped: list[str]) -> dict[str, str]:
    """Return `key=value` words by their standard keys. A number without a key is the slots."""
    values: dict[str, str] = {}
    for word in words:
        if is_key(word):
            raise BadInput(f"{word} needs an '=' before its value, as in: gpu01 {word}=4")
        if "=" not in word and not re.fullmatch(r"[-+\d.,]+", word):
            raise BadInput(
                f"{word[:80]!r} follows a host name, but is not a number of slots. Write one host "
                "per line, such as: gpu01 slots=4. Start a title or comment with #"
            )
        key, _, value = word.partition("=") if "=" in word else ("slots", "", word)
        spelling = key.lower().replace("-", "_")
        if f"{spelling}=" in DROPPED:
            dropped.append(f"{spelling}=")
            continue
        meaning = _KEYS.get(spelling)
        if meaning is None:
            raise BadInput(f"unknown key {key[:80]!r}. Use slots, max_slots, username or port")
        is_number = re.fullmatch(r"[0-9]{1,7}", value) and (int(value) or meaning == "slots")
        if meaning != "user" and not is_number:
            kind = "whole number from 0 up" if meaning == "slots" else "positive whole number"
            raise BadInput(f"{key} must be a {kind}, not {value[:80]!r}")
        if meaning == "port" and int(value) > _MAX_PORT:
            raise BadInput(f"{value} is not a port. Give 1 to {_MAX_PORT}")
        if meaning in values:
            raise BadInput(f"{meaning} is given twice. Keep one")
        values[meaning] = value
    return values


def _check_name(name: str, kind: str) -> None:
    if not _NAME.fullmatch(name):
        raise BadInput(
            f"{name[:80]!r} is not a valid {kind} name. Use letters, digits, '.', '-' and '_', "
            "and start with a letter or digit"
        )


def expand_ranges(pattern: str) -> Iterable[str]:
    """Return the names in a pattern such as `gpu[01-03]`. The ranks follow the order written."""
    if _is_ipv6(pattern):
        return [pattern]
    if pattern in SINFO_HEADINGS:
        raise BadInput(f"{pattern} is a heading of sinfo, not a host. Run sinfo with --noheader")
    _check_name(RANGE.sub("0", pattern) if "[" in pattern else pattern, "host")
    if "[" not in pattern:
        return [pattern]
    for ranges in RANGE.findall(pattern):
        if not all(map(_SPAN.fullmatch, ranges.split(","))):
            raise BadInput(f"bad range [{ranges[:80]}]. Write it like gpu[01-03,07]")
    # Count before expanding, so that a typing error such as [1-99999999999] fails at once.
    if count_names(pattern) > _MAX_HOSTS:
        raise BadInput(f"{pattern[:80]} is more than {_MAX_HOSTS:,} hosts. Check the range")
    try:
        pieces = enumerate(RANGE.split(pattern))  # Every second piece was in brackets.
        parts = [_expand_numbers(piece) if index % 2 else [piece] for index, piece in pieces]
    except RangeSetException:
        raise BadInput(f"bad range in {pattern[:80]!r}. Write it like gpu[01-03,07]") from None
    return map("".join, itertools.product(*parts))


def _expand_numbers(ranges: str) -> list[str]:
    return [number for span in ranges.split(",") for number in RangeSet(span).striter()]


def _is_ipv6(text: str) -> bool:
    try:
        return ":" in text and "%" not in text and bool(ipaddress.IPv6Address(text))
    except ValueError:
        return False
