"""One contract for every backend: each case is right twice running, or is refused with a reason."""

import json
from functools import cache

import pytest

from tests.support.running import (
    NO_EXTENSION,
    STAND_IN_GPU,
    WITHOUT_MPI,
    hiding,
    mpirun,
    run,
    torchrun,
)

pytestmark = pytest.mark.slow

ON_STAND_IN_CUDA = "-m tests.programs.on_stand_in_cuda tests.programs.contract"
CONTRACT = "-m tests.programs.contract"
NCCL = "nccl nccl/graph+local nccl/symmetric"
LAUNCHES = {
    "native": (
        f"{mpirun(3)} python {CONTRACT} mpi mpi-in-segments cpu nccl+cpu torch-gloo {NCCL} "
        "mpi/overlap cpu/overlap torch-gloo/overlap nccl/overlap",
        STAND_IN_GPU,
    ),
    "numpy": (f"{mpirun(3)} python {CONTRACT} mpi cpu", NO_EXTENSION),
    "graph": (f"{mpirun(3)} python {CONTRACT} tensorflow horovod", None),
    "torchrun": (
        f"{torchrun(2)} python {ON_STAND_IN_CUDA} cpu torch-nccl {NCCL} "
        "torch-nccl/overlap nccl/overlap",
        STAND_IN_GPU | WITHOUT_MPI | hiding("cupy"),
    ),
}
# A backend, the launch that it shares, and how many it has of the 431 cases, or of overlap's 87.
SUBJECTS = [
    ("mpi", "native", 345),
    ("mpi-in-segments", "native", 337),
    ("cpu", "native", 297),
    ("torch-gloo", "native", 329),
    ("mpi", "numpy", 345),
    ("cpu", "numpy", 297),
    *((way, launch, 411) for way in NCCL.split() for launch in ("native", "torchrun")),
    ("nccl+cpu", "native", 80),
    ("tensorflow", "graph", 46),
    ("horovod", "graph", 57),
    ("cpu", "torchrun", 297),
    ("torch-nccl", "torchrun", 411),
    ("mpi/overlap", "native", 85),
    ("cpu/overlap", "native", 75),
    ("torch-gloo/overlap", "native", 83),
    ("nccl/overlap", "native", 83),
    ("nccl/overlap", "torchrun", 83),
    ("torch-nccl/overlap", "torchrun", 83),
]


@cache
def outcomes(launch):
    return json.loads(run(*LAUNCHES[launch]).ok().out)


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
        ("nccl", "native", "barrier float32 sum"),
        ("nccl+cpu", "native", "allreduce float32 avg"),
    ],
)
def test_what_is_emulated_says_so(backend, launch, case):
    assert "emulated" in outcomes(launch)[backend][case]
    assert outcomes(launch)[backend]["allreduce float32 sum"] == "ok: None"


def test_nccl_uses_its_own_functions_and_torch_times_no_copy():
    for collective in ("alltoall", "gather", "scatter"):
        assert outcomes("native")["nccl"][f"{collective} int32 sum"] == "ok: None"
    assert "run in place" in outcomes("torchrun")["torch-nccl"]["allreduce float32 sum"]


def test_counts_that_mpi_cannot_take_at_once_say_so():
    assert "in chunks" in outcomes("native")["mpi-in-segments"]["reduce_scatter int8 sum"]


def test_the_hierarchy_on_uneven_hosts(cluster):
    command = f"{cluster.mpirun(2, 1)} python -m tests.programs.contract nccl+cpu"
    hold_to_contract(json.loads(run(command, STAND_IN_GPU).ok().out)["nccl+cpu"], 80)


@pytest.mark.gpu
def test_the_hierarchy_on_a_gpu(two_gpu_ranks):
    finished = run(f"{two_gpu_ranks} python {CONTRACT} nccl+cpu").ok()
    hold_to_contract(json.loads(finished.out.splitlines()[-1])["nccl+cpu"], 80)
