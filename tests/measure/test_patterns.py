"""The check's inputs, against reductions simulated in the dtype itself."""

from copy import copy
from functools import reduce

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import DTYPES, OPS, divide, dtype_named
from allreduce_bench.devices.arrays import as_integers
from allreduce_bench.measure.patterns import Pattern, mismatches, why_uncheckable


def within_tolerance(found, wanted, tolerance):
    return ~mismatches(as_integers(found), as_integers(wanted), tolerance)


def in_a_line(op, terms):
    return reduce(OPS[op], terms)


def in_a_tree(op, terms):
    while len(terms) > 1:
        half = len(terms) // 2
        terms = np.concatenate([OPS[op](terms[:half], terms[half : 2 * half]), terms[2 * half :]])
    return terms[0]


def reduced(op, terms, ranks, order=in_a_tree):
    total = order(op, terms).copy()
    if op == "avg":
        divide(total, ranks)
    return total


def right_answers(op, terms, random):
    ranks, shuffled = len(terms), random.permutation(terms)
    yield reduced(op, shuffled, ranks, in_a_line)
    yield reduced(op, shuffled, ranks, in_a_tree)
    if op == "avg" and terms.dtype.kind not in "iu":
        yield (terms.astype(np.float64).sum(axis=0) / ranks).astype(terms.dtype)
        yield in_a_line(op, shuffled * terms.dtype.type(1 / ranks))  # as NCCL does


def wrong_answers(op, terms, rank):
    ranks, right = len(terms), reduced(op, terms, len(terms))
    unsigned = terms.copy()
    unsigned[rank] = abs(terms[rank])
    found = {
        "dropped": reduced(op, np.delete(terms, rank, 0), ranks),
        "zeros": np.zeros_like(right),
    }
    is_signed = terms.dtype.kind != "u"
    if is_signed:
        found["the result's sign lost"] = abs(right)
        found["every sign lost"] = reduced(op, abs(terms), ranks)
        found["one rank's sign lost"] = reduced(op, unsigned, ranks)
    if op in ("min", "max"):
        # Counting a rank twice changes neither, unless it takes the place of another.
        found["doubled"] = reduced(
            op, terms[[*range(rank), rank - 1, *range(rank + 1, ranks)]], ranks
        )
        misread = terms.view(f"{'u' if is_signed else 'i'}{terms.itemsize}")
        found["the sign bit misread"] = reduced(op, misread, ranks).view(terms.dtype)
    else:
        found["doubled"] = reduced(op, np.concatenate([terms, terms[[rank]]]), ranks)
    return found


def every_ranks_input(pattern, ranks, round_, places):
    some = copy(pattern)
    some._positions = places
    terms = some._terms(np.arange(ranks)[:, None], round_).astype(pattern._dtype)
    assert terms[-1].tobytes() == pattern.input(ranks - 1, round_)[places].tobytes()
    return terms


def hold(name, op, ranks, count, rank):
    case, random = Case((count,), dtype=dtype_named(name), op=op), np.random.default_rng(0)
    if why_uncheckable(case, ranks):
        assert op == "avg" and ranks > {"int8": 127, "uint8": 127, "f8e4m3": 64}[name]
        return
    pattern = Pattern(case, ranks)
    rounds = range(pattern.rounds)
    answers = np.array([pattern.answer(range(ranks), n) for n in rounds])
    has_turn = (
        np.array([pattern._active_groups(n) for n in rounds]) == rank % ranks % pattern._groups
    )
    # Where the rank's group has its turn, every fault must show.
    turns, is_watched = np.flatnonzero(has_turn), np.zeros_like(has_turn)
    is_watched.flat[np.r_[turns[:64], turns[-64:]]] = True
    # Beyond 128 ranks, a sample of the other places.
    is_kept = is_watched | (random.random(has_turn.shape) < 128 / ranks)
    terms = np.hstack(
        [every_ranks_input(pattern, ranks, n, np.flatnonzero(is_kept[n])) for n in rounds]
    )
    with np.errstate(over="ignore"):
        for found in right_answers(op, terms, random):
            assert within_tolerance(found, answers[is_kept], pattern.tolerance).all()
        for fault, found in wrong_answers(op, terms[:, is_watched[is_kept]], rank % ranks).items():
            assert not within_tolerance(found, answers[is_watched], pattern.tolerance).all(), fault
    # Even one element left over from the round before is caught.
    assert not within_tolerance(answers[0], answers[1], pattern.tolerance).any()


every_dtype_and_op = pytest.mark.parametrize(
    ("name", "op"), [(name, op) for name in DTYPES for op in OPS]
)


@every_dtype_and_op
@settings(max_examples=10)
@given(ranks=st.integers(2, 40), count=st.sampled_from([1, 2, 7, 5000]), rank=st.integers(0, 39))
@example(ranks=24, count=1, rank=23)
@example(ranks=127, count=64, rank=5)
@example(ranks=128, count=64, rank=127)
def test_faults_are_caught_and_right_answers_pass(name, op, ranks, count, rank):
    hold(name, op, ranks, count, rank)


@pytest.mark.slow
@every_dtype_and_op
@settings(max_examples=2)
@given(ranks=st.integers(129, 4096), rank=st.integers(0, 4095))
@example(ranks=4096, rank=4095)
def test_the_same_up_to_4096_ranks(name, op, ranks, rank):
    hold(name, op, ranks, 4093 if op in ("min", "max") else 1100, rank)
