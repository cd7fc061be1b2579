from dataclasses import replace

import numpy as np
import pytest
from ClusterShell.NodeSet import NodeSet

from allreduce_bench.analysis.links.load import slowdown_finding
from allreduce_bench.errors import BadInput
from allreduce_bench.units import parse_link_rate
from tests.support.fabric import Matrix, accusations, named
from tests.support.results import link_rows, save
from tests.support.running import in_process


def matrix(hosts, random=None):
    random = random or np.random.default_rng(0)
    rates, latencies = (random.normal(mean, mean / 20, (hosts, hosts)) for mean in (10, 5))
    return Matrix([f"h{index}" for index in range(hosts)], rates, latencies)


def accused(found, **standard):
    return accusations(found.findings(**standard))


def plant(found, random):
    """Adds a fault of 2 times or more, and returns the lines that name it exactly."""
    hosts, factor = len(found.names), random.choice([2, random.uniform(2, 10)])
    order, kind = random.permutation(hosts), random.choice(["node", "nodes", "link", "cut"])
    slow = np.zeros((hosts, hosts), bool)
    if kind == "link":
        a, b = order[:2]
        slow[a, b], lines = True, [f"SLOW LINK: h{min(a, b)} h{max(a, b)}"]
    elif kind == "cut":
        sides = sorted(np.split(order, [random.integers(2, hosts - 1)]), key=min)
        slow[np.ix_(*sides)], lines = True, [f"SLOW BETWEEN: {' '.join(map(named, sides))}"]
    else:
        nodes = sorted(order[: 1 if kind == "node" else random.integers(2, hosts - 1)])
        slow[nodes], lines = True, [f"SLOW NODE: h{node}" for node in nodes]
    found.gb_s[slow | slow.T if random.random() < 0.5 else slow] /= factor
    return lines


@pytest.mark.slow
@pytest.mark.parametrize(
    ("least", "most", "trials"), [(4, 8, 1000), (9, 100, 400), (101, 1000, 25), (1000, 1000, 4)]
)
def test_simulated_clusters(least, most, trials):
    random, false_alarms, exact = np.random.default_rng(least), 0, 0
    for _ in range(trials):
        found = matrix(random.integers(least, most + 1), random)
        false_alarms += bool(accused(found))
        exact += plant(found, random) == accused(found)
    assert false_alarms <= 0.01 * trials and exact >= 0.99 * trials


@pytest.mark.parametrize("hosts", [3, 4, 6, 17])
def test_a_node_and_a_link_are_told_apart(hosts):
    assert accused(matrix(hosts)) == []
    node, link, late = matrix(hosts), matrix(hosts), matrix(hosts)
    node.gb_s[:, 1] /= 2  # slow to receive only
    link.gb_s[2, 0] /= 2
    late.latency_us[1, :] *= 50
    assert accused(node) == accused(late) == ["SLOW NODE: h1"]
    assert accused(link) == ["SLOW LINK: h0 h2"]


@pytest.mark.parametrize("slow", [8, 9, 14])
def test_most_of_the_hosts_slow(slow):
    found = matrix(16)
    found.gb_s[:slow] /= 2
    assert accused(found) == [f"SLOW NODE: h{host}" for host in range(slow)]


@pytest.mark.parametrize(
    ("hosts", "cuts", "line"),
    [
        (6, [(0, 3, 3, 6)], "h[0-2] h[3-5]"),
        (9, [(0, 3, 3, 9), (3, 6, 6, 9)], "h[0-2] h[3-5] h[6-8]"),
        (12, [(0, 3, 3, 6)], "h[0-2] h[3-5]"),  # both racks are fine with the rest
    ],
)
def test_slow_uplinks(hosts, cuts, line):
    found = matrix(hosts)
    for a, b, c, d in cuts:
        found.gb_s[a:b, c:d] /= 5
    assert accused(found) == [f"SLOW BETWEEN: {line}"]
    assert not any(finding.drains for finding in found.findings())


def test_several_faults_at_once():
    found = matrix(14)
    found.gb_s[[3, 7], :] /= 3
    found.gb_s[4, 5] /= 3
    found.gb_s[:10, 10:] /= 3
    found.gb_s[1, :] = found.gb_s[:, 1] = np.nan
    assert accused(found) == [
        *("SLOW NODE: h3", "SLOW NODE: h7", "SLOW BETWEEN: h[0,2,4-6,8-9] h[10-13]"),
        *("SLOW LINK: h4 h5", "NOT MEASURED: h1"),
    ]


def test_a_link_rate_judges_two_hosts_and_a_fabric_that_is_slow_everywhere():
    assert accused(matrix(2)) == [
        "There is only one pair, so its rate has nothing to be compared with. Give --link-rate"
    ]
    assert accused(matrix(2), link_gb_s=10) == accused(matrix(6), link_gb_s=10) == []
    for hosts in (2, 6):
        (found,) = matrix(hosts).findings(link_gb_s=20)
        assert found.message.startswith("SLOW EVERYWHERE") and found.fails and not found.drains


def test_a_slowdown_under_load_warns_only_beyond_the_tolerance():
    assert slowdown_finding(1.4, "when a sends", 0.3).status == "pass"
    found = slowdown_finding(1.5, "when a sends", 0.3)
    assert (found.status, found.message) == ("warn", "OVERSUBSCRIBED: 1.5 to 1, when a sends")


@pytest.mark.parametrize("text", ["100gbit", "100 Gb/s", "100Gbps", "12.5GB/s", "100000Mbit/s"])
def test_a_link_rate(text):
    assert parse_link_rate(text) == pytest.approx(12.5)


