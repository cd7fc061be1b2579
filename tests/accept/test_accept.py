"""`accept` on namespace hosts, each fault as a user would meet it."""

import json
import os
import re
import signal
from contextlib import ExitStack

import pytest

from tests.support.cluster import write_script
from tests.support.running import WITHOUT_MPI, finish, read_rows, run, started, wait_until

pytestmark = pytest.mark.slow

ACCEPT = "python -m tests.accept.short_accept accept"
SIX = [1] * 6


def outcome(finished, folder):
    """The exit code, the lines that scripts search for, and the JSON's verdict and drain."""
    report = json.loads((folder / "findings.json").read_text())
    lines = re.findall(
        r"^(?:SLOW|NOT MEASURED|DRAIN|PASS|FAIL|UNKNOWN$)[^(\n]*", finished.out, re.M
    )
    lines = sorted(line.strip() for line in lines)
    last = {"fail": "FAIL", "unknown": "UNKNOWN"}.get(report["verdict"], "PASS")
    assert finished.out.splitlines()[-1] == last and (last == "PASS") == (not finished.code), (
        finished
    )
    return finished.code, lines, report["verdict"], report["drain"]


def accept(cluster, folder, slots, flags=""):
    command = f"{cluster.on()} {ACCEPT} {cluster.flags(*slots)} --out {folder} {flags}"
    return outcome(run(command), folder)


@pytest.mark.alone
def test_a_healthy_cluster_and_then_one_that_is_slower_than_that(cluster, tmp_path):
    # Its warning is that the hosts share two cores.
    assert accept(cluster, tmp_path, [1] * 3, "--duration 4s") == (0, ["PASS"], "warn", [])
    assert "from the best pairs" in (tmp_path / "report.html").read_text()
    assert len(read_rows(tmp_path / "burn-in.csv")) >= 9
    with ExitStack() as stack:
        for host in cluster.hosts[:3]:
            stack.enter_context(cluster.slow_host(host, "500mbit"))
        assert accept(cluster, tmp_path, [1] * 3, f"--baseline {tmp_path}") == (
            1,
            ["FAIL"],
            "fail",
            [],
        )
    assert "Against the baseline: Every link is slow" in (tmp_path / "report.html").read_text()
    assert len({row["run_id"] for row in read_rows(tmp_path / "links.csv")}) == 2


@pytest.mark.alone
def test_half_of_the_hosts_slow(cluster, tmp_path):
    with cluster.slow_host("node3", "400mbit"), cluster.slow_host("node4", "400mbit"):
        found = accept(cluster, tmp_path, [1] * 4)
    lines = ["DRAIN: node[3-4]", "FAIL", "SLOW NODE: node3", "SLOW NODE: node4"]
    assert found == (1, lines, "fail", ["node3", "node4"])


@pytest.mark.alone
def test_most_hosts_slower_than_the_rest_are_named_but_not_drained(cluster, tmp_path):
    with ExitStack() as stack:
        for host in cluster.hosts[:3]:
            stack.enter_context(cluster.slow_host(host, "400mbit"))
        found = accept(cluster, tmp_path, [1] * 5)
    assert found == (1, ["FAIL", *(f"SLOW NODE: node{n}" for n in (1, 2, 3))], "fail", [])
    assert "To settle it, give --link-rate" in (tmp_path / "findings.json").read_text()


def test_hosts_have_the_names_of_the_hostfile(cluster, tmp_path):
    """They are listed by address, and the launching host is not the first."""
    first, second = map(cluster.address, cluster.hosts[:2])
    agent = tmp_path / "agent"
    write_script(agent, f'host=node${{1##*.}}; shift; exec {cluster.folder}/agent "$host" "$@"')
    flags = f"-H {second},{first} --mpi-args='{cluster.mpi_args}'"
    flags = flags.replace(f"{cluster.folder}/agent", str(agent))
    out = run(f"{cluster.on()} {ACCEPT} {flags} --out {tmp_path}").out
    assert {row["src"] for row in read_rows(tmp_path / "links.csv")} == {first, second}, out
    saved = json.loads((tmp_path / "links.csv.meta.jsonl").read_text())["hosts"]
    assert {(one["name"], one["hostname"]) for one in saved} == {
        (first, "node1"),
        (second, "node2"),
    }
    assert "node1" not in out and "node2" not in out


