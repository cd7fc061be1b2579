"""Finding the floats that are too large to be averaged in their own dtype."""

import numpy as np
import pytest

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import dtype_named
from allreduce_bench.comm import wide
from allreduce_bench.comm.plan import NativePlan
from allreduce_bench.measure.patterns import Pattern

pytestmark = pytest.mark.parametrize(
    "dtype", [*map(dtype_named, ("float16", "bfloat16", "float32", "float64"))], ids=str
)


def has_large_value(values, ranks):
    plan, (in_c, in_numpy) = NativePlan(), np.full((2, 1), 7)
    plan.find_large_value(values, ranks, in_c)
    plan.run()
    wide.find_large_value(values, ranks, in_numpy)
    assert in_c == in_numpy
    return bool(in_c[0])


@pytest.mark.parametrize("place", [0, 500, 1002])
def test_only_a_finite_value_above_the_limit_is_large(dtype, place):
    limit, infinity = wide.large_range(dtype, 6)
    edges = np.array([limit, limit + 1, infinity - 1, infinity, infinity + 1], f"u{dtype.itemsize}")
    for sign in (0, 1 << 8 * dtype.itemsize - 1):
        found = []
        for edge in (edges | sign).view(dtype):
            values = np.linspace(-9, 9, 1003).astype(dtype)
            values[place] = edge
            found.append(has_large_value(values, 6))
        assert found == [False, True, True, False, False]


@pytest.mark.parametrize("ranks", [2, 11, 12, 100, 1000, 8000, 16384])
def test_the_benchmarks_inputs_are_never_large(dtype, ranks):
    """The plan that the cpu backend times has no wide sequel."""
    pattern = Pattern(Case((5000,), dtype=dtype, op="avg"), ranks)
    inputs = np.concatenate([pattern.input(rank, 0) for rank in (0, ranks - 1)])
    assert inputs.any() and not has_large_value(inputs, ranks)
