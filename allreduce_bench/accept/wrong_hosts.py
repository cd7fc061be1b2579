"""Narrowing a wrong all-reduce down to a host, by running it in groups of hosts."""

import time
from collections.abc import Callable, Iterator, Sequence

from allreduce_bench.cases.case import Case
from allreduce_bench.measure.links.rounds import ring_rounds
from allreduce_bench.measure.runner import Runner, started_backend
from allreduce_bench.world import World

Groups = Sequence[Sequence[int]]  # disjoint lists of hosts, each given by its index
_CONFIRMATIONS = 2
_MAX_CONFIRMING_ROUNDS = 8


def narrow_down(hosts: int, find_wrong: Callable[[Groups], Sequence[bool]]) -> list[int]:
    """Return the hosts that make every group wrong that they are in, and are shown to do so.

    `find_wrong` runs groups at once, and says which were wrong. A host that was in a right group
    is cleared. Each other host of a wrong group is then run twice among cleared hosts. Pairs come
    first. If none is wrong, the fault may need more ranks, so halves follow.
    """
    cleared: set[int] = set()
    for splits in (ring_rounds(hosts), _halves(hosts)):
        wrong: list[Sequence[int]] = []
        cleared.clear()
        for groups in splits:
            for group, is_wrong in zip(groups, find_wrong(groups), strict=True):
                wrong.append(group) if is_wrong else cleared.update(group)
        if wrong:
            break
    suspects = sorted({host for group in wrong for host in group} - cleared)
    if not (suspects and cleared):
        return []
    helpers = sorted(cleared)
    others = min(len(helpers), max(map(len, wrong)) - 1)
    width, culprits = len(helpers) // others, []
    for start in range(0, len(suspects), width)[: _MAX_CONFIRMING_ROUNDS // _CONFIRMATIONS]:
        batch = suspects[start : start + width]
        for _ in range(_CONFIRMATIONS):
            helpers = helpers[others:] + helpers[:others]
            groups = [[h, *helpers[n * others : (n + 1) * others]] for n, h in enumerate(batch)]
            batch = [h for h, is_wrong in zip(batch, find_wrong(groups), strict=True) if is_wrong]
        culprits += batch
    return culprits


def _halves(hosts: int) -> Iterator[Groups]:
    """Yield the hosts split by each bit of their index, which parts any two at least once."""
    for bit in range((hosts - 1).bit_length()):
        yield [[host for host in range(hosts) if host >> bit & 1 == side] for side in (0, 1)]


def find_wrong_hosts(world: World, backend: str, size_bytes: int, seconds: float) -> list[str]:
    """Return the hosts that make an all-reduce of this size wrong. Collective.

    Each group repeats it for `seconds`, since such faults are often rare.
    """
    own_host = world.leaders.index(world.local_ranks[0])

    def find_wrong(groups: Groups) -> list[bool]:
        color = next((number for number, hosts in enumerate(groups) if own_host in hosts), None)
        group = world.split(color)
        is_wrong = bool(group and _is_ever_wrong(group, backend, size_bytes, seconds))
        world.sleeping_barrier()
        wrong = {color for color, is_wrong in world.allgather((color, is_wrong)) if is_wrong}
        return [number in wrong for number in range(len(groups))]

    return [world.hosts[world.leaders[host]] for host in narrow_down(world.host_count, find_wrong)]


def _is_ever_wrong(group: World, name: str, size_bytes: int, seconds: float) -> bool:
    case, is_wrong, has_time = Case().sized([size_bytes], group.size), False, True
    with started_backend(name, group) as backend:
        runner, deadline = Runner(name, backend, group, ""), time.monotonic() + seconds
        while has_time and not is_wrong:
            is_wrong = runner.measure(case).row.status == "wrong"
            has_time = group.broadcast(time.monotonic() < deadline)
    group.close()
    return is_wrong
