"""Choosing the pairs of hosts that are measured at the same time."""

import random
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple, TypeVar

from allreduce_bench.analysis.links.switches import Switch
from allreduce_bench.analysis.links.table import Pair, Reading

# Without a topology, this many hosts in a row are taken to be near each other.
_NEIGHBOURHOOD = 8


class Round(NamedTuple):
    """Pairs of one rail, in which no host appears twice."""

    pairs: Sequence[Pair]
    is_under_load: bool = False  # Only the first host of each pair sends, and all start at once.


_Result = TypeVar("_Result")
# A generator that yields rounds, is sent the readings of each, and returns what it found.
Procedure = Generator[Round, list[Reading], _Result]


def count_rounds(hosts: int, is_sampled: bool) -> int:
    """Return how many rounds `sampled_rounds` or `all_pairs_in_rounds` yields."""
    return (hosts - 1).bit_length() if is_sampled else hosts - 1 + hosts % 2


def all_pairs_in_rounds(hosts: int) -> Iterator[list[Pair]]:
    """Yield every pair once, as the disjoint pairs of each round of a round-robin tournament."""
    # An odd number of hosts sit in a ring, and each in turn has no partner there. If the total is
    # even, the last host stays outside the ring and partners that one.
    ring_size = count_rounds(hosts, is_sampled=False)
    for turn in range(ring_size):
        steps = range(1, ring_size // 2 + 1)
        pairs = [((turn + step) % ring_size, (turn - step) % ring_size) for step in steps]
        if hosts % 2 == 0:
            pairs.append((turn, ring_size))
        yield pairs


def sampled_rounds(root: Switch, chance: random.Random) -> Iterator[list[Pair]]:
    """Yield log2(hosts) rounds whose pairs connect all hosts, and load no uplink.

    The hosts stand in a row, switch by switch. Round k divides the row into blocks of 2^k, and
    pairs a random host of each block's first half with one of its second. The other hosts pair up
    with random neighbours. So only a few pairs of a round leave any switch.
    """
    groups = [leaf.hosts for leaf in root.leaves()]
    rest = sorted(set(root.hosts).difference(*groups))
    groups += [rest[at : at + _NEIGHBOURHOOD] for at in range(0, len(rest), _NEIGHBOURHOOD)]

    def shuffled_row() -> list[int]:
        return [host for group in groups for host in chance.sample(group, len(group))]

    row = shuffled_row()
    for half in (1 << level for level in range(count_rounds(len(row), is_sampled=True))):
        pairs = [
            (chance.choice(row[middle - half : middle]), chance.choice(row[middle : middle + half]))
            for middle in range(half, len(row), 2 * half)
        ]
        taken = {host for pair in pairs for host in pair}
        free = [host for host in shuffled_row() if host not in taken]
        yield [*pairs, *zip(free[::2], free[1::2], strict=False)]


def disjoint_rounds(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Divide the pairs into rounds in which no host appears twice."""
    rounds: list[list[Pair]] = []
    busy: dict[int, int] = {}  # by host; bit i is set if it already has a pair in round i
    for a, b in pairs:
        taken = busy.get(a, 0) | busy.get(b, 0)
        first_free = ~taken & (taken + 1)  # the lowest bit that is not set
        if first_free.bit_length() > len(rounds):
            rounds.append([])
        rounds[first_free.bit_length() - 1].append((a, b))
        busy[a], busy[b] = busy.get(a, 0) | first_free, busy.get(b, 0) | first_free
    return rounds


def ring_rounds(members: int) -> list[list[Pair]]:
    """Return two or three rounds in which each member meets both of its neighbours in a ring."""
    ring = [(member, (member + 1) % members) for member in range(members)]
    return disjoint_rounds(ring)
