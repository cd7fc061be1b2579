import json
import re
import sys

import pytest

from tests.support.cluster import write_script
from tests.support.running import ROOT, STAND_IN_GPU, bench, hiding, read_rows, run, train

pytestmark = pytest.mark.slow

REAL_CUPY = {"PYTHONPATH": f"{sys.prefix}/real-cupy:{ROOT}"}
QUICK = "--sizes 1K --steps 2"


def test_the_stand_in_has_the_real_signatures():
    stand_in = json.loads(run("python -m tests.programs.cupy_surface", STAND_IN_GPU).ok().out)
    real = json.loads(run("python -m tests.programs.cupy_surface", REAL_CUPY).ok().out)
    assert real.pop("version") and not stand_in.pop("version")
    ours = {name: shape for name, shape in stand_in.items() if not name.startswith("codes.")}
    assert len(ours) == 29
    assert real["comm"][:3] == ours.pop("comm")  # newer releases add an optional fourth
    assert ours == {name: real.get(name) for name in ours}
    assert real["codes.ours"] == real["codes.real"]


@pytest.mark.parametrize(
    ("env", "missing"),
    [
        (hiding("cupy"), "CuPy is not installed"),
        (REAL_CUPY | {"CUDA_VISIBLE_DEVICES": "-1"}, "there is no GPU"),
        (STAND_IN_GPU | {"STAND_IN_GPUS": "1"}, "ranks 0 and 1 share GPU 0000:00:00.0"),
    ],
)
def test_it_says_what_is_missing_and_measures_nothing(env, missing):
    finished = bench(f"--backend mpi,nccl {QUICK}", env=env)
    assert missing in finished.error()
    assert finished.rows == []


def test_it_is_a_default_when_every_rank_has_a_gpu():
    env = {**hiding("horovod")}
    env["PYTHONPATH"] += f":{STAND_IN_GPU['PYTHONPATH']}"
    finished = bench(QUICK, env=env).ok()
    assert finished.column("backend") == ["mpi", "cpu", "nccl"]
    assert finished.column("device") == ["cpu", "cpu", "gpu"]


@pytest.mark.parametrize("command", [f"{QUICK} --min-busbw 1e-9", "doctor"])
@pytest.mark.parametrize(
    ("dead", "status", "drain"), [("node2", "fail", ["node2"]), ("node*", "unknown", [])]
)
def test_a_dead_gpu_is_no_pass(cluster, tmp_path, command, dead, status, drain):
    env = hiding("horovod", "tensorflow", "torch")
    env["PYTHONPATH"] += f":{STAND_IN_GPU['PYTHONPATH']}"
    write_script(
        tmp_path / "rank", f'case $(hostname) in {dead}) export STAND_IN_GPUS=0; esac; exec "$@"'
    )
    rank = f"{cluster.mpirun(1, 1)} {tmp_path}/rank python -m allreduce_bench {command}"
    finished = run(f"{rank} --json {tmp_path}/f.json", env)
    assert finished.code == 1
    assert re.search(
        rf"^{status.upper()}: nccl was left out: .*there is no GPU", finished.out, re.M
    )
    report = json.loads((tmp_path / "f.json").read_text())
    assert (report["verdict"], report["drain"]) == (status, drain)


def test_gpus_that_were_hidden_on_purpose_are_no_finding():
    env = hiding("horovod") | {"STAND_IN_GPUS": "0", "CUDA_VISIBLE_DEVICES": ""}
    env["PYTHONPATH"] += f":{STAND_IN_GPU['PYTHONPATH']}"
    assert bench(f"{QUICK} --min-busbw 1e-9", env=env).ok().err == ""


def test_the_library_and_the_gpu_are_recorded_though_another_backend_runs_first(tmp_path):
    command = f"python -m allreduce_bench --backend mpi,nccl {QUICK} --csv {tmp_path}/r.csv"
    out = run(f"{command} --dtype f8e4m3,int8", STAND_IN_GPU | {"STAND_IN_NCCL": "22105"}).ok().out
    assert "# nccl: nccl 2.21.5, nccl_path linked in, gpu Stand-in" in out
    assert "unsupported: NCCL has fp8 from version 2.24" in out
    saved = json.loads((tmp_path / "r.csv.meta.jsonl").read_text())
    assert saved["libraries"]["nccl"]["nccl"] == "2.21.5"
    assert {"gpus", "gpu_driver", "interfaces"} <= set(saved["hosts"][0])
    *_, row = read_rows(tmp_path / "r.csv")
    assert "gpu=Stand-in" in row["parameters"] and "nccl=2.21.5" in row["parameters"]


def test_a_size_beyond_the_gpu_is_skipped():
    finished = bench("--backend nccl --sizes 1K,2G --steps 2", env=STAND_IN_GPU).ok()
    assert finished.column("status") == ["ok", "skipped"]
    assert "on a GPU with" in finished.rows[1]["note"]


@pytest.mark.gpu
def test_a_sweep_on_a_gpu(two_gpu_ranks):
    finished = bench("--backend nccl,nccl+cpu --sizes 4:16M:x16", two_gpu_ranks).ok()
    assert set(finished.column("status")) == {"ok"}


@pytest.mark.gpu
def test_training_on_a_gpu(two_gpu_ranks):
    (row,) = train("--model SmallCNN --backend nccl --num-iters 2", two_gpu_ranks).ok().rows
    assert (row["status"], row["replica_distance"], row["device"]) == ("ok", "0", "gpu")
