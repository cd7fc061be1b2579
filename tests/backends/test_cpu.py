import json

import pytest

from allreduce_bench.cases.algorithms import ALGORITHMS
from tests.support.running import NO_EXTENSION, bench, mpirun, run

pytestmark = pytest.mark.slow

CASES = 14


def trial(launcher, cases=CASES, env=None):
    return json.loads(run(f"{launcher} python -m tests.programs.algorithms {cases}", env).ok().out)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
@pytest.mark.parametrize(("loop", "env"), [("native", None), ("python", NO_EXTENSION)])
def test_every_algorithm_agrees_with_numpy(ranks, loop, env):
    found = trial(mpirun(ranks), env=env)
    assert found["wrong"] == []
    assert found["loop"] == loop
    assert (found["streamed"] >= 2 * CASES) == (loop == "native" and ranks > 1)
    assert [found["right"][name] for name in ALGORITHMS] == [CASES] * len(ALGORITHMS)


@pytest.mark.parametrize(("slots", "env"), [((2, 1), None), ((1, 2, 2), NO_EXTENSION)])
def test_every_algorithm_agrees_with_numpy_on_uneven_hosts(cluster, slots, env):
    found = trial(cluster.mpirun(*slots), 6, env)
    assert found["wrong"] == []
    assert set(found["right"]) >= set(ALGORITHMS) - {"shm"}
    assert "shm" not in found["right"]


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_a_short_soak(ranks):
    assert run(f"{mpirun(ranks)} python -m tests.programs.soak 4000").ok().out == "4000\n"


def test_a_list_compares_algorithms_and_a_rule_picks_by_size():
    finished = bench("--backend cpu --algorithm star,TREE:32KB/ring --sizes 32K,33K --steps 2").ok()
    assert finished.column("algorithm_requested") == ["star"] * 2 + ["tree:32K/ring"] * 2
    assert finished.column("algorithm") == ["star", "star", "tree", "ring"]


def test_without_the_extension_tiny_messages_go_to_mpi():
    finished = bench("--backend mpi,cpu --sizes 4,1M --steps 2", env=NO_EXTENSION).ok()
    assert finished.column("algorithm") == ["", "", "mpi", "shm"]
    assert set(finished.column("loop")) == {"python"}


@pytest.mark.parametrize(("slots", "large"), [((1, 1), "ring"), ((2, 1), "hierarchical")])
def test_auto_follows_size_and_topology(cluster, slots, large):
    flags = f"--backend cpu --sizes 4,1M --steps 2 {cluster.flags(*slots)}"
    finished = bench(flags, cluster.on()).ok()
    assert finished.column("algorithm") == ["mpi", large]
    assert set(finished.column("hosts")) == {"2"}


def test_a_small_dev_shm_is_worked_around_and_said(cluster):
    def with_shm(size, flags):
        mount = f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"'
        launcher = f"{cluster.on()} sh -c '{mount}' job"
        return bench(f"--backend cpu --steps 2 {flags}", launcher, {"OMPI_MCA_btl": "self,tcp"})

    tiny = with_shm("1m", "--sizes 1M --algorithm auto,shm").ok()
    assert (tiny.column("algorithm"), tiny.column("status")) == (["ring", ""], ["ok", "skipped"])
    assert all("/dev/shm" in note for note in tiny.column("note"))
    assert "--shm-size" in tiny.err

    docker = with_shm("64m", "--sizes 1M,32M --buffers resident").ok()
    assert docker.column("buffers") == ["resident", "private"]
    assert "not resident" in docker.rows[1]["note"]
