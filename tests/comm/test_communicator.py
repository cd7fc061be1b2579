"""The library inside a host, with ranks as threads."""

import array
import gc
import os
import stat
import threading
import time
from hashlib import sha256
from itertools import product

import numpy as np
import pytest

from allreduce_bench.comm import Communicator, CommunicatorError
from allreduce_bench.comm.host.shm_group import NativeShmGroup
from tests.support import library
from tests.support.library import ThreadPeers, on_ranks, outcome, read_only, windows
from tests.support.threads import on_threads


@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 9])
def test_every_collective_agrees_with_numpy(ranks):
    assert on_ranks(ranks, lambda comm: library.wrong_calls(comm, 120)) == [[]] * ranks


@pytest.mark.parametrize("ranks", [2, 3, 9])
@pytest.mark.parametrize("is_shared", [False, True])
def test_every_copy_mode_is_right(ranks, is_shared):
    """Repeated calls try each in turn. The arrays start anywhere in a cache line."""

    def work(comm):
        wrong, count = [], 140_002 // ranks * ranks
        place = (
            library.sharing_copy(comm, 4 * count * ranks) if is_shared else library.ordinary_copy
        )
        draws = np.random.default_rng(0).integers(99, size=count + ranks + 10).astype(np.float32)
        for name, step in product(library.COLLECTIVES, range(10)):
            length = count // ranks if name == "allgather" else count
            terms = [draws[rank + step :][:length] for rank in range(ranks)]
            found = library.call(comm, name, terms[comm.rank], in_place=False, place=place)
            if not np.array_equal(found, library.wanted(name, terms, "sum", 0, comm.rank)):
                wrong.append((name, step))
        return wrong

    assert on_ranks(ranks, work) == [[]] * ranks


