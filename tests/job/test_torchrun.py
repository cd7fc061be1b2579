"""Jobs on torch.distributed, in an environment that has no MPI library."""

import re
import signal
import socket
from contextlib import ExitStack

import pytest

from allreduce_bench.cases.collectives import COLLECTIVES
from tests.support.running import (
    STAND_IN_GPU,
    WITHOUT_MPI,
    bench,
    finish,
    mpirun,
    ranks_of,
    read_rows,
    run,
    started,
    torchrun,
    wait_until,
)

pytestmark = pytest.mark.slow

QUICK = "--sizes 1K,1M --steps 3"
ENDLESS = "-m allreduce_bench --sizes 1K:2K:+4"


def run_all(commands, meanwhile=lambda processes: None):
    with ExitStack() as stack:
        processes = [stack.enter_context(started(command, WITHOUT_MPI)) for command in commands]
        meanwhile(processes)
        return [finish(process, 90) for process in processes]


def two_ranks(program, variables=""):
    """Commands that start the ranks themselves, which saves a launcher's import of torch."""
    with socket.create_server(("127.0.0.1", 0)) as holder:
        job = f"WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={holder.getsockname()[1]}"
    return [f"env RANK={rank} {job} {variables} {program}" for rank in range(2)]


def hold_to_one_run(out, rows, ranks, hosts):
    assert out.count("time(us)") == 1
    assert len({row["run_id"] for row in rows}) == 1
    found = [(row["backend"], row["np"], row["hosts"], row["status"]) for row in rows]
    assert found == [("torch-gloo", str(ranks), str(hosts), "ok")] * 2


def test_that_environment_has_no_mpi():
    program = "from allreduce_bench.frameworks.mpi_library import *; print(mpi_missing())"
    assert "found no MPI library" in run(["python", "-c", program], WITHOUT_MPI).ok().out


@pytest.mark.parametrize(
    ("launcher", "flags", "ranks"),
    [(torchrun(2), "--backend torch", 2), ("", "-np 3", 3)],
)
def test_one_table_and_one_runs_rows(launcher, flags, ranks):
    finished = bench(f"{QUICK} {flags}", launcher, WITHOUT_MPI).ok()
    hold_to_one_run(finished.out, finished.rows, ranks, 1)
    assert "under torchrun" in finished.out and "left out" not in finished.err


def test_every_collective_is_right_on_one_rank():
    finished = bench(
        f"-np 1 --sizes 1K --steps 2 --collective {','.join(COLLECTIVES)}", env=WITHOUT_MPI
    )
    gloo = {
        row["collective"]: row["status"]
        for row in finished.ok().rows
        if row["backend"] == "torch-gloo"
    }
    assert gloo["gather"] == gloo["scatter"] == "ok"
    assert set(gloo) == set(COLLECTIVES) and "wrong" not in finished.column("status")


def test_on_two_hosts(cluster, tmp_path):
    program = f"-m allreduce_bench {QUICK} --csv {tmp_path}/r.csv"
    first, second = run_all(f"{launcher} {program}" for launcher in cluster.torchruns(2, 1))
    rows = read_rows(tmp_path / "r.csv")
    hold_to_one_run(first.ok().out + second.ok().out, rows, 3, 2)
    assert float(rows[1]["busbw_gb_s"]) < 0.2  # it crossed the 1 Gbit/s link


def test_any_launcher_that_sets_the_rank(tmp_path):
    program = f"python -m allreduce_bench {QUICK} --csv {tmp_path}/r.csv --min-busbw 1000"
    first, second = run_all(two_ranks(program))
    hold_to_one_run(first.out + second.out, read_rows(tmp_path / "r.csv"), 2, 1)
    assert (first.code, second.code) == (1, 1)  # no pod reports a pass for a job that failed


def test_a_stopped_rank_is_named(tmp_path):
    def stop_one(processes):
        wait_until(lambda: read_rows(tmp_path / "r.csv"))
        rank = ranks_of(processes[0])[1]
        rank.suspend()
        wait_until(lambda: len(ranks_of(processes[0])) < 3)
        rank.kill()  # torchrun would give it half a minute to end

    # torchrun has to start the ranks within this timeout too.
    (finished,) = run_all([f"python {ENDLESS} --timeout 15 -np 3 --csv {tmp_path}/r.csv"], stop_one)
    assert finished.code
    (error,) = re.findall("^error: .*", finished.err, re.M)
    assert re.search(r"no progress .* rank 1 on \S+ did not arrive", error)


@pytest.mark.parametrize(
    ("how", "said"), [(signal.SIGSTOP, "did not arrive"), (signal.SIGKILL, "ended")]
)
def test_a_rank_lost_on_another_host_is_named(cluster, tmp_path, how, said):
    program = f"{ENDLESS} --timeout 8 --csv {tmp_path}/r.csv"
    first, second = (f"{launcher} {program}" for launcher in cluster.torchruns(2, 1))
    with started(first, WITHOUT_MPI) as near, started(second, WITHOUT_MPI) as far:
        wait_until(lambda: read_rows(tmp_path / "r.csv"))
        ranks_of(far)[2].send_signal(how)
        finished = finish(near, 60)
    (error,) = re.findall("^error: .*", finished.err, re.M)
    assert finished.code and f"rank 2 on node2 {said}" in error


