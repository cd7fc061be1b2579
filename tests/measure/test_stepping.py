"""Step counts, on an operation with a made-up clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from allreduce_bench.measure import stepping


def operation(seconds, noise=0.0):
    random = np.random.default_rng(0)
    world = SimpleNamespace(reduce=lambda times, op: times)
    world.job = world
    return SimpleNamespace(
        calls_per_step=1,
        settling_steps=9,
        switch_alignment=None,
        time=lambda steps: seconds * np.exp(random.normal(0, noise, steps)),
        world=world,
    )


@pytest.mark.parametrize("steps", [1, 10, 12345])
def test_a_fixed_count_is_kept(steps):
    assert stepping.take_steps(operation(1e-6), steps).slowest.size == steps
    assert stepping.warm_up(operation(1e-6), steps - 1).slowest.size == steps - 1


def test_steady_steps_stop_early_and_noisy_ones_use_the_budget():
    steady, noisy = (stepping.take_steps(operation(1e-3, n), None).slowest for n in (0.001, 0.5))
    assert steady.sum() < 2 * stepping.MIN_SECONDS
    assert 1 <= noisy.sum() / stepping.DEFAULT_BUDGET.max_seconds < 1.2


def test_slow_steps_still_settle_and_get_enough_for_a_median():
    assert stepping.warm_up(operation(5.0), None).slowest.size == 9
    assert (
        stepping.take_steps(operation(5.0), None).slowest.size == stepping.DEFAULT_BUDGET.min_steps
    )


@pytest.mark.parametrize("seconds", [[0.6e-6, 1.2e-6], [1.2e-6, 0.6e-6]])
def test_the_time_does_not_depend_on_the_alignment_that_the_set_up_left(seconds):
    aligned = operation(None)
    aligned.time = lambda steps: np.full(steps, seconds[0])
    aligned.switch_alignment = seconds.reverse
    stepping.warm_up(aligned, None)
    assert set(stepping.take_steps(aligned, None).slowest) == {0.6e-6}
