"""The second MPI, which has its own launcher, handles and messages."""

import json

import pytest

from tests.support.running import ON_MPICH, bench, run

pytestmark = pytest.mark.slow


def test_we_launch_it_from_a_hostfile(tmp_path):
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    finished = bench(f"--hostfile {tmp_path}/hosts --sizes 4,1M --steps 3", env=ON_MPICH).ok()
    assert "2 ranks on 1 host" in finished.out and "MPICH" in finished.out
    assert finished.column("backend") == ["mpi", "mpi", "cpu", "cpu"]
    assert {(row["status"], row["loop"]) for row in finished.rows} == {("ok", "native")}


def test_the_contract_under_its_own_launcher():
    finished = run("mpiexec -n 2 python -m tests.programs.contract mpi cpu", ON_MPICH).ok()
    outcomes = json.loads(finished.out)
    right = [sum(text.startswith("ok") for text in found.values()) for found in outcomes.values()]
    assert right == [266, 70]


@pytest.mark.parametrize("launcher", ["", "mpiexec -n 2"])
def test_a_failing_rank_is_named(launcher):
    finished = bench("--backend tests.support.backends:RaisesOnRank1 --sizes 4", launcher, ON_MPICH)
    assert "rank 1 on " in finished.error(3)
