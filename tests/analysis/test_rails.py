"""Rails, switches and samples, on a simulated fabric that the real survey measures."""

import json
import random
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from allreduce_bench.analysis.links.runs import link_rows
from allreduce_bench.analysis.links.switches import switch_tree
from allreduce_bench.analysis.links.table import LinkTable, Reading
from allreduce_bench.analysis.links.verdict import LinkStandard, LinkVerdict
from allreduce_bench.measure.links.rounds import sampled_rounds
from allreduce_bench.results.findings import hosts_to_drain
from tests.support.fabric import Fabric, accusations, simulate
from tests.support.results import dated, save
from tests.support.running import in_process


def kinds(findings, kind):
    return [found for found in findings if found.kind == kind]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hosts", "trials"), [((8, 32), 40), ((33, 300), 40), ((1024, 1024), 4), ((4096, 4096), 1)]
)
def test_simulated_fabrics(hosts, trials):
    accused, exact, rounds = simulate(hosts, trials, seed=hosts[0])
    assert (accused, exact) == (0, trials) and (hosts[0] != 1024 or rounds <= 30)


@pytest.mark.parametrize("hosts", [2, 3, 33, 100, 1024])
def test_a_sample_connects_all_hosts_and_loads_no_uplink(hosts):
    fabric = Fabric(hosts, 16)
    root = switch_tree(fabric.topology, fabric.names)
    rounds, group = list(sampled_rounds(root, random.Random(1))), list(range(hosts))
    assert len(rounds) == np.ceil(np.log2(hosts))
    for pairs in rounds:
        leaving = [fabric.leaf[[a, b]] for a, b in pairs if fabric.leaf[a] != fabric.leaf[b]]
        assert np.bincount(np.ravel(leaving).astype(int), minlength=1).max() <= 3
        for a, b in pairs:
            group = [group[a] if own == group[b] else own for own in group]
    assert len(set(group)) == 1
    assert hosts < 4 or rounds != list(sampled_rounds(root, random.Random(2)))


def test_a_sample_says_what_it_could_miss_and_all_pairs_find_it():
    fabric = Fabric(40, 8, rails=1)
    sampled = {*map(tuple, fabric.survey().tables[0].ends.tolist())}
    a, b = next(pair for pair in combinations(range(40), 2) if pair not in sampled)
    fabric.slow_pairs.add((a, b))
    (note,) = [found for found in fabric.findings() if found.check == "pairs"]
    assert f"{len(sampled)} of the 780 pairs" in str(note) and "--pairs all" in str(note)
    assert accusations(fabric.findings(is_sampled=False)) == [f"SLOW LINK: h{a} h{b}"]


@pytest.mark.parametrize("has_topology", [True, False])
def test_a_healthy_host_among_slow_ones_is_cleared(has_topology):
    fabric, slow = Fabric(64, 8, rails=1), [0, 1, 2, 4, 5, 6, 7, 8, 9, 40][3 * has_topology :]
    fabric.sending[0, slow] /= 3
    found = fabric.findings(**({} if has_topology else {"topology": {}}))
    assert hosts_to_drain(found) == sorted(f"h{host}" for host in slow)


def test_hosts_listed_in_no_order_on_an_oversubscribed_fabric_are_not_accused():
    fabric = Fabric(96, 16, rails=1, oversubscription=4)
    fabric.leaf = fabric.random.permutation(fabric.leaf)
    found = fabric.findings(topology={})
    assert not accusations(found) and kinds(found, "OVERSUBSCRIBED")


def test_an_uplink_that_has_lost_cables_shows_only_under_load():
    fabric = Fabric(64, 16, rails=2, oversubscription=2)
    (ratio,) = kinds(fabric.findings(), "OVERSUBSCRIBED")
    assert 1.9 < ratio.value < 2.4 and "s[0-3]" in ratio.message
    fabric.uplink[1, 2] /= 2
    (found,) = [one for one in fabric.findings() if one.fails]
    assert found.message.startswith("SLOW BETWEEN: h[32-47] h[0-31,48-63] (the uplink of switch s2")
    assert ", ib1, " in found.message and not found.drains


