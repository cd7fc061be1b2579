"""Which parameter server holds which part of which variable."""

from collections.abc import Sequence
from typing import NamedTuple

_MIN_SLICE = 8192  # elements


class Piece(NamedTuple):
    """A range of the elements of one flattened variable."""

    variable: int
    start: int
    stop: int


def shard_variables(counts: Sequence[int], servers: int, split: bool) -> list[list[Piece]]:
    """Return each server's pieces. Unsplit variables go, largest first, to the emptiest server."""
    shards: list[list[Piece]] = [[] for _ in range(servers)]
    loads = [0] * servers
    for variable in sorted(range(len(counts)), key=lambda index: -counts[index]):
        count = counts[variable]
        slices = servers if split and count >= servers * _MIN_SLICE else 1
        for part in range(slices):
            server = part if slices > 1 else loads.index(min(loads))
            piece = Piece(variable, count * part // slices, count * (part + 1) // slices)
            shards[server].append(piece)
            loads[server] += piece.stop - piece.start
    return shards
