"""MPICH and Intel MPI, which have their own launchers, handles and messages."""

import json
import os
import platform

import pytest

from tests.support.cluster import write_script
from tests.support.running import ON_INTEL_MPI, ON_MPICH, bench, run

pytestmark = pytest.mark.slow

ENVIRONMENTS = {"MPICH": ON_MPICH, "Intel MPI": ON_INTEL_MPI}
only_on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="Intel MPI is for x86-64")
each_library = pytest.mark.parametrize(
    "library", ["MPICH", pytest.param("Intel MPI", marks=only_on_x86)]
)


@each_library
def test_we_launch_it_from_a_hostfile(tmp_path, library):
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    flags = f"--hostfile {tmp_path}/hosts --sizes 4,1M --steps 3 --repeats 2"
    finished = bench(flags, env=ENVIRONMENTS[library]).ok()
    assert "2 ranks on 1 host" in finished.out and library in finished.out
    assert finished.column("backend") == ["mpi", "mpi", "cpu", "cpu"] * 2
    assert {(row["status"], row["loop"]) for row in finished.rows} == {("ok", "native")}
    assert finished.rows[0]["parameters"] == finished.rows[4]["parameters"]
    assert "differs" not in finished.err


@pytest.mark.alone
@each_library
def test_the_contract_under_its_own_launcher(library):
    finished = run("mpiexec -n 2 python -m tests.programs.contract mpi cpu", ENVIRONMENTS[library])
    outcomes = json.loads(finished.ok().out)
    right = [sum(text.startswith("ok") for text in found.values()) for found in outcomes.values()]
    assert right == [345, 297]


@each_library
@pytest.mark.parametrize("launcher", ["", "mpiexec -n 2"])
def test_a_failing_rank_is_named(launcher, library):
    flags = "--backend tests.support.backends:RaisesOnRank1 --sizes 4"
    assert "rank 1 on " in bench(flags, launcher, ENVIRONMENTS[library]).error(3)


@pytest.mark.parametrize(
    ("env", "slots", "settings"),
    [
        ({}, 1, ["OMPI_MCA_mpi_yield_when_idle=1"]),
        (ON_MPICH, 2, ["MPIR_CVAR_ENABLE_HEAVY_YIELD=1"]),
        (ON_MPICH, 1, []),
    ],
    ids=["Open MPI", "MPICH on shared memory", "MPICH on the network alone"],
)
def test_hosts_that_share_their_cores_yield(cluster, env, slots, settings):
    """Each host has a core for each of its ranks, but both have the same cores."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:slots]))
    agent = "-launcher rsh -launcher-exec" if env else "--bind-to none --mca plm_rsh_agent"
    launcher = (
        f"{cluster.on()} env -u OMPI_MCA_mpi_yield_when_idle taskset -c {cores} mpiexec "
        f"-n {2 * slots} -host node1:{slots},node2:{slots} {agent} {cluster.folder}/agent"
    )
    (row,) = bench("--backend mpi --sizes 8 --steps 2", launcher, env).ok().rows
    yielding = [one for one in row["parameters"].split(";") if "yield" in one.lower()]
    assert (row["hosts"], row["oversubscribed"], yielding) == ("2", "true", settings)


@only_on_x86
def test_intel_mpi_keeps_to_uneven_slots(cluster, tmp_path):
    write_script(
        tmp_path / "ssh",
        f'while [ "${{1#-}}" != "$1" ]; do shift; done; exec {cluster.folder}/agent "$@"',
    )
    env = ON_INTEL_MPI | {"I_MPI_HYDRA_BOOTSTRAP_EXEC": f"{tmp_path}/ssh", "FI_PROVIDER": "tcp"}
    flags = "-H node1:1,node2:2 --backend mpi --sizes 4 --steps 2 --timeout 60"
    run(f"{cluster.on()} python -m allreduce_bench {flags} --csv {tmp_path}/r.csv", env).ok()
    hosts = json.loads((tmp_path / "r.csv.meta.jsonl").read_text())["hosts"]
    assert [(host["name"], host["ranks"]) for host in hosts] == [("node1", 1), ("node2", 2)]
    assert hosts[1]["interfaces"] == {"eth0": {"mbit_s": 10000, "mtu": 1500, "is_physical": False}}
