"""Parsing and formatting byte counts, rates, times and other counts."""

import re
from decimal import Decimal

from allreduce_bench.errors import BadInput

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_PREFIXES = "KMGT"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([KMGT])(?:I?B)?|B)?", re.ASCII)
_NUMBER = r"\d{1,9}(?:\.\d{1,9})?"
_RATE = re.compile(
    rf"(?P<number>{_NUMBER})\s*(?P<prefix>[MGTmgt])"
    r"(?:(?P<bytes>B/s|(?i:bytes?/s))|b/s|bps|(?i:bits?(?:/s)?))",
    re.ASCII,
)
_DURATION = re.compile(
    rf"(?:({_NUMBER})\s*h)?\s*(?:({_NUMBER})\s*m(?:in)?)?\s*(?:({_NUMBER})\s*s)?", re.ASCII
)


def parse_bytes(text: str) -> int:
    """Read `4096`, `4K`, `1.5MiB` and the like. Every prefix is a power of 1024."""
    match = _SIZE.fullmatch(text.strip().upper())
    if match:
        number, prefix = match.groups()
        size = Decimal(number) * 1024 ** (_PREFIXES.index(prefix) + 1 if prefix else 0)
        if 1 <= size < 1 << 62 and (prefix or size == int(size)):
            return int(size)
    raise BadInput(
        f"bad size {text!r}. Give 1 byte or more, as a number with an optional K, M, G or T, "
        "such as 4096, 64K or 1.5M"
    )


def parse_link_rate(text: str) -> float:
    """Convert `100gbit`, `100 Gb/s`, `100Gbps` or `12.5GB/s` to GB/s. Prefixes are decimal."""
    match = _RATE.fullmatch(text.strip())
    if not match or not float(match["number"]):
        raise BadInput(
            f"bad link rate {text!r}. Give it with a unit that tells bits from bytes, such as "
            "100gbit or 12.5GB/s"
        )
    per_second = float(match["number"]) * 1000.0 ** (_PREFIXES.index(match["prefix"].upper()) - 2)
    return per_second if match["bytes"] else per_second / 8


def parse_duration(text: str) -> float:
    """Convert `90s`, `10m` or `1h30m` to seconds."""
    match = _DURATION.fullmatch(text.strip().lower())
    parts = zip(match.groups(), (3600, 60, 1), strict=True) if match else ()
    if seconds := sum(float(part or 0) * scale for part, scale in parts):
        return seconds
    raise BadInput(f"bad duration {text!r}. Give it with a unit, such as 90s, 10m or 2h")


def format_bytes(size: float) -> str:
    unit = "B"
    for prefix in _PREFIXES:
        if size < 1024:
            break
        size, unit = size / 1024, f"{prefix}iB"
    return f"{size:.4g} {unit}"


def counted(count: float, noun: str) -> str:
    """Return a count with its noun, as in `1 rank` or `2 ranks`."""
    return f"{count:g} {noun}" if count == 1 else f"{count:.12g} {noun}s"


def format_time(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= scale:
            return f"{microseconds / scale:.4g} {unit}"
    return f"{microseconds:.4g} µs"


def format_clock(seconds: float) -> str:
    """Format a duration as minutes:seconds."""
    return "{}:{:02}".format(*divmod(round(seconds), 60))


def time_left(seconds_so_far: float, fraction_done: float) -> str:
    """Return `(about 1:30 left)`, or an empty string while nothing is done yet."""
    if not fraction_done:
        return ""
    return f"(about {format_clock(seconds_so_far * (1 / fraction_done - 1))} left)"
