"""Each fault is caused for real, from outside the job."""

import re
import signal
from contextlib import contextmanager

import pytest

from tests.support.running import (
    are_gone,
    bench,
    finish,
    mpirun,
    ranks_of,
    read_rows,
    run,
    started,
    wait_until,
)

pytestmark = pytest.mark.slow

# Long enough for a healthy job beside other tests. The wait itself takes little processor time.
TIMEOUT = "--timeout 8"
LONG = "python -m allreduce_bench --backend mpi --sizes 4,16M --steps 20000"


@pytest.fixture
def job(tmp_path):
    """A job whose first case is done and whose second is being timed; and afterwards, no job."""

    @contextmanager
    def start(command, rows=1):
        with started(f"{command} --csv {tmp_path}/r.csv") as process:
            wait_until(lambda: read_rows(tmp_path / "r.csv"))
            ranks = ranks_of(process)
            yield process, ranks
            wait_until(lambda: are_gone(ranks.values()), 15)
        assert [row["status"] for row in read_rows(tmp_path / "r.csv")] == ["ok"] * rows

    return start


@pytest.mark.parametrize(
    ("command", "rank"), [(f"{LONG} -np 3", 0), (f"{mpirun(3)} {LONG}", 2)], ids=["ours", "another"]
)
def test_a_stopped_rank_is_named(job, command, rank):
    with job(f"{command} {TIMEOUT}") as (process, ranks):
        ranks[rank].suspend()
        message = finish(process).error(3)
    assert f"rank {rank} on " in message
    assert "did not arrive" in message
    assert "of mpi allreduce" in message


def test_a_killed_rank_is_named(job):
    with job(f"{LONG} -np 3") as (process, ranks):
        ranks[1].kill()
        message = finish(process).error(3)
    assert "rank 1 on " in message
    assert "signal 9" in message
    assert "of mpi allreduce" in message


def test_ctrl_c_keeps_the_rows(job):
    with job(LONG) as (process, _):
        process.send_signal(signal.SIGINT)
        finished = finish(process)
    assert (finished.code, finished.err.strip()) == (130, "interrupted; finished rows are kept")


def test_killing_the_launcher_leaves_no_rank(job):
    with job(LONG) as (process, ranks):
        assert len(ranks) == 2
        process.kill()


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_cut_link_names_the_host(cluster, job, is_ours):
    long = LONG.replace("--steps 20000", f"--steps 200 {TIMEOUT}")
    ours, theirs = (
        f"{cluster.on()} {long} {cluster.flags(1, 1, 1)}",
        f"{cluster.mpirun(1, 1, 1)} {long}",
    )
    with job(ours if is_ours else theirs) as (process, _), cluster.unplugged("node3"):
        # Another's mpirun would wait for the host for ever, so it is killed.
        message = finish(process).error(3 if is_ours else -signal.SIGKILL)
    assert "rank 2 on node3 did not arrive" in message
    wait_until(lambda: not any(map(cluster.pids, cluster.hosts)), 30)


def test_a_host_that_never_starts_its_rank_is_named(cluster):
    with cluster.unplugged("node2"):
        finished = bench(f"--timeout 5 {cluster.flags(1, 1, 1)}", cluster.on())
    assert finished.error(3).count("node") == 1
    assert "node2" in finished.error(3)
    wait_until(lambda: not any(map(cluster.pids, cluster.hosts)), 30)


def test_a_rank_that_never_starts_is_named(tmp_path):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text('#!/bin/sh\n[ "$OMPI_COMM_WORLD_RANK" = 1 ] && exec sleep 600\nexec "$@"\n')
    wrapper.chmod(0o755)
    message = bench(f"--timeout 5 --mpi-args={wrapper}").error(3)
    assert "start-up: rank 1 never started" in message


@pytest.mark.alone
def test_a_rank_that_is_alive_but_stuck_is_named():
    flags = "-np 3 --backend tests.support.backends:StuckOnRank1 --sizes 4 --timeout 1"
    assert re.search(r"but rank 1 on \S+ is at backends.py:\d+ and", bench(flags).error(3))


@pytest.mark.alone
def test_slow_but_steady_progress_outlasts_the_timeout():
    flags = "--backend tests.support.backends:SlowOnRank1 --sizes 4 --steps 150 --timeout 1"
    assert bench(flags).ok().column("steps") == ["150"]


@pytest.mark.parametrize("launcher", ["", mpirun(2)])
def test_an_exception_ends_the_job_and_names_the_rank(launcher):
    message = bench("--backend tests.support.backends:RaisesOnRank1 --sizes 4", launcher).error(3)
    assert "rank 1 on " in message
    assert "the cable is on fire" in message


def test_ranks_with_different_arguments_are_refused():
    rank = "python -m allreduce_bench --backend mpi --sizes"
    finished = run(f"{mpirun(1)} {rank} 4 : -np 1 {rank} 8")
    assert "different arguments" in finished.error()
    assert finished.out == ""


def test_a_launcher_that_the_library_does_not_know_is_refused():
    finished = bench("--backend mpi", env={"PMI_RANK": "0", "PMI_SIZE": "4"})
    assert "started 4 processes" in finished.error()
    assert finished.rows == []