def test_hosts_that_share_a_machine_are_busy_if_it_is(cluster, tmp_path):
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.enter_context(started("sh -c 'while :; do :; done'"))
        finished = run(f"{cluster.on()} {ACCEPT} {cluster.flags(1, 1)} --out {tmp_path}")
    assert outcome(finished, tmp_path) == (1, ["UNKNOWN"], "unknown", [])
    assert {*re.findall(r"^BUSY: (\w+) \(other processes", finished.out, re.M)} == {
        "node1",
        "node2",
    }


@pytest.mark.alone
def test_a_launchers_error_drains_nobody(cluster, tmp_path):
    agent = tmp_path / "agent"
    refusal = '[ "$1" != node3 ] || { echo "Permission denied (publickey)." >&2; exit 255; }'
    write_script(agent, f'{refusal}; exec {cluster.folder}/agent "$@"')
    flags = cluster.flags(1, 1, 1).replace(f"{cluster.folder}/agent", str(agent))
    finished = run(f"{cluster.on()} {ACCEPT} {flags} --out {tmp_path}")
    assert outcome(finished, tmp_path) == (1, ["NOT MEASURED: node3", "UNKNOWN"], "unknown", [])
    assert "(it did not start: Permission denied (publickey))" in finished.out


@pytest.mark.alone
def test_a_slow_rack_uplink(cluster, tmp_path):
    with cluster.rack(cluster.hosts[2:4], "400mbit"):
        found = accept(cluster, tmp_path, [1] * 4)
    assert found == (1, ["FAIL", "SLOW BETWEEN: node[1-2] node[3-4]"], "fail", [])


@pytest.mark.alone
def test_hosts_that_are_down_or_cut_off_are_named_and_the_rest_measured(cluster, tmp_path):
    with cluster.unplugged("node6"), cluster.cut_off("node2", cluster.hosts[2:]):
        found = accept(cluster, tmp_path, SIX, "--timeout 8")
    lines = ["DRAIN: node[2,6]", "FAIL", "NOT MEASURED: node2", "NOT MEASURED: node6"]
    assert found == (1, lines, "fail", ["node2", "node6"])
    assert {row["src"] for row in read_rows(tmp_path / "links.csv")} == {
        f"node{n}" for n in (1, 3, 4, 5)
    }
    assert {row["status"] for row in read_rows(tmp_path / "sweep.csv")} == {"ok"}


@pytest.mark.alone
def test_under_mpirun_every_link_at_half_of_its_rate(cluster, tmp_path):
    at_full_size = "python -m allreduce_bench accept"
    finished = run(f"{cluster.mpirun(2, 2)} {at_full_size} --out {tmp_path} --link-rate 2gbit")
    code, lines, verdict, drain = outcome(finished, tmp_path)
    assert (code, lines[1][:15], verdict, drain) == (1, "SLOW EVERYWHERE", "fail", [])
    assert len(read_rows(tmp_path / "hosts.csv")) == 2


def test_one_host_under_torchrun_needs_a_baseline(tmp_path):
    alone = run(f"{ACCEPT} --out {tmp_path}/a", WITHOUT_MPI)
    assert outcome(alone, tmp_path / "a") == (1, ["UNKNOWN"], "unknown", [])
    assert "Give more hosts, or a --baseline" in alone.out and "same hardware" not in alone.out


@pytest.mark.alone
def test_an_interrupted_run_keeps_what_it_has_and_is_no_pass(cluster, tmp_path):
    command = f"{cluster.on()} {ACCEPT} {cluster.flags(1, 1, 1)} --out {tmp_path} --duration 1h"
    with started(command) as process:
        wait_until(lambda: read_rows(tmp_path / "links.csv"))
        process.send_signal(signal.SIGINT)
        finished = finish(process)
    assert outcome(finished, tmp_path) == (130, ["UNKNOWN"], "unknown", [])
    assert "No link is slow" in (tmp_path / "report.html").read_text()
