import pytest

from allreduce_bench.backends.registry import default_backends, why_unavailable
from allreduce_bench.errors import BadInput
from allreduce_bench.world import SharedRefusal
from allreduce_bench.world.progress import Position, describe_hang, name_ranks
from tests.support.threads import facts_on, on_threads


def test_hosts_and_their_first_ranks():
    def place(world):
        host, leaders = world.split_by_host()
        return world.local_rank, host.allgather(world.rank), leaders and leaders.hosts

    assert on_threads("abab" + "c", place) == [
        (0, [0, 2], ["a", "b", "c"]),
        (0, [1, 3], ["a", "b", "c"]),
        (1, [0, 2], None),
        (1, [1, 3], None),
        (0, [4], ["a", "b", "c"]),
    ]


def test_two_machines_of_one_name_are_two_hosts():
    twins = [facts_on("localhost"), facts_on("localhost", host_id="other", machine="other")]
    assert on_threads(twins, lambda world: (world.host_count, world.local_size)) == [(2, 1)] * 2


def test_a_refusal_on_one_rank_is_everyones():
    def work(world):
        def refuse():
            if world.rank == 2:
                raise BadInput("no disk")

        with pytest.raises(SharedRefusal) as caught:
            world.run_or_fail_all(refuse)
        return str(caught.value)

    assert on_threads("aab", work) == ["on rank 2 (b): no disk"] * 3


def test_without_mpi_the_launcher_in_use_is_named():
    def work(world):
        with pytest.raises(SharedRefusal, match=r"^links needs MPI, and `threads` .* Use mpirun$"):
            world.require_mpi("links")
        return why_unavailable("mpi", world), default_backends(world)

    problem, defaults = on_threads(2, work)[0]
    assert problem.endswith("or use --backend tests.support.backends:Honest")
    assert list(defaults) == ["tests.support.backends:Honest"]


def test_a_hang_is_told_in_the_plural_only_of_several_ranks():
    ahead, behind = Position(2, 9.0, "timing", "a.py:1"), Position(1, 9.0, "checking", "a.py:1")
    message = describe_hang({0: ahead, 1: behind, 2: behind}, "aaa")
    assert "ranks 1-2 on a did not arrive, and are still in checking" in message
    assert name_ranks(range(9), "abcdefghi").endswith("and ranks on 1 more host")
