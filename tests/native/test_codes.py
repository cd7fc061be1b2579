"""The codes that the extension exports, and those that travel in messages."""

from itertools import product

import numpy as np
import pytest

from allreduce_bench.cases.dtypes import OPS
from allreduce_bench.comm.calls import (
    COLLECTIVES,
    MESSAGE_CODES,
    MOVED_DTYPES,
    NATIVE_CODES,
    REDUCED_DTYPES,
    Call,
    Rejection,
)
from allreduce_bench.comm.errors import Disagreement
from allreduce_bench.comm.plan import NativePlan, PythonPlan
from allreduce_bench.comm.wide import SumMayOverflow
from allreduce_bench.native import extension
from tests.support.running import mpirun, run

LAST_LOCAL_ROOT = (1 << 32 - extension.ROOT_SHIFT) - 1
CALLS = [
    Call(collective, dtype, 1 << 40, op, root)
    for collective, dtype, op, root in product(COLLECTIVES, MOVED_DTYPES, OPS, (0, LAST_LOCAL_ROOT))
] + [Call(collective, rejection=reason) for collective, reason in product(COLLECTIVES, Rejection)]


@pytest.mark.parametrize("encoding", [NATIVE_CODES, MESSAGE_CODES], ids=["native", "message"])
def test_every_call_is_decoded_as_it_was_encoded(encoding):
    assert [encoding.decode(*encoding.encode(call)) for call in CALLS] == CALLS


def test_every_native_code_fits_in_the_32_bits_of_a_header():
    assert LAST_LOCAL_ROOT >= 65_535
    assert max(NATIVE_CODES.encode(call)[0] for call in CALLS) < 1 << 32


def test_c_and_python_know_the_same_names():
    assert set(NATIVE_CODES.collectives) == set(MESSAGE_CODES.collectives)
    assert set(NATIVE_CODES.ops) == set(OPS)
    assert set(extension.DTYPES.replace(",", " ").split()) == set(REDUCED_DTYPES)


@pytest.mark.parametrize("error", [Disagreement, SumMayOverflow])
@pytest.mark.parametrize("kind", [NativePlan, PythonPlan])
def test_a_failed_comparison_raises_its_own_error(kind, error):
    plan, (a, b) = kind(), np.zeros((2, 3))
    plan.require_equal(a, b, error)
    plan.run()
    b[-1] = 1
    with pytest.raises(error):
        plan.run()


MIXED_JOB = """
import sys
if sys.argv[1] == "without":
    sys.modules["allreduce_bench.native._native"] = None
from allreduce_bench import native
from allreduce_bench.comm import Communicator
from tests.support import library
with Communicator() as comm:
    assert native.AVAILABLE == (comm.rank == 0)
    wrong = library.wrong_calls(comm, 24, 1 << 16) + library.wrong_means(comm, [60])
    sys.stdout.write(str(wrong + library.unnoticed_mistakes(comm, [4])))
"""


@pytest.mark.slow
def test_ranks_with_and_without_the_extension_understand_each_other():
    program = ["python", "-c", MIXED_JOB]
    command = [*mpirun(1).split(), *program, "with", ":", "-np", "1", *program, "without"]
    assert run(command).ok().out == "[][]"
