"""The very files in examples/slurm, and a time limit, on a real Slurm."""

import json
import os
import re

import pytest

from tests.support.cluster import write_script
from tests.support.running import PROGRAMS, ROOT, read_rows, wait_until

pytestmark = pytest.mark.slow

PROLOG, NIGHTLY = ROOT / "examples/slurm/prolog.sh", ROOT / "examples/slurm/nightly.sbatch"


@pytest.fixture
def nodes(slurm):
    yield slurm
    slurm.run("scancel --user=root")
    slurm.resume()


def prolog_settings(folder, program=PROGRAMS / "allreduce-bench", flags=""):
    return f"export PYTHONPATH={ROOT}\nprogram={program}\nout={folder}\nflags='{flags}'\n"


def test_a_healthy_node_runs_jobs_through_the_prolog(nodes, tmp_path):
    with nodes.prolog(PROLOG, prolog_settings(tmp_path)):
        assert nodes.run("srun --nodelist=cn2 hostname").ok().out == "node2.cluster.test\n"
    (row,) = read_rows(tmp_path / "cn2" / "hosts.csv")
    assert row["status"] == "ok" and "host=cn2" in row["parameters"]
    assert not nodes.drained()


def test_a_syntax_error_in_the_settings_drains_nothing(nodes):
    with nodes.prolog(PROLOG, "flags=(--backend cpu)\n"):
        nodes.run("srun --nodelist=cn2 true").ok()
    assert not nodes.drained()


@pytest.mark.parametrize("fault", [{"program": "/nowhere"}, {"flags": "--backend nonsense"}])
def test_a_fault_of_ours_drains_nothing(nodes, tmp_path, fault):
    (tmp_path / "cn2").mkdir()
    (tmp_path / "cn2" / "drain.txt").write_text("cn2 an earlier fault, since repaired\n")
    with nodes.prolog(PROLOG, prolog_settings(tmp_path, **fault)):
        nodes.run("srun --nodelist=cn2 true").ok()
    assert (tmp_path / "cn2" / "last.log").read_text() and not nodes.drained()


def test_the_prolog_drains_a_node_that_sums_wrongly(nodes, tmp_path):
    flags = "--backend tests.support.backends:OneWrongElement"
    nodes.run(f"sbatch --nodelist=cn1 --output=/dev/null --wrap='touch {tmp_path}/on; sleep 99'")
    wait_until((tmp_path / "on").exists)  # Another node's job is no reason to skip the check.
    with nodes.prolog(PROLOG, prolog_settings(tmp_path, flags=flags)):
        nodes.run(f"sbatch --nodelist=cn3 --output=/dev/null --wrap='touch {tmp_path}/ran'").ok()
        wait_until(lambda: nodes.drained() and "PD" in nodes.run("squeue --format=%t").out)
    (reason,) = nodes.drained().values()
    assert reason.startswith("allreduce-bench: WRONG: the all-reduce inside cn3"), reason
    assert not (tmp_path / "ran").exists()


def test_the_prolog_leaves_a_node_alone_while_another_job_runs(nodes, tmp_path):
    nodes.run(
        f"sbatch --nodelist=cn1 --output=/dev/null --wrap='touch {tmp_path}/ran; sleep 99'"
    ).ok()
    wait_until((tmp_path / "ran").exists)
    with nodes.prolog(PROLOG, prolog_settings(tmp_path)):
        nodes.run("srun --nodelist=cn1 true").ok()
    assert [path.name for path in (tmp_path / "cn1").iterdir()] == ["lock"]


def submit_nightly(nodes, folder, sbatch_flags, flags=""):
    """Submit the example, with an `allreduce-bench` on PATH whose `accept` sends less."""
    (folder / "bin").mkdir(exist_ok=True)
    write_script(
        folder / "bin" / "allreduce-bench", 'exec python -m tests.accept.short_accept "$@"'
    )
    sbatch = f"sbatch --parsable --ntasks-per-node=1 --output={folder}/out {sbatch_flags}"
    path = {"PATH": f"{folder}/bin:{PROGRAMS}:{os.environ['PATH']}"}
    return nodes.run(f"{sbatch} {NIGHTLY} {folder}/results {flags}", path)


@pytest.mark.alone
def test_the_nightly_job_drains_a_slow_node_and_only_that(nodes, tmp_path):
    healthy = submit_nightly(nodes, tmp_path, "--wait --nodes=4")
    out = (tmp_path / "out").read_text()
    assert healthy.code == 0 and out.endswith("PASS\n") and not nodes.drained(), out
    assert f"UTC, Slurm job {healthy.out.strip()}, 4 hosts: cn[1-4]" in out
    with nodes.slow_host("node3", "300mbit"):
        assert submit_nightly(nodes, tmp_path, "--wait --nodes=4").code == 1
    assert "DRAIN: cn3\nFAIL\n" in (tmp_path / "out").read_text()
    (node, reason), *others = nodes.drained().items()
    rate = r"0\.0\d+ GB/s = 0\.[23]\d+ Gbit/s, against the healthy 0\.1\d+ GB/s = [\d.]+ Gbit/s"
    wanted = rf"allreduce-bench: SLOW NODE: cn3 \(3 of 3 pairs slow: eth0, both ways, {rate}\)"
    assert (node, others) == ("cn3", []) and re.fullmatch(wanted, reason), reason


@pytest.mark.alone
def test_a_time_limit_leaves_a_report(nodes, tmp_path):
    """One job has us start the ranks, and in the other srun starts them."""
    ours, theirs = tmp_path / "ours" / "results", tmp_path / "theirs"
    ours.parent.mkdir()
    accept = f"python -m tests.accept.short_accept accept --out {theirs} --duration 1h"
    through_srun = f"--output={tmp_path}/out --wrap='trap : TERM; srun --mpi=pmix {accept}'"
    jobs = [
        submit_nightly(nodes, ours.parent, "--nodelist=cn[1-2]", "--duration 1h").ok().out,
        nodes.run(f"sbatch --parsable --nodelist=cn[3-4] --nodes=2 {through_srun}").ok().out,
    ]
    wait_until(lambda: all(read_rows(folder / "burn-in.csv") for folder in (ours, theirs)), 120)
    for job in jobs:
        nodes.run(f"scontrol update jobid={job.strip()} endtime=now+1").ok()
    wait_until(lambda: not nodes.run("squeue --noheader").out, 120)
    for folder in (ours, theirs):
        out = (folder.parent / "out").read_text()
        assert "DUE TO TIME LIMIT" in out and "\nUNKNOWN\n" in out, out
        report = json.loads((folder / "findings.json").read_text())
        assert (report["verdict"], report["drain"]) == ("unknown", [])
        assert "time limit" in (folder / "report.html").read_text()
