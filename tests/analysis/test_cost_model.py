import re

import pytest

from allreduce_bench.analysis.cost_model import CostModel, Projection
from allreduce_bench.analysis.series import sweep_series
from allreduce_bench.cases.fusion import Fusion
from tests.support.results import collective_row, save, sweep, training_row
from tests.support.running import in_process


def models(rows):
    return [CostModel(series) for series in sweep_series(rows)]


def test_a_fit_finds_latency_bandwidth_and_the_half_peak():
    (model,) = models(sweep(latency_us=5, gb_s=2))
    assert (model.latency_us, model.gb_s) == pytest.approx((5, 2))
    assert model.errors.max() < 1e-6
    assert model.half_peak_bytes == pytest.approx(10_000, rel=0.05)


def test_between_sizes_the_measurements_win_over_the_fit():
    (model,) = models(
        [collective_row(s, t) for s, t in ((16, 1), (64, 1), (256, 100), (1024, 101))]
    )
    assert model.errors.max() > 0.3
    assert [model.time_us(size) for size in (4, 128, 256, 2048)] == pytest.approx([1, 10, 100, 202])


def test_fusion_is_advised_only_where_latency_matters():
    counts = [1000] * 2000
    assert models(sweep(latency_us=0.001))[0].best_fusion(counts, 4) == Fusion()
    assert models(sweep(latency_us=100))[0].best_fusion(counts, 4).amount >= 4 << 20


def test_a_projection():
    assert Projection([10**8], gb_s=10, hop_us=5).allreduce_us(8) == pytest.approx(30 + 17_500)
    through = Projection.through([10**8, 10**6], hosts=10, time_us=20_000, hop_us=5)
    assert through.allreduce_us(10) == pytest.approx(20_000)


def test_the_command_labels_its_projection(tmp_path):
    sweeps_ = save(tmp_path / "s.csv", sweep(50, 1, hosts=2))
    alone = save(tmp_path / "t.csv", [training_row(1, 160)])
    out = in_process("fit", sweeps_, alone).ok().out
    assert re.search(r"HOROVOD_FUSION_THRESHOLD=[1-9]\d+", out)
    assert "not a measurement" in out and "200.0 ms of compute" in out
    assert re.search(r"^ *1024 +\S+ +4\d% +9\d%$", out, re.M), out
    assert "needs a sweep" in in_process("fit", alone).error()