def test_a_small_switch_is_not_blamed_for_carrying_less():
    fabric = Fabric(52, 16, rails=1, oversubscription=2)
    fabric.uplink[0, 3] = 100
    assert not accusations(fabric.findings())


@pytest.mark.parametrize("hosts", [24, 48])
@pytest.mark.parametrize("is_cut", [True, False])
def test_two_hosts_with_swapped_cables(hosts, is_cut):
    fabric = Fabric(hosts, 8, rails=1, oversubscription=1 if is_cut else 4)
    fabric.leaf[[3, 12]] = 1, 0
    fabric.through_uplink[0, 1] = 20 if is_cut else np.inf
    found = fabric.findings()
    assert sorted(one.hosts for one in kinds(found, "MISCABLED")) == [("h12",), ("h3",)]
    assert not hosts_to_drain(found) and len(accusations(found)) == is_cut
    assert not is_cut or "the uplink of switch s1" in str(kinds(found, "SLOW BETWEEN")[0])


@pytest.mark.parametrize("hosts", [4, 40])
def test_one_lossy_port_is_named_but_loss_everywhere_accuses_nobody(hosts):
    fabric = Fabric(hosts, hosts, rails=2)
    fabric.loss[1, 2] = 0.02
    assert accusations(fabric.findings()) == ["LOSSY: h2 ib1"]
    fabric.loss[:] = 0.02
    assert not accusations(fabric.findings())


def test_loss_on_half_of_the_ports_is_named_and_on_nearly_all_is_a_warning():
    fabric = Fabric(16, 4, rails=1)
    fabric.loss[0, ::2] = 0.05
    assert len(kinds(fabric.findings(), "LOSSY")) == 8
    fabric.loss[0, 2:] = 0.05
    assert any("nearly all pairs on ib0 retransmit" in str(one) for one in fabric.findings())


def test_a_faulty_switch_drains_none_of_its_hosts():
    lossy, slow = Fabric(64, 16, rails=2), Fabric(64, 16, rails=2)
    lossy.loss[1, 16:32] = 0.02
    slow.through_leaf[1, 1], slow.leaf[17] = 20, 2  # One of its hosts is cabled elsewhere.
    for fabric in (lossy, slow):
        (found,) = [one for one in fabric.findings() if one.fails]
        assert "switch s1" in found.message and not found.drains


def test_most_hosts_are_not_drained_for_two_faster_ones():
    fabric = Fabric(64, 16)
    fabric.sending[:, 2:] = 25
    found = fabric.findings()
    assert accusations(found) and not hosts_to_drain(found)


def test_one_rails_uplinks_are_compared_with_the_other_rails():
    fabric = Fabric(64, 16, rails=4)
    fabric.uplink[2] = 100
    found = kinds(fabric.findings(), "SLOW BETWEEN")
    assert len(found) == 4 and all(", ib2, " in one.message for one in found)


def test_a_switch_of_two_hosts_does_not_hide_its_neighbours_uplink():
    fabric = Fabric(34, 16, rails=3)
    fabric.uplink[2, 1] = 100
    assert any("switch s1 under load" in str(one) for one in fabric.findings())


def with_management(slow_port=None):
    """The tables of two fast rails, and of a third at a hundredth of their rate."""
    fabric = Fabric(4, 4, rails=3)
    fabric.sending[2] /= 100
    if slow_port:
        fabric.sending[slow_port] /= 5
    return [replace(table, is_of_gpus=False) for table in fabric.survey().tables]


