"""`accept` and `links` on namespace hosts with two rails, and one fault of the fabric at a time."""

import re
import threading

import pytest

from tests.support.cluster import SUBNET
from tests.support.running import (
    WITHOUT_MPI,
    finish,
    hiding,
    in_process,
    read_rows,
    run,
    started,
    wait_until,
)

pytestmark = [pytest.mark.slow, pytest.mark.alone]

ACCEPT, SHORT = "-m allreduce_bench accept", "-m tests.accept.short_accept"
TOPOLOGY = (
    "SwitchName=s1 Nodes=node[1-3]\nSwitchName=s2 Nodes=node[4-6]\nSwitchName=top Switches=s[1-2]"
)


def verdict_lines(finished):
    """The start of each line that names a fault or a host to drain, and the verdict."""
    lines = re.findall(r"^(?:[A-Z][A-Z ]+: [^(\n]*|PASS$|FAIL$|UNKNOWN$)", finished.out, re.M)
    return [line.strip() for line in lines if not line.startswith("OVERSUBSCRIBED")]


def ours(cluster, hosts, arguments, env=None):
    return run(f"{cluster.on()} python {SHORT} {arguments} {cluster.flags(*[1] * hosts)}", env)


@pytest.fixture
def two_rails(cluster):
    with cluster.second_rail():
        yield cluster


def test_a_slow_port_under_mpirun(two_rails, tmp_path):
    with two_rails.slow_port("node3", "eth1", "400mbit"):
        finished = run(f"{two_rails.mpirun(1, 1, 1)} python {ACCEPT} --out {tmp_path}")
    assert verdict_lines(finished) == ["SLOW PORT: node3 eth1", "DRAIN: node3", "FAIL"], finished
    assert "from node3" in (tmp_path / "drain.txt").read_text()
    assert {row["rail"] for row in read_rows(tmp_path / "links.csv")} == {"eth0", "eth1"}
    saved = in_process("links", "--from", tmp_path / "links.csv")
    assert verdict_lines(saved) == ["SLOW PORT: node3 eth1"]
    in_process("links", "--from", tmp_path / "links.csv", "--rails", "eth0").ok()
    assert "Port by port" in (tmp_path / "report.html").read_text()


def test_a_slow_port_under_torchrun(two_rails, tmp_path):
    first, *others = (f"{one} {ACCEPT} --out {tmp_path}" for one in two_rails.torchruns(1, 1, 1))
    with (
        two_rails.slow_port("node2", "eth1", "400mbit"),
        started(others[0], WITHOUT_MPI) as second,
        started(others[1], WITHOUT_MPI) as third,
    ):
        finished = run(first, WITHOUT_MPI)
        assert finish(second).code and finish(third).code
    assert verdict_lines(finished) == ["SLOW PORT: node2 eth1", "DRAIN: node2", "FAIL"], finished


def test_a_slow_port_under_srun_and_a_slow_uplink_by_slurms_topology(slurm, tmp_path):
    srun = "srun --mpi=pmix --ntasks-per-node=1"
    with slurm.second_rail(), slurm.slow_port("node3", "eth1", "400mbit"):
        finished = slurm.run(f"{srun} --nodelist=cn[1-3] python {ACCEPT} --out {tmp_path}")
    assert verdict_lines(finished) == ["SLOW PORT: cn3 eth1", "DRAIN: cn3", "FAIL"], finished
    with slurm.rack(["node3", "node4"], "400mbit"):
        finished = slurm.run(f"{srun} --nodes=4 python {SHORT} links")
    assert "SLOW BETWEEN: cn[1-2] cn[3-4] (the uplink of switch rack1 or rack2," in finished.out


def test_without_torch_each_rail_gets_a_launch(two_rails, tmp_path):
    with two_rails.slow_port("node3", "eth0", "400mbit"):
        finished = ours(two_rails, 3, f"accept --out {tmp_path} --link-rate 1gbit", hiding("torch"))
    assert verdict_lines(finished) == ["SLOW PORT: node3 eth0", "DRAIN: node3", "FAIL"], finished
    rows = read_rows(tmp_path / "links.csv")
    assert [*{(row["backend"], row["run_id"]) for row in rows}] == [("mpi", rows[0]["run_id"])]
    assert sorted(row["rail"] for row in rows) == ["eth0"] * 6 + ["eth1"] * 6


def test_rails_that_mpi_mixes_under_the_users_mpirun_are_unknown(two_rails):
    command = f"{two_rails.mpirun(1, 1)} python {SHORT} links --link-rate 1gbit"
    mixed = run(command, hiding("torch"))
    assert mixed.code == 1 and "was not tested by itself" in mixed.out
    assert "No slow" in run(f"{command} --rails eth1", hiding("torch")).ok().out


