"""`fit` says only what its sweeps support."""

import re
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from tests.support.results import collective_row, save, sweep
from tests.support.running import in_process

RESNET50_BYTES = 102_334_368


@pytest.fixture
def fit(tmp_path):
    names = count()
    return lambda rows, *flags: (
        in_process("fit", save(tmp_path / f"{next(names)}.csv", rows), *flags).ok().out
    )


def cells(out, title):
    """The rows of the table whose title starts so."""
    table = next(text for text in out.split("\n\n") if text.startswith(f"# {title}"))
    return [re.split(r"\s{2,}", line.strip()) for line in table.splitlines() if line[0] != "#"][1:]


def projected(out):
    return {int(hosts): float(ms) for hosts, ms, *_ in cells(out, "Projection")}


def from_32_mib(**changes):
    """27 GB/s and 150 us, on 10 hosts."""
    sizes = [32 << 20 << shift for shift in range(8)]
    return [collective_row(size, 150 + size / 27e3, np=10, hosts=10, **changes) for size in sizes]


def launches(latency_us, gb_s, backend, number):
    noise = np.exp(np.random.default_rng(len(backend)).normal(0, 0.03, number))
    return [
        row
        for launch, factor in enumerate(noise.tolist())
        for row in sweep(latency_us, gb_s, factor, backend=backend, run_id=f"{backend}{launch}")
    ]


def test_a_sweep_that_starts_high_prices_no_small_tensor(fit):
    out = fit(from_32_mib())
    (_, latency, bandwidth, *_), (_, unfused, fused, advised, *_) = (
        cells(out, "Fit")[0],
        cells(out, "Pred")[0],
    )
    assert (latency, bandwidth, unfused, advised) == ("-", "27.00", "-", "-")
    assert float(fused.split()[0]) == pytest.approx((150 + RESNET50_BYTES / 27e3) / 1e3, rel=0.01)
    assert list(projected(out)) == [10] and "measure --sizes 4:256M" in out


def test_a_sweep_that_ends_low_prices_no_large_one(fit):
    out = fit(sweep(hosts=2)[:8])
    assert cells(out, "Fit")[0][1:3] == ["2.000", "-"]
    assert cells(out, "Pred")[0][1:4] == ["-"] * 3
    assert projected(out) == {}


def test_the_model_is_float32_whatever_the_sweep_was(fit):
    doubles, floats = (
        cells(fit(from_32_mib(dtype=name)), "Pred") for name in ("float64", "float32")
    )
    assert doubles[0][:3] == floats[0][:3]
    assert "priced as the same bytes of float64" in doubles[0][-1]


def test_a_projection_takes_the_sweep_that_is_most_like_gradients(fit):
    out = fit([*sweep(gb_s=2, hosts=2), *sweep(gb_s=10, hosts=2, dtype="int8", op="max")])
    assert projected(out)[2] == pytest.approx(RESNET50_BYTES / 2e6, rel=0.01)


def test_half_precision_gradients_can_be_asked_for(fit):
    assert "48.8 MiB of float16" in fit(from_32_mib(), "--dtype", "float16")


@pytest.mark.parametrize("hosts", [3, 10, 16])
def test_a_projection_goes_through_the_measured_point(fit, hosts):
    times = projected(fit(sweep(200, 27, np=hosts, hosts=hosts)))
    assert times[hosts] == pytest.approx((2 * 200 + RESNET50_BYTES / 27e3) / 1e3, rel=0.01)
    assert list(times.values()) == sorted(times.values()) and 1024 in times


def test_one_host_projects_nothing_until_told_the_network(fit):
    assert "NO NETWORK WAS MEASURED" in fit(sweep()) and projected(fit(sweep())) == {}
    given = projected(fit(sweep(), "--link-gb-s", 10, "--latency-us", 5))
    assert given[8] == pytest.approx((2 * 6 * 5 + 1.75 * RESNET50_BYTES / 1e4) / 1e3, rel=1e-3)


def test_the_fastest_for_each_range_and_nobody_where_they_cross(fit):
    out = fit([*launches(1, 1, "quick", 7), *launches(9.192, 1e6, "wide", 7)])
    assert [row[1:] for row in cells(out, "Fastest")] == [
        ["4 B", "4 KiB", "quick"],
        ["8 KiB", "8 KiB", "too close to call"],
        ["16 KiB", "64 MiB", "wide"],
    ]


@pytest.mark.parametrize(("number", "slower"), [(1, 1.5), (7, 1.01)])
def test_no_winner_within_the_noise(fit, number, slower):
    out = fit([*launches(2, 4, "a", number), *launches(2 * slower, 4 / slower, "bb", number)])
    assert [row[-1] for row in cells(out, "Fastest")] == ["too close to call"]


def test_no_winner_that_gave_a_wrong_result(fit):
    *right, last = sweep(factor=0.1, backend="cheat")
    out = fit([*sweep(), *sweep(factor=9, backend="slow"), *right, replace(last, status="wrong")])
    assert [row[-1] for row in cells(out, "Fastest")] == ["mpi"]
    assert out.count("cheat") == out.count("cheat np=2 allreduce float32 sum gave a wrong") == 1
    assert "gave a wrong result" in fit([*right[:2], replace(last, status="wrong")])


def test_a_real_log_that_starts_at_32_mib(real_logs, tmp_path):
    log, path = real_logs / "nccl_tests_2026_five_collectives.log", tmp_path / "r.csv"
    in_process("import", log, "--csv", path).ok()
    out = in_process("fit", path, "--latency-us", 5).ok().out
    assert {row[1] for row in cells(out, "Fit")} == {"-"}
    assert cells(out, "Pred")[0][1:3] == ["-", "3.852 ms"]
    assert projected(out)[8] < projected(out)[10] < projected(out)[16] < 4.5