@pytest.mark.parametrize(("ranks", "is_shared"), [(2, False), (3, True), (8, False), (9, False)])
def test_avg_is_the_true_mean_where_a_sum_would_overflow(ranks, is_shared):
    def work(comm):
        place = library.sharing_copy(comm, 1 << 20) if is_shared else library.ordinary_copy
        return library.wrong_means(comm, (40, 60_000 // ranks), place=place)

    assert on_ranks(ranks, work) == [[]] * ranks


@pytest.mark.parametrize(("ranks", "is_shared"), [(8, False), (8, True), (12, False)])
def test_half_dtypes_round_once(ranks, is_shared):
    def work(comm):
        place = library.sharing_copy(comm, 1 << 20) if is_shared else library.ordinary_copy
        return library.half_errors(comm, place)

    assert on_ranks(ranks, work) == [[]] * ranks


@pytest.mark.parametrize("ranks", [2, 5, 8, 19])
def test_all_ranks_get_the_same_bits_whoever_comes_last(ranks):
    def work(comm):
        values = np.random.default_rng(comm.rank).normal(size=600_000).astype(np.float32)
        digests, shared = set(), library.sharing_copy(comm, values.nbytes)
        for last in (0, comm.size - 1):
            digest = sha256()
            for count, place in product((2, 100, 9000, values.size), (np.copy, shared)):
                time.sleep(0.003 * (comm.rank == last))
                digest.update(
                    comm.allreduce(place(values[:count]), out=shared(values[:count], True))
                )
                digest.update(comm.allreduce(place(values[:count])))
            digests.add(digest.digest())
        return digests

    assert len(set().union(*on_ranks(ranks, work))) == 1


@pytest.mark.parametrize("ranks", [2, 3, 10])
def test_a_mistake_on_one_rank_raises_on_all_and_loses_nothing(ranks):
    assert on_ranks(ranks, library.unnoticed_mistakes) == [[]] * ranks


def test_a_disagreement_says_who_called_what():
    def work(comm):
        return outcome(lambda: comm.reduce(np.ones(300), root=comm.rank // 2))

    assert set(on_ranks(3, work)) == {
        "Disagreement: the ranks disagree on the root: ranks 0, 1 called reduce on 2,400 bytes of "
        "float64, op sum, root 0; rank 2 called reduce on 2,400 bytes of float64, op sum, root 1. "
        "Every rank must make the same calls in the same order"
    }


BAD_CALLS = {
    "unknown op 'mean'. Choose from: sum": lambda comm, a: comm.allreduce(a, "mean"),
    "unknown op \\[": lambda comm, a: comm.allreduce(a, []),
    "root 2 is not a rank. Give 0 to 1": lambda comm, a: comm.broadcast(a, 2),
    "root -1 is not a rank": lambda comm, a: comm.reduce(a, root=-1),
    "root 0.0 is not a rank": lambda comm, a: comm.broadcast(a, 0.0),
    "is a float64, not an array": lambda comm, a: comm.allreduce(a[0]),
    "is a NoneType, not an array": lambda comm, a: comm.allgather(None),
    "not contiguous in C order": lambda comm, a: comm.allreduce(a.reshape(2, -1).T),
    "not aligned": lambda comm, a: comm.allreduce(a.view("u1")[1:9].view("f8")),
    "out is read-only": lambda comm, a: comm.allreduce(a, out=read_only(a.copy())),
    "does not take >f8": lambda comm, a: comm.allreduce(a.astype(">f8")),
    "does not take object": lambda comm, a: comm.broadcast(a.astype(object)),
    "does not take bool": lambda comm, a: comm.allreduce(comm.broadcast(a > 0)),
    "out is int64, but the array is float64": lambda comm, a: comm.allreduce(a, out=a.astype("i8")),
    "out has 7 elements. Give it 8": lambda comm, a: comm.allreduce(a, out=a[1:].copy()),
    "out has 8 elements. Give it 16": lambda comm, a: comm.allgather(a, a.copy()),
    "out has 8 elements. Give it 4": lambda comm, a: comm.reduce_scatter(a, out=a),
    "7 elements cannot be divided among 2": lambda comm, a: comm.alltoall(a[1:]),
    "3 elements cannot be divided among 2": lambda comm, a: comm.reduce_scatter(a[:3]),
    "out overlaps the array. In": lambda comm, a: comm.allreduce(a[1:], out=a[:-1]),
    "this rank's chunk": lambda comm, a: comm.allgather(a[2:6], a),
    "masked": lambda comm, a: comm.allreduce(np.ma.masked_array(a, a > 0)),
}


def test_bad_arguments_are_refused_with_their_cause():
    def work(comm):
        comm.allreduce(np.ones(1))  # the extension now takes this dtype itself
        for told, bad_call in BAD_CALLS.items():
            values = np.ones(8)
            with pytest.raises(ValueError, match=told):
                bad_call(comm, values)
            assert (values == 1).all()
        return comm.allreduce(np.ones(1))[0]

    assert on_ranks(2, work) == [2, 2]


def test_shapes_and_other_kinds_of_array():
    def work(comm):
        grid = np.full((2, 3), comm.rank + 1.0)
        assert comm.allgather(grid).tolist() == [[1] * 3] * 2 + [[2] * 3] * 2
        assert comm.reduce_scatter(grid).tolist() == [[3] * 3]
        assert comm.allgather(np.array(comm.rank)).tolist() == [0, 1]
        assert comm.allreduce(np.array(2.0), "prod") == 4
        assert comm.allreduce(array.array("i", [5]))[0] == 10
        assert comm.broadcast(b"sent" if comm.rank else bytearray(4), np.int64(1)) == b"sent"
        return comm.reduce(read_only(grid) if comm.rank else grid)

    total, nothing = on_ranks(2, work)
    assert (total == 3).all() and nothing is None


def test_calls_from_two_threads():
    assert on_ranks(2, library.sums_from_two_threads) == [True, True]


@pytest.mark.parametrize("ranks", [3, 9])
def test_a_waiting_rank_sleeps(ranks):
    assert max(on_ranks(ranks, library.share_of_a_core_while_waiting)) < 0.05


@pytest.mark.parametrize("ranks", [4, 20])
def test_a_timeout_names_who_was_late_and_reaches_them_too(ranks):
    gave_up, are_ready = threading.Event(), threading.Barrier(ranks)

    def work(comm):
        are_ready.wait()
        if comm.rank in (2, 3):
            gave_up.wait()
        comm._router.monitor.set_timeout(1)  # making it may take longer
        found = outcome(comm.barrier)
        gave_up.set()
        return found, outcome(comm.barrier)

    for found, again in on_ranks(ranks, work):
        assert "timed out after 1 s of waiting for ranks 2, 3." in found and again == found


@pytest.mark.parametrize("ranks", [3, 20])
def test_a_rank_that_closes_early_is_named_even_behind_a_slow_one(ranks):
    noticed = threading.Event()

    def work(comm):
        if comm.rank == 2:
            return comm.close()
        if comm.rank == 1:
            noticed.wait()
        found = outcome(comm.barrier)
        noticed.set()
        return found

    assert all("rank 2 ended, or closed" in found for found in on_ranks(ranks, work)[:2])


@pytest.mark.parametrize("ranks", [2, 9])
def test_a_failure_reaches_a_rank_that_has_never_had_to_wait(ranks):
    """One rank came last to the communicator's first barrier."""
    together = threading.Barrier(ranks)

    def work(comm):
        together.wait()  # or the failure could reach a rank that is still making the communicator
        if comm.rank == 0:
            comm._router.abandon("the disk is full")
        together.wait()
        return outcome(comm.barrier)

    assert set(on_ranks(ranks, work)) == {"CommunicatorError: the disk is full"}


def test_closing_ends_another_threads_wait():
    ended = threading.Event()

    def work(comm):
        if comm.rank:
            return ended.wait()
        threading.Timer(0.1, comm.close).start()
        found = outcome(comm.barrier)
        ended.set()
        return found

    assert "is closed" in on_ranks(2, work)[0]


def test_with_no_launcher_it_is_one_rank_and_closes_once():
    with Communicator() as comm:
        assert (comm.rank, comm.size, comm.allreduce(np.ones(2), "avg").sum()) == (0, 1, 2)
    comm.close()
    with pytest.raises(CommunicatorError, match="is closed"):
        comm.allreduce(np.ones(2))


@pytest.mark.parametrize("arguments", [{"timeout": 0}, {"timeout": "5"}, {"comm": 4}])
def test_bad_settings(arguments):
    with pytest.raises(ValueError, match="Give"):
        Communicator(**arguments)


def test_the_window_is_private_has_no_name_and_goes_with_the_communicator():
    before = len(windows())

    def work(comm):
        time.sleep(0.05)
        status = os.fstat(comm._router.monitor.window._lock_file)
        return comm, stat.S_IMODE(status.st_mode), status.st_nlink

    kept = on_ranks(2, work)
    assert [found[1:] for found in kept] == [(0o600, 0)] * 2
    assert len(windows()) <= before


@pytest.mark.parametrize("is_in_a_cycle", [False, True])
def test_an_unclosed_communicator_is_freed_with_its_last_reference(is_in_a_cycle):
    def work(world):
        comm = Communicator(ThreadPeers(world, 30))
        comm.itself = comm if is_in_a_cycle else None
        return comm.allreduce(np.ones(1))[0]

    gc.collect()
    before = len(windows())
    assert on_threads(2, work) == [2, 2]
    if is_in_a_cycle:
        gc.collect()
    assert len(windows()) == before


def test_the_window_takes_at_most_1_mib_a_rank():
    assert max(map(NativeShmGroup.part_bytes, range(2, 4000))) <= 1 << 20


@pytest.mark.slow
def test_128_ranks():
    def work(comm):
        assert comm._router.monitor.window.memory.size <= 128 << 20
        return set(comm.allreduce(np.full(300_001, comm.rank, np.int32)).tolist())

    assert on_ranks(128, work, 120) == [{127 * 64}] * 128
