"""Holds a Communicator against numpy, and puts it through what must raise. Any ranks will do."""

import random
import threading
import time
from fractions import Fraction
from functools import reduce
from hashlib import sha256
from pathlib import Path

import ml_dtypes
import numpy as np

from allreduce_bench.comm import Communicator, CommunicatorError
from allreduce_bench.comm.peers import Peers
from tests.programs.reference import OPS
from tests.support.threads import on_threads

HALVES = (np.dtype("float16"), np.dtype(ml_dtypes.bfloat16))
REDUCED = (*HALVES, *map(np.dtype, ("float32", "float64", "int8", "uint8", "int32", "int64")))
MOVED = (*REDUCED, *map(np.dtype, ("bool", "int16", "complex128", ml_dtypes.float8_e5m2)))
COLLECTIVES = ("allreduce", "reduce", "reduce_scatter", "broadcast", "allgather", "alltoall")


class ThreadPeers(Peers):
    def __init__(self, world, timeout):
        super().__init__(world.rank, world.size, timeout)
        self._world = world

    def allgather(self, value):
        return self._world.allgather(value)


def on_ranks(ranks, work, timeout=30):
    """Returns what `work(comm)` gives on each of these ranks, which are threads."""

    def live(world):
        with Communicator(ThreadPeers(world, timeout)) as comm:
            return work(comm)

    return on_threads(ranks, live)


def total_of(terms, op):
    """Rounded once."""
    dtype = terms[0].dtype
    held = np.float32 if dtype in HALVES else dtype
    held = np.int64 if op == "avg" and dtype.kind in "iu" else held
    total = reduce(OPS[op], [term.astype(held) for term in terms])
    if op == "avg":
        total = np.trunc(total / len(terms)) if dtype.kind in "iu" else total / len(terms)
    return total.astype(dtype)


def ordinary_copy(array, is_output=False):
    return array.copy()


def sharing_copy(comm, most_bytes):
    """Returns a function that copies a call's input, or its output, into an array from `empty`."""
    memory = comm.empty((2, most_bytes + 1024), np.uint8)[:, comm.rank % 3 * 16 :]

    def place(array, is_output=False):
        placed = memory[int(is_output), : array.nbytes].view(array.dtype)
        placed[:] = array.reshape(-1)
        return placed.reshape(array.shape)

    return place