@pytest.mark.parametrize(
    ("slow_port", "standard", "lines", "drained"),
    [
        (None, {}, [], []),
        (None, {"link_gb_s": 50}, [], []),
        (None, {"link_gb_s": 50, "rails": ["ib0", "ib2"]}, ["SLOW EVERYWHERE: on ib2"], []),
        ((1, 3), {}, ["SLOW PORT: h3 ib1"], ["h3"]),
        ((2, 3), {"link_gb_s": 50}, ["SLOW PORT: h3 ib2"], []),
        ((slice(None), 3), {}, ["SLOW NODE: h3"], ["h3"]),
    ],
)
def test_each_rail_has_its_own_standard(slow_port, standard, lines, drained):
    found = LinkVerdict(with_management(slow_port), LinkStandard(**standard)).findings()
    assert [line.split(",")[0] for line in accusations(found)] == lines
    assert hosts_to_drain(found) == drained


def test_a_whole_rail_of_gpus_that_is_slower_than_the_others():
    fabric = Fabric(4, 4)
    fabric.sending[5] /= 2
    (line,) = accusations(fabric.findings())
    assert line.startswith("SLOW EVERYWHERE: on ib5, ")


def saved(path, fabric, day=0, **options):
    tables = fabric.survey(seed=f"r{day}", **options).tables
    return save(path, dated(link_rows(tables, f"r{day}", 1 << 28, "nccl"), day))


def test_a_saved_sample_is_judged_as_it_was_and_drawn(tmp_path):
    fabric = Fabric(48, 16, rails=2)
    healthy = in_process("links", "--from", saved(tmp_path / "a.csv", fabric)).ok()
    assert "NOT MEASURED" not in healthy.out and "--pairs all" in healthy.out
    fabric.receiving[1, 7] /= 2
    fabric.through_uplink[0, 2] = 20
    path = saved(tmp_path / "b.csv", fabric)
    metadata = {"run_id": "r0", "topology": fabric.topology}
    (tmp_path / "b.csv.meta.jsonl").write_text(json.dumps(metadata) + "\n")
    out = in_process("links", "--from", path).out
    assert "SLOW PORT: h7 ib1 (" in out and "to h7" in out and "the uplink of switch s2, ib0" in out
    in_process("report", path, "-o", tmp_path / "r.html").ok()
    page = (tmp_path / "r.html").read_text()
    assert "Port h7 ib1 is slow" in page and "Port by port" in page and "NOT MEASURED" not in page


@pytest.mark.parametrize("share", [0.3, 0.5, 0.99])
def test_a_sample_that_is_cut_short_is_no_pass(tmp_path, share):
    path = saved(tmp_path / "a.csv", Fabric(48, 16, rails=2))
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[: int(share * len(lines))]))
    finished = in_process("links", "--from", path)
    assert finished.code == 1 and "NOT MEASURED" in finished.out and "SLOW" not in finished.out


@pytest.mark.parametrize("was_sampled", [True, False])
def test_samples_of_other_pairs_compare_by_port(tmp_path, was_sampled):
    fabric = Fabric(40, 8, rails=2)
    old = saved(tmp_path / "old.csv", fabric, is_sampled=was_sampled)
    in_process("compare", old, saved(tmp_path / "same.csv", fabric, 1)).ok()
    fabric.sending[1, 9] /= 2
    finished = in_process("compare", old, saved(tmp_path / "new.csv", fabric, 2))
    assert finished.code == 1 and "SLOW PORT: h9 ib1" in finished.out
    fabric.rails = 1
    fewer = in_process("compare", old, saved(tmp_path / "fewer.csv", fabric, 3))
    assert fewer.code == 1 and "on ib1" in fewer.out


def test_a_saved_run_is_judged_by_its_own_rate_unless_another_is_given(tmp_path):
    path = saved(tmp_path / "a.csv", Fabric(4, 4, rails=1))
    metadata = {"run_id": "r0", **LinkStandard(link_gb_s=100).as_saved()}
    (tmp_path / "a.csv.meta.jsonl").write_text(json.dumps(metadata) + "\n")
    assert "SLOW EVERYWHERE" in in_process("links", "--from", path).out
    in_process("links", "--from", path, "--link-rate", "400gbit").ok()


