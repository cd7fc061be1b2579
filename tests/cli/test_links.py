import re
from itertools import combinations

import pytest

from allreduce_bench.commands.links import Links
from allreduce_bench.measure.links.rounds import all_pairs_in_rounds, disjoint_rounds
from tests.support.running import bench, in_process, read_rows, run
from tests.support.threads import job_on_threads


def accused(finished):
    return [line.split(" (")[0] for line in finished.out.splitlines() if line.startswith("SLOW")]


def links(cluster, flags="", size="4M"):
    return bench(f"links --size {size} {cluster.flags(1, 1, 1, 1)} {flags}", cluster.on())


@pytest.mark.slow
@pytest.mark.alone
def test_a_healthy_cluster_names_nobody_and_shows_its_true_rate(cluster, tmp_path):
    finished = links(cluster, f"--plot {tmp_path}/map.png").ok()
    assert accused(finished) == []
    assert len({(row["src"], row["dst"]) for row in finished.rows}) == 12
    assert all(0.125 * 2 / 3 < float(rate) < 0.125 * 16 / 15 for rate in finished.column("gb_s"))
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.alone
def test_a_throttled_host_and_a_throttled_link_are_named(cluster):
    with cluster.slow_host("node3", "400mbit"), cluster.slow_link("node2", "node4", "400mbit"):
        finished = links(cluster, size="2M")
    assert (finished.code, accused(finished)) == (1, ["SLOW NODE: node3", "SLOW LINK: node2 node4"])
    assert "again" in finished.out


@pytest.mark.slow
@pytest.mark.alone
def test_an_oversubscribed_uplink_is_a_warning_with_its_ratio(cluster):
    with cluster.rack(cluster.hosts[3:], "1gbit"):
        finished = bench(f"links --size 4M {cluster.flags(*[1] * 6)}", cluster.on()).ok()
    assert accused(finished) == []
    assert 2.5 < float(re.search(r"^OVERSUBSCRIBED: (\S+) to 1", finished.out, re.M)[1]) < 3.6


@pytest.mark.slow
@pytest.mark.alone
def test_a_backends_own_path_between_two_hosts(cluster, tmp_path):
    path = tmp_path / "links.csv"
    flags = f"--backend cpu --link-rate 2gbit --label night --size 4M {cluster.flags(2, 1)}"
    finished = run(f"{cluster.on()} python -m allreduce_bench links {flags} --csv {path}")
    assert (finished.code, accused(finished)[0][:15]) == (1, "SLOW EVERYWHERE")
    assert accused(in_process("links", "--from", path, "--link-rate", "1gbit").ok()) == []
    assert {(row["backend"], row["label"]) for row in read_rows(path)} == {("cpu", "night")}
    assert all(row["timestamp"] for row in read_rows(path))


def test_a_pair_whose_result_is_wrong_has_no_rate():
    flags = "--size 1K --backend tests.support.backends:OneWrongElement"
    finished = job_on_threads(Links, flags, "abc")
    assert finished.code == 1 and set(finished.column("gb_s")) == {""}
    assert "between a and b is wrong" in finished.out


def test_a_problem_on_one_host_names_the_ranks():
    flags = "--size 1K --backend tests.support.backends:OneWrongElement"
    assert "between a:1 and a:2 is wrong" in job_on_threads(Links, flags, "aaa").out


@pytest.mark.slow
@pytest.mark.alone
def test_on_one_host_the_ranks_are_the_members():
    finished = bench("links --size 64K").ok()
    assert [name.rpartition(":")[2] for name in finished.column("src")] == ["0", "1"]


@pytest.mark.parametrize("members", [2, 3, 4, 5, 8, 17, 1000])
def test_every_pair_meets_once_in_at_most_n_rounds(members):
    rounds = list(all_pairs_in_rounds(members))
    assert len(rounds) <= members
    assert all(len({m for pair in pairs for m in pair}) == 2 * len(pairs) for pairs in rounds)
    met = sorted((min(pair), max(pair)) for pairs in rounds for pair in pairs)
    assert met == list(combinations(range(members), 2))


def test_suspects_are_measured_in_disjoint_rounds():
    assert disjoint_rounds([(0, 1), (0, 2), (2, 3), (1, 3)]) == [[(0, 1), (2, 3)], [(0, 2), (1, 3)]]
