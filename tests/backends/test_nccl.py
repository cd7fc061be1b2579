import json
import os
import re
import sys

import pytest

from tests.support.cluster import write_script
from tests.support.running import (
    NO_EXTENSION,
    ROOT,
    STAND_IN_GPU,
    STAND_INS,
    WITHOUT_MPI,
    bench,
    hiding,
    mpirun,
    read_rows,
    run,
    several_runs,
    torchrun,
    train,
)

pytestmark = pytest.mark.slow

REAL_PACKAGES = {"PYTHONPATH": f"{sys.prefix}/cuda:{ROOT}", "NCCL_SOCKET_IFNAME": "lo"}
OLD_NCCL = STAND_IN_GPU | {"LD_LIBRARY_PATH": f"{STAND_INS}/driver:{STAND_INS}/old-nccl"}
QUICK = "--sizes 1K --steps 2"
SHARING = "ranks 0 and 1 share GPU-00000000-0000-0000-0000-000000000000"
ON_THE_REAL_NCCL = """
import cupy, json, re, sys
from ctypes import byref
from pathlib import Path
from types import SimpleNamespace
from allreduce_bench.backends.nccl import library, log

nccl = library.load_nccl()
source = "".join(path.read_text() for path in Path(library.__file__).parent.glob("*.py"))
world = SimpleNamespace(size=1, distinct_values=str, allgather=lambda value: [value])
with log.recording_transport(nccl.path, world):
    result = nccl.library.ncclGetUniqueId(byref(library.UniqueId()))
cupy.asarray, cupy.cuda.Device.use, cupy.cuda.Stream.synchronize, cupy.cuda.get_current_stream
json.dump({
    "path": nccl.path,
    "lacks": [name for name in re.findall(r'"(nccl[A-Z]\\w+)"', source) if not nccl.has(name)],
    "error": nccl.describe(5),
    "log": log._log_of(nccl.path).read_from(0).decode(),
}, sys.stdout)
"""


def test_the_real_nccl_has_what_we_call_and_logs_into_our_file():
    seen = json.loads(run(["python", "-c", ON_THE_REAL_NCCL], REAL_PACKAGES).ok().out)
    assert seen["path"].endswith("nvidia/nccl/lib/libnccl.so.2")
    assert seen["lacks"] == ["ncclAllToAll"]  # RCCL's spelling
    assert seen["error"].startswith("invalid usage") and " NCCL INFO " in seen["log"]


@pytest.mark.parametrize(
    ("env", "missing"),
    [
        (hiding("cupy", "torch"), "neither CuPy nor PyTorch is installed"),
        (REAL_PACKAGES | {"CUDA_VISIBLE_DEVICES": "-1"}, "there is no GPU"),
        (STAND_IN_GPU | {"STAND_IN_GPUS": "1"}, SHARING),
        (STAND_IN_GPU | hiding("torch") | REAL_PACKAGES, "cannot be checked on the GPU with CuPy"),
        (STAND_IN_GPU | hiding("torch") | {"LD_LIBRARY_PATH": f"{STAND_INS}/driver"}, "no NCCL"),
    ],
)
def test_it_says_what_is_missing_and_measures_nothing(env, missing):
    finished = bench(f"--backend mpi,nccl {QUICK}", env=env)
    assert missing in finished.error()
    assert finished.rows == []


def test_it_is_a_default_when_every_rank_has_a_gpu_even_if_each_is_number_0():
    own_gpu = """sh -c 'CUDA_VISIBLE_DEVICES=$OMPI_COMM_WORLD_RANK exec "$@"' rank"""
    finished = bench(QUICK, f"{mpirun(2)} {own_gpu}", STAND_IN_GPU | hiding("horovod")).ok()
    assert finished.column("backend") == ["mpi", "cpu", "nccl"]
    assert finished.column("device") == ["cpu", "cpu", "gpu"]
    assert "NCCL INFO" not in finished.out + finished.err


