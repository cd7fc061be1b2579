"""An uneven all-to-all is checked like the others, and has the rates of its busiest rank."""

import numpy as np
import pytest

from allreduce_bench.commands.benchmark import Measure
from tests.support import backends
from tests.support.running import STAND_IN_GPU, bench, hiding, mpirun, several_runs
from tests.support.threads import job_on_threads

MATRIX = "0 4096 16\n1000 0 0\n3 2000 64\n"
OURS = "--backend tests.support.backends:Honest --steps 2"


@pytest.fixture
def traffic(tmp_path):
    (tmp_path / "traffic").write_text(MATRIX)
    return f"--traffic {tmp_path}/traffic"


def exchange(monkeypatch, alter=list):
    def step(self, operation, world):
        sent, _ = operation.counts_by_rank(0)
        rows = world.allgather(np.split(operation.inputs[0], sent.cumsum()))
        operation.outputs[0][:] = np.concatenate(alter([row[world.rank] for row in rows]))

    monkeypatch.setattr(backends.Honest, "step", step)


def test_the_row_names_the_busiest_rank_and_has_its_rates(monkeypatch, traffic):
    exchange(monkeypatch)
    (row,) = job_on_threads(Measure, f"{OURS} {traffic}", 3).ok().rows
    assert (row["collective"], row["dtype"], row["size_bytes"]) == ("alltoallv", "uint8", "4112")
    assert (row["busiest_rank"], row["busiest_bytes"]) == ("1", "6096")
    assert float(row["busbw_gb_s"]) == pytest.approx(6.096 / float(row["time_us"]), rel=1e-4)
    assert "rank 1 is the busiest, and receives 5.953 KiB" in row["note"]


@pytest.mark.parametrize(
    "alter", [lambda chunks: chunks[::-1], lambda chunks: [np.roll(one, 1) for one in chunks]]
)
def test_chunks_in_the_wrong_place_are_wrong(monkeypatch, traffic, alter):
    exchange(monkeypatch, alter)
    finished = job_on_threads(Measure, f"{OURS} {traffic}", 3)
    assert (finished.code, finished.column("status")) == (1, ["wrong"])
    assert finished.column("busbw_gb_s") == finished.column("busiest_rank") == [""]


def test_a_size_that_would_lose_the_pattern_is_skipped(monkeypatch, tmp_path):
    exchange(monkeypatch)
    (tmp_path / "mostly_own").write_text("65520 16\n16 65520\n")
    for flags in ("--skew 3 --sizes 96,1K", f"--traffic {tmp_path}/mostly_own --sizes 4K,64K"):
        assert job_on_threads(Measure, f"{OURS} {flags}").column("status") == ["skipped", "ok"]


@pytest.mark.slow
def test_every_backend_runs_a_skew_and_a_matrix(tmp_path, traffic):
    flags = "--backend mpi,cpu,nccl,torch-gloo --steps 2"
    skewed, by_matrix, in_place = several_runs(
        tmp_path,
        mpirun(3),
        STAND_IN_GPU,
        f"{flags} --skew 3 --sizes 2400K",
        f"{flags} {traffic}",
        f"{flags} --skew 3 --sizes 1K --in-place",
    )
    assert skewed.ok().column("busiest_bytes") == [str(2 * 1440 << 10)] * 4
    assert by_matrix.ok().column("busiest_bytes") == ["6096"] * 4
    assert skewed.column("skew") == ["3"] * 4 and all(by_matrix.column("traffic"))
    assert "an alltoallv is not in place" in in_place.error()
    assert all(float(ms) > 0 for ms in skewed.column("startup_ms"))


@pytest.mark.slow
def test_cpu_between_uneven_hosts(cluster):
    flags = "--backend cpu --skew 3 --sizes 1K,3M --steps 2"
    finished = bench(flags, cluster.mpirun(2, 1, 1), hiding("torch")).ok()
    assert finished.column("status") == ["ok", "ok"]
    assert all(float(ms) > 0 for ms in finished.column("join_ms"))
    assert "# joining the job took" in finished.out


@pytest.mark.slow
def test_a_matrix_for_other_ranks_is_refused_before_the_launch(traffic):
    assert "line 1 has 3 counts, for 2 ranks" in bench(f"-np 2 {traffic}").error()