def test_mpi_is_refused_in_the_launchers_terms():
    finished = bench(f"{QUICK} --backend mpi", torchrun(2))
    (error,) = re.findall("^error: .*", finished.err, re.M)
    assert "`torchrun` starts no MPI world" in error and "--backend torch" in error
    assert finished.code and not finished.rows


def test_a_wrong_result_fails_the_job():
    finished = bench(f"{QUICK} --backend tests.support.backends:OneWrongElement", env=WITHOUT_MPI)
    assert (finished.code, finished.column("status")) == (1, ["wrong"] * 2)


def test_hosts_cannot_be_reached_without_mpirun():
    assert "torchrun --nnodes" in bench("-H localhost:2", env=WITHOUT_MPI).error()


def test_doctor():
    out = run("python -m allreduce_bench doctor", WITHOUT_MPI).ok().out
    assert re.search(r"^torch-gloo +works, on the CPU", out, re.M)
    assert re.search(r"^mpi +cannot run: .*`torchrun`", out, re.M)


@pytest.mark.alone
def test_links(cluster, tmp_path):
    program = f"-m allreduce_bench links --size 2M --csv {tmp_path}/r.csv"
    for finished in run_all(f"{launcher} {program}" for launcher in cluster.torchruns(1, 1)):
        finished.ok()
    rows = read_rows(tmp_path / "r.csv")
    assert [(row["src"], row["dst"]) for row in rows] == [("node1", "node2"), ("node2", "node1")]
    assert all(0.06 < float(row["gb_s"]) < 0.15 for row in rows)


def test_the_function_beside_a_programs_own_group(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch, torch.distributed as dist\n"
        "from allreduce_bench import all_reduce_benchmark\n"
        "(before,) = all_reduce_benchmark([1000], torch.bfloat16)\n"
        "dist.init_process_group('gloo')\n"
        "(after,) = all_reduce_benchmark([1000, 10], method='torch')\n"
        "dist.all_reduce(total := torch.ones(1))\n"
        "print(f'{before.backend} {before.dtype} {before.status} {after.status} {total.item()};')\n"
        "dist.destroy_process_group()\n"
    )
    out = run(f"{torchrun(2)} python {tmp_path}/mine.py", WITHOUT_MPI).ok().out
    assert out.count("torch-gloo bfloat16 ok ok 2.0;") == 2


def test_a_child_that_is_forked_after_the_function_can_exit(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, sys, psutil\n"
        "from allreduce_bench import all_reduce_benchmark\n"
        "all_reduce_benchmark([10], method='mpi')\n"
        "if not (child := os.fork()):\n"
        "    sys.exit(7)\n"
        "print(f'child {psutil.Process(child).wait(20)};')\n"
    )
    assert run(f"{mpirun(2)} python {tmp_path}/mine.py").ok().out.count("child 7;") == 2


def test_torch_picks_nccl_on_gpus_and_refuses_to_share_one(tmp_path):
    program = "python -m tests.programs.on_stand_in_cuda allreduce_bench --backend torch --rotate"
    command = f"{program} --sizes 4M --steps 3 --csv {tmp_path}/r.csv"
    # torch's version is the one that it was compiled with, and not the one that it has loaded.
    out = run(f"{torchrun(2)} {command}", STAND_IN_GPU | WITHOUT_MPI).ok().out
    assert "stand-in/nccl/libnccl.so.2" in out and "2.27.5" not in out and "network IB" in out
    (row,) = read_rows(tmp_path / "r.csv")
    assert (row["backend"], row["device"], row["status"]) == ("torch-nccl", "gpu", "ok")
    stand_in = " ".join(f"{name}={value}" for name, value in STAND_IN_GPU.items())
    first, _ = run_all(two_ranks(command, f"STAND_IN_GPUS=1 {stand_in}"))
    assert "ranks 0 and 1 share GPU" in first.err


def test_gloo_under_mpirun():
    flags = "--backend mpi,cpu,torch-gloo --model ResNet50 --max-count 30 --steps 2"
    finished = bench(flags, mpirun(2)).ok()
    assert finished.column("backend") == ["mpi", "cpu", "torch-gloo"]
    assert set(finished.column("status")) == {"ok"}


def test_a_run_that_does_not_ask_for_torch_does_not_import_it():
    program = (
        "import sys; from allreduce_bench.cli.main import main;"
        "main(['--sizes', '4', '--backend', 'mpi,cpu']); assert 'torch' not in sys.modules"
    )
    assert run([*mpirun(2).split(), "python", "-c", program]).ok().out.count(" ok") == 2
