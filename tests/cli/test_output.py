"""Output that goes where people really send it: a pager, nowhere, a pipe, a full disk."""

import csv
import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.cluster import why_no_namespaces
from tests.support.results import save, sweep
from tests.support.running import finish, mpirun, ranks_of, read_rows, run, started, wait_until

pytestmark = pytest.mark.slow

BENCH = "python -m allreduce_bench --backend mpi"
QUICK = f"{BENCH} --steps 5 --warmup-steps 1"


def test_a_pager_that_waits_loses_no_line_and_accuses_no_rank(tmp_path):
    flags = "--sizes 4,8,16 --steps 5000 --warmup-steps 0 --verbose --timeout 8"
    with ExitStack() as stack:
        jobs = []  # One that we launch and one under mpirun share the pauses.
        for launcher, path in (("", tmp_path / "ours.csv"), (mpirun(2), tmp_path / "another.csv")):
            process = stack.enter_context(started(f"{launcher} {BENCH} {flags} --csv {path}"))
            jobs.append((process, path, [os.read(process.stdout.fileno(), 1)]))
        # The last is longer than the timeout, and than the wait for an mpirun that lingers.
        for pause in (2, 2, 13):
            time.sleep(pause)
            for process, _, shown in jobs:
                shown.append(os.read(process.stdout.fileno(), 1 << 16))
        for process, path, shown in jobs:
            rest = finish(process).ok().out
            assert (b"".join(shown).decode() + rest).count("\nstep ") == 15_000
            assert len(read_rows(path)) == 3


def test_a_closed_stdout(tmp_path):
    path = tmp_path / "r.csv"
    for command in (f"{QUICK} --sizes 4:1K --csv {path}", f"python -m allreduce_bench fit {path}"):
        assert run(["sh", "-c", f"{command} >&-"]).ok().err == ""
    assert len(read_rows(path)) == 9


def test_a_pipe_that_closes_and_a_device_that_is_full(tmp_path):
    closed = run(["bash", "-c", f"set -o pipefail; {BENCH} --sizes 4:1K | head -1"])
    assert (closed.code, closed.err) == (141, "")
    lost = f"{QUICK} --sizes 4 --csv - --json {tmp_path}/f.json >/dev/full"
    assert "No space" in run(["sh", "-c", lost]).error()
    assert '"verdict": "unknown"' in (tmp_path / "f.json").read_text()
    path = save(tmp_path / "r.csv", sweep())
    assert (
        "No space" in run(["sh", "-c", f"python -m allreduce_bench fit {path} >/dev/full"]).error()
    )


@pytest.mark.parametrize("launcher", ["", mpirun(2)])
def test_csv_to_standard_output(tmp_path, launcher):
    finished = run(f"{launcher} {QUICK} --sizes 4,8 --csv -", cwd=tmp_path).ok()
    assert [row["size_bytes"] for row in csv.DictReader(finished.out.splitlines())] == ["4", "8"]
    assert "time(us)" in finished.err
    assert list(tmp_path.iterdir()) == []


def test_a_full_disk_keeps_the_old_picture(tmp_path):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    save(tmp_path / "r.csv", sweep())
    (tmp_path / "disk").mkdir()
    script = (
        "mount -t tmpfs -o size=16k none disk || exit; echo old >disk/p.png; "
        "python -m allreduce_bench plot r.csv -o disk/p.png; code=$?; "
        "head -c 9 disk/p.png | tr -cd a-z; ls -A disk; exit $code"
    )
    finished = run(["unshare", "--mount", "sh", "-c", script], cwd=tmp_path)
    assert finished.out == "oldp.png\n"
    assert "disk/p.png: No space" in finished.error()


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_at_a_terminal_leaves_nothing_in_dev_shm(tmp_path, presses):
    with started(f"setsid {BENCH} --sizes 4,16M --steps 20000 --csv {tmp_path}/r.csv") as process:
        wait_until(lambda: read_rows(tmp_path / "r.csv"))
        mapped = {mapping.path for mapping in ranks_of(process)[0].memory_maps()}
        segments = [Path(path) for path in mapped if path.startswith("/dev/shm/")]
        assert any(segment.exists() for segment in segments)
        for _ in range(presses):
            os.killpg(process.pid, signal.SIGINT)  # a terminal signals the whole group
            time.sleep(0.5)
        assert finish(process).code == 130
    assert [segment for segment in segments if segment.exists()] == []
