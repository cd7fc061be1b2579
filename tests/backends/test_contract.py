"""One contract for every backend: each case is right twice running, or is refused with a reason."""

import json
from functools import cache

import pytest

from tests.support.running import NO_EXTENSION, STAND_IN_GPU, mpirun, run

pytestmark = pytest.mark.slow

LAUNCHES = {
    "native": ("mpi cpu", None),
    "numpy": ("mpi cpu", NO_EXTENSION),
    "stand-in": ("nccl nccl+cpu", STAND_IN_GPU),
    "graph": ("tensorflow horovod", None),
}
# A backend, the launch that it shares, and how many of the 266 cases it has.
SUBJECTS = [
    ("mpi", "native", 266),
    ("cpu", "native", 70),
    ("mpi", "numpy", 266),
    ("cpu", "numpy", 70),
    ("nccl", "stand-in", 252),
    ("nccl+cpu", "stand-in", 70),
    ("tensorflow", "graph", 46),
    ("horovod", "graph", 50),
]


@cache
def outcomes(launch):
    names, env = LAUNCHES[launch]
    return json.loads(run(f"{mpirun(3)} python -m tests.programs.contract {names}", env).ok().out)


def hold_to_contract(found, supported):
    assert [case for case, outcome in found.items() if outcome == "wrong"] == []
    assert sum(outcome.startswith("ok") for outcome in found.values()) == supported
    assert found["allreduce float32 sum"].startswith("ok")


@pytest.mark.parametrize(("backend", "launch", "supported"), SUBJECTS)
def test_contract(backend, launch, supported):
    hold_to_contract(outcomes(launch)[backend], supported)


@pytest.mark.parametrize(
    ("backend", "launch", "case"),
    [
        ("mpi", "native", "allreduce float16 sum"),
        ("mpi", "native", "reduce float32 avg"),
        ("nccl", "stand-in", "alltoall int32 sum"),
        ("nccl+cpu", "stand-in", "allreduce float32 avg"),
    ],
)
def test_what_is_emulated_says_so(backend, launch, case):
    assert "emulated" in outcomes(launch)[backend][case]
    assert outcomes(launch)[backend]["allreduce float32 sum"] == "ok: None"


def test_the_hierarchy_on_uneven_hosts(cluster):
    command = f"{cluster.mpirun(2, 1)} python -m tests.programs.contract nccl+cpu"
    hold_to_contract(json.loads(run(command, STAND_IN_GPU).ok().out)["nccl+cpu"], 70)


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "supported"), [("nccl", 252), ("nccl+cpu", 70)])
def test_contract_on_a_gpu(two_gpu_ranks, backend, supported):
    finished = run(f"{two_gpu_ranks} python -m tests.programs.contract {backend}").ok()
    hold_to_contract(json.loads(finished.out.splitlines()[-1])[backend], supported)