@pytest.mark.parametrize("command", [f"{QUICK} --min-busbw 1e-9", "doctor"])
@pytest.mark.parametrize(
    ("dead", "status", "drain"), [("node2", "fail", ["node2"]), ("node*", "unknown", [])]
)
def test_a_dead_gpu_is_no_pass(cluster, tmp_path, command, dead, status, drain):
    env = STAND_IN_GPU | hiding("horovod", "tensorflow", "torch")
    write_script(
        tmp_path / "rank", f'case $(hostname) in {dead}) export STAND_IN_GPUS=0; esac; exec "$@"'
    )
    rank = f"{cluster.mpirun(1, 1)} {tmp_path}/rank python -m allreduce_bench {command}"
    finished = run(f"{rank} --json {tmp_path}/f.json", env)
    assert finished.code == 1
    assert re.search(
        rf"^{status.upper()}: nccl was left out: .*there is no GPU", finished.out, re.M
    )
    report = json.loads((tmp_path / "f.json").read_text())
    assert (report["verdict"], report["drain"]) == (status, drain)


def test_gpus_that_were_hidden_on_purpose_are_no_finding():
    env = STAND_IN_GPU | hiding("horovod") | {"CUDA_VISIBLE_DEVICES": ""}
    assert bench(f"{QUICK} --min-busbw 1e-9", env=env).ok().err == ""


def test_the_library_that_is_loaded_is_recorded_and_the_users_log_is_kept(tmp_path):
    command = f"python -m allreduce_bench --backend mpi,nccl {QUICK} --csv {tmp_path}/r.csv"
    log = {
        "NCCL_DEBUG": "info",
        "NCCL_DEBUG_SUBSYS": "NET",
        "NCCL_DEBUG_FILE": f"{tmp_path}/%p.log",
    }
    out = run(f"{command} --dtype f8e4m3,int8", OLD_NCCL | log).ok().out
    path = os.path.realpath(STAND_INS / "old-nccl" / "libnccl.so.2")
    assert f"# nccl: nccl 2.21.5, nccl_path {path}, gpu Stand-in" in out
    assert "unsupported: NCCL has fp8 from version 2.24" in out
    saved = json.loads((tmp_path / "r.csv.meta.jsonl").read_text())
    assert saved["libraries"]["nccl"]["nccl"] == "2.21.5"
    assert {"gpus", "gpu_driver", "interfaces"} <= set(saved["hosts"][0])
    *_, row = read_rows(tmp_path / "r.csv")
    recorded = {"gpu=Stand-in", "nccl=2.21.5", "network=IB", "transport=P2P", "NCCL_DEBUG=info"}
    assert recorded <= set(row["parameters"].split(";"))
    assert ["Using network IB" in log.read_text() for log in tmp_path.glob("*.log")] == [True] * 2


def test_the_transport_between_hosts_is_recorded(cluster):
    finished = bench(f"--backend nccl {QUICK}", cluster.mpirun(1, 1), STAND_IN_GPU).ok()
    assert "network IB, transport NET+GDRDMA" in finished.out


def test_an_error_of_nccl_is_shown_with_its_cause():
    env = STAND_IN_GPU | {"NCCL_ALGO": "NVLS", "NCCL_DEBUG": "WARN"}
    finished = bench(f"--backend nccl {QUICK} --dtype float32,uint8", env=env)
    assert "No algorithm/protocol available with NCCL_ALGO=NVLS" in finished.error(3)
    assert finished.column("status") == ["ok"]
    assert "NCCL WARN" in finished.out and "NCCL INFO" not in finished.out


FORTY_STEPS = "--backend nccl --sizes 64K --steps 40 --warmup-steps 0"
ONE_LOOP = "--backend nccl -b 4K -e 1M -f 1024 -n 30 -w 0 --steps 2"
WAYS = ("", "--graph", "--register local", "--graph --register symmetric")
DROPPED = [
    *(f"{FORTY_STEPS} {way}" for way in WAYS),
    f"{FORTY_STEPS} --in-place",
    f"{FORTY_STEPS} --rotate",
    f"{FORTY_STEPS} --collective allgather --in-place",
    f"{FORTY_STEPS} --collective sendrecv",
    f"{ONE_LOOP} --in-place",
    f"{ONE_LOOP} --in-place -G 1",
]


