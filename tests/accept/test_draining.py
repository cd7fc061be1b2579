"""Who is drained, with what reason, and under what name."""

import json
from dataclasses import replace

import numpy as np
import pytest

from allreduce_bench.accept.baseline import compare_with_baseline
from allreduce_bench.accept.folder import AcceptanceFolder
from allreduce_bench.analysis.links.verdict import LinkStandard, LinkVerdict
from allreduce_bench.results.draining import drain_reasons
from allreduce_bench.results.findings import Finding, hosts_to_drain, verdict_of
from allreduce_bench.results.reading import Results
from allreduce_bench.results.recording import Outputs
from allreduce_bench.results.rows import LinkRow
from tests.support.fabric import Matrix
from tests.support.running import in_process

NAMES = [f"n{number}" for number in range(6)]


def matrix(sending, receiving=None, **known):
    """Each pair is as fast as the slower of its ends."""
    gb_s = np.minimum.outer(sending, receiving or sending).astype(float)
    np.fill_diagonal(gb_s, np.nan)
    return [Matrix(NAMES, gb_s, np.full_like(gb_s, 5.0)).table(**known)]


TWO_KINDS = [12, 12, 12, 12, 24, 24]
SPEEDS = dict(zip(NAMES, [12.5] * 4 + [25.0] * 2, strict=True))


@pytest.mark.parametrize(
    ("rates", "link_gb_s", "speeds", "verdict", "drained"),
    [
        (TWO_KINDS, None, {}, "fail", []),
        (TWO_KINDS, 25, {}, "fail", NAMES[:4]),  # The user has said what to expect.
        (TWO_KINDS, 25, SPEEDS, "pass", []),
        (TWO_KINDS, None, SPEEDS, "pass", []),
        ([12, 5, 12, 12, 24, 24], 25, SPEEDS, "fail", ["n1"]),
        ([12] * 6, 25, SPEEDS, "fail", []),  # The fast pair is no faster.
        ([12, 12, 12, 24, 24, 24], None, {}, "fail", NAMES[:3]),  # Half is no majority.
    ],
)
def test_hosts_of_two_speeds(rates, link_gb_s, speeds, verdict, drained):
    # With known speeds, the rate is that of the ports, as `accept` takes it.
    standard = LinkStandard(
        link_gb_s=None if speeds else link_gb_s, expects_port_speeds=bool(link_gb_s)
    )
    found = LinkVerdict(matrix(rates, speeds_gb_s=speeds), standard).findings()
    assert (verdict_of(found), hosts_to_drain(found)) == (verdict, drained)


ONE_SLOW = [50, 50, 10, 50, 50, 50]


@pytest.mark.parametrize(
    ("sending", "receiving", "direction"),
    [(ONE_SLOW, [50] * 6, "from n2"), ([50] * 6, ONE_SLOW, "to n2"), (ONE_SLOW, None, "both ways")],
)
def test_a_slow_node_has_its_port_direction_and_rates(sending, receiving, direction):
    tables = matrix(sending, receiving, ports={"n2": "ib0"})
    (found,) = LinkVerdict(tables, LinkStandard(link_gb_s=50)).findings()
    rates = "10.00 GB/s = 80.00 Gbit/s, against the expected 50.00 GB/s = 400.0 Gbit/s"
    assert found.message == f"SLOW NODE: n2 (5 of 5 pairs slow: ib0, {direction}, {rates})"


def fault(host, **fields):
    return Finding("hosts", "fail", f"{host} is bad", hosts=(host,), drains=True, **fields)


@pytest.mark.parametrize(
    ("findings", "max_drain", "drained"),
    [
        ([fault("n1"), fault("n2")], 2, ["n1", "n2"]),
        ([fault("n1"), fault("n2"), fault("n3")], 2, []),
        ([fault("n1")], 0, []),
        ([fault(name) for name in NAMES], None, NAMES),
        # No one check finds a majority, but all together do.
        ([fault("n0"), *(fault(name, is_relative=True) for name in NAMES[2:])], None, ["n0"]),
    ],
)
def test_the_folder_never_lists_more_than_may_be_drained(tmp_path, findings, max_drain, drained):
    folder, lines = AcceptanceFolder(tmp_path, None, Outputs(), print, max_drain), []
    folder.hosts = NAMES
    for finding in findings:
        folder.add_findings([finding])
    assert json.loads((tmp_path / "findings.json").read_text())["drain"] == drained  # if killed now
    folder.write_report(lines.append, has_page=False)
    listed = (tmp_path / "drain.txt").read_text().splitlines()
    assert listed == [f"{name} allreduce-bench: {name} is bad" for name in drained]
    assert lines[-1] == "FAIL" and any(line.startswith("DRAIN") for line in lines) == bool(drained)
    assert all(any(f"{found.hosts[0]} is bad" in line for line in lines) for found in findings)


def test_a_reason_is_one_short_line_that_a_shell_leaves_alone():
    nasty = replace(fault("n1"), detail='8 × "H100"\n$(reboot) `x` | é' + "!" * 500)
    assert (
        drain_reasons([nasty])["n1"] == f"allreduce-bench: 8 x H100 (reboot) x  {'!' * 500}"[:200]
    )


def test_a_baseline_from_before_the_hosts_had_slurms_names_still_pairs():
    def results(run_id, names, gb_s, **hostnames):
        hosts = [{"name": name, "ranks": 2} for name in names]
        for host in hosts if hostnames else ():
            host["hostname"] = hostnames[host["name"]]
        facts = {"hosts": hosts, "memory_gb_s": dict.fromkeys(names, 10.0)}
        pairs = [(a, b) for a in names for b in names if a != b]
        rows = [LinkRow(run_id=run_id, src=a, dst=b, size_bytes=8, gb_s=gb_s) for a, b in pairs]
        return Results(rows, {run_id: facts})

    for gb_s, verdict in ((10.0, "pass"), (2.0, "fail")):
        new = results("new", ["cn1", "cn2"], gb_s, cn1="a.example", cn2="b.example")
        found = compare_with_baseline(results("old", ["a.example", "b.example"], 10.0), new)
        assert verdict_of(found) == verdict, found


@pytest.mark.parametrize("flags", ["--duration 1m", "-H a,b"])
def test_quick_never_stands_for_a_check_that_it_leaves_out(tmp_path, flags):
    assert "--quick" in in_process("accept", "--out", tmp_path, "--quick", *flags.split()).error()
