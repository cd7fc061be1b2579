"""Finding the rails, and the verdicts from ports' speeds and counters, on made-up hosts."""

import threading
import time
from collections import Counter
from dataclasses import replace

import pytest

from allreduce_bench.accept.hardware import hardware_differences
from allreduce_bench.accept.sweep_rails import SweepRails
from allreduce_bench.accept.wrong_hosts import find_wrong_hosts, narrow_down
from allreduce_bench.analysis.links.disturbances import PortRecord, discount, port_findings
from allreduce_bench.analysis.links.table import Reading
from allreduce_bench.analysis.links.verdict import LinkStandard, LinkVerdict
from allreduce_bench.host import counters, network
from allreduce_bench.host.network import Interface
from allreduce_bench.measure import busy, watch
from allreduce_bench.measure.links import rail_meter, survey
from allreduce_bench.measure.links.meters import LinkMeter
from allreduce_bench.measure.links.rails import Rail, network_rail, tcp_networks
from allreduce_bench.results.findings import Finding, Strictness, hosts_to_drain
from tests.support.fabric import Fabric, accusations
from tests.support.gpu_hosts import write_files
from tests.support.results import collective_row
from tests.support.threads import facts_on, on_threads

RDMA = {f"mlx5_{n}:1": Interface(400_000, None) for n in range(4)}


@pytest.mark.parametrize(
    ("addresses", "rails"),
    [
        (lambda n: {"a": f"10.0.0.{n}/24", "b": f"10.0.1.{n}/24"}, {"a": "aaa", "b": "bbb"}),
        # One host's kernel has named its ports the other way round.
        (
            lambda n: dict(
                zip("ab" if n else "ba", [f"10.0.0.{n}/24", f"10.0.1.{n}/24"], strict=True)
            ),
            {"a": "baa", "b": "abb"},
        ),
        (lambda n: {"a": f"10.{n}.0.1/31", "b": f"10.{n}.1.1/31"}, {"a": "aaa", "b": "bbb"}),
        (lambda n: {"a": f"10.0.0.{n}/24", "b": f"10.0.0.1{n}/24"}, {"a": "aaa", "b": "bbb"}),
        (lambda n: {"a": f"10.0.0.{n}/24", "usb0": "169.254.0.2/24"}, {"a": "aaa"}),
        (lambda n: {"a": f"10.0.0.{n}/24"} | ({} if n else {"b": "10.9.0.1/24"}), {"a": "aaa"}),
    ],
)
def test_the_networks_that_hosts_share(addresses, rails):
    found = tcp_networks([replace(facts_on("h"), addresses=addresses(n)) for n in range(3)])
    assert {name: "".join(own[h] for h in sorted(own)) for name, own in found.items()} == rails


@pytest.mark.parametrize(
    ("last_numbers", "is_required", "members", "absent"),
    [
        ([1, 2, None, None], False, 4, {2, 3}),
        ([1, 2, 3, 3], False, 4, {2, 3}),
        ([1, 2, None, None, None], False, 2, set()),
        ([1, 2, None, None, None], True, 5, {2, 3, 4}),
    ],
)
def test_hosts_without_an_address_of_their_own(last_numbers, is_required, members, absent):
    up = replace(facts_on("h"), interfaces={"b": Interface(None, 1500)})
    hosts = [replace(up, addresses={"b": f"10.0.1.{n}/24"} if n else {}) for n in last_numbers]
    whole = Rail("", [*"abcde"], [*range(5)])
    rail = network_rail("b", tcp_networks(hosts)["b"], hosts, whole, is_required)
    assert (len(rail.members), rail.absent) == (members, absent)


