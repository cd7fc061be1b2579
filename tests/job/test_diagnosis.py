import re
import shlex
from dataclasses import replace

import pytest

from allreduce_bench.host.facts import own_facts
from allreduce_bench.job.diagnosis import check_shadowed_nccl, diagnose
from tests.support.running import STAND_IN_GPU, hiding, mpirun, run

HEALTHY = replace(
    own_facts("Open MPI 4.1.8"),
    cores=frozenset(range(4)),
    launcher_cores=frozenset(range(4)),
    cpu_quota=float("inf"),
    shared_memory=1 << 33,
    interfaces=dict.fromkeys(["lo", "eth0"]),
)
OTHER_HOST = replace(HEALTHY, host="far", host_id="far", machine="far")


def warnings(*facts):
    return [str(found) for found in diagnose(facts, uses_all_cores=True) if found.subject != "MPI"]


def test_a_healthy_job_gets_no_warning():
    assert warnings(HEALTHY, HEALTHY, OTHER_HOST) == []


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"versions": HEALTHY.versions | {"mpi": "MPICH 4"}}, "mpi differs.*rank 1 on far"),
        ({"cpu_quota": 0.5}, "oversubscribed.* on far"),
        ({"cores": frozenset({0})}, "3 of 4 cores on far idle.*--bind-to none"),
        ({"shared_memory": 64 << 20}, "/dev/shm on far"),
        ({"interfaces": dict.fromkeys(["lo", "docker0", "ib0"])}, "btl_tcp_if_include"),
    ],
)
def test_each_trouble_is_named_with_its_host(changes, warning):
    (found,) = warnings(HEALTHY, replace(OTHER_HOST, **changes))
    assert re.search(warning, found)


def test_threads_on_a_fast_network_are_warned_of():
    facts = [
        replace(rank, rdma_ports={"mlx5_0:1": None}, settings={}) for rank in (HEALTHY, OTHER_HOST)
    ]
    for level, is_warned in (("multiple", True), ("serialized", False)):
        assert (
            any(found.subject == "threads" for found in diagnose(facts, False, level)) == is_warned
        )


def test_pips_nccl_in_front_of_the_sites(tmp_path, monkeypatch):
    pips = {"nccl": {"nccl_path": "/env/lib/site-packages/nvidia/nccl/lib/libnccl.so.2"}}
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert not list(check_shadowed_nccl(pips))
    (tmp_path / "libnccl.so.2").touch()
    assert f"LD_PRELOAD={tmp_path}/libnccl.so.2" in str(*check_shadowed_nccl(pips))
    assert not list(check_shadowed_nccl({"nccl": {"nccl_path": f"{tmp_path}/libnccl.so.2"}}))


@pytest.mark.slow
def test_horovodrun_with_open_mpi_5(tmp_path):
    program = (
        "from allreduce_bench.job import diagnosis; from allreduce_bench.host import facts;"
        "print(diagnosis.diagnose([facts.own_facts('Open MPI 5.0.8')], False))"
    )
    (tmp_path / "horovodrun").write_text(f"python -c {shlex.quote(program)}; true")
    assert "--binding-args" in run(f"sh {tmp_path}/horovodrun").ok().out
    assert "--binding-args" not in run(f"sh {tmp_path}/horovodrun --binding-args=x").ok().out


@pytest.mark.slow
def test_doctor_alone_tries_every_backend():
    out = run("python -m allreduce_bench doctor", hiding("cupy")).ok().out
    for name in ("mpi", "cpu", "torch-gloo", "tensorflow", "horovod"):
        assert re.search(rf"^{name} +works", out, re.M), out
    assert re.search(r"^nccl +cannot run: there is no GPU .*Check nvidia-smi", out, re.M)


@pytest.mark.slow
def test_doctor_under_a_launcher_compares_the_ranks(tmp_path):
    (tmp_path / "mpirun").touch()
    env = STAND_IN_GPU | hiding("tensorflow") | {"STAND_IN_GPUS": "1"}
    settings = "NCCL_ALGO=a$OMPI_COMM_WORLD_RANK HOROVOD_SECRET_KEY=hunter$OMPI_COMM_WORLD_RANK"
    rank = f"{settings} PATH=$PATH:{tmp_path} python -m allreduce_bench doctor"
    out = run(f"{mpirun(2)} sh -c '{rank}'", env).ok().out
    assert re.search(r"NCCL_ALGO differs: a0 for rank 0 .*; a1 for rank 1", out)
    assert "HOROVOD_SECRET_KEY differs" in out and "hunter" not in out
    assert "shadows the MPI of" in out
    assert "ranks 0 and 1 share GPU" in out
    assert "pip install tensorflow" in out
