import shutil

import pytest

from tests.support.running import PROGRAMS, bench, train

pytestmark = pytest.mark.slow


@pytest.mark.alone
def test_mpirun_with_a_hostfile_on_uneven_hosts(cluster):
    finished = bench("--backend mpi,cpu --sizes 4,4M --steps 3", cluster.mpirun(2, 1)).ok()
    assert "3 ranks on 2 hosts (node1, node2)" in finished.out
    assert {(row["np"], row["hosts"], row["status"]) for row in finished.rows} == {("3", "2", "ok")}
    # Every byte must cross a link of 0.125 GB/s, whose bucket lets 256 KiB through at once.
    assert all(float(row["algbw_gb_s"]) < 0.125 * 16 / 15 for row in finished.rows)
    assert float(finished.rows[-1]["algbw_gb_s"]) > 0.125 * 2 / 3  # cpu's ring, at 4 MiB


def test_training_on_uneven_hosts_overlaps(cluster):
    flags = "--model DeepMLP --num-warmup-batches 1 --num-batches-per-iter 2 --num-iters 2"
    finished = train(f"{flags} --strategy allreduce,multi-worker", cluster.mpirun(2, 1)).ok()
    assert [(row["hosts"], row["replica_distance"]) for row in finished.rows] == [("2", "0")] * 2
    assert "overlapped" in finished.rows[0]["note"]


@pytest.mark.skipif(not shutil.which("sshd"), reason="sshd is missing (Debian: openssh-server)")
def test_horovodrun_with_a_hostfile_through_sshd(cluster):
    mpi_args = (
        f"--prefix {PROGRAMS.parent} --mca plm_rsh_no_tree_spawn 1 --mca mpi_yield_when_idle 1"
    )
    launcher = (
        f"{cluster.on()} horovodrun -np 2 --hostfile {cluster.hostfile(1, 1)} --disable-cache "
        f"--network-interfaces eth0 --mpi-args='{mpi_args}'"
    )
    with cluster.sshd() as ssh:
        env = {"PATH": f"{ssh}:{PROGRAMS}:/usr/sbin:/usr/bin:/sbin:/bin"}
        finished = bench("--sizes 64K --steps 3", launcher, env).ok()
    assert finished.column("backend") == ["mpi", "cpu", "horovod"]
    assert {(row["hosts"], row["status"]) for row in finished.rows} == {("2", "ok")}