def test_a_slower_second_network_is_no_fault(cluster, tmp_path):
    with cluster.second_rail("300mbit"):
        finished = ours(cluster, 3, f"accept --out {tmp_path} --link-rate 1gbit")
    assert verdict_lines(finished.ok()) == ["PASS"]
    assert "--repeats" not in (tmp_path / "report.html").read_text()


def test_a_flap_on_a_slower_second_network_drains_nobody(cluster, tmp_path):
    def flap():
        wait_until(lambda: read_rows(tmp_path / "burn-in.csv"), 120)
        cluster.flap("node2", "eth1", 0.2)

    with cluster.second_rail("300mbit"):
        flapping = threading.Thread(target=flap)
        flapping.start()
        finished = ours(cluster, 3, f"accept --out {tmp_path} --duration 3s")
        flapping.join()
    assert verdict_lines(finished) == ["FLAPPING: node2 eth1", "FAIL"], finished


def test_traffic_that_leaves_through_another_port_is_no_pass(cluster):
    """Without routing rules, Linux sends all traffic for a subnet through its first port."""
    with cluster.second_rail(subnet=SUBNET):
        finished = ours(cluster, 2, "links --link-rate 1gbit")
    assert finished.code == 1 and "meant for eth1 left through eth0" in finished.out, finished
    assert "SLOW" not in finished.out


def test_a_dead_port_is_named_and_the_rest_measured(two_rails):
    two_rails.ip("switch", "link set node2-1 nomaster")
    pinned = {"OMPI_MCA_btl_tcp_if_include": "eth0"}
    finished = ours(two_rails, 3, "links", pinned)
    assert (finished.code, verdict_lines(finished)) == (1, ["NOT MEASURED: node2"]), finished
    assert "(no result on eth1 " in finished.out


def test_a_pulled_cable_is_named_although_mpi_would_wait_for_it(two_rails):
    two_rails.ip("switch", "link set node3-1 down")
    finished = ours(two_rails, 3, "links --timeout 20")
    assert (
        finished.code == 1
        and "eth1 is down, or has no address of its own, on node3" in finished.out
    )


def test_a_miscabled_host(cluster, tmp_path):
    """No pair is slow. Only the load shows that node3 is in the second rack."""
    (tmp_path / "topology.conf").write_text(TOPOLOGY)
    with cluster.rack(cluster.hosts[2:], "1gbit"):
        finished = ours(cluster, 6, f"links --size 4M --topology {tmp_path}/topology.conf")
    assert verdict_lines(finished.ok()) == ["MISCABLED: node3"], finished


def test_a_flap_in_the_burn_in(cluster, tmp_path):
    def flap_twice():
        wait_until(lambda: read_rows(tmp_path / "burn-in.csv"), 120)
        for seconds in (2.5, 0.2):
            cluster.flap("node2", "eth0", seconds)

    flapping = threading.Thread(target=flap_twice)
    flapping.start()
    finished = ours(cluster, 3, f"accept --out {tmp_path} --duration 8s")
    flapping.join()
    assert verdict_lines(finished) == ["FLAPPING: node2 eth0", "DRAIN: node2", "FAIL"], finished
    assert re.search(r"changed state \d times in the burn-in, at \d\d:\d\d:\d\d UTC", finished.out)
    page = (tmp_path / "report.html").read_text()
    assert '<tr class="fail"><td>Port counters' in page and "The burn-in, round by round" in page


def test_a_port_that_loses_2_percent(two_rails, tmp_path):
    with two_rails.lossy_port("node3", "eth1", 0.02):
        finished = ours(two_rails, 3, f"accept --out {tmp_path}")
    assert verdict_lines(finished) == ["LOSSY: node3 eth1", "DRAIN: node3", "FAIL"], finished
    assert re.search(r"\(from node3, [1-4]\.\d% .* by \d\d:\d\d:\d\d UTC\)", finished.out)


def test_another_jobs_traffic_drains_nobody(cluster, tmp_path):
    with cluster.other_job("node3", "node6"):
        finished = ours(cluster, 3, f"accept --out {tmp_path}")
    named = [line for line in verdict_lines(finished) if not line.startswith("UNKNOWN: not judged")]
    assert named == ["BUSY: node3", "UNKNOWN"], finished
    assert '"found_faults": true' in (tmp_path / "sweep.csv.meta.jsonl").read_text()


def test_a_host_that_corrupts_sums(cluster, tmp_path):
    backend = "tests.support.backends:CorruptsOnNode3"
    finished = ours(cluster, 4, f"accept --out {tmp_path} --backend {backend}")
    assert verdict_lines(finished) == ["WRONG: node3", "DRAIN: node3", "FAIL"], finished
