import numpy as np
import pytest

from allreduce_bench.analysis.slow_links import LinkMatrix, Verdict
from tests.support.results import link_rows, save
from tests.support.running import in_process


def matrix(hosts):
    found = LinkMatrix.empty([f"h{index}" for index in range(hosts)])
    found.gb_s[:] = np.random.default_rng(0).normal(10, 0.4, (hosts, hosts))
    found.latency_us[:] = 5
    for values in (found.gb_s, found.latency_us):
        np.fill_diagonal(values, np.nan)
    return found


def accused(found):
    return [str(one).split(" (")[0] for one in Verdict(found).findings() if one.status != "pass"]


@pytest.mark.parametrize("hosts", [3, 4, 6, 17, 1000])
def test_a_node_and_a_link_are_told_apart(hosts):
    assert accused(matrix(hosts)) == []
    node, link, late = matrix(hosts), matrix(hosts), matrix(hosts)
    node.gb_s[:, 1] /= 2  # slow to receive only
    link.gb_s[2, 0] /= 2
    late.latency_us[1, :] *= 50
    assert accused(node) == accused(late) == ["SLOW NODE: h1"]
    assert accused(link) == ["SLOW LINK: h0 h2"]


def test_two_nodes_and_a_link_at_once():
    found = matrix(12)
    found.gb_s[[3, 7], :] /= 3
    found.gb_s[4, 5] /= 3
    assert sorted(accused(found)) == ["SLOW LINK: h4 h5", "SLOW NODE: h3", "SLOW NODE: h7"]


def test_saved_rows_are_judged_again(tmp_path):
    path = save(tmp_path / "l.csv", link_rows("abcd", lambda a, b: 6.0 if "c" in (a, b) else 10.0))
    finished = in_process("links", "--from", path)
    assert finished.code == 1
    assert "SLOW NODE: c (3 of 3 pairs slow: 6.000 GB/s against the usual 10.00)" in finished.out
    assert "No slow" in in_process("links", "--from", path, "--tolerance", 50).ok().out


def test_the_slow_node_of_a_real_cluster(real_logs, tmp_path):
    table, path = real_logs / "pairwise_17_nodes.csv", tmp_path / "l.csv"
    in_process("import", table, "--collective", "sendrecv", "--csv", path).ok()
    runs = in_process("links", "--from", path).out.split("# Run ")
    (run,) = [text for text in runs if text.startswith("sendrecv-G4")]
    nodes = [line.split()[2] for line in run.splitlines() if line.startswith("SLOW NODE")]
    assert nodes == ["cnode2-003"]
