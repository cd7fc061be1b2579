"""`Communicator.empty`, with ranks as threads."""

import gc
import threading
from pathlib import Path

import numpy as np
import pytest

from allreduce_bench.comm import Disagreement
from allreduce_bench.comm.host.shared_memory import SharedMemory
from tests.support import library
from tests.support.library import on_ranks, outcome


def shared_mappings():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("memfd:allreduce")


@pytest.mark.parametrize("ranks", [1, 3])
def test_it_is_an_array_of_each_ranks_own_shape_and_dtype(ranks):
    def work(comm):
        arrays = [
            comm.empty((comm.rank, 3), "int16"),
            comm.empty(iter([5])),
            comm.empty((), np.bool_),
        ]
        for array in arrays:
            array[...] = comm.rank
        comm.barrier()
        assert all(type(array) is np.ndarray and array.flags.c_contiguous for array in arrays)
        return [(array.dtype.name, array.tolist()) for array in arrays]

    assert on_ranks(ranks, work) == [
        [("int16", [[rank] * 3] * rank), ("float64", [rank] * 5), ("bool", rank > 0)]
        for rank in range(ranks)
    ]


def window_holds(comm, value):
    return np.float32(value).tobytes() * 16 in comm._router.monitor.window.memory.tobytes()


@pytest.mark.parametrize("ranks", [2, 3, 9])
def test_no_data_goes_through_the_window(ranks):
    def work(comm):
        place, through_window = library.sharing_copy(comm, 1 << 22), []
        for value, name in enumerate((*library.COLLECTIVES, "alltoallv"), 1001):
            own = np.full(6000 * ranks, value, np.float32)
            if name == "alltoallv":
                comm.alltoallv(place(own), [6000] * ranks, out=place(own, is_output=True))
            else:
                for in_place in (False, True):
                    library.call(comm, name, own, "max", 0, in_place, place)
            through_window += [name] * (comm.rank == 0 and window_holds(comm, value))
        comm.allgather(np.full(6000, 7.0, np.float32))
        return through_window, comm.rank > 0 or window_holds(comm, 7.0)

    assert on_ranks(ranks, work) == [([], True)] * ranks


def test_another_communicator_sees_that_they_are_shared_even_after_theirs_has_closed():
    arrays = on_ranks(3, lambda comm: comm.empty(50_000, np.float32))

    def work(comm):
        array = arrays[2 - 2 * comm.rank]
        array[:] = 1001 + comm.rank
        total = set(comm.allreduce(array).tolist())
        return total, window_holds(comm, 1001) or window_holds(comm, 1002)

    assert on_ranks(2, work) == [({2003}, False)] * 2


def test_a_rank_may_drop_an_array_that_its_peer_still_uses():
    def work(comm):
        arrays = [comm.empty(50_000), comm.empty(50_000)]
        array = arrays.pop(comm.rank)
        del arrays
        array[:] = comm.rank + 1
        return set(comm.allreduce(array).tolist())

    assert on_ranks(2, work) == [{3}] * 2


def test_they_hold_no_file_open_and_go_with_their_last_view():
    before, files = shared_mappings(), library.windows()
    views = on_ranks(2, lambda comm: [comm.empty(10)[2:] for _ in range(5)])
    assert (shared_mappings(), library.windows()) == (before + 10, files)
    del views
    assert shared_mappings() == before


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ((-1,), "-1 is not a shape that an array can have"),
        ((2.5,), "2.5 is not a shape"),
        ((None,), "None is not a shape"),
        (((1 << 62, 8),), "is not a shape"),
        ((3, "float7"), "'float7' is not a dtype"),
        ((3, object), "empty does not take object"),
        ((3, (np.float32, 4)), "is not a dtype"),
    ],
)
def test_a_bad_argument_on_one_rank_raises_on_all(arguments, told):
    def work(comm):
        error, message = (ValueError, told) if comm.rank else (Disagreement, "1 called empty with")
        with pytest.raises(error, match=message):
            comm.empty(*(arguments if comm.rank else (3,)))
        return comm.empty(3).size

    assert on_ranks(2, work) == [3, 3]


def test_more_than_the_host_has_is_refused_on_all_ranks():
    def work(comm):
        with pytest.raises(
            MemoryError, match=r"cannot share 8.* TiB on .* is free\. Use an ordinary"
        ):
            comm.empty(1 << 40 if comm.rank else 1)
        return comm.allreduce(np.ones(1))[0]

    assert on_ranks(2, work) == [2, 2]


@pytest.mark.parametrize("ending", ["timeout", "close"])
def test_a_rank_does_not_succeed_on_an_array_whose_owner_has_given_up(ending):
    """Only the root of this reduce works, so its peer gives up in the call's last turn."""

    def work(comm):
        array, out = comm.empty(1 << 26, np.int8), np.empty(1 << 26, np.int8)
        if comm.rank and ending == "timeout":
            comm._router.monitor.set_timeout(0.05)
        elif comm.rank:
            threading.Timer(0.05, comm.close).start()
        return outcome(lambda: comm.reduce(array, "avg", out=out))  # a slow kernel

    assert all("CommunicatorError" in found for found in on_ranks(2, work))


def test_a_failed_handover_gives_its_cause_at_once(monkeypatch):
    def refuse(self):
        raise OSError("Too many open files")

    def work(comm):
        comm.barrier()
        monkeypatch.setattr(SharedMemory, "_send_file", refuse)
        with pytest.raises(MemoryError, match="Too many open files"):
            comm.empty(3)

    on_ranks(2, work, timeout=10)


def test_a_rank_that_closes_instead_is_named():
    def work(comm):
        return comm.close() if comm.rank else outcome(lambda: comm.empty(3))

    assert "rank 1 ended, or closed" in on_ranks(2, work)[0]
