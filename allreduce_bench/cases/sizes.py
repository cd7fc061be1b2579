"""Parsing the message sizes of `--sizes`."""

import math

from allreduce_bench.errors import BadInput
from allreduce_bench.units import parse_bytes

DEFAULT_SIZES = "4:64M"
MAX_SIZES = 10_000


def parse_sizes(text: str) -> list[int]:
    """Read a list of sizes and ranges: `4:64M`, `4:64M:x4`, `1M:8M:+1M`, `1K,1.5M`."""
    sizes: list[int] = []
    for item in text.split(","):
        sizes += _parse_range(item) if ":" in item else [parse_bytes(item)]
    return list(dict.fromkeys(sizes))


def _parse_range(text: str) -> list[int]:
    first, last, *rest = text.split(":")
    step = ":".join(rest) if rest else "x2"
    if step.startswith("+"):
        factor, increment = 1.0, parse_bytes(step[1:])
    else:
        factor, increment = _parse_factor(step, text), 1
    size, end = parse_bytes(first), parse_bytes(last)
    if size > end:
        raise BadInput(f"the size range {text!r} runs backwards. Put the smaller first: 4:64M")
    sizes = []
    while size <= end:
        sizes.append(size)
        size = max(size + increment, int(size * factor))
        if len(sizes) > MAX_SIZES:
            raise BadInput(f"{text!r} holds over {MAX_SIZES:,} sizes. Use a larger step")
    return sizes


def _parse_factor(step: str, text: str) -> float:
    try:
        factor = float(step[1:]) if step[:1] in ("x", "X") else math.nan
    except ValueError:
        factor = math.nan
    if not 1 < factor < 1e18:
        raise BadInput(f"bad step in the size range {text!r}. Give a factor above 1: 4:64M:x4")
    return factor
