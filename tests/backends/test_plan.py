"""Plans, on functions of the C library."""

import ctypes

import numpy as np
import pytest

from allreduce_bench.comm.plan import NativePlan, PythonPlan

USLEEP = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value


def sleeping(microseconds):
    plan = NativePlan()
    plan.c(USLEEP, microseconds)
    return plan


@pytest.mark.parametrize("calls", [1, 20], ids=["isolated", "pipelined"])
def test_the_stopwatch_gives_one_calls_time_without_what_is_around_it(calls):
    seconds = sleeping(5_000).time(sleeping(110_000), sleeping(110_000), calls, 4)
    # A sleep never ends early, and on a busy machine may end late.
    assert seconds.shape == (4,)
    assert 0.005 <= seconds.min() < 0.010


@pytest.mark.parametrize("kind", [NativePlan, PythonPlan])
def test_calls_run_in_the_order_they_were_added(kind):
    # clock_getres overwrites its timespec with (0, a few nanoseconds), and returns 0.
    overwrite = ctypes.cast(ctypes.CDLL(None).clock_getres, ctypes.c_void_p).value
    value, before, after = np.full((3, 2), 7, np.int64)
    plan = kind()
    plan.combine("sum", value, value, before)
    plan.c(overwrite, 0, value)
    plan.run()
    plan.copy(value, after)  # added after a first run
    value[:] = 4
    plan.run()
    assert (before[0], after[0]) == (8, 0)


def test_a_plan_is_pointed_at_moved_inputs_without_being_built_again():
    own, out = np.zeros((2, 16), np.float32), np.zeros(4, np.float32)
    plan = NativePlan()
    plan.combine("sum", own[0][12:], own[1][:4], out)
    move = plan.make_rebinder(list(own))
    for scale in (1, 10):
        first, second = scale * np.arange(16, dtype=np.float32), np.full(16, 100, np.float32)
        move([first, second])
        plan.run()
        assert list(out) == [100 + scale * n for n in (12, 13, 14, 15)]


def test_a_native_plan_has_no_place_for_python():
    assert hasattr(PythonPlan, "python") and not hasattr(NativePlan, "python")
