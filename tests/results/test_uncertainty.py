import numpy as np
import pytest
from scipy.stats import binom

from allreduce_bench.results.formulas import mean_interval, median_interval, spread


@pytest.mark.parametrize("count", [*range(1, 60), 1000, 20_000])
def test_the_medians_interval_is_the_binomials(count):
    outside = int(binom.ppf(0.025, count, 0.5))
    wanted = (outside, count + 1 - outside) if outside else None
    assert median_interval(np.arange(count, 0, -1)) == wanted


def test_the_spread_and_the_means_interval():
    assert spread([90, 110]) == pytest.approx(19.6)
    assert mean_interval([90, 110]) == pytest.approx(127.06, abs=0.01)
    assert spread([90]) is mean_interval([90]) is None
