"""The names of the cpu backend's all-reduce algorithms, and rules that pick one by size."""

import math

from allreduce_bench.errors import BadInput, choose
from allreduce_bench.units import parse_bytes

AUTO = "auto"
ALGORITHMS = (
    AUTO,
    "shm",
    "ring",
    "halving-doubling",
    "tree",
    "star",
    "sharded-star",
    "hierarchical",
    "mpi",
)


def parse_rule(text: str) -> list[tuple[str, float]]:
    """Each algorithm of `tree:32K/ring` with the largest tensor, in bytes, that it takes."""
    rule: list[tuple[str, float]] = []
    for part in text.split("/"):
        name, colon, limit = part.partition(":")
        rule.append(
            (choose("algorithm", name, ALGORITHMS), parse_bytes(limit) if colon else math.inf)
        )
    limits = [limit for _, limit in rule]
    if limits != sorted(set(limits)) or limits[-1] != math.inf:
        raise BadInput(
            f"bad algorithm rule {text!r}. Give rising sizes, and none for the last algorithm: "
            "tree:32K/ring"
        )
    return rule


def parse_algorithms(text: str) -> list[str]:
    """A comma-separated list of names and rules, each in one spelling, so equal cases match."""
    rules = [
        "/".join(
            name if limit == math.inf else f"{name}:{_short(int(limit))}" for name, limit in rule
        )
        for rule in map(parse_rule, text.split(","))
    ]
    return list(dict.fromkeys(rules))


def pick(rule: list[tuple[str, float]], size_bytes: int) -> str:
    return next(name for name, limit in rule if size_bytes <= limit)


def _short(size: int) -> str:
    for shift, prefix in ((30, "G"), (20, "M"), (10, "K")):
        if size % (1 << shift) == 0:
            return f"{size >> shift}{prefix}"
    return str(size)