class Placer:
    """Copies a call's arrays into ordinary or shared memory, in another way for each call."""

    def __init__(self, comm, most_bytes):
        self._copies = [ordinary_copy, *(sharing_copy(comm, most_bytes) for _ in range(2))]
        self._rank, self._dice = comm.rank, random.Random(0)

    def for_next_call(self):
        """Both arrays are shared in half of the calls. In one of eight, the ranks mix all kinds."""
        kinds = self._dice.choice([(1, 1), (1, 1), (1, 2), (2, 1), (1, 0), (0, 1), (2, 0), None])
        kinds = kinds or (self._rank % 3, (self._rank // 2 + 1) % 3)
        return lambda array, is_output=False: self._copies[kinds[is_output]](array, is_output)


def call(comm, name, own, op="sum", root=0, in_place=True, place=ordinary_copy):
    """The result, or None. Asserts that an input which is not the output stays as it was."""
    chunk = slice(comm.rank * (own.size // comm.size), (comm.rank + 1) * (own.size // comm.size))
    if name == "allgather" and in_place:
        whole = place(np.zeros((comm.size, own.size), own.dtype))
        whole[comm.rank] = own
        return comm.allgather(whole[comm.rank], whole).reshape(-1)
    array = place(own)
    if name == "broadcast":
        return comm.broadcast(array, root)
    how = {"allreduce": (op,), "reduce": (op, root), "reduce_scatter": (op,)}.get(name, ())
    if in_place:
        out = array[chunk] if name == "reduce_scatter" else None
    else:
        counts = {"allgather": own.size * comm.size, "reduce_scatter": own.size // comm.size}
        out = place(np.ones(counts.get(name, own.size), own.dtype), is_output=True)
        out = None if name in counts and place is ordinary_copy else out
        array.flags.writeable = False
    result = getattr(comm, name)(array, *how, out=out)
    assert (in_place and result is not None) or array.tobytes() == own.tobytes()
    return result


def wanted(name, terms, op, root, rank):
    if name in ("broadcast", "allgather"):
        return terms[root] if name == "broadcast" else np.concatenate(terms)
    if name == "alltoall":
        return np.concatenate([np.split(term, len(terms))[rank] for term in terms])
    if name == "reduce_scatter":
        return np.split(total_of(terms, op), len(terms))[rank]
    return total_of(terms, op) if name == "allreduce" or rank == root else None


def wrong_calls(comm, calls, most_bytes=1 << 19):
    """Of seeded random calls. Each is made twice, and the second time mostly on shared arrays."""
    dice, wrong, placer = random.Random(comm.size), [], Placer(comm, most_bytes)
    for number in range(calls):
        name = COLLECTIVES[number % len(COLLECTIVES)]
        reduces = "reduce" in name
        dtype, op = dice.choice(REDUCED if reduces else MOVED), dice.choice([*OPS])
        size = most_bytes if number < 12 else int(2 ** dice.uniform(0, np.log2(most_bytes)))
        count = size // dtype.itemsize + dice.randrange(2)
        if name in ("allgather", "reduce_scatter", "alltoall"):
            count = count // comm.size * (1 if name == "allgather" else comm.size)
        root, in_place = dice.randrange(comm.size), number // 6 % 2 == 0
        # Every partial result is exact.
        limit, least = (2 if op == "prod" else 25), (0 if dtype.kind == "u" else -1)
        # Drawing is slow, so the terms are slices of one draw, at odd distances from each other.
        offsets = 37 * np.arange(2 * comm.size)
        draws = np.random.default_rng(number).integers(
            least * limit, limit + 1, count + offsets[-1], np.int16
        )
        draws = draws.astype(dtype)
        places = (ordinary_copy, placer.for_next_call())
        for starts, place in zip(np.split(offsets, 2), places, strict=True):
            terms = [draws[start : start + count] for start in starts]
            found = call(comm, name, terms[comm.rank], op, root, in_place, place)
            right = wanted(name, terms, op, root, comm.rank)
            if (found is None) != (right is None) or not np.array_equal(found, right):
                wrong.append(f"{name} {count} {dtype} {op} root {root} in place {in_place}")
        if number % 7 == 0:
            comm.barrier()
    return wrong + wrong_alltoallvs(comm, calls // 4, most_bytes)


def wrong_alltoallvs(comm, calls, most_bytes=1 << 19):
    """Returns the seeded random calls that were wrong. About a third of the counts are zero."""
    dice, wrong, me = np.random.default_rng(comm.size), [], comm.rank
    placer = Placer(comm, (most_bytes + 128) * comm.size)
    for number in range(calls):
        dtype, width = MOVED[number % len(MOVED)], (1, 3)[number % 2]
        most = (
            2 + int(most_bytes ** (1 if number < 2 else dice.random())) // dtype.itemsize // width
        )
        counts = dice.integers(-most // 2, most, (comm.size, comm.size)).clip(0)
        draws = dice.integers(0, 9, (counts.sum(axis=1).max() + comm.size, width), np.int8)
        terms = [draws[rank:][: row.sum()].astype(dtype) for rank, row in enumerate(counts)]
        chunks = (np.split(term, row.cumsum())[me] for term, row in zip(terms, counts, strict=True))
        expected = counts[:, me] if number % 3 else None
        source, out = terms[me], None
        if number % 4 in (1, 2):
            place, rows = placer.for_next_call(), counts[:, me].sum()
            source, out = place(source), place(np.ones((rows, width), dtype), is_output=True)
        found = comm.alltoallv(read_only(source), counts[me].tolist(), expected, out)
        if found.dtype != dtype or not np.array_equal(found, np.concatenate([*chunks])):
            wrong.append(f"{dtype} {counts.tolist()}")
    return wrong


def unnoticed_counts(comm):
    """Returns the last rank's mistakes in an alltoallv that did not raise, or changed a result."""
    unnoticed, last, ones = [], comm.size - 1, [1] * comm.size
    longer = np.ones(comm.size + 1)
    mistakes = {
        f"rank {last} sends 16 bytes to rank 0, which expects 8": (longer, [2, *ones[1:]], ones),
        "counts": (longer, ones, ones),
        "count": (longer, [-1, 3, *ones[2:]], ones),
        "disagree on the dtype": (np.ones(comm.size, np.int64), ones, ones),
    }
    for told, mistake in mistakes.items():
        arguments = mistake if comm.rank == last else (np.ones(comm.size), ones, ones)
        out = np.zeros(comm.size, arguments[0].dtype)
        found = outcome(lambda given=(*arguments, out): comm.alltoallv(*given))
        goes_on = comm.alltoallv(np.ones(comm.size), ones).sum() == comm.size
        if told not in found or out.any() or not goes_on:
            unnoticed.append(f"{told}: {found}")
    return unnoticed


def hard_terms(dtype, ranks, overflows):
    """Returns a row for each rank, whose columns have sums that overflow or means that are tiny."""
    dice = random.Random(f"{dtype} {ranks}")
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        columns = [[value] * ranks for value in (least, most, most - 55, 1)]
        columns += [[dice.choice([least, most, 0, 1]) for _ in range(ranks)] for _ in range(20)]
        columns += [[dice.randint(least, most) for _ in range(ranks)] for _ in range(20)]
        return np.array(columns, dtype).T
    info = ml_dtypes.finfo(dtype)
    tiny, most, power = float(info.smallest_subnormal), float(info.max), 2.0 ** (info.maxexp - 3)
    columns = [[tiny] * ranks, [-tiny] * ranks, [1.0] * ranks]
    columns += [[dice.randint(-9, 9) * tiny for _ in range(ranks)] for _ in range(20)]
    if overflows:
        columns += [[most] * ranks, [-most] * ranks]
        columns += [[dice.randint(-7, 7) * power for _ in range(ranks)] for _ in range(20)]
    return np.array(columns).astype(dtype).T


def exact_means(terms):
    """Works in fractions, and so shares no arithmetic with the library."""
    is_integer = terms.dtype.kind in "iu"
    columns = (terms if is_integer else terms.astype(np.float64)).T.tolist()
    means = [sum(map(Fraction, column)) / len(column) for column in columns]
    return np.array([*map(int if is_integer else float, means)], terms.dtype)


def wrong_means(comm, counts=(60, 30_000), dtypes=REDUCED, place=ordinary_copy):
    """Returns the calls whose result is not the true mean, or differs in its bits between ranks."""
    wrong = []
    kinds = [(dtype, True) for dtype in dtypes]
    kinds += [(dtype, False) for dtype in dtypes if dtype.kind not in "iu"]
    for number, (dtype, overflows) in enumerate(kinds):
        terms = hard_terms(dtype, comm.size, overflows)
        for turn, count in enumerate(counts, number):
            own = np.resize(terms[comm.rank], count * comm.size)
            means = np.resize(exact_means(terms), own.size)
            for name in ("allreduce", "reduce", "reduce_scatter"):
                root = turn % comm.size
                found = call(comm, name, own, "avg", root, turn % 2 == 0, place)
                right = np.split(means, comm.size)[comm.rank] if name == "reduce_scatter" else means
                if found is not None and not is_nearly(found, right):
                    wrong.append(f"{name} of {own.size} {dtype}")
                if name == "allreduce":
                    digest = np.frombuffer(sha256(found.tobytes()).digest(), np.uint8)
                    if (comm.allgather(digest[None]) != digest).any():
                        wrong.append(f"the bits of {own.size} {dtype}")
    # Only the last rank can see that these need care, and only in its last element.
    own = np.ones(counts[-1], np.float16)
    own[-1] = 65_504 if comm.rank == comm.size - 1 else 32 * comm.size
    mean = (65_504 + 32 * comm.size * (comm.size - 1)) / comm.size
    if comm.allreduce(own, "avg")[-1] != np.float16(mean):
        wrong.append("one rank's large value")
    own = np.array([np.inf, np.nan, 3e38, 1] if comm.rank == 0 else [1, 1, 3e38, 1], np.float32)
    if not np.allclose(comm.allreduce(own, "avg"), [np.inf, np.nan, 3e38, 1], equal_nan=True):
        wrong.append("beside values that are not finite")
    return wrong


def is_nearly(found, right):
    """Only a sum of the very largest floats is not exact, and its mean may be one place lower."""
    if found.dtype.kind in "iu":
        return np.array_equal(found, right)
    bits = f"u{found.itemsize}"
    is_largest = np.abs(right) == ml_dtypes.finfo(right.dtype).max
    is_next = found.view(bits) + 1 == right.view(bits)
    return bool(((found == right) | (is_largest & is_next)).all())


def windows():
    links = Path("/proc/self/fd").iterdir()
    return [link for link in links if link.exists() and "memfd:allreduce" in str(link.readlink())]


def outcome(action):
    try:
        action()
    except (CommunicatorError, ValueError, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"
    return "returned"


def read_only(array):
    array.flags.writeable = False
    return array


# What the last rank does while the rest all-reduce float32 ones, and what all must then be told.
MISTAKES = {
    "collective": (lambda comm, ones: comm.broadcast(ones), "disagree on the collective"),
    "barrier": (lambda comm, ones: comm.barrier(), "disagree on the collective"),
    "allocation": (lambda comm, ones: comm.empty(ones.shape), "called empty"),
    "size": (lambda comm, ones: comm.allreduce(ones[1:]), "disagree on the size"),
    "far larger": (
        lambda comm, ones: comm.allreduce(np.ones(1 << 20, "f")),
        "disagree on the size",
    ),
    "empty": (lambda comm, ones: comm.allreduce(ones[:0]), "disagree on the size"),
    "dtype": (lambda comm, ones: comm.allreduce(ones.view("i")), "disagree on the dtype"),
    "op": (lambda comm, ones: comm.allreduce(ones, "avg"), "disagree on the op"),
    "read-only": (lambda comm, ones: comm.allreduce(read_only(ones)), "read-only"),
    "strided": (lambda comm, ones: comm.allreduce(ones[::2]), "not contiguous"),
    "a list": (lambda comm, ones: comm.allreduce([1.0]), "not an array"),
}


def unnoticed_mistakes(comm, counts=(4, 70_000)):
    """Those that did not raise with their cause, changed an array, or spoiled the next call."""
    unnoticed = []
    shared = comm.empty(counts[-1], np.float32)
    for array in (*(np.empty(count, np.float32) for count in counts), shared):
        array[:], count = 1, array.size
        for name, (mistake, told) in MISTAKES.items():
            ones = array.view()
            act = mistake if comm.rank == comm.size - 1 else type(comm).allreduce
            found = outcome(lambda act=act, ones=ones: act(comm, ones))
            goes_on = comm.allreduce(np.full(count, 2.0))[-1] == 2 * comm.size
            if not (told in found and (ones == 1).all() and goes_on):
                unnoticed.append(f"{name} of {count}: {found}")
    return unnoticed + unnoticed_counts(comm)


def sums_from_two_threads(comm, calls=50):
    """Whichever calls meet, every sum holds one term of each rank, all through the array."""
    sums = []

    def work():
        for _ in range(calls):
            sums.append(set(comm.allreduce(np.full(40_000, 2.0**comm.rank, np.float32)).tolist()))

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sums == [{2.0**comm.size - 1}] * 2 * calls


def share_of_a_core_while_waiting(comm, seconds=0.4):
    comm.barrier()
    if comm.rank == 0:
        time.sleep(seconds)
    start = time.thread_time()
    comm.barrier()
    return (time.thread_time() - start) / seconds


def half_errors(comm, place=ordinary_copy):
    """Whether a float16 mean overflowed, and by collective, whether bfloat16 was rounded once."""
    errors = []
    for count in (8 * comm.size, 160_000 // comm.size * comm.size):
        large = np.full(count, 60_000, np.float16)
        draws = np.random.default_rng(0).normal(size=(comm.size, count))
        terms = list((np.round(draws * 512) / 512).astype(HALVES[1]))  # float32 sums them exactly
        for name in ("allreduce", "reduce", "reduce_scatter"):
            mean = call(comm, name, large, "avg", place=place)
            if mean is not None and not np.allclose(mean, 60_000, rtol=2e-3):
                errors.append(f"{name} overflowed")
            found = call(comm, name, terms[comm.rank], place=place)
            is_once = np.array_equal(found, wanted(name, terms, "sum", 0, comm.rank))
            if comm.local_size == comm.size and not is_once:
                errors.append(f"{name} rounded twice")
    return errors
