"""`make gpu-check` itself, on the stand-in and with as little installed as a bare machine has."""

import json
import shlex

import pytest

from tests.support.running import STAND_IN_GPU, WITHOUT_MPI, hiding, run

pytestmark = pytest.mark.slow

OTHER_DEPENDENCIES = (
    *("mpi4py", "tensorflow", "psutil", "ClusterShell", "scipy", "chardet", "tabulate"),
    *("matplotlib", "junitparser", "prometheus_client", "safetensors", "pynvml", "ml_dtypes"),
    *("setuptools", "pytest", "PIL", "transformers"),
)
NOT_TIMED = [
    *("the C extension", "nccl", "nccl --graph", "nccl --register local"),
    *("nccl --register symmetric", "a dropped call", "accept on one host"),
]


def gpu_check(folder, env):
    env = STAND_IN_GPU | {"STAND_IN_GPUS": "1", "STAND_IN_MEMORY_MIB": "1160", "OUT": folder} | env
    finished = run("make --silent gpu-check PYTHON=python", {k: str(v) for k, v in env.items()})
    outcomes = json.loads((folder / "gpu-check" / "outcomes.json").read_text())
    return finished, {part: outcome["status"] for part, outcome in outcomes.items()}


def test_with_only_cupy_the_parts_that_need_torch_are_no_pass(tmp_path):
    finished, statuses = gpu_check(tmp_path, hiding(*OTHER_DEPENDENCIES, "torch", "jinja2"))
    assert [statuses[part] for part in NOT_TIMED] == ["PASS"] * len(NOT_TIMED), finished
    assert statuses["training"] == statuses["torch-nccl"] == "NOT RUN"
    assert statuses["a checked sweep from 8 B to 8 GiB"] == "NOT RUN"
    assert "of the events' time" in finished.out and "share the one GPU" in finished.out
    assert finished.code and "PASS" not in finished.out.splitlines()[-1]
    assert "Using network" in (tmp_path / "gpu-check" / "rank-0-of-2.log").read_text()


def test_with_only_torch_it_trains_and_goes_on_after_a_part_that_fails(tmp_path):
    env = WITHOUT_MPI | hiding(*OTHER_DEPENDENCIES, "cupy") | {"RANKS_IMPORT": "torch_on_a_gpu"}
    env |= {"STAND_IN_DECLINE": "1", "NCCL_ALGO": "NVLS"}  # NVLS lacks most dtypes and ops.
    wanted = {"nccl": "FAIL", "nccl --register local": "NOT RUN"}
    wanted |= {"a dropped call": "PASS", "torch-nccl": "PASS", "training": "PASS"}
    finished, statuses = gpu_check(tmp_path, env | {"PARTS": shlex.join(wanted)})
    assert {part: statuses[part] for part in wanted} == wanted, finished
    assert finished.code and finished.out.endswith("FAIL\n")


def test_it_fails_with_no_gpu(tmp_path):
    finished, statuses = gpu_check(tmp_path, {"STAND_IN_GPUS": "0"})
    assert finished.code and statuses == {"the C extension": "PASS", "finding a GPU": "FAIL"}


@pytest.mark.gpu
def test_on_a_gpu(two_gpu_ranks):
    assert "FAIL" not in run("make gpu-check").out
