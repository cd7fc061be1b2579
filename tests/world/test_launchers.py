import os
import subprocess
import sys
from dataclasses import replace

import pytest

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks import mpi_library
from allreduce_bench.rendezvous import mpi
from allreduce_bench.world import NO_LAUNCHER, detect_launcher, join
from tests.support.running import bench, run
from tests.support.threads import facts_on

MPIRUN = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2"
TORCH = "RANK=3 WORLD_SIZE=8 MASTER_ADDR=first"
SRUN = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=8"


def detected(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    launcher = detect_launcher()
    return launcher and (launcher.rank, launcher.size, launcher.transport)


@pytest.mark.parametrize(
    ("variables", "found"),
    [
        ("SLURM_PROCID=0", None),
        (SRUN, (3, 8, "mpi")),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 PMI_RANK=5 PMI_SIZE=6", (5, 6, "mpi")),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=4000", None),
        (f"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=4000 {MPIRUN}", (1, 2, "mpi")),
        ("PALS_RANKID=5 PMI_SIZE=6", (5, 6, "mpi")),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=4", (0, 4, "mpi")),
        (TORCH, (3, 8, "torch")),
        (f"{TORCH} {SRUN}", (3, 8, "torch")),
        (f"{TORCH} {SRUN} PMIX_RANK=3", (3, 8, "mpi")),
        (f"{TORCH} TORCHELASTIC_RUN_ID=a {MPIRUN}", (3, 8, "torch")),
        (f"{TORCH} {MPIRUN}", (1, 2, "mpi")),  # mpirun, typed in a Kubernetes pod
        ("RANK=0 WORLD_SIZE=1 MASTER_ADDR=first", None),
    ],
)
def test_the_launcher_in_use(monkeypatch, variables, found):
    assert not mpi_library.mpi_missing()
    assert detected(monkeypatch, variables) == found


@pytest.mark.parametrize(
    "variables",
    [
        "RANK=0 WORLD_SIZE=2",
        "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=4",
        "JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2",
        "PMIX_RANK=0",
    ],
)
def test_an_unknown_launcher_is_refused(monkeypatch, variables):
    with pytest.raises(
        BadInput, match=f"by {variables.split()[0]}.*a launcher that we do not know"
    ):
        detected(monkeypatch, variables)


@pytest.mark.slow
def test_it_measures_nothing_under_one():
    finished = bench("--sizes 4", env={"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "2"})
    assert "FLUX_TASK_RANK" in finished.error() and not finished.rows


@pytest.mark.parametrize(
    ("rdma", "pml", "level"),
    [
        (False, "", "multiple"),
        (True, "", "single"),
        (True, "ucx", "single"),
        (True, "^ucx", "multiple"),
    ],
)
def test_no_default_risks_the_fast_network(monkeypatch, rdma, pml, level):
    monkeypatch.setenv("OMPI_MCA_pml", pml)
    facts = replace(
        facts_on("a"),
        versions={"mpi": "Open MPI 4.1.8"},
        rdma_ports={"mlx5_0:1": None} if rdma else {},
        settings=mpi.own_facts().settings,
    )
    monkeypatch.setattr(mpi, "own_facts", lambda library: facts)
    monkeypatch.setattr(mpi_library, "start_mpi", sys.exit)
    with pytest.raises(SystemExit, match=level):
        join(NO_LAUNCHER, prefers_threads=True, needs_roll_call=True)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["variable", "file", "flag"])
def test_a_sites_list_of_variables_to_forward_is_added_to(cluster, tmp_path, where):
    (tmp_path / "mca.conf").write_text("mca_base_env_list = NCCL_PROTO=LL\n")
    env = {
        "variable": {"OMPI_MCA_mca_base_env_list": "NCCL_PROTO=LL"},
        "file": {"OMPI_MCA_mca_base_param_files": f"{tmp_path}/mca.conf"},
    }.get(where, {})
    extra = " --mca mca_base_env_list NCCL_PROTO=LL" if where == "flag" else ""
    flags = f"-H node1,node2 '--mpi-args={cluster.mpi_args}{extra}' --backend mpi --sizes 4"
    (row,) = bench(flags, cluster.on(), env | {"NCCL_ALGO": "Ring"}).ok().rows
    assert "NCCL_ALGO=Ring;NCCL_PROTO=LL;" in row["parameters"]


@pytest.mark.slow
def test_a_library_with_the_mpi_5_abi_is_called_that(tmp_path):
    source = """
        int MPI_Abi_get_version(int *major, int *minor) { *major = 1; *minor = 0; return 0; }
        int MPI_Get_version(int *major, int *minor) { *major = 5; *minor = 0; return 0; }"""
    library = tmp_path / "libmpi_abi.so.0"
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True
    )
    program = "from allreduce_bench.frameworks.mpi_library import *; print(mpi_missing())"
    out = run(["python", "-c", program], {"MPI4PY_LIBMPI": str(library)}).ok().out
    assert "has the MPI-5 ABI" in out
