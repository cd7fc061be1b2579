import json
from contextlib import ExitStack
from itertools import product

import pytest

from allreduce_bench.cases.algorithms import ALGORITHMS
from tests.support.running import NO_EXTENSION, WITHOUT_MPI, bench, mpirun, run, torchrun

pytestmark = pytest.mark.slow

CASES = 14


def trial(launcher, cases=CASES, env=None):
    return json.loads(run(f"{launcher} python -m tests.programs.algorithms {cases}", env).ok().out)


@pytest.mark.parametrize(
    ("loop", "ranks"), [*product(["native"], range(1, 6)), *product(["python"], (1, 2, 3))]
)
def test_every_algorithm_agrees_with_numpy(loop, ranks):
    found = trial(mpirun(ranks), env=NO_EXTENSION if loop == "python" else None)
    assert found["wrong"] == []
    assert found["loop"] == loop
    assert [found["right"][name] for name in ALGORITHMS] == [CASES] * len(ALGORITHMS)


@pytest.mark.parametrize(("slots", "env"), [((2, 1), None), ((1, 2, 2), NO_EXTENSION)])
def test_every_algorithm_agrees_with_numpy_on_uneven_hosts(cluster, slots, env):
    with ExitStack() as stack:
        for host in cluster.hosts[: len(slots)]:  # at 1 Gbit/s the test would wait for the links
            stack.enter_context(cluster.slow_host(host, "20gbit"))
        found = trial(cluster.mpirun(*slots), 6, env)
    assert found["wrong"] == []
    assert set(found["right"]) >= set(ALGORITHMS) - {"shm"}
    assert "shm" not in found["right"]


def test_a_list_compares_algorithms_and_a_rule_picks_by_size():
    finished = bench("--backend cpu --algorithm star,TREE:32KB/ring --sizes 32K,33K --steps 2").ok()
    assert finished.column("algorithm_requested") == ["star"] * 2 + ["tree:32K/ring"] * 2
    assert finished.column("algorithm") == ["star", "star", "tree", "ring"]


def test_without_the_extension_tiny_messages_are_sent():
    finished = bench("--backend mpi,cpu --sizes 4,1M --steps 2", env=NO_EXTENSION).ok()
    assert finished.column("algorithm") == ["", "", "recursive-doubling", "shm"]
    assert set(finished.column("loop")) == {"python"}


@pytest.mark.parametrize(("slots", "large"), [((1, 1), "ring"), ((2, 1), "hierarchical")])
def test_auto_follows_size_and_topology(cluster, slots, large):
    flags = f"--backend cpu --sizes 4,1M --steps 2 {cluster.flags(*slots)}"
    finished = bench(flags, cluster.on()).ok()
    assert finished.column("algorithm") == ["recursive-doubling", large]
    assert set(finished.column("hosts")) == {"2"}


def test_a_small_dev_shm_does_not_hold_it_back(cluster):
    mount = 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"'
    launcher = f"{cluster.on()} sh -c '{mount}' job"
    flags = "--backend cpu --steps 2 --sizes 32M --buffers resident"
    finished = bench(flags, launcher, {"OMPI_MCA_btl": "self,tcp"}).ok()
    assert (finished.column("algorithm"), finished.column("buffers")) == (["shm"], ["resident"])
    assert "--shm-size" in finished.err  # MPI still needs it


def test_with_no_window_it_sends_messages_and_says_so():
    launcher = f"{mpirun(2)} prlimit --fsize=100000"
    flags = "--backend cpu --steps 2 --sizes 1M --algorithm auto,shm --buffers resident"
    finished = bench(flags, launcher, {"OMPI_MCA_btl": "self,tcp"}).ok()
    assert finished.column("status") == ["ok", "skipped"]
    assert (finished.rows[0]["algorithm"], finished.rows[0]["buffers"]) == ("ring", "private")
    assert all("File too large" in note for note in finished.column("note"))
    assert "not resident" in finished.rows[0]["note"]


def test_without_mpi():
    flags = (
        "--backend cpu --sizes 1M --steps 2 --algorithm auto,tree,mpi --collective allreduce,reduce"
    )
    finished = bench(flags, torchrun(2), WITHOUT_MPI).ok()
    found = {
        (row["collective"], row["algorithm_requested"]): (row["status"], row["loop"])
        for row in finished.rows
    }
    assert found["allreduce", "auto"] == found["reduce", "auto"] == ("ok", "native")
    assert found["allreduce", "tree"] == ("ok", "python")
    assert found["allreduce", "mpi"] == found["reduce", "tree"] == ("unsupported", "")