def test_a_later_run_of_other_rails_does_not_clear_a_slow_port(tmp_path):
    fabric, path = Fabric(4, 4, rails=2), tmp_path / "a.csv"
    fabric.sending[1, 2] /= 2
    saved(path, fabric)
    fabric.rails = 1
    finished = in_process("links", "--from", saved(path, fabric, 1))
    assert finished.code == 1 and "STILL SLOW: h2" in finished.out
    in_process("links", "--from", saved(path, Fabric(4, 4, rails=2), 2)).ok()
    assert "some of these: ib0, ib1" in in_process("links", "--from", path, "--rails", "x").error()


def judge_pair(link_gb_s, *rails, speeds=()):
    """Judges hosts a and b. Each rail is the rate from a to b, and that from b to a."""
    tables = [
        LinkTable(["a", "b"], f"eth{n}").with_readings(
            [Reading(0, 1, 10, there), Reading(1, 0, 10, back)], keeps_best=True
        )
        for n, (there, back) in enumerate(rails)
    ]
    for table, speed in zip(tables, speeds, strict=False):
        table.speeds_gb_s = dict.fromkeys("ab", speed)
    return LinkVerdict(tables, LinkStandard(link_gb_s=link_gb_s)).findings()


@pytest.mark.parametrize("link_gb_s", [None, 25])
@pytest.mark.parametrize("rails", [[(24, 24), (24, 10)], [(24, 24), (24, 15)], [(24, 10)]])
def test_a_port_of_two_hosts_that_is_slow_one_way_fails(link_gb_s, rails):
    (found,) = judge_pair(link_gb_s, *rails)
    assert (found.status, found.kind, found.drains) == ("fail", "SLOW LINK", False)
    assert f"eth{len(rails) - 1}, to a, " in found.message


@pytest.mark.parametrize(
    ("rails", "speeds", "statuses"),
    [
        ([(24, 24), (24, 22)], (), ["pass"]),
        ([(24, 24), (3, 3)], (25, 3.125), ["pass"]),
        ([(24, 24), (3, 3)], (), ["unknown"]),
        ([(24, 24), (3, 3)], (25, 25), ["fail"]),
    ],
    ids=["healthy", "management", "either", "slow both ways"],
)
def test_a_slower_rail_of_two_hosts_passes_only_if_its_ports_are_slower(rails, speeds, statuses):
    assert [found.status for found in judge_pair(25, *rails, speeds=speeds)] == statuses


@pytest.mark.parametrize(("slowdown", "statuses"), [(5, ["warn", "pass"]), (2, ["unknown"])])
def test_a_slower_rail_of_unknown_speed_passes_only_if_it_is_far_slower(slowdown, statuses):
    fabric = Fabric(8, 8, rails=2)
    fabric.sending[1] /= slowdown
    tables = [replace(table, is_of_gpus=False) for table in fabric.survey().tables]
    found = LinkVerdict(tables, LinkStandard()).findings()
    assert [one.status for one in found] == statuses
    assert (found[0].subject, found[0].fails) == ("ib1", slowdown == 2)


def test_rails_that_the_user_names_are_compared_with_each_other():
    fabric = Fabric(4, 4, rails=2)
    fabric.sending[1] /= 4
    tables = [replace(table, is_of_gpus=False) for table in fabric.survey().tables]
    (found,) = LinkVerdict(tables, LinkStandard(rails=["ib0", "ib1"])).findings()
    assert found.fails and found.message.startswith("SLOW EVERYWHERE: on ib1")


def test_it_is_no_pass_if_all_hosts_but_one_send_slowly():
    fabric = Fabric(3, 3, rails=1)
    fabric.sending[0, 1:] /= 3
    found = fabric.findings()
    assert any(one.fails for one in found) and not hosts_to_drain(found)