@pytest.mark.parametrize("text", ["100", "100G", "100GB", "0gbit", "-1gbit", "fast"])
def test_a_link_rate_must_tell_bits_from_bytes(text):
    with pytest.raises(BadInput, match="bits from bytes"):
        parse_link_rate(text)


def test_saved_rows_are_judged_again(tmp_path):
    path = save(tmp_path / "l.csv", link_rows("abcd", lambda a, b: 6.0 if "c" in (a, b) else 10.0))
    finished = in_process("links", "--from", path)
    assert finished.code == 1
    rates = "6.000 GB/s = 48.00 Gbit/s, against the healthy 10.00 GB/s = 80.00 Gbit/s"
    assert f"SLOW NODE: c (3 of 3 pairs slow: both ways, {rates})" in finished.out
    assert "No slow" in in_process("links", "--from", path, "--tolerance", 50).ok().out


@pytest.mark.parametrize(
    ("rate", "lines"),
    [
        (lambda a, b: None, ["a", "b", "c", "d"]),
        (lambda a, b: 0.0 if "c" in (a, b) else 10.0, ["c"]),
        (lambda a, b: None if (a, b) == ("d", "a") else 10.0, ["a d"]),
    ],
)
def test_what_has_no_result_is_no_pass(tmp_path, rate, lines):
    finished = in_process("links", "--from", save(tmp_path / "l.csv", link_rows("abcd", rate)))
    found = [
        line.split(" (")[0] for line in finished.out.splitlines() if line[:4] in ("NOT ", "SLOW")
    ]
    assert (finished.code, found) == (1, [f"NOT MEASURED: {hosts}" for hosts in lines])


PAIRS = "test,G,nodes,avg_bus_bw_GBs\n" + "\n".join(
    f'sendrecv_perf,1,"n[{a},{b}]",13.9' for a in range(1, 5) for b in range(a + 1, 6)
)
RELEASED = "schema,run_id,src,dst,gb_s\n" + "\n".join(
    f"links/1,r1,{a},{b},13.9" for a in "abcd" for b in "abcd" if a != b
)


def judged(tmp_path, text):
    path = tmp_path / "given.csv"
    path.write_text(text)
    if not text.startswith("schema"):
        in_process("import", path, "--csv", path := tmp_path / f"{len(text)}.csv").ok()
    return in_process("links", "--from", path)


@pytest.mark.parametrize("text", [PAIRS, RELEASED])
def test_a_last_cell_cut_short_accuses_nobody(tmp_path, text):
    judged(tmp_path, text).ok()
    finished = judged(tmp_path, text[:-3])
    assert finished.code == 1 and "NOT MEASURED" in finished.out and "SLOW" not in finished.out


def test_an_imported_host_whose_every_test_failed(tmp_path):
    finished = judged(tmp_path, PAIRS.replace('5]",13.9', '5]",') + "\n")
    assert finished.code == 1 and "NOT MEASURED: n5 (" in finished.out


def test_a_pair_listed_twice_and_a_failed_test_with_only_its_file_name(tmp_path):
    first, *rest = PAIRS.splitlines()
    lines = [
        f"{first},file",
        'sendrecv_perf,1,"n[1,2]",3',
        *rest,
        "sendrecv_perf,1,,,N2_G1_n1_n6.log",
    ]
    out = judged(tmp_path, "\n".join(lines) + "\n").out
    assert "SLOW LINK: n1 n2" in out and "NOT MEASURED: n6" in out


def test_a_range_of_nodes_in_a_table_of_pairs_is_not_expanded(tmp_path, monkeypatch):
    monkeypatch.setattr("allreduce_bench.importers.pairwise.NodeSet", None)
    (tmp_path / "t.csv").write_text(PAIRS.replace("n[1,2]", "n[1-999999999]"))
    finished = in_process("import", tmp_path / "t.csv", "--csv", tmp_path / "l.csv")
    assert "line 2 needs two nodes" in finished.error()


def test_one_quick_pair_does_not_make_the_rest_late():
    found = matrix(8)
    found.latency_us[0, 1] = found.latency_us[1, 0] = 0.3
    assert accused(found) == []


def test_compare_reads_links(tmp_path):
    def against_old(name, rows):
        for row in rows:
            row.run_id = name
        return in_process("compare", old, save(tmp_path / f"{name}.csv", rows))

    old = save(tmp_path / "old.csv", link_rows("abcd", lambda a, b: 4.0 if "a" in (a, b) else 10.0))
    assert "No link has lost 30%" in against_old("same", link_rows("dcba")).ok().out
    for name, rows, line in (
        ("node", link_rows("abcd", lambda a, b: 2.0 if "c" in (a, b) else 10.0), "SLOW NODE: c"),
        ("all", link_rows("abcd", lambda a, b: 1.0), "SLOW EVERYWHERE"),
        ("late", [replace(row, latency_us=500.0) for row in link_rows("abcd")], "500.0 us"),
        ("gone", link_rows("abc"), "messages, to and from d"),
    ):
        finished = against_old(name, rows)
        assert finished.code == 1 and line in finished.out


def test_a_real_cluster(real_logs, tmp_path):
    table, path = real_logs / "pairwise_17_nodes.csv", tmp_path / "l.csv"
    in_process("import", table, "--csv", path).ok()
    runs = in_process("links", "--from", path).out.split("# Run ")

    def slow_lines(name):
        (run,) = [text for text in runs if text.startswith(name)]
        return [line.split(" (")[0] for line in run.splitlines() if line.startswith("SLOW")]

    assert [line for line in slow_lines("sendrecv-G4") if "NODE" in line] == [
        "SLOW NODE: cnode2-003"
    ]
    (line,) = slow_lines("alltoall-G8")
    assert sorted(len(NodeSet(hosts)) for hosts in line.split()[2:]) == [8, 9]
