import re

import pytest

from tests.support.running import bench, hiding, in_process, run

pytestmark = pytest.mark.slow

QUICK = "--sizes 4,64K --steps 3"


def test_horovodrun_with_more_ranks_than_cores():
    finished = bench(QUICK, "horovodrun -np 3").ok()
    assert finished.column("backend") == ["mpi", "mpi", "cpu", "cpu", "horovod", "horovod"]
    assert set(finished.column("status")) == {"ok"}
    # Its tags must not split a line, and TensorFlow must not chatter.
    assert all(re.fullmatch(r"\[1,0\]<stdout>:[^<]+", line) for line in finished.out.splitlines())
    assert all("warning: " in line for line in finished.err.splitlines()), finished


def test_under_gloo_horovod_is_the_default():
    finished = bench(f"{QUICK} --collective allreduce,broadcast", "horovodrun --gloo -np 2").ok()
    assert finished.column("backend") == ["horovod"] * 4
    assert set(finished.column("status")) == {"ok"}
    assert set(finished.column("np")) == {"2"}


def test_under_gloo_mpi_is_explained():
    finished = bench("--backend mpi", "horovodrun --gloo -np 2")
    assert finished.code != 0
    assert finished.err.count("starts no MPI world") == 1
    assert finished.rows == []


def test_all_backends_on_a_model_run_in_one_order_whatever_was_asked():
    flags = "--model MobileNetV2 --max-count 9 --steps 2 --backend horovod,tensorflow,cpu,mpi"
    finished = bench(flags).ok()
    assert finished.column("backend") == ["mpi", "cpu", "tensorflow", "horovod"]
    assert set(finished.column("status")) == {"ok"}
    assert finished.err == ""


def test_a_missing_horovod_names_the_command():
    assert "install-horovod" in bench("--backend horovod", env=hiding("horovod")).error()


def test_install_names_what_it_lacks_before_it_starts():
    env = hiding("tensorflow", "horovod") | {"CXX": "no-such-compiler"}
    finished = run("python -m allreduce_bench install-horovod", env)
    assert "a C++ compiler" in finished.error()
    assert "pip install tensorflow" in finished.error()
    assert finished.out == ""


def test_install_refuses_an_archive_with_another_hash(tmp_path, monkeypatch):
    (tmp_path / "horovod-0.28.1.tar.gz").write_bytes(b"not Horovod")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("allreduce_bench.frameworks.horovod_build._BUILD_TOOLS", ["--help"])
    assert "HASHES" in in_process("install-horovod", "--force").error()
