"""Files that hold many runs of links, or too many hosts."""

import json
from dataclasses import replace

import pytest

from allreduce_bench.results.rows import LinkRow
from tests.support.results import links_night, save
from tests.support.running import in_process


def judged(tmp_path, *runs):
    """Return the exit code, the hosts to drain and the last line."""
    path = save(tmp_path / "l.csv", [row for run in runs for row in run])
    finished = in_process("links", "--from", path, "--json", "-")
    return finished.code, json.loads(finished.out)["drain"], finished.err.splitlines()[-1]


@pytest.mark.parametrize("is_dated", [True, False])
@pytest.mark.parametrize("bad_night", [0, 29])
def test_only_the_last_of_30_nights_drains_a_host(tmp_path, bad_night, is_dated):
    nights = [links_night(n, slow="c" if n == bad_night else None, label=str(n)) for n in range(30)]
    if not is_dated:
        nights = [[replace(row, timestamp=None) for row in night] for night in nights]
    code, drain, last = judged(tmp_path, *nights)
    wanted = (1, ["c"], "SLOW NODE: c (3 of 3") if bad_night else (0, [], "No slow node or link")
    assert (code, drain, last[:20]) == wanted


def test_a_host_that_was_repaired_within_the_hour(tmp_path):
    assert judged(tmp_path, links_night(0, slow="c"), links_night(0.02))[:2] == (0, [])


@pytest.mark.parametrize("other", [{"names": "efgh"}, {"label": "ib0"}, {"backend": "cpu"}])
def test_a_later_run_of_something_else_clears_no_fault(tmp_path, other):
    found = judged(tmp_path, links_night(0, slow="c"), links_night(0.02, **other))
    assert found == (1, ["c"], "FAILED: 1 of 2 runs (r0)")


@pytest.mark.parametrize(
    ("slow", "code", "last"), [("d", 1, "NOT MEASURED: d (not since run r0"), ("a", 0, "out d")]
)
def test_a_host_that_the_last_run_leaves_out(tmp_path, slow, code, last):
    found = judged(tmp_path, links_night(0, slow=slow), links_night(1, "abc"))
    assert found[:2] == (code, []) and last in found[2]


@pytest.mark.parametrize("rechecked", ["de", "bcde"])
@pytest.mark.parametrize(("gb_s", "code"), [(3.0, 1), (10.0, 0)])
def test_a_recheck_of_fewer_hosts_clears_a_host_only_at_the_healthy_rate(
    tmp_path, rechecked, gb_s, code
):
    nights = [links_night(0, "abcdef", slow="d"), links_night(1, rechecked, gb_s=gb_s)]
    for runs in (nights, [*nights, links_night(2, "abcef")]):
        path = save(tmp_path / f"{len(runs)}.csv", [row for run in runs for row in run])
        finished = in_process("links", "--from", path)
        assert (finished.code, "STILL SLOW: d " in finished.out) == (code, bool(code)), finished


def pairs(count):
    return [
        LinkRow(run_id="r1", src=f"a{n}", dst=f"b{n}", size_bytes=8, gb_s=1.0) for n in range(count)
    ]


@pytest.mark.parametrize(
    "command", ["links --from l.csv", "report l.csv -o r.html", "plot l.csv -o p.png", "compare"]
)
@pytest.mark.parametrize("limit", ["30,000 hosts", "100,000,000 pairs"])
def test_too_many_hosts_are_refused_before_a_matrix_is_made(tmp_path, monkeypatch, command, limit):
    monkeypatch.setattr("allreduce_bench.analysis.links.runs.LinkTable", None)
    monkeypatch.chdir(tmp_path)
    rows = pairs(15_000)
    if "pairs" in limit:
        rows = [replace(r, run_id=f"r{n}", size_bytes=n) for n in range(1, 6) for r in rows[:2500]]
    save(tmp_path / "l.csv", rows)
    save(tmp_path / "old.csv", links_night(0))
    words = ["compare", "old.csv", "l.csv"] if command == "compare" else command.split()
    assert limit in in_process(*words).error()


def test_too_many_runs_are_refused(tmp_path):
    rows = [replace(row, run_id=row.src) for row in pairs(15_000)]
    assert "limit is 5,000" in in_process("links", "--from", save(tmp_path / "l.csv", rows)).error()


@pytest.mark.slow
def test_4096_hosts_are_judged(tmp_path):
    code, drain, _ = judged(tmp_path, pairs(2048))
    assert (code, drain) == (1, [])  # Most pairs have no result.