def gpu_survey(monkeypatch, port_of, slow=(), has_rdma=True, rails=()):
    """Survey three hosts of four GPUs, whose library sends through `port_of(host, gpu)`."""
    sent, local, most_at_once = {host: Counter() for host in "abc"}, threading.local(), [0]

    class Library(LinkMeter):
        def measure(self, round_, port):
            world, pair = self._world, self._own_pair(round_.pairs)
            most_at_once[0] = max(most_at_once[0], len(round_.pairs))
            world.barrier()
            if pair:
                sent[local.host][port_of(local.host, world.local_rank)] += 4 * self._size_bytes
            world.barrier()
            if not pair or world.rank != pair[0]:
                return []
            ends = {(world.hosts[rank], port_of(world.hosts[rank], rank % 4)) for rank in pair}
            gb_s = 20 if ends & set(slow) else 48
            return [Reading(*pair, 9, gb_s), Reading(*pair[::-1], 9, gb_s)]

    monkeypatch.setattr(survey, "BackendMeter", lambda world, size, _: Library(world, size))
    monkeypatch.setattr(survey, "require_backend", lambda *_: None)
    monkeypatch.setattr(rail_meter, "sent_bytes", lambda: {p: sent[local.host][p] for p in RDMA})

    def work(world):
        local.host = world.hosts[world.rank]
        standard = LinkStandard(rails=rails, expects_port_speeds=True)
        own = survey.LinkSurvey(world, survey.SurveyOptions(standard, "nccl", 1024))
        return own.measure(lambda line: None, "r1", Strictness.STRICT), own.fabric

    ports = RDMA if has_rdma else {}
    facts = [replace(facts_on(h), rdma_ports=ports, interfaces={}) for h in "abc" for _ in range(4)]
    findings, fabric = on_threads(facts, work)[0]
    return findings, [table.rail for table in fabric.tables], most_at_once[0]


def own_port(host, gpu):
    return f"mlx5_{gpu}:1"


def test_each_gpus_port_is_a_rail_and_all_are_measured_at_once(monkeypatch):
    findings, rails, at_once = gpu_survey(monkeypatch, own_port)
    assert (accusations(findings), rails, at_once) == ([], [*RDMA], 4)
    findings, *_ = gpu_survey(monkeypatch, own_port, [("b", "mlx5_2:1")])
    assert accusations(findings) == ["SLOW PORT: b mlx5_2:1"] and hosts_to_drain(findings) == ["b"]
    assert gpu_survey(monkeypatch, own_port, rails=["mlx5_3"])[1] == ["mlx5_3:1"]