@pytest.mark.parametrize("launcher", ["mpirun", "torchrun", "mpirun without the extension"])
def test_one_dropped_timed_call_is_wrong(tmp_path, launcher):
    start, env = (torchrun(2), WITHOUT_MPI) if launcher == "torchrun" else (mpirun(2), {})
    env = STAND_IN_GPU | env | (NO_EXTENSION if "without" in launcher else {})
    lines = [f"STAND_IN_DROP={calls} {line}" for line in DROPPED for calls in ("0", "37,37")]
    ends = several_runs(tmp_path, start, env, *lines)
    found = [(end.code, end.column("status")) for end in ends]
    assert found == [(0, ["ok"]), (1, ["wrong"])] * len(DROPPED)
    assert ends[0].rows[0]["loop"] == ("python" if "without" in launcher else "native")


def test_what_cannot_be_measured_as_asked_has_no_figures(tmp_path):
    piped = "--backend nccl --sizes 1K --steps 2 --warmup-steps 0 --timing pipelined --in-place"
    too_large, declined, other, all_dropped, registered, refilled = several_runs(
        tmp_path,
        mpirun(2),
        STAND_IN_GPU,
        "--backend nccl --sizes 1K,1G --steps 2",
        f"STAND_IN_DECLINE=1 --register symmetric {QUICK}",
        f"--backend mpi,nccl --graph {QUICK}",
        f"STAND_IN_DROP=1,40 {piped}",
        f"--register LOCAL -G 4 {QUICK}",
        "STAND_IN_MEMORY_MIB=1027 --graph --sizes 512K:1M:+128K --steps 1 --warmup-steps 0",
    )
    assert too_large.ok().column("status") == ["ok", "skipped"]
    assert "on a GPU with" in too_large.rows[1]["note"]
    assert "NCCL declined symmetric registration" in declined.error()
    assert other.ok().column("status") == ["unsupported", "ok"]
    assert refilled.ok().column("status") == ["ok"] * 5  # Together their buffers do not fit.
    assert all_dropped.column("status") == ["wrong"]
    assert {"graph=4", "register=local"} <= set(registered.ok().rows[0]["parameters"].split(";"))


def test_an_older_nccl_has_less_and_says_so(tmp_path):
    emulated, symmetric = several_runs(
        tmp_path,
        mpirun(3),
        OLD_NCCL,
        f"--backend nccl --collective alltoall,gather,scatter {QUICK}",
        f"--register symmetric {QUICK}",
    )
    assert ["emulated with grouped sends" in note for note in emulated.ok().column("note")] == [
        True
    ] * 3
    assert "symmetric registration from version 2.27" in symmetric.error()


def test_what_happens_inside_a_step():
    seen = json.loads(
        run(f"{mpirun(2)} python -m tests.programs.nccl_probes", STAND_IN_GPU).ok().out
    )
    assert seen["python calls"] == [0] * 4
    assert seen["bytes"] == [1, 1, 1, 20]
    assert seen["without the wait"] == "wrong"
    assert seen["hang"][0] == "interrupted"
    assert seen["hang"][1].startswith("NCCL failed: remote process exited")


@pytest.mark.gpu
def test_a_sweep_on_a_gpu(two_gpu_ranks):
    finished = bench("--backend nccl,nccl+cpu --sizes 4:16M:x16", two_gpu_ranks).ok()
    assert set(finished.column("status")) == {"ok"}


@pytest.mark.gpu
def test_training_on_a_gpu(two_gpu_ranks):
    (row,) = train("--model SmallCNN --backend nccl --num-iters 2", two_gpu_ranks).ok().rows
    assert (row["status"], row["replica_distance"], row["device"]) == ("ok", "0", "gpu")
