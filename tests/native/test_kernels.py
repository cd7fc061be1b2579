"""The C reductions against numpy's, bit for bit, on random bit patterns and on the edges."""

import ctypes
from functools import reduce

import numpy as np
import pytest

from allreduce_bench.cases.dtypes import DTYPES, FP8, OPS, divide, dtype_named
from allreduce_bench.comm.calls import kernel_codes
from allreduce_bench.comm.memory import address
from allreduce_bench.native import extension

pytestmark = [
    pytest.mark.parametrize("instructions", range(extension.BEST_INSTRUCTION_SET + 1)),
    pytest.mark.parametrize(
        "dtype", [dtype_named(name) for name in DTYPES if name not in FP8], ids=str
    ),
]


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
def test_combining(dtype, instructions, op):
    a, b = operands(dtype)
    with np.errstate(all="ignore"):
        wanted = OPS[op](a, b)
        # numpy itself does not fix the sign of min(0, -0).
        is_tie_of_zeros = (a == 0) & (b == 0) & (op in ("min", "max"))
    kernel = extension.kernel(*kernel_codes(dtype, op), instructions)
    call(extension.combine_pair, kernel, address(a), address(b), address(a), a.size)
    assert_same(a, wanted, may_differ=is_tie_of_zeros)


@pytest.mark.parametrize("ranks", [3, 1001])
def test_dividing(dtype, instructions, ranks):
    values = operands(dtype)[0]
    wanted = values.copy()
    with np.errstate(all="ignore"):
        divide(wanted, ranks)
    kernel = extension.kernel(*kernel_codes(dtype, "avg"), instructions)
    call(extension.divide_values, kernel, address(values), values.size, ranks)
    assert_same(values, wanted)


def test_many_terms_round_once(dtype, instructions):
    a, b = operands(dtype)
    terms, wide = [a, b, a[::-1].copy(), b], np.float32 if dtype.itemsize == 2 else dtype
    with np.errstate(all="ignore"):
        wanted = reduce(np.add, [term.astype(wide) for term in terms])
        divide(wanted, 3)
        wanted = wanted.astype(dtype)
    kernel, pointers = (
        extension.kernel(*kernel_codes(dtype, "avg"), instructions),
        np.array([*map(address, terms)]),
    )
    call(kernel, address(pointers), len(terms), 0, address(a), a.size, 3)
    assert_same(a, wanted)
