"""The names of the cpu backend's all-reduce algorithms, and rules that pick one by size."""

import math

from allreduce_bench.errors import BadInput, choose
from allreduce_bench.units import GIB, KIB, MIB, parse_bytes

AUTO = "auto"
_POINT_TO_POINT = ("ring", "halving-doubling", "tree", "star", "sharded-star")
ALGORITHMS = (AUTO, "shm", *_POINT_TO_POINT, "hierarchical", "mpi")


def parse_rule(text: str) -> list[tuple[str, float]]:
    """Parse a rule such as `tree:32K/ring` into pairs of an algorithm and its largest size."""
    rule: list[tuple[str, float]] = []
    for part in text.split("/"):
        name, colon, limit = part.partition(":")
        algorithm = choose("algorithm", name, ALGORITHMS)
        rule.append((algorithm, parse_bytes(limit) if colon else math.inf))
    limits = [limit for _, limit in rule]
    if limits != sorted(set(limits)) or limits[-1] != math.inf:
        raise BadInput(
            f"bad algorithm rule {text!r}. Give each algorithm but the last its largest size, "
            "in increasing order, as in tree:32K/ring"
        )
    return rule


def parse_algorithms(text: str) -> list[str]:
    """Parse comma-separated names and rules into canonical spellings, so equal cases match."""
    rules = map(parse_rule, text.split(","))
    return list(dict.fromkeys("/".join(_format_part(*part) for part in rule) for rule in rules))


def algorithm_for_size(rule: list[tuple[str, float]], size_bytes: int) -> str:
    return next(name for name, limit in rule if size_bytes <= limit)


def _format_part(name: str, limit: float) -> str:
    """Format one part of a rule, such as `tree:32K`, with the largest unit that is exact."""
    if limit == math.inf:
        return name
    units = ((GIB, "G"), (MIB, "M"), (KIB, "K"), (1, ""))
    return next(f"{name}:{limit // size}{unit}" for size, unit in units if limit % size == 0)
