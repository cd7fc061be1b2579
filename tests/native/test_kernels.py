"""The C reductions against numpy's, bit for bit, on random bit patterns and on the edges."""

import ctypes
from functools import reduce

import numpy as np
import pytest

from allreduce_bench.cases.dtypes import DTYPES, FP8, OPS, divide, dtype_named
from allreduce_bench.comm import wide
from allreduce_bench.comm.calls import kernel_codes
from allreduce_bench.comm.memory import address
from allreduce_bench.native import extension
from tests.support.library import exact_means

pytestmark = pytest.mark.parametrize(
    "dtype", [dtype_named(name) for name in DTYPES if name not in FP8], ids=str
)
on_each_instruction_set = pytest.mark.parametrize(
    "instructions", range(extension.BEST_INSTRUCTION_SET + 1)
)


def operands(dtype):
    if dtype.kind in "iu":
        edges = np.array([0, 1, -1, np.iinfo(dtype).min, np.iinfo(dtype).max]).astype(dtype)
    else:
        edges = np.array([0, -0.0, 1, np.inf, -np.inf, np.nan, 65504, 6e-8, 3e38, 1e308])
        with np.errstate(all="ignore"):
            edges = edges.astype(dtype)
    random = np.random.default_rng(0)
    a, b = (np.frombuffer(random.bytes(200_003 * dtype.itemsize), dtype) for _ in range(2))
    # Twice, so that the edges meet both the vector loop and its tail.
    left, right = np.repeat(edges, edges.size), np.tile(edges, edges.size)
    return np.concatenate([left, a, left]), np.concatenate([right, b, right])


def call(function, *words):
    ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * len(words))(function)(*words)


def assert_same(found, wanted, may_differ=False):
    """Any NaN stands for any other."""
    bits = f"u{found.itemsize}"
    with np.errstate(all="ignore"):
        both_nan = (found != found) & (wanted != wanted)
    assert ((found.view(bits) == wanted.view(bits)) | both_nan | may_differ).all()


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max"])
@on_each_instruction_set
def test_combining(dtype, instructions, op):
    a, b = operands(dtype)
    with np.errstate(all="ignore"):
        wanted = OPS[op](a, b)
        # numpy itself does not fix the sign of min(0, -0).
        is_tie_of_zeros = (a == 0) & (b == 0) & (op in ("min", "max"))
    kernel = extension.kernel(*kernel_codes(dtype, op), instructions)
    call(extension.combine_pair, kernel, address(a), address(b), address(a), a.size)
    assert_same(a, wanted, may_differ=is_tie_of_zeros)


@pytest.mark.parametrize("ranks", [3, 8, 1001])
@on_each_instruction_set
def test_dividing(dtype, instructions, ranks):
    values = operands(dtype)[0]
    wanted = values.copy()
    with np.errstate(all="ignore"):
        divide(wanted, ranks)
    kernel = extension.kernel(*kernel_codes(dtype, "avg"), instructions)
    call(extension.divide_values, kernel, address(values), values.size, ranks)
    assert_same(values, wanted)


def mean_in_wide_form(terms):
    held, parts = wide.WIDE_FORMS[terms[0].dtype.name]
    widened, means = np.empty((len(terms), terms[0].size * parts), held), np.empty_like(terms[0])
    for term, row in zip(terms, widened, strict=True):
        wide.widen(term, row)
    wide.take_means(reduce(np.add, widened), means, len(terms))
    return means


@on_each_instruction_set
def test_many_terms_round_once_and_do_not_overflow(dtype, instructions):
    a, b = operands(dtype)
    # The vector loop ends at the first sum that is not finite, so ordinary values come first.
    ordinary = np.random.default_rng(0).uniform(0, 100, (3, 1000)).astype(dtype)
    terms = [*np.hstack([ordinary, [a, b, a[::-1]]])]
    a, held = terms[0], np.float32 if dtype.itemsize == 2 else dtype
    with np.errstate(all="ignore"):
        wanted = mean_in_wide_form(terms)
        if dtype.kind not in "iu":
            total = reduce(np.add, [term.astype(held) for term in terms])
            wanted = np.where(np.isfinite(total), (total / 3).astype(dtype), wanted)
    kernel, pointers = (
        extension.kernel(*kernel_codes(dtype, "avg"), instructions),
        np.array([*map(address, terms)]),
    )
    call(kernel, address(pointers), len(terms), 0, address(a), a.size, 3)
    assert_same(a, wanted)


@pytest.mark.parametrize("ranks", [3, 8001])
def test_the_wide_form_gives_the_same_means_in_c_and_numpy(dtype, ranks):
    values = operands(dtype)[0]
    terms = np.random.default_rng(0).choice(values, (ranks, 60_000 // ranks))
    terms[:, :4] = values[[0, 15, 20, -1]]  # edges, which every rank has alike
    code, (held, parts) = kernel_codes(dtype, "avg")[0], wide.WIDE_FORMS[dtype.name]
    widened, found = np.empty((ranks, terms.shape[1] * parts), held), np.empty_like(terms[0])
    call(extension.widen_values, code, address(terms), address(widened), terms.size)
    with np.errstate(all="ignore"):
        sums, wanted = reduce(np.add, widened), mean_in_wide_form(terms)
    call(extension.means_of_wide_sums, code, address(sums), address(found), found.size, ranks)
    assert_same(found, wanted)
    if dtype.kind in "iu":
        assert_same(found, exact_means(terms))
