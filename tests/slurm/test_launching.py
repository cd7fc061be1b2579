"""Starting the commands on a real Slurm, whose node names are not the hosts' own."""

import json
import re

import pytest

from tests.support.running import PROGRAMS, ROOT, WITHOUT_MPI, read_rows
from tests.tune.real_mpis import INTEL_MPI, MPICH, only_on_x86

pytestmark = pytest.mark.slow

BENCH = "python -m allreduce_bench --sizes 1K --steps 2"
TRAIN = "python -m model_bench --framework torch --model SmallCNN --batch-size 2 --num-iters 1"
TRAIN += " --num-warmup-batches 1 --num-batches-per-iter 1"
LIBRARY = """python -c "
import numpy as np, allreduce_bench.comm as ours
print('sum', ours.Communicator().allreduce(np.ones(1))[0])"
"""
NO_HOROVOD = {"HIDDEN_MODULES": "sklearn horovod tensorflow"}
# Our own environment has PyTorch, and MPICH's has not.
ON_MPICH = MPICH.env | {"MPI4PY_LIBMPI": str(MPICH.programs.parent / "lib" / "libmpi.so.12")}


def placement(path):
    """How many ranks each host had in the last run, by its name."""
    saved = json.loads(path.with_name(f"{path.name}.meta.jsonl").read_text().splitlines()[-1])
    assert all(
        host["hostname"] == f"node{host['name'][2:]}.cluster.test" for host in saved["hosts"]
    )
    return {host["name"]: host["ranks"] for host in saved["hosts"]}


@pytest.mark.parametrize(
    ("flag", "env", "library", "backends"),
    [
        ("--mpi=pmix", {}, "Open MPI", {"mpi", "cpu"}),
        ("--mpi=pmi2", ON_MPICH, "MPICH", {"mpi", "cpu"}),
        ("", WITHOUT_MPI, "torch.distributed under srun", {"torch-gloo"}),
    ],
)
def test_srun_starts_both_benchmarks_and_the_library(slurm, tmp_path, flag, env, library, backends):
    srun = f"srun {flag} --nodes=2 --ntasks=2 --nodelist=cn[2-3]"
    commands = (f"{BENCH} --csv {tmp_path}/b.csv", f"{TRAIN} --csv {tmp_path}/t.csv", LIBRARY)
    out = slurm.run(" && ".join(f"{srun} {one}" for one in commands), NO_HOROVOD | env).ok().out
    assert f"2 ranks on 2 hosts (cn2, cn3), {library}" in out and out.count("sum 2.0") == 2
    measured, (trained,) = read_rows(tmp_path / "b.csv"), read_rows(tmp_path / "t.csv")
    assert {row["backend"] for row in measured} == backends
    assert {(row["status"], row["hosts"]) for row in (*measured, trained)} == {("ok", "2")}
    assert placement(tmp_path / "t.csv") == {"cn2": 1, "cn3": 1}


@pytest.mark.parametrize(
    ("env", "advice"), [({}, "--mpi=pmix"), (ON_MPICH, "--mpi=pmi2 for MPICH")]
)
def test_an_srun_that_lacks_its_mpi_flag_is_told_which(slurm, env, advice):
    finished = slurm.run(f"srun --kill-on-bad-exit --nodes=2 {BENCH}", NO_HOROVOD | env)
    assert finished.code and advice in finished.err and "MPI_Init" not in finished.err


def on(mpi):
    return mpi.env | {"PATH": f"{mpi.programs}:/usr/sbin:/usr/bin"}


@pytest.mark.parametrize(
    "env",
    [{}, on(MPICH), pytest.param(on(INTEL_MPI), marks=only_on_x86), WITHOUT_MPI],
    ids=["open-mpi", "mpich", "intel-mpi", "torch"],
)
def test_a_batch_job_takes_its_hosts_and_slots_from_the_allocation(slurm, tmp_path, env):
    bare, listed = f"{BENCH} --csv {tmp_path}/bare.csv", f"{BENCH} --csv {tmp_path}/listed.csv"
    script = f"{bare} && {listed} -H cn3:2,cn1"
    job = f"sbatch --wait --nodes=3 --ntasks-per-node=1 --output={tmp_path}/out --wrap='{script}'"
    finished, out = slurm.run(job, NO_HOROVOD | env), (tmp_path / "out").read_text()
    assert finished.code == 0 and "gives 3 slots on cn[1-3]" in out, out
    assert placement(tmp_path / "bare.csv") == {"cn1": 1, "cn2": 1, "cn3": 1}
    assert placement(tmp_path / "listed.csv") == {"cn1": 1, "cn3": 2}


@pytest.mark.alone
def test_links_and_the_node_list_use_every_slot_of_salloc(slurm, tmp_path):
    links = f"python -m allreduce_bench links --size 64K --tolerance 99 --csv {tmp_path}/l.csv"
    listed = f'{BENCH} --backend mpi -H "$SLURM_JOB_NODELIST" --csv {tmp_path}/b.csv'
    slurm.run(f"salloc --nodes=3 --ntasks=6 sh -c '{links}; {listed}'").ok()
    assert {row["src"] for row in read_rows(tmp_path / "l.csv")} == {"cn1", "cn2", "cn3"}
    for name in ("l.csv", "b.csv"):
        assert placement(tmp_path / name) == {"cn1": 4, "cn2": 1, "cn3": 1}


@pytest.mark.parametrize("start", ["srun --nodelist=cn4", "salloc --nodelist=cn4"])
def test_one_task_launches_two_ranks_on_its_node(slurm, tmp_path, start):
    slurm.run(f"{start} {BENCH} --backend mpi --csv {tmp_path}/b.csv").ok()
    assert placement(tmp_path / "b.csv") == {"cn4": 2}


def test_a_host_outside_the_allocation_is_not_drained(slurm, tmp_path):
    accept = f"python -m tests.accept.short_accept accept -H cn1:1,cn4:1 --out {tmp_path}"
    finished = slurm.run(f"salloc --nodelist=cn[1-2] {accept}")
    (line,) = (line for line in finished.out.splitlines() if line.startswith("NOT MEASURED"))
    assert line.startswith("NOT MEASURED: cn4 (it did not start: A hostfile was provided that")
    assert re.search(
        r"not present in the allocation: .* cn4 .*\w\)\. It is not a node of Slurm", line
    )
    assert finished.code == 1 and finished.out.endswith("UNKNOWN\n") and "DRAIN" not in finished.out


def test_no_environment_gains_an_mpirun(slurm):
    assert slurm.run("command -v mpirun mpiexec", WITHOUT_MPI).out == ""
    assert slurm.run("command -v mpirun").out.strip() == str(PROGRAMS / "mpirun")
    assert (ROOT / ".venv/slurm/usr/bin/srun").exists()


def test_a_heterogeneous_job_is_refused_and_not_measured_in_part(slurm):
    assert "heterogeneous" in slurm.run("salloc -Q -N1 : -N1 allreduce-bench --sizes 1K").error()
