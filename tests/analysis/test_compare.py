from dataclasses import replace

import numpy as np
import pytest

from allreduce_bench.analysis.compare import compare
from allreduce_bench.analysis.series import estimate
from allreduce_bench.results.metadata import append_metadata
from tests.support.results import collective_row, noisy_launches, save, sweep, training_row
from tests.support.running import in_process


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def command(tmp_path):
    def compare_files(old, new, *flags):
        for name in ("old.csv", "new.csv"):
            (tmp_path / name).unlink(missing_ok=True)
        paths = save(tmp_path / "old.csv", old), save(tmp_path / "new.csv", new)
        return in_process("compare", *paths, *flags)

    return compare_files


@pytest.mark.parametrize(("slowdown", "least", "most"), [(1.0, 0, 0.05), (1.3, 0.95, 1)])
@pytest.mark.slow
def test_false_alarms_are_rare_and_a_slowdown_is_caught(random, slowdown, least, most):
    alarms = [
        compare(noisy_launches(random), noisy_launches(random, slowdown=slowdown)).failed
        for _ in range(1000)
    ]
    assert least <= np.mean(alarms) <= most


def test_verdicts_and_exit_codes(command, random):
    old = noisy_launches(random)
    slower = command(old, noisy_launches(random, slowdown=2))
    assert (slower.code, slower.out.count("slower: REGRESSION")) == (1, 26)
    assert command(old, noisy_launches(random, slowdown=0.5)).ok().out.count("faster") == 26
    assert (
        "REGRESSION"
        not in command(old, noisy_launches(random, slowdown=2), "--threshold", "150%").ok().out
    )
    assert "Too few launches" in command(old, noisy_launches(random, 2, slowdown=9)).ok().out


def test_one_size_that_regresses_is_found(command, random):
    new = [
        replace(row, time_us=row.time_us * (3 if row.size_bytes == 4096 else 1))
        for row in noisy_launches(random)
    ]
    (line,) = [x for x in command(noisy_launches(random), new).out.splitlines() if "REGR" in x]
    assert "4 KiB" in line


def test_a_repeated_row_is_not_another_launch(command):
    assert "Too few launches" in command(sweep() * 7, sweep(factor=2) * 7).ok().out


@pytest.mark.parametrize(
    ("new", "complaint"),
    [
        (sweep()[:-1], "at 64 MiB"),
        (sweep(np=4), "the nearest new case has np=4"),
        ([*sweep(), collective_row(status="wrong", note="element 3")], "element 3"),
        ([*sweep()[1:], replace(sweep()[0], status="skipped")], "at 4 B"),
    ],
)
def test_a_missing_case_or_a_wrong_result_fails(command, new, complaint):
    finished = command(sweep(), new)
    assert finished.code == 1
    assert complaint in finished.out


def test_labels_and_what_auto_chose_do_not_part_cases(command):
    old, new = sweep(label="before", algorithm="shm"), sweep(label="after", algorithm="ring")
    assert "Missing" not in command(old, new).ok().out


def test_an_import_is_compared_by_the_mean():
    theirs = collective_row(time_us=10.0, source="osu", hosts=None, in_place=None)
    (change,) = compare([theirs], [collective_row(time_us=5.0, time_mean_us=20.0)]).changes
    assert change.ratio == pytest.approx(2)


def test_fewer_images_a_second_is_slower(command):
    old, new = ([training_row(2, rate + n, run_id=f"r{n}") for n in range(4)] for rate in (90, 45))
    assert "slower: REGRESSION" in command(old, new).out


def test_markdown_lists_what_differs_between_the_environments(command, tmp_path):
    for name, version in (("old.csv", "4.1"), ("new.csv", "5.0|x")):
        append_metadata(tmp_path / name, "r1", {"versions": {"mpi": version, "numpy": "2"}})
    out = command(sweep(), sweep(), "--markdown").ok().out
    assert "| case | at |" in out
    assert out.endswith("Environment:\n- versions.mpi: 4.1 -\\> 5.0\\|x\n")


@pytest.mark.parametrize(
    ("launches", "interval"), [(5, (None, None)), (6, (1, 6)), (9, (2, 8)), (21, (6, 16))]
)
def test_the_interval_of_a_median(launches, interval):
    rows = [collective_row(time_us=n + 1, run_id=f"r{n}") for n in range(launches)]
    assert estimate(rows, "time_us") == ((launches + 1) / 2, *interval, launches)
