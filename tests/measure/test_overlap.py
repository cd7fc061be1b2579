"""--overlap. The figures of the planted cases are in benchmarks/, as they need an idle machine."""

from dataclasses import replace

import pytest

from allreduce_bench.commands.benchmark import Measure
from allreduce_bench.measure.overlap import Overlap, OverlapResult, overlap_of
from tests.support.results import collective_row, save
from tests.support.running import STAND_IN_GPU, in_process, mpirun, several_runs
from tests.support.threads import job_on_threads

QUICK = "--sizes 1K --steps 3 --warmup-steps 0"


@pytest.mark.parametrize(
    ("times", "figures"),
    [
        ((10, 10, 10, 10), (1, 1)),
        ((10, 10, 20, 10), (0, 1)),
        ((10, 20, 25, 20), (0.5, 1)),
        ((10, 10, 20, 20), (0, 2)),  # OSU would call this fully hidden.
        ((10, 10, 30, 10), (0, 1)),
    ],
)
def test_the_formula(times, figures):
    assert overlap_of(*times) == figures


def planted(name):
    flags = f"--backend tests.support.overlapping:{name} --compute idle {QUICK}"
    return job_on_threads(Measure, flags)


@pytest.mark.slow
def test_a_collective_that_advances_by_itself_hides_more_than_one_that_waits():
    (hidden,), (exposed,) = (
        planted(name).ok().rows for name in ("AdvancesByItself", "AdvancesInTheWait")
    )
    assert float(hidden["overlap"]) > 0.5 > float(exposed["overlap"])
    assert (hidden["compute"], hidden["mpi_tests"]) == ("idle", "")


@pytest.mark.slow
def test_a_result_that_is_wrong_only_beside_compute_has_no_figures():
    finished = planted("Corrupts")
    assert (finished.code, finished.column("status")) == (1, ["wrong"])
    assert finished.column("overlap") == finished.column("compute_slowdown") == [""]


def test_a_backend_that_cannot_start_a_call_is_not_given_a_figure():
    flags = f"--backend tests.support.backends:Honest --overlap {QUICK}"
    assert "cannot start a call and wait for it later" in job_on_threads(Measure, flags).error()


def test_overlap_is_refused_with_calls_in_a_row():
    assert "one call at a time" in in_process("--overlap", "--timing", "pipelined").error()


@pytest.mark.slow
def test_every_backend_has_figures_and_mpi_says_if_tests_help(tmp_path):
    flags = "--backend mpi,cpu,nccl,torch-gloo --sizes 1M --steps 3 --overlap"
    launcher = f"{mpirun(2)} -x MPI4PY_RC_THREAD_LEVEL=multiple"
    found, hierarchy = several_runs(
        tmp_path, launcher, STAND_IN_GPU, flags, f"--backend nccl+cpu --overlap {QUICK}"
    )
    assert all(0 <= float(share) <= 1 for share in found.ok().column("overlap"))
    assert all(float(slowdown) > 0 for slowdown in found.column("compute_slowdown"))
    assert [bool(tests) for tests in found.column("mpi_tests")] == [True, False, False, False]
    assert "MPI_Test" in found.rows[0]["note"]
    assert "cannot start a call" in hierarchy.error()


def launches(path, **figures):
    usual = {"overlap": 0.9, "compute_slowdown": 1.0, "join_ms": 900.0, "startup_ms": 2000.0}
    row = collective_row(**{"compute": "cache"} | usual | figures)
    rows = [
        replace(
            row, run_id=f"{path.stem}{n}", **{k: getattr(row, k) * (1 + n / 200) for k in usual}
        )
        for n in range(6)
    ]
    return save(path, rows)


@pytest.mark.parametrize(
    ("change", "where"),
    [
        ({}, None),
        ({"join_ms": 1050.0}, None),  # Nobody waits noticeably longer.
        ({"overlap": 0.2}, "with compute"),
        ({"compute_slowdown": 1.6}, "its compute"),
        ({"join_ms": 4000.0}, "joining"),
        ({"startup_ms": 9000.0}, "start-up"),
    ],
)
def test_compare_sees_each_figure_get_worse(tmp_path, change, where):
    old, new = launches(tmp_path / "old.csv"), launches(tmp_path / "new.csv", **change)
    finished = in_process("compare", old, new)
    regressions = [line for line in finished.out.splitlines() if "slower: REGRESSION" in line]
    assert (finished.code, [where in line for line in regressions]) == (
        (1, [True]) if where else (0, [])
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"compute": "idle"}),
        ({}, {"compute": None}),
        ({"source": "osu", "compute": None}, {}),
        ({"skew": 1.0}, {"skew": 8.0}),
        ({"traffic": "a"}, {"traffic": "b"}),
        ({"source": "osu", "skew": 1.0}, {"traffic": "b"}),
    ],
)
def test_other_compute_or_traffic_is_another_case(tmp_path, before, after):
    old, new = launches(tmp_path / "old.csv", **before), launches(tmp_path / "new.csv", **after)
    finished = in_process("compare", old, new)
    assert finished.code == 1 and "the nearest new case has" in finished.out


def test_unsteady_times_are_called_rough():
    for spread, is_rough in ((0.1, False), (0.6, True)):
        OverlapResult(Overlap(0.5, 1), spread=spread).add_to(row := collective_row())
        assert ("rough" in str(row.note)) == is_rough


@pytest.mark.slow
def test_the_plot_shows_the_figures(tmp_path):
    rows = [collective_row(size, overlap=0.0, compute_slowdown=1.5) for size in (1024, 4096)]
    in_process("plot", save(tmp_path / "r.csv", rows), "-o", tmp_path / "p.svg").ok()
    picture = (tmp_path / "p.svg").read_text()
    assert "share hidden behind compute" in picture and "time beside it" in picture