def test_gpus_that_share_a_port_do_not_slow_each_other(monkeypatch):
    assert gpu_survey(monkeypatch, lambda host, gpu: own_port(host, gpu // 2))[1:] == (
        [*RDMA][:2],
        2,
    )
    _, rails, at_once = gpu_survey(monkeypatch, lambda h, gpu: own_port(h, gpu or int(h == "b")))
    assert (rails, at_once) == ([*RDMA], 1)


def test_a_slow_port_has_its_own_hosts_name_for_it(monkeypatch):
    def reversed_on_b(host, gpu):
        return own_port(host, 3 - gpu if host == "b" else gpu)

    findings, *_ = gpu_survey(monkeypatch, reversed_on_b, [("b", "mlx5_0:1")])
    assert accusations(findings) == ["SLOW PORT: b mlx5_0:1"]


@pytest.mark.parametrize("has_rdma", [True, False])
def test_rdma_ports_that_carried_nothing_are_no_pass(monkeypatch, has_rdma):
    findings, rails, _ = gpu_survey(monkeypatch, lambda *_: "nvlink", has_rdma=has_rdma)
    assert any(found.fails for found in findings) == has_rdma and rails[0] == "gpu0"


def test_gloo_between_hosts_with_rdma_ports_fails_only_a_strict_survey():
    def fails(*arguments):
        return [found.fails for found in survey.bypassed_rdma_findings(*arguments)]

    assert fails("torch-gloo", 2, True, Strictness.STRICT) == [True]
    assert fails("torch-gloo", 2, True, Strictness.NORMAL) == [False]
    for arguments in (("mpi", 2, True), ("torch-gloo", 1, True), ("torch-gloo", 2, False)):
        assert fails(*arguments, Strictness.STRICT) == []


@pytest.mark.parametrize(("busbw", "status"), [(377, "pass"), (34, "fail"), (200, "fail")])
def test_the_sweep_of_four_gpu_hosts_is_held_against_all_eight_rails(busbw, status):
    rails = SweepRails(Fabric(4, 4).survey().verdict(), False)
    row = replace(collective_row(8 << 30), np=32, hosts=4, busbw_gb_s=busbw)
    (found,) = rails.findings([row], {}, host_gb_s=480)
    assert found.status == status


@pytest.mark.parametrize(
    ("sent", "busbw", "statuses"),
    [
        ({"ib0": 9, "ib1": 9}, 60, ["pass"]),
        ({"ib0": 9, "ib1": 9}, 40, ["fail"]),
        ({"ib0": 9}, 40, ["pass"]),
        ({"ib0": 9, "ib2": 9}, 8, ["pass", "warn"]),
    ],
)
def test_over_tcp_the_sweep_is_held_against_the_rails_that_carried_it(sent, busbw, statuses):
    fabric = Fabric(4, 4, rails=3)
    fabric.sending[2] /= 10
    tables = [replace(table, is_of_gpus=False) for table in fabric.survey().tables]
    row = replace(collective_row(1 << 30), np=4, hosts=4, busbw_gb_s=busbw)
    found = SweepRails(LinkVerdict(tables, LinkStandard()), False).findings([row], sent, 999)
    assert [one.status for one in found] == statuses


HALF = Interface(200_000, None)


@pytest.mark.parametrize(
    ("changes", "lines", "drained"),
    [
        ({}, [], []),
        ({"rdma_ports": RDMA | {"mlx5_1:1": HALF}}, ["SLOW PORT: n2 mlx5_1:1"], ["n2"]),
        ({"rdma_ports": dict.fromkeys(RDMA, HALF)}, [], []),  # a host of another kind
        ({"interfaces": {"eno1": Interface(100, 1500)}}, [], []),
        ({"interfaces": {}}, ["SLOW PORT: n2 eno1"], []),
    ],
)
def test_every_ports_negotiated_speed(changes, lines, drained):
    ports = {"rdma_ports": RDMA, "interfaces": {"eno1": Interface(1000, 1500)}}
    hosts = [replace(facts_on(f"n{n}"), addresses={"eno1": ""}, **ports) for n in range(3)]
    found = list(hardware_differences([*hosts[:2], replace(hosts[2], **changes)]))
    assert (accusations(found), hosts_to_drain(found), bool(found)) == (
        lines,
        drained,
        bool(changes),
    )


def records(others=None, **of_n2):
    quiet = PortRecord("", "ib0", 10**7, 0, 0, [], (10**6, 0))._replace(**others or {})
    return [quiet._replace(host=f"n{n}", **of_n2 if n == 2 else {}) for n in range(4)]


@pytest.mark.parametrize(
    ("ports", "lines", "drained"),
    [
        (records(), [], []),
        (records(errors=3), [], []),
        (records(errors=500), ["LOSSY: n2 ib0"], ["n2"]),
        (records(drops=200_000), ["LOSSY: n2 ib0"], ["n2"]),
        (records({"drops": 100_000}, drops=200_000), [], []),
        (records(packets=50, drops=40), [], []),
        (records(flap_times=[1e9, 1e9 + 5], drops=10**6), ["FLAPPING: n2 ib0"], ["n2"]),
        (records({"flap_times": [1e9]}), [f"FLAPPING: n{n} ib0" for n in range(4)], []),
    ],
)
def test_the_ports_counters(ports, lines, drained):
    found = list(port_findings(ports, "the sweep", []))
    assert (accusations(found), hosts_to_drain(found)) == (lines, drained)
    assert all(" UTC" in one.message for one in found)


@pytest.mark.parametrize("fault", [{"flap_times": [1e9]}, {"errors": 500}], ids=["flap", "loss"])
@pytest.mark.parametrize(("port", "drained"), [("mlx5_0:1", ["c"]), ("eth0", [])])
def test_a_management_ports_counters_fail_but_drain_nobody(monkeypatch, fault, port, drained):
    def counted(self):
        host = self._world.hosts[self._world.rank]
        quiet = PortRecord(host, port, 10**7, 0, 0, [], (0, 0))
        return [quiet._replace(**fault) if host == "c" else quiet]

    monkeypatch.setattr(watch, "busy_findings", lambda *_: [])
    monkeypatch.setattr(watch, "_ports_to_watch", lambda _: [])
    monkeypatch.setattr(watch.HostWatch, "_end_stage", counted)
    ports = {"interfaces": {"eth0": Interface(25_000, 1500)}, "rdma_ports": RDMA}
    hosts = [replace(facts_on(host), **ports) for host in "abcd"]
    (found,) = on_threads(hosts, lambda w: watch.HostWatch(w, False, print).review("it", []))[0]
    assert (found.status, found.hosts, hosts_to_drain([found])) == ("fail", ("c",), drained)


def test_work_that_starts_during_a_stage_is_seen_although_no_host_is_slower(monkeypatch):
    load = {}
    monkeypatch.setattr(busy, "_WINDOW_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(busy, "_core_seconds", lambda w: load.get(w.rank, 0) * time.monotonic())
    monkeypatch.setattr(watch, "_ports_to_watch", lambda _: [])

    def two_stages(world):
        watching = watch.HostWatch(world, False, print)
        idle, load[world.rank] = watching.review("the first", []), 40
        return idle, [found.kind for found in watching.review("the second", [])]

    hosts = [replace(facts_on(host), interfaces={}) for host in "ab"]
    assert on_threads(hosts, two_stages)[0] == ([], ["BUSY", "BUSY"])


def test_retransmits_that_could_be_anywhere_only_warn():
    (found,) = port_findings(records(tcp_segments=(10**6, 20_000)), "the sweep", [])
    assert (found.status, found.hosts, found.drains) == ("warn", ("n2",), False)


def test_an_infiniband_ports_counters(tmp_path, monkeypatch):
    files = {"port_xmit_data": 5, "port_rcv_packets": 7, "symbol_error": 2, "link_downed": 3}
    write_files(tmp_path, {f"mlx5_0/ports/1/counters/{name}": n for name, n in files.items()})
    monkeypatch.setattr(network, "_RDMA_DEVICES", tmp_path)
    assert counters.port_counters()["mlx5_0:1"] == (20, 0, 7, 2, 0)
    assert (counters.sent_bytes()["mlx5_0:1"], counters.state_changes("mlx5_0:1")) == (20, 3)


def test_a_busy_host_sets_aside_only_the_speed_faults_that_involve_it():
    def fault(kind, *hosts, check="links"):
        return Finding(check, "fail", "x", kind=kind, hosts=hosts, drains=len(hosts) == 1)

    faults = [fault("SLOW NODE", "a"), fault("SLOW LINK", "a", "c"), fault(None, check="sweep")]
    faults += [fault("SLOW PORT", "b"), fault("WRONG", "a", check="burn-in")]
    found = discount(faults, [Finding("idle", "unknown", "a", kind="BUSY", hosts=("a",))])
    assert [(one.status, one.kind, one.drains) for one in found[:3]] == [
        ("unknown", None, False)
    ] * 3
    assert found[3:] == faults[3:]


@pytest.mark.parametrize(("loads", "hosts"), [([0, 0], []), ([40, 0], []), ([40, 40], [("b",)])])
def test_a_host_is_busy_if_its_cores_are_for_more_than_a_moment(monkeypatch, loads, hosts):
    seconds = iter([0, loads[0], 0, loads[1]])
    monkeypatch.setattr(busy, "_WINDOW_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(busy, "_core_seconds", lambda w: next(seconds) if w.rank == 1 else 0)
    found = on_threads(
        [replace(facts_on(h), interfaces={}) for h in "ab"], lambda w: busy.busy_findings(w, False)
    )
    assert [one.hosts for one in found[0]] == hosts


@pytest.mark.parametrize(("load", "drained"), [(0, ["b"]), (40, [])], ids=["idle", "busy"])
def test_a_slow_container_is_drained_only_if_its_machine_is_idle(monkeypatch, load, drained):
    monkeypatch.setattr(busy, "_WINDOW_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(busy, "_core_seconds", lambda _: load * time.monotonic())
    slow = Finding("hosts", "fail", "b", kind="SLOW NODE", hosts=("b",), drains=True)
    found = on_threads(
        [facts_on(host, machine="shared") for host in "ab"],
        lambda world: discount([slow], busy.busy_findings(world, False)),
    )
    assert hosts_to_drain(found[0]) == drained


@pytest.mark.parametrize("hosts", [3, 4, 7, 100])
@pytest.mark.parametrize("min_size", [2, 3])
def test_a_wrong_result_is_narrowed_down_in_few_rounds(hosts, min_size):
    for faulty in ({0}, {hosts - 1}, *([{1, 3}] if hosts > 4 and min_size == 2 else [])):
        rounds = []

        def find_wrong(groups, faulty=faulty, rounds=rounds):
            rounds.append(groups)
            assert len({host for group in groups for host in group}) == sum(map(len, groups))
            return [len(group) >= min_size and not faulty.isdisjoint(group) for group in groups]

        found = narrow_down(hosts, find_wrong)
        assert set(found) == faulty or (not found and hosts < 4 * min_size - 4)
        assert len(rounds) <= 12


def test_nobody_is_blamed_for_a_library_that_is_wrong_everywhere_or_only_once():
    assert narrow_down(6, lambda groups: [True] * len(groups)) == []
    once = iter([True])
    assert narrow_down(6, lambda groups: [next(once, False) for _ in groups]) == []


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["CorruptsOnNode3", "CorruptsOnlyInLargeGroups"])
def test_groups_of_ranks_find_the_host(backend):
    name, hosts = f"tests.support.backends:{backend}", [f"node{n}" for n in range(1, 9)]
    assert on_threads(hosts, lambda world: find_wrong_hosts(world, name, 64, 0))[0] == ["node3"]
