"""The tree and the rings, on the layouts of real hosts."""

import random
from collections import Counter

import numpy as np
import pytest

from allreduce_bench.comm import router
from allreduce_bench.comm.host.topology import Locality, build_tree, find_locality
from tests.support import library


@pytest.fixture
def cpus(tmp_path):
    """Two sockets, each with two NUMA nodes, each with two L3 caches of four cores."""
    for core in range(32):
        cpu, first = tmp_path / f"cpu{core}", core // 4 * 4
        for folder in ("topology", "cache/index3", f"node{core // 8}"):
            (cpu / folder).mkdir(parents=True)
        (cpu / "topology/physical_package_id").write_text(f"{core // 16}\n")
        (cpu / "cache/index3/shared_cpu_list").write_text(f"{first}-{first + 3}\n")
    return tmp_path


@pytest.mark.parametrize(
    ("cores", "locality"),
    [
        ([21], ("1", "node2", "20-23")),
        (range(8, 16), ("0", "node1", "")),
        (range(16), ("0", "", "")),
        (range(32), ("", "", "")),
        ([99], ("", "", "")),
    ],
)
def test_a_ranks_locality_is_what_all_its_cores_share(cpus, cores, locality):
    assert find_locality(cores, cpus) == locality


def ranks_below(parents):
    """Returns the set of ranks under each inner node."""
    below = {}
    for rank in range(len(parents) // 2):
        node = parents[rank]
        while node >= 0:
            below.setdefault(node, set()).add(rank)
            node = parents[node]
    return list(below.values())


def test_ranks_meet_in_their_cache_then_their_numa_node_then_their_socket(cpus):
    cores = [rank % 2 * 16 + rank // 2 for rank in range(32)]  # as with mpirun's --map-by socket
    parents = build_tree([find_locality([core], cpus) for core in cores], 8)
    found = sorted(sorted(cores[rank] for rank in ranks) for ranks in ranks_below(parents))
    groups = [[*range(first, first + n)] for n in (4, 8, 16, 32) for first in range(0, 32, n)]
    assert found == sorted(groups)


def test_any_layout_gives_one_tree_with_few_children_a_node():
    dice = random.Random(0)
    for ranks in (*range(2, 70), 128, 513, 4000):
        kinds = dice.choice([1, 2, 5])
        localities = [Locality(*dice.choices("abcde"[:kinds], k=3)) for _ in range(ranks)]
        parents = build_tree(localities, 8)
        children = Counter(parent for parent in parents if parent >= 0)
        assert 2 <= min(children.values()) <= max(children.values()) <= 8
        assert min(children) >= ranks and max(map(len, ranks_below(parents))) == ranks


@pytest.mark.parametrize("caches", ["aaaabbbb", "abcabcabcaaaad"])
def test_the_collectives_are_right_on_several_caches(monkeypatch, caches):
    localities = [Locality(cache=name) for name in caches]
    monkeypatch.setattr(router, "find_locality", lambda cores: localities.pop())

    def work(comm):
        ramp = np.arange(700_001, dtype=np.int32)
        total = comm.allreduce(ramp + comm.rank) - sum(range(comm.size))
        return library.wrong_calls(comm, 24), np.array_equal(total, ramp * comm.size)

    assert library.on_ranks(len(caches), work) == [([], True)] * len(caches)


@pytest.mark.parametrize("ranks", [8, 16])
def test_a_large_sum_enters_the_window_once_a_host(ranks):
    """So the window holds partial sums, and no rank's own terms are left in it."""

    def work(comm):
        comm.allreduce(np.full(1 << 20, 1001, np.int32))
        comm.barrier()
        words = comm._router.monitor.window.memory.view(np.int32)
        return comm.rank or [np.count_nonzero(words == 1001 * n) > 100 for n in (1, ranks)]

    assert library.on_ranks(ranks, work)[0] == [False, True]
